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


def hide(patch: Patcher, log: Path | None) -> None:
    """Send standard output to the rank's `log`, or nowhere, and with it all else that is hidden."""

    def emit(original: Function, handler: Any, /, record: logging.LogRecord) -> None:
        if not _is_console(handler.stream):
            return original(handler, record)
        elsewhere = logging.StreamHandler(sys.stderr if record.levelno >= logging.WARNING else sys.stdout)
        elsewhere.format, elsewhere.terminator = handler.format, handler.terminator  # type: ignore[method-assign]
        return original(elsewhere, record)

    def start_bar(original: Function, bar: object, /, *args: object, **kwargs: object) -> None:
        is_shown = len(args) < 5 and (kwargs.get("file") is None or _is_console(kwargs["file"]))
        original(bar, *args, **{**kwargs, "file": sys.stdout} if is_shown else kwargs)

    sys.stdout.flush()
    patch.callback(os.close, shown := os.dup(1))
    patch.callback(os.dup2, shown, 1)
    patch.callback(sys.stdout.flush)
    with open(log or os.devnull, "ab") as sink:
        os.dup2(sink.fileno(), 1)
    patch.wrap(logging.StreamHandler, "emit", emit)
    patch.enter_context(after_import("tqdm.std", lambda module: patch.wrap(module.tqdm, "__init__", start_bar)))
