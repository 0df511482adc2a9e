"""Passing events to the checks, so that a fault in one reaches neither the script nor the other checks."""

import os
import traceback
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from safeddp.patching.dynamo import runs_eagerly
from safeddp.utils.logging import tag
from safeddp.utils.messages import warn


class Emitter:
    """An event is the name of a method of `Listener`."""

    def __init__(self) -> None:
        self.listeners: dict[str, list[Any]] = defaultdict(list)
        self.failed: set[Any] = set()  # listeners that have raised
        self.is_on, self._pid = False, os.getpid()

    @property
    def is_watching(self) -> bool:
        """Not in a forked worker, and not while a CUDA graph is captured, which would replay what a check does."""
        if not self.is_on or self._pid != os.getpid():
            return False
        return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    @runs_eagerly(callees_too=True)
    def safely(self, function: Callable[..., Any], *args: object) -> Any:
        return self.guarded(function, *args) if self.is_watching else None

    def guarded(self, function: Callable[..., Any], *args: object) -> Any:
        """Run code that all checks depend on."""
        try:
            return function(*args)
        except Exception:
            self.is_on = False
            warn(f"The checks are off on {tag}, because they failed. Please report this:\n{traceback.format_exc()}")
            return None

    def run_for(self, check: Any, function: Callable[..., Any], *args: object) -> None:
        """Run one check's code, unless it has failed before."""
        try:
            if check not in self.failed:
                function(*args)
        except Exception:
            self.failed.add(check)
            warn(f"{check.name} is off on {tag}, because it failed. Please report this:\n{traceback.format_exc()}")

    def emit(self, event: str, *args: object) -> None:
        for check in self.listeners[event]:
            self.run_for(check, getattr(check, event), *args)
