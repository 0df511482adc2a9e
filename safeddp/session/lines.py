"""Writing each of a rank's lines in one call, so that it does not mix with another rank's, and labelling it."""

import contextlib
import fcntl
import os
import re
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from safeddp.patching.patcher import Patcher
from safeddp.utils import timing
from safeddp.utils.logging import tag
from safeddp.utils.threads import start_thread

_LONGEST_HELD = 1 << 20
_LINE_STARTS = re.compile(rb"(?<=\n)(?=[^\r\n])")  # not of a progress bar, which already fills the terminal's width


@contextlib.contextmanager
def locked(stream: Any) -> Iterator[None]:
    """Keep other processes from writing to a pipe or socket. Files and terminals keep a long write whole anyway."""
    with contextlib.ExitStack() as unlock:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it has no descriptor, or takes no locks
            fd, deadline = stream.fileno(), time.monotonic() + timing.OUTPUT_LOCK_WAIT
            while stat.S_IFMT(os.fstat(fd).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK) and time.monotonic() < deadline:
                try:
                    fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    unlock.callback(fcntl.lockf, fd, fcntl.LOCK_UN)
                    break
                except BlockingIOError:
                    time.sleep(timing.OUTPUT_LOCK_WAIT / 2000)
        yield


class LineWriter:
    """One stream of one rank. An unfinished line waits for its end or a flush, unless it is a progress bar."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write, self.has_labels, self._is_at_line_start = write, False, True
        self._pid, self._lock, self.held = os.getpid(), threading.RLock(), b""

    def write(self, data: bytes, flush: bool = False) -> int:
        if self._pid != os.getpid():  # after a fork, the text and the lock are the parent's
            self._pid, self._lock, self.held = os.getpid(), threading.RLock(), b""
        with self._lock:
            text = self.held + bytes(data)
            end = text.rfind(b"\n") + 1
            if flush or b"\r" in text[end:] or len(text) - end > _LONGEST_HELD:
                end = len(text)
            ready, self.held = text[:end], text[end:]
            if ready:
                self._write(self._labelled(ready) if self.has_labels else ready)
                self._is_at_line_start = ready.endswith(b"\n")
        return memoryview(data).nbytes

    def flush(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # the output has been closed
            self.write(b"", flush=True)

    def _labelled(self, text: bytes) -> bytes:
        start = b"\n" if self._is_at_line_start else b""
        return _LINE_STARTS.sub(f"[{tag}] ".encode(), start + text)[len(start) :]


def intercept(patch: Patcher) -> list[LineWriter]:
    """Put a writer beneath each standard stream, so that handlers and bars which hold the stream go through it too."""
    writers: list[LineWriter] = []
    unbuffered: list[LineWriter] = []
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is not None and not stream.closed:
            was_unbuffered = stream.write_through
            patch.callback(_set_buffering, stream, bool(stream.line_buffering), stream.write_through)
            _set_buffering(stream, line_buffering=False, write_through=True)  # or "\ntext" would flush half a line
            writers.append(writer := LineWriter(_writing_to(stream.buffer)))
            patch.replace(stream.buffer, "write", writer.write)
            patch.replace(stream.buffer, "flush", writer.flush)
            patch.callback(writer.flush)
            unbuffered += [writer] * was_unbuffered
    if unbuffered:
        patch.callback((stopping := threading.Event()).set)
        start_thread("lines", lambda: _flush_late_lines(unbuffered, stopping), "an unfinished line waits for its end")
    return writers


def _flush_late_lines(writers: list[LineWriter], stopping: threading.Event) -> None:
    """Under `python -u` nothing may wait for long, since a kill would lose it."""
    before = [each.held for each in writers]
    while not stopping.wait(timing.LINE_WAIT / 2):
        for writer, held in zip(writers, before, strict=True):
            if held and writer.held is held:
                writer.flush()
        before = [each.held for each in writers]


def _set_buffering(stream: Any, line_buffering: bool, write_through: bool) -> None:
    with contextlib.suppress(OSError, ValueError):  # the script may have closed or detached it
        stream.reconfigure(line_buffering=line_buffering, write_through=write_through)


def _writing_to(buffer: Any) -> Callable[[bytes], None]:
    write, flush = buffer.write, buffer.flush

    def write_all(data: bytes) -> None:
        with locked(buffer):
            while data:  # under `python -u` a signal may cut a write short
                data = data[write(data) or len(data) :]
            flush()

    return write_all
