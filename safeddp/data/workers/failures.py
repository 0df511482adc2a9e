"""Making a loader's failures arrive promptly, and with their cause."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.data import dataloader
from torch.utils.data._utils import signal_handling

from safeddp.errors import SafeDDPError
from safeddp.patching import patches
from safeddp.system import limits

# Idle workers are gone well within this, so only those in the middle of a slow sample are left to finish alone.
PATIENCE_SECONDS = 0.2
CHECK_SECONDS = 0.5


class LoaderError(SafeDDPError, RuntimeError):
    """A RuntimeError too, as torch's own errors of this kind are, since scripts catch those."""


def quick_loader_shutdown() -> AbstractContextManager[None]:
    """Python deletes the loop's iterator while it unwinds, and torch then waits up to 5 s for each busy worker."""

    def delete(original: Any, iterator: Any, /) -> None:
        if not getattr(iterator, "_shutdown", True) and not sys.is_finalizing():
            thread = threading.Thread(target=original, args=(iterator,), name="safeddp-loader-shutdown", daemon=True)
            with contextlib.suppress(RuntimeError):  # no thread can start while Python exits
                thread.start()
                thread.join(PATIENCE_SECONDS)
                return
        original(iterator)

    return patches.wrapped(dataloader._MultiProcessingDataLoaderIter, "__del__", delete)


@contextlib.contextmanager
def explained_worker_deaths() -> Iterator[None]:
    oom_kills = limits.oom_kills()

    def died(what: str, killed: bool) -> LoaderError:
        cause = f" It was killed {limits.blame_for_sigkill(limits.oom_kills() != oom_kills)}." if killed else ""
        return LoaderError(f"{what.strip().rstrip('.')}.{cause}")

    def on_sigchld(original: Any, /) -> None:
        try:
            original()
        except RuntimeError as error:
            if "killed by signal: Killed" in str(error):
                raise died(str(error), killed=True) from None
            raise

    def get_data(original: Any, iterator: Any, /, timeout: float = 5.0) -> Any:
        # torch checks its workers only when a wait runs out, and the SIGCHLD handler is absent in a thread.
        deadline = time.monotonic() + timeout
        try:
            while True:
                left = deadline - time.monotonic()
                result = original(iterator, max(min(left, CHECK_SECONDS), 0))
                if result[0] or left <= CHECK_SECONDS:
                    return result
        except RuntimeError as error:
            codes = [code for worker in iterator._workers if (code := getattr(worker, "exitcode", None))]
            if codes and "exited unexpectedly" in str(error):
                raise died(f"{error}, with status {codes[0]}", killed=-9 in codes) from error.__cause__
            raise

    with (
        patches.wrapped(signal_handling, "_error_if_any_worker_fails", on_sigchld),
        patches.wrapped(dataloader._MultiProcessingDataLoaderIter, "_try_get_data", get_data),
    ):
        yield


@contextlib.contextmanager
def thread_buffer_raises(module: Any) -> Iterator[None]:
    """MONAI's ThreadBuffer lets an error end its thread, and the loop then takes the epoch for finished."""

    def fill(original: Any, buffer: Any, /) -> None:
        try:
            original(buffer)
        except Exception as error:
            buffer._safeddp_error = error

    def iterate(original: Any, buffer: Any, /) -> Iterator[Any]:
        yield from original(buffer)
        if "_safeddp_error" in vars(buffer):
            raise vars(buffer).pop("_safeddp_error")

    with (
        patches.wrapped(module.ThreadBuffer, "enqueue_values", fill),
        patches.wrapped(module.ThreadBuffer, "__iter__", iterate),
    ):
        yield
