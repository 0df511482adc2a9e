"""Sending the ranks' log records to the handlers that the caller of `launch` has configured.

A QueueHandler on a rank's loggers would not do: `basicConfig` and many scripts do nothing once they see a handler.
"""

import contextlib
import fcntl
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
from safeddp.session import lines
from safeddp.utils.logging import tag

_PART = select.PIPE_BUF - 32  # of a record; all processes share a pipe, which keeps only short writes whole


class _Handler(NamedTuple):
    number: int  # its index in the caller's list
    destination: str
    level: int


class _Logger(NamedTuple):
    level: int
    propagates: bool
    handlers: list[_Handler]


class Setup(NamedTuple):
    loggers: dict[str, _Logger]
    disabled_up_to: int
    fd: int
    has_labels: bool


def _place(handler: logging.Handler) -> str | None:
    stream = getattr(handler, "stream", None)
    is_console = stream is not None and stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return "the console" if is_console else getattr(handler, "baseFilename", None)


def _destination(handler: logging.Handler) -> str:
    """A handler that importing the script makes, in the caller and in a rank alike, is known by its class."""
    return str(_place(handler) or type(handler).__qualname__)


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

    def _register(self, handler: logging.Handler) -> _Handler:
        self._handlers.append(handler)
        return _Handler(len(self._handlers) - 1, _destination(handler), handler.level)

    def setup(self, fd: int, has_labels: bool) -> Setup:
        loggers = {}
        for name, logger in [("", logging.root), *logging.root.manager.loggerDict.items()]:
            # A logger of another class must be created by its own library.
            if isinstance(logger, logging.Logger) and type(logger) in (logging.Logger, logging.RootLogger):
                handlers = [self._register(each) for each in logger.handlers if type(each) is not logging.NullHandler]
                if handlers or logger.level or not logger.propagate:
                    loggers[name] = _Logger(logger.level, logger.propagate, handlers)
        return Setup(loggers, logging.root.manager.disable, fd, has_labels)

    def __call__(self, chunk: bytes) -> None:
        *complete, self._unread = (self._unread + chunk).split(b"\n")
        for sender, kind, part in (line.split(b" ", 2) for line in complete):
            text = self._parts.pop(sender, b"") + part
            if kind == b"more":
                self._parts[sender] = text
            else:
                self._handle(*json.loads(text))

    def _handle(self, numbers: list[int], is_filtered: bool, values: dict[str, str]) -> None:
        handlers = [self._handlers[number] for number in numbers]
        try:
            record = logging.makeLogRecord({name: json.loads(value) for name, value in values.items()})
            if is_filtered or logging.getLogger(record.name).filter(record):
                for handler in handlers:
                    _append_from_now_on(handler)
                    with lines.locked(getattr(handler, "stream", None)):  # the ranks may print to the same pipe
                        handler.handle(record)
        except Exception:  # a faulty filter must not end the job
            traceback.print_exc()


def _as_json(value: object) -> str:
    try:
        return json.dumps(value, default=str, skipkeys=True)
    except (ValueError, RecursionError):  # it contains itself
        return json.dumps(str(value))


class _Sender(logging.Handler):
    """A handler only for the lock, which logging renews after a fork, and for `handleError`."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self._setup = setup

    def send(self, record: logging.LogRecord, numbers: list[int]) -> None:
        self.acquire()
        try:
            label = f"[{tag}] " if self._setup.has_labels else ""
            fields = {**vars(record), "msg": label + record.getMessage(), "args": None, "exc_info": None}
            if record.exc_info and not record.exc_text:
                fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
            values = {str(name): _as_json(value) for name, value in fields.items()}
            text = json.dumps([numbers, bool(logging.getLogger(record.name).filters), values])
            for start in range(0, len(text), _PART):
                kind = "more" if start + _PART < len(text) else "last"
                os.write(self._setup.fd, f"{os.getpid()} {kind} {text[start : start + _PART]}\n".encode())
        except BrokenPipeError:  # the job is over
            pass
        except Exception:
            self.handleError(record)
        finally:
            self.release()


def _chain(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def carry_over(patch: Patcher, setup: Setup) -> None:
    """Call it in a rank, after the script's import. Where the rank has a handler for the same place, that is used."""
    sender, remote = _Sender(setup), dict[logging.Logger, list[_Handler]]()
    logging.disable(max(setup.disabled_up_to, logging.root.manager.disable))
    for name, (level, propagates, handlers) in setup.loggers.items():
        logger = logging.getLogger(name)
        logger.propagate &= propagates
        if level or logger is logging.root:
            logger.setLevel(level)
        known = set(map(_destination, logger.handlers))
        if missing := [each for each in handlers if each.destination not in known]:
            remote[logger] = missing

    def call_handlers(original: Function, logger: logging.Logger, /, record: logging.LogRecord) -> None:
        callers = [each for link in _chain(logger) for each in remote.get(link, ())]
        own = {_place(each) for link in _chain(logger) for each in link.handlers}
        if numbers := [each.number for each in callers if record.levelno >= each.level and each.destination not in own]:
            sender.send(record, numbers)
        if own or not callers:  # with no handler, logging would print the record itself
            original(logger, record)

    def basic_config(original: Function, /, *args: object, **kwargs: object) -> None:
        frames = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe(1)))
        if next((each for each in frames if each is not vars(patcher)), None) is not vars(logging):
            original(*args, **kwargs)  # and not for logging.info(), which calls it whenever the root has no handler

    if remote:
        patch.wrap(logging.Logger, "callHandlers", call_handlers)
    if logging.root in remote:
        patch.wrap(logging, "basicConfig", basic_config)
