"""`should_stop`: letting a job that the scheduler signals save at a step boundary."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from safeddp import collectives, ranks
from safeddp.data.workers.signals import SIGNALS, is_submitits
from safeddp.errors import SafeDDPError
from safeddp.launcher.session.session import Session
from safeddp.patching import protections
from safeddp.patching.patcher import Patcher

_received: set[int] = set()  # not an Event, whose lock a signal handler must not take


@contextlib.contextmanager
def handling(action: Callable[[int, bool], object], will_stop: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """On a scheduler's signals, call `action(number, has_own_handler)`, and then any handler of the script's own.

    submitit's handler requeues the job and exits. While the job `will_stop` by itself, that waits for the block's end,
    so that the ranks can save first, or for the SIGTERM that says that time is up.
    """
    before = {number: signal.getsignal(number) for number in SIGNALS}
    postponed: list[Callable[[], object]] = []

    def handler(number: Any, frame: FrameType | None) -> None:
        own = before[number]
        action(number, own is not signal.SIG_DFL)
        if callable(own) and number != signal.SIGTERM and is_submitits(own) and will_stop():
            postponed[:] = [partial(own, number, None)]
        elif callable(own):
            own(number, frame)
        if number == signal.SIGTERM and postponed:
            postponed.pop()()

    vars(handler)["replaces"] = before
    for number in SIGNALS:
        signal.signal(number, handler)
    try:
        yield
    finally:
        for number, own in before.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, signal.SIG_DFL if own is None else own)
        if postponed:
            postponed.pop()()


def catch_stop_signals(patch: Patcher) -> None:
    pid = os.getpid()

    def note(number: int, has_own_handler: bool) -> None:
        if os.getpid() != pid and not (has_own_handler and number == signal.SIGUSR2):
            # A forked helper, which its parent must still be able to terminate.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        _received.add(number)

    patch.callback(_received.clear)
    patch.enter_context(handling(note))
    if isinstance(session := ranks.session(), Session):
        session.tell_supervisor("calls_should_stop", None)


def should_stop() -> bool:
    """Collective. Turn true on every rank at the same call, once any rank or the launcher got a stop signal.

    Those are SIGTERM, SIGUSR1 and SIGUSR2. The first call takes them over. Until then they end the job as usual.

    Example:
        if safeddp.should_stop():
            return safeddp.save_checkpoint("last.pt", state, collective=True)
    """
    if "stop_signals" not in protections.applied():
        if threading.current_thread() is not threading.main_thread():
            raise SafeDDPError("Python handles signals in the main thread alone. Call should_stop() there first.")
        protections.apply("stop_signals")
        protections.apply("worker_signals")
    if ranks.world()[1] == 1:
        return bool(_received)
    flag = bytearray([bool(_received)])
    with torch.inference_mode(False):
        dist.all_reduce(
            torch.frombuffer(flag, dtype=torch.uint8), dist.ReduceOp.MAX, collectives.recorded_as("should_stop()")
        )
    return bool(flag[0])
