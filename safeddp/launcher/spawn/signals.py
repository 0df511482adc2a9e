"""Passing the supervisor's signals on to its ranks."""

import contextlib
import signal
import threading

from safeddp.launcher.spawn.rank_process import RankProcess
from safeddp.session import stopping
from safeddp.system.processes import kill_group


class SignalRelay:
    def __init__(self, ranks: list[RankProcess]) -> None:
        self._ranks = ranks
        self.received: int | None = None

    def handle(self, cleanup: contextlib.ExitStack) -> None:
        if threading.current_thread() is threading.main_thread():
            cleanup.enter_context(stopping.handling(self._pass_on, self._ranks_listen))
            if signal.getsignal(signal.SIGTSTP) is signal.SIG_DFL:
                cleanup.callback(signal.signal, signal.SIGTSTP, signal.signal(signal.SIGTSTP, self._suspend))

    def _ranks_listen(self) -> bool:
        return any(rank.calls_should_stop for rank in self._ranks)

    def _pass_on(self, number: int, is_for_submitit: bool) -> None:
        self.received = number
        for rank in self._ranks:
            if rank.calls_should_stop or not is_for_submitit:  # whose handler decides when the other ranks end
                rank.process.send_signal(number)

    def _suspend(self, number: int, frame: object) -> None:
        """Ctrl-Z. The terminal does not reach the ranks, which have sessions of their own."""
        groups = [rank.process.pid for rank in self._ranks if not rank.over]
        for pid in groups:
            kill_group(pid, signal.SIGSTOP)
        try:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)  # returns after fg or bg
        finally:
            signal.signal(number, self._suspend)
            for pid in groups:
                kill_group(pid, signal.SIGCONT)

    def die_as_the_ranks_did(self) -> None:
        """A script that does not call should_stop() ends by the scheduler's signal, as it would without safeddp."""
        number = self.received
        ended_by_it = number and any(
            rank.process.returncode == -number and rank.outcome.failure for rank in self._ranks
        )
        if number and ended_by_it and signal.getsignal(number) is signal.SIG_DFL:
            signal.raise_signal(number)
