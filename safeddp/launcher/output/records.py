"""Carrying the logging that the caller of `launch` has configured over to its ranks, which start with none.

No handler is added to a rank's loggers, since `basicConfig` and many scripts do nothing once they see one.
"""

import contextlib
import fcntl
import json
import logging
import os
import pickle
import select
import sys
import time
import traceback
from collections.abc import Iterator
from typing import NamedTuple

from safeddp.distributed import ranks
from safeddp.patching import patcher
from safeddp.patching.patcher import Function, Patcher
from safeddp.utils.logging import log, tag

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


def _place(handler: logging.Handler) -> str | None:
    return _CONSOLE if _standard_stream(handler) else getattr(handler, "baseFilename", None)


def _destination(handler: logging.Handler) -> str:
    """A handler that importing the script makes, in the caller and in a rank alike, is known by its class."""
    return str(_place(handler) or type(handler).__qualname__)


def _is_plain(handler: logging.Handler) -> bool:
    """Tell whether a rank can make the same handler, before it has imported the script."""
    formatter = handler.formatter or logging.Formatter()
    if type(handler) is not logging.StreamHandler or handler.filters or type(formatter) is not logging.Formatter:
        return False
    try:
        return formatter.converter is time.localtime and b"__main__" not in pickle.dumps(formatter)
    except Exception:  # each kind of object refuses in its own way
        return False


def _append_from_now_on(handler: logging.Handler) -> None:
    """A file that was opened with "w" would be written from its old end, over what a rank has added by itself."""
    if isinstance(handler, logging.FileHandler):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it may not be open
            fd = handler.stream.fileno()  # type: ignore[union-attr]
            fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_APPEND)


class Receiver:
    """The caller's end, whose handlers get the records. So one process writes each file, and rotates it."""

    def __init__(self) -> None:
        self._handlers: list[logging.Handler] = []
        self._unread, self._parts = b"", dict[bytes, bytes]()

    def _describe(self, handler: logging.Handler, are_records_plain: bool) -> _Handler:
        self._handlers.append(handler)
        stream = _standard_stream(handler) if are_records_plain and _is_plain(handler) else None
        formatter = handler.formatter if stream else None
        return _Handler(len(self._handlers) - 1, _destination(handler), handler.level, stream, formatter)

    def setup(self, fd: int, has_labels: bool) -> Setup:
        loggers, known = {}, [("", logging.root), *logging.root.manager.loggerDict.items()]
        has_filters = any(getattr(each, "filters", None) for name, each in known if name != log.name)
        is_plain = not has_filters and logging.getLogRecordFactory() is logging.LogRecord
        for name, logger in known:
            # One of another class is its library's, which must be the one to make it.
            if isinstance(logger, logging.Logger) and type(logger) in (logging.Logger, logging.RootLogger):
                real = [each for each in logger.handlers if type(each) is not logging.NullHandler]
                handlers = [self._describe(each, is_plain) for each in real]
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
            number, is_filtered, values = json.loads(text)
            fields = {name: json.loads(value) for name, value in values.items()}
            handler, record = self._handlers[number], logging.LogRecord("", 0, "", 0, "", (), None)
            try:
                record, logger = logging.makeLogRecord(fields), logging.getLogger(fields["name"])
                if is_filtered or logger.filter(record):
                    _append_from_now_on(handler)
                    handler.handle(record)
            except Exception:  # as of a filter, which must not end the job
                handler.handleError(record)


def _as_json(value: object) -> str:
    try:
        return json.dumps(value, default=str, skipkeys=True)
    except (ValueError, RecursionError):  # it contains itself
        return json.dumps(str(value))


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
            values = {str(name): _as_json(value) for name, value in fields.items()}
            text = json.dumps([self._number, bool(logging.getLogger(record.name).filters), values])
            sender = f"{os.getpid()}/{self._number}"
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
        own = {_place(each) for link in chain for each in link.handlers} if ours else set()
        for destination, handler in ours:
            is_hidden = getattr(ranks.session(), "is_hidden", False) and record.levelno < logging.WARNING
            is_hidden = is_hidden and destination == _CONSOLE and isinstance(handler, _Forward)
            if record.levelno >= handler.level and destination not in own and not is_hidden:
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
