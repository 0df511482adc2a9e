"""Carrying the logging that the caller of `launch` has configured over to its ranks, which start with none.

No handler is added to a rank's loggers, since `basicConfig` and many scripts do nothing once they see one.
"""

import json
import logging
import os
import select
import sys
import traceback
from collections.abc import Iterator
from typing import NamedTuple

from safeddp.patching import patcher
from safeddp.patching.patcher import Function, Patcher
from safeddp.utils.logging import tag

_CONSOLE = "the console"
_PART = select.PIPE_BUF - 32  # of a record; all processes share a pipe, which keeps only short writes whole


class _Handler(NamedTuple):
    number: int
    destination: str
    level: int
    stream: str | None  # a plain handler for this standard stream is made again in the rank
    formatter: logging.Formatter | None


class _Logger(NamedTuple):
    level: int
    propagates: bool
    handlers: list[_Handler]


class Setup(NamedTuple):
    loggers: dict[str, _Logger]
    disabled_up_to: int
    fd: int
    has_labels: bool


def _standard_stream(handler: logging.Handler) -> str | None:
    stream = getattr(handler, "stream", None)
    names = (name for name in ("stdout", "stderr") if stream in (getattr(sys, name), getattr(sys, f"__{name}__")))
    return None if stream is None else next(names, None)


def _destination(handler: logging.Handler) -> str:
    return _CONSOLE if _standard_stream(handler) else str(getattr(handler, "baseFilename", type(handler).__qualname__))


class Receiver:
    """The caller's end, whose handlers get the records. So one process writes each file, and rotates it."""

    def __init__(self) -> None:
        self._handlers: list[logging.Handler] = []
        self._unread, self._parts = b"", dict[bytes, bytes]()

    def _describe(self, handler: logging.Handler) -> _Handler:
        self._handlers.append(handler)
        is_plain = type(handler) is logging.StreamHandler and not handler.filters
        is_plain &= handler.formatter is None or type(handler.formatter) is logging.Formatter
        stream = _standard_stream(handler) if is_plain else None
        formatter = handler.formatter if stream else None
        return _Handler(len(self._handlers) - 1, _destination(handler), handler.level, stream, formatter)

    def setup(self, fd: int, has_labels: bool) -> Setup:
        loggers = {}
        for name, logger in [("", logging.root), *logging.root.manager.loggerDict.items()]:
            # One of another class is its library's, which must be the one to make it.
            if isinstance(logger, logging.Logger) and type(logger) in (logging.Logger, logging.RootLogger):
                handlers = [self._describe(each) for each in logger.handlers if type(each) is not logging.NullHandler]
                if handlers or logger.level or not logger.propagate:
                    loggers[name] = _Logger(logger.level, logger.propagate, handlers)
        return Setup(loggers, logging.root.manager.disable, fd, has_labels)

    def __call__(self, chunk: bytes) -> None:
        *lines, self._unread = (self._unread + chunk).split(b"\n")
        for sender, kind, part in (line.split(b" ", 2) for line in lines):
            text = self._parts.pop(sender, b"") + part
            if kind == b"more":
                self._parts[sender] = text
                continue
            number, fields = json.loads(text)
            record = logging.makeLogRecord(fields)
            try:
                self._handlers[number].handle(record)
            except Exception:  # as of a filter, which must not end the job
                self._handlers[number].handleError(record)


class _Forward(logging.Handler):
    def __init__(self, number: int, setup: Setup) -> None:
        super().__init__()
        self._number, self._setup = number, setup

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = {**vars(record), "msg": record.getMessage(), "args": None, "exc_info": None}
            if self._setup.has_labels:
                fields["msg"] = f"[{tag}] {fields['msg']}"
            if record.exc_info and not record.exc_text:
                fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
            text, sender = (
                json.dumps([self._number, fields], default=str, skipkeys=True),
                f"{os.getpid()}/{self._number}",
            )
            for start in range(0, len(text), _PART):
                kind = "more" if start + _PART < len(text) else "last"
                os.write(self._setup.fd, f"{sender} {kind} {text[start : start + _PART]}\n".encode())
        except BrokenPipeError:  # the job is over
            pass
        except Exception:
            self.handleError(record)


def _stand_in(handler: _Handler, setup: Setup) -> logging.Handler:
    made = logging.StreamHandler(getattr(sys, handler.stream)) if handler.stream else _Forward(handler.number, setup)
    made.setLevel(handler.level)
    made.setFormatter(handler.formatter)
    return made


def _chain(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def carry_over(patch: Patcher, setup: Setup) -> None:
    """In a rank, once the script is imported. Where the rank has a handler for the same place, its own is used."""
    carried: dict[logging.Logger, list[tuple[str, logging.Handler]]] = {}
    logging.disable(max(setup.disabled_up_to, logging.root.manager.disable))
    for name, (level, propagates, handlers) in setup.loggers.items():
        logger = logging.getLogger(name)
        logger.propagate &= propagates
        if level or logger is logging.root:
            logger.setLevel(level)
        known = set(map(_destination, logger.handlers))
        if missing := [
            (each.destination, _stand_in(each, setup)) for each in handlers if each.destination not in known
        ]:
            carried[logger] = missing

    def call_handlers(original: Function, logger: logging.Logger, /, record: logging.LogRecord) -> None:
        chain = list(_chain(logger))
        ours = [each for link in chain for each in carried.get(link, ())]
        own = {_destination(each) for link in chain for each in link.handlers} if ours else set()
        for destination, handler in ours:
            if record.levelno >= handler.level and destination not in own:
                handler.handle(record)
        if own or not ours:  # with no handler, logging would print the record itself
            original(logger, record)

    def basic_config(original: Function, /, *args: object, **kwargs: object) -> None:
        frames = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe(1)))
        if next((each for each in frames if each is not vars(patcher)), None) is not vars(logging):
            original(*args, **kwargs)  # and not for logging.info(), which calls it whenever the root has no handler

    if carried:
        patch.wrap(logging.Logger, "callHandlers", call_handlers)
    if logging.root in carried:
        patch.wrap(logging, "basicConfig", basic_config)
