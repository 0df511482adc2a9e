"""Hiding a rank's prints, progress bars and log records, but not its warnings and errors."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

from safeddp.patching.import_hooks import after_import
from safeddp.patching.patcher import Function, Patcher


def _is_console(stream: object) -> bool:
    return any(stream is each for each in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))


def _point_output_at(descriptor: int) -> None:
    sys.stdout.flush()
    os.dup2(descriptor, 1)


def hide(patch: Patcher, log: Path | None) -> None:
    """Send standard output to the rank's `log`, or nowhere, and with it all else that is hidden."""

    def emit(original: Function, handler: Any, /, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING or not _is_console(handler.stream):
            return original(handler, record)
        elsewhere = logging.StreamHandler(sys.stdout)
        elsewhere.format, elsewhere.terminator = handler.format, handler.terminator  # type: ignore[method-assign]
        return original(elsewhere, record)

    def handle(original: Function, handler: logging.Handler, /, record: logging.LogRecord) -> object:
        """A handler may print a warning to standard output, also in its own way, as tqdm's and rich's do."""
        if record.levelno < logging.WARNING:
            return original(handler, record)
        _point_output_at(2)
        try:
            return original(handler, record)
        finally:
            _point_output_at(sink.fileno())

    def start_bar(original: Function, bar: object, /, *args: object, **kwargs: object) -> None:
        is_shown = len(args) < 5 and (kwargs.get("file") is None or _is_console(kwargs["file"]))
        original(bar, *args, **{**kwargs, "file": sys.stdout} if is_shown else kwargs)

    patch.callback(os.close, shown := os.dup(1))
    sink = patch.enter_context(open(log or os.devnull, "ab"))  # noqa: SIM115
    patch.callback(_point_output_at, shown)
    _point_output_at(sink.fileno())
    patch.wrap(logging.Handler, "handle", handle)
    patch.wrap(logging.StreamHandler, "emit", emit)
    patch.enter_context(after_import("tqdm.std", lambda module: patch.wrap(module.tqdm, "__init__", start_bar)))
