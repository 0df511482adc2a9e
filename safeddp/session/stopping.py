"""`should_stop`: letting a job that the scheduler signals save at a step boundary."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from safeddp.data.workers.signals import ignore_job_signals, is_submitits, stop_signals
from safeddp.distributed import collectives, ranks
from safeddp.errors import SafeDDPError
from safeddp.model import progress
from safeddp.patching import protections
from safeddp.patching.patcher import Patcher
from safeddp.session.session import Session
from safeddp.utils import timing
from safeddp.utils.threads import start_thread


@contextlib.contextmanager
def handling(action: Callable[[int, bool], object], will_stop: Callable[[], bool]) -> Iterator[None]:
    """On a scheduler's signals, call `action(number, is_for_submitit)`, and then any handler of the script's own.

    submitit's handler requeues the job and exits. While the job `will_stop` by itself, that waits for the block's end,
    so that the ranks can save first, but only briefly once SIGTERM has announced SIGKILL.
    """
    before = {number: signal.getsignal(number) for number in stop_signals()}
    postponed: list[int] = []
    ended, is_overdue = threading.Event(), threading.Event()

    def insist() -> None:
        if not ended.wait(timing.REQUEUE_GRACE) and postponed:
            is_overdue.set()
            os.kill(os.getpid(), postponed.pop())

    def handler(number: Any, frame: FrameType | None) -> None:
        own = before[number]
        requeues = number != signal.SIGTERM and is_submitits(own)
        action(number, requeues)
        if number == signal.SIGTERM and postponed:
            start_thread("requeue", insist, "the job may not be requeued")
        if requeues and will_stop() and not is_overdue.is_set():
            postponed[:] = [number]
        elif callable(own):
            own(number, frame)

    for number in before:
        signal.signal(number, handler)
    try:
        yield
    finally:
        ended.set()
        for number, own in before.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, signal.SIG_DFL if own is None else own)
        if postponed:
            signal.raise_signal(postponed.pop())


def catch_stop_signals(patch: Patcher) -> None:
    pid = os.getpid()

    def note(number: int, is_for_submitit: bool) -> None:
        if os.getpid() != pid:  # a forked helper, which its parent must still be able to terminate
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        progress.stop_signals.add(number)

    patch.callback(progress.stop_signals.clear)
    patch.callback(setattr, progress, "is_stopping", False)
    session = ranks.session()
    # Outside a block, submitit would take the script's early return for success.
    patch.enter_context(handling(note, lambda: session is not None and session.is_in_block))
    if isinstance(session, Session):
        session.tell_supervisor("calls_should_stop", None)


def should_stop(*, collective: bool = True) -> bool:
    """Collective. Turn true on every rank at the same call, once any rank or the launcher got a stop signal.

    Those are SIGTERM, SIGUSR1 and, unless the script uses it, SIGUSR2. The first call takes them over.
    Until then they end the job as usual.

    Args:
        collective: False only tells whether a signal has reached this rank, for loops of uneven length, such as a
            validation's. After the loop, ask again collectively.

    Example:
        if safeddp.should_stop():
            return safeddp.save_checkpoint("last.pt", state, collective=True)
    """
    if "stop_signals" not in protections.applied():
        if threading.current_thread() is not threading.main_thread():
            raise SafeDDPError("Python handles signals in the main thread alone. Call should_stop() there first.")
        protections.apply("stop_signals", catch_stop_signals)
        protections.apply("worker_signals", ignore_job_signals)
    if not collective:
        return bool(progress.stop_signals)
    collectives.require_allowed("should_stop()")
    flag = bytearray([bool(progress.stop_signals)])
    if ranks.world()[1] > 1:
        with torch.inference_mode(False):
            group = collectives.recorded_as("should_stop()")
            dist.all_reduce(torch.frombuffer(flag, dtype=torch.uint8), dist.ReduceOp.MAX, group)
    progress.is_stopping = bool(flag[0])
    return progress.is_stopping
