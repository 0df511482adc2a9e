"""`should_stop`: letting a job that the scheduler signals save at a step boundary."""

import contextlib
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import dataloader

from safeddp import patches, ranks
from safeddp.data.views import LoaderView, WorkerInit, has_thread_workers
from safeddp.errors import SafeDDPError

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_TERMINATE = signal.SIGUSR2  # what a loader sends its own workers, now that they outlast SIGTERM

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


def _outlast_signals() -> None:
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)  # not SIG_IGN, which programs that it starts would inherit
    signal.signal(_TERMINATE, lambda *_: os._exit(0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (*SIGNALS, _TERMINATE))


def workers_outlast_signals() -> contextlib.AbstractContextManager[None]:
    """A scheduler signals every process of a job. A loader worker that died of it would make its rank raise."""

    def start_workers(original: Any, iterator: Any, loader: Any) -> None:
        if has_thread_workers(loader):
            original(iterator, loader)
            return
        # Held back while the workers start, which inherit that. A fork server would pass it on to all its children.
        forkserver = (loader.multiprocessing_context or torch.multiprocessing).get_start_method() == "forkserver"
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, () if forkserver else (*SIGNALS, _TERMINATE))
        try:
            original(iterator, LoaderView(loader, worker_init_fn=WorkerInit(_outlast_signals, loader)))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for worker in getattr(iterator, "_workers", ()):
                worker._popen.terminate = _terminator(worker._popen)

    return patches.wrapped(dataloader._MultiProcessingDataLoaderIter, "__init__", start_workers)


def _terminator(popen: Any) -> Callable[[], None]:
    reference = weakref.ref(popen)  # in a cycle, its pipes would stay open until the next garbage collection

    def terminate() -> None:
        process: Any = reference()
        process._send_signal(_TERMINATE)
        if process.wait(1) is None:  # it is inside C code, where Python's handler cannot run
            process.kill()

    return terminate
