"""Keeping a DataLoader's workers alive through the signals that a scheduler sends to every process of a job.

A worker that died of one would make its rank raise before it has saved.
"""

import contextlib
import ctypes
import os
import signal
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from multiprocessing import forkserver, resource_tracker
from multiprocessing.popen_fork import Popen

import torch
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from safeddp.data.workers.hooks import LoaderView, WorkerInit, has_thread_workers
from safeddp.patching.patcher import Function, Patcher
from safeddp.utils import timing

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
# What a loader sends its own workers, since they ignore SIGTERM. Neither schedulers nor scripts use it.
_TERMINATE = signal.SIGRTMAX - 3 if hasattr(signal, "SIGRTMAX") else signal.SIGXFSZ
_HELD = (*SIGNALS, _TERMINATE)


def is_submitits(handler: object) -> bool:
    return str(getattr(handler, "__module__", "")).startswith("submitit.")


def stop_signals() -> tuple[signal.Signals, ...]:
    """Leave SIGUSR2 out if the script uses it for something else, such as printing its stack."""
    handler, native = signal.getsignal(signal.SIGUSR2), (ctypes.c_void_p * 32)()
    ctypes.CDLL(None).sigaction(signal.SIGUSR2, None, native)  # Python does not know of faulthandler's
    is_ours = str(getattr(handler, "__module__", "")).startswith("safeddp.")
    return SIGNALS if is_ours or is_submitits(handler) or not native[0] else SIGNALS[:2]


def _ignore_signals() -> None:
    for number in stop_signals():
        signal.signal(number, lambda *_: None)  # not SIG_IGN, which programs that it starts would inherit
    signal.signal(_TERMINATE, lambda *_: os._exit(0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _HELD)


@cache
def _workers_fork_server(pid: int) -> forkserver.ForkServer:
    """Return a server for loader workers alone. Its signals stay blocked, which other children must not inherit."""
    server = forkserver.ForkServer()
    # Or each worker imports them at each epoch, for many seconds, unless the script does so at its top.
    slow = [name for name in ("safeddp.data.workers.signals", "monai") if name in sys.modules]
    server.set_forkserver_preload([*server._preload_modules, *slow])  # type: ignore[attr-defined]
    return server


@contextlib.contextmanager
def _signals_held(start_method: str) -> Iterator[None]:
    """Processes that start inside inherit the blocked signals: workers, their fork server and the resource tracker."""
    with contextlib.ExitStack() as stack:
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_BLOCK, _HELD))
        if start_method != "fork":
            resource_tracker.ensure_running()
            signal.pthread_sigmask(signal.SIG_BLOCK, _HELD)  # starting the tracker unblocks SIGTERM
        if start_method == "forkserver":
            connect = _workers_fork_server(os.getpid()).connect_to_new_process
            stack.callback(setattr, forkserver, "connect_to_new_process", forkserver.connect_to_new_process)
            forkserver.connect_to_new_process = connect
        yield


def ignore_job_signals(patch: Patcher) -> None:
    def start_workers(original: Function, iterator: object, /, loader: DataLoader) -> None:
        if has_thread_workers(loader):
            original(iterator, loader)
            return
        with _signals_held((loader.multiprocessing_context or torch.multiprocessing).get_start_method()):
            try:
                original(iterator, LoaderView(loader, worker_init_fn=WorkerInit(_ignore_signals, loader)))
            finally:
                for worker in getattr(iterator, "_workers", ()):
                    worker._popen.terminate = _terminator(worker._popen)

    patch.wrap(_MultiProcessingDataLoaderIter, "__init__", start_workers)


def _terminator(popen: Popen) -> Callable[[], None]:
    reference = weakref.ref(popen)  # in a cycle, its pipes would stay open until the next garbage collection

    def terminate() -> None:
        process = reference()
        if process is None or process.poll() is not None:
            return
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, _TERMINATE)
        if process.wait(timing.WORKER_TERMINATE_WAIT) is None:
            process.kill()

    return terminate
