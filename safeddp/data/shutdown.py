"""Letting an exception leave a `for batch in loader` loop at once."""

import contextlib
import sys
import threading
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.data import dataloader

from safeddp import patches

# Idle workers are gone well within this, so only those in the middle of a slow sample are left to finish alone.
PATIENCE_SECONDS = 0.2


def quick_loader_shutdown() -> AbstractContextManager[None]:
    """Python deletes the loop's iterator while it unwinds, and torch then waits up to 5 s for each busy worker."""

    def delete(original: Any, iterator: Any) -> None:
        if not getattr(iterator, "_shutdown", True) and not sys.is_finalizing():
            thread = threading.Thread(target=original, args=(iterator,), name="safeddp-loader-shutdown", daemon=True)
            with contextlib.suppress(RuntimeError):  # no thread can start while Python exits
                thread.start()
                thread.join(PATIENCE_SECONDS)
                return
        original(iterator)

    return patches.wrapped(dataloader._MultiProcessingDataLoaderIter, "__del__", delete)
