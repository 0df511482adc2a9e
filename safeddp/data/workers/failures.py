"""Making a loader's failures arrive promptly, and with their cause."""

import contextlib
import sys
import time
from functools import partial
from typing import Any

import torch
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from safeddp.errors import SafeDDPError
from safeddp.patching.patcher import Function, Patcher
from safeddp.system import limits
from safeddp.utils import timing
from safeddp.utils.threads import start_thread


class LoaderError(SafeDDPError, RuntimeError):
    """A RuntimeError too, as torch's own errors of this kind are, since scripts catch those."""


def shut_down_in_background(patch: Patcher) -> None:
    """Python deletes the loop's iterator while it unwinds, and torch then waits up to 5 s for each busy worker."""

    def delete(original: Function, iterator: object, /) -> None:
        if not getattr(iterator, "_shutdown", True) and not sys.is_finalizing():
            with contextlib.suppress(RuntimeError):  # no thread can start while Python exits
                thread = start_thread("loader-shutdown", partial(original, iterator), "loader workers may stay")
                thread.join(timing.WORKER_SHUTDOWN_WAIT)
                return
        original(iterator)

    patch.wrap(_MultiProcessingDataLoaderIter, "__del__", delete)


def explain_worker_deaths(patch: Patcher) -> None:
    """torch's error does not say that memory ran out: https://github.com/pytorch/pytorch/issues/8976"""
    oom_kills = limits.oom_kills()

    def died(what: str, killed: bool) -> LoaderError:
        cause = f" It was killed {limits.blame_for_sigkill(limits.oom_kills() != oom_kills)}." if killed else ""
        return LoaderError(f"{what.strip().rstrip('.')}.{cause}")

    def on_sigchld(original: Function, /) -> None:
        try:
            original()
        except RuntimeError as error:
            if "killed by signal: Killed" in str(error):
                raise died(str(error), killed=True) from None
            raise

    def get_data(original: Function, iterator: object, /, timeout: float = 5.0) -> Any:
        # torch checks its workers only when a wait runs out, and the SIGCHLD handler is absent in a thread.
        deadline = time.monotonic() + timeout
        try:
            while True:
                left = deadline - time.monotonic()
                result = original(iterator, max(min(left, timing.WORKER_CHECK_INTERVAL), 0))
                if result[0] or left <= timing.WORKER_CHECK_INTERVAL:
                    return result
        except RuntimeError as error:
            workers = iterator._workers  # type: ignore[attr-defined]
            codes = [code for worker in workers if (code := getattr(worker, "exitcode", None))]
            if codes and "exited unexpectedly" in str(error):
                raise died(f"{error}, with status {codes[0]}", killed=-9 in codes) from error.__cause__
            raise

    patch.wrap(torch.utils.data._utils.signal_handling, "_error_if_any_worker_fails", on_sigchld)
    patch.wrap(_MultiProcessingDataLoaderIter, "_try_get_data", get_data)
