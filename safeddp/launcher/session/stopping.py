"""`should_stop`: letting a job that the scheduler signals save at a step boundary."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from safeddp import ranks
from safeddp.data.workers.signals import SIGNALS, workers_outlast_signals
from safeddp.errors import SafeDDPError
from safeddp.patching import patches

_signalled = False


@contextlib.contextmanager
def handling(action: Callable[[int], Any]) -> Iterator[None]:
    """Call `action` on a scheduler's signals, and then any handler of the script's own."""
    before = {number: signal.getsignal(number) for number in SIGNALS}

    def handler(number: Any, frame: Any) -> None:
        action(number)
        own = before[number]
        if callable(own):
            own(number, frame)

    for number in SIGNALS:
        signal.signal(number, handler)
    try:
        yield
    finally:
        for number, own in before.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, signal.SIG_DFL if own is None else own)


@contextlib.contextmanager
def _noting_signals() -> Iterator[None]:
    global _signalled
    pid = os.getpid()

    def note(number: int) -> None:
        global _signalled
        if os.getpid() != pid:  # a forked helper, which its parent must still be able to terminate
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        _signalled = True

    try:
        with handling(note):
            yield
    finally:
        _signalled = False


def should_stop() -> bool:
    """Collective. Turn true on every rank at the same call, once any rank or the launcher got SIGTERM or SIGUSR1.

    The first call takes those signals over. Until then they end the job as usual.
    """
    if "stop_signals" not in patches.applied():
        if threading.current_thread() is not threading.main_thread():
            raise SafeDDPError("Python handles signals in the main thread alone. Call should_stop() there first.")
        patches.apply("stop_signals", _noting_signals)
        patches.apply("worker_signals", workers_outlast_signals)
    if ranks.world()[1] == 1:
        return _signalled
    flag = bytearray([_signalled])
    with torch.inference_mode(False):
        dist.all_reduce(torch.frombuffer(flag, dtype=torch.uint8), dist.ReduceOp.MAX, ranks.announced("should_stop()"))
    return bool(flag[0])
