"""Keeping the lines of ranks that share an output apart, and labelling them."""

import contextlib
import fcntl
import multiprocessing
import os
import re
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import util
from typing import IO, Any

from safeddp.patching.patcher import Patcher
from safeddp.system.memfd import MemFile
from safeddp.utils import timing
from safeddp.utils.threads import start_thread

_SLOT = struct.Struct("qqq")  # an output, one more than the rank whose line is open there, and whether that is a bar
_LONGEST_HELD = 1 << 20
_LINE_STARTS = re.compile(rb"(?<=\n)(?=[^\r\n])")


def identity_of(stream: IO[Any]) -> int:
    """Return a number that is the same for streams that end in the same file, pipe or terminal."""
    try:
        status = os.fstat(stream.fileno())
    except (OSError, ValueError, AttributeError):
        return id(stream)
    return hash((status.st_dev, status.st_ino))


class OpenLines:
    """Whose line is unfinished in each output."""

    def __init__(self) -> None:
        self._memory: memoryview = memoryview(bytearray(64 * _SLOT.size))
        self._file: MemFile | None = None

    def share(self, memory: memoryview, file: MemFile) -> None:
        """Use memory that the node's other ranks see, and a file that they lock."""
        self._memory, self._file = memory, file

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        if (file := self._file) is None:
            yield
            return
        deadline = time.monotonic() + timing.OUTPUT_LOCK_WAIT
        while time.monotonic() < deadline:
            try:
                fcntl.lockf(file.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except (BlockingIOError, PermissionError):
                time.sleep(timing.OUTPUT_LOCK_WAIT / 2000)
            except OSError:  # a file system with no locks
                break
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.lockf(file.fd, fcntl.LOCK_UN)

    def _offset(self, output: int) -> int:
        return output % (len(self._memory) // _SLOT.size) * _SLOT.size

    def get(self, output: int) -> tuple[int | None, bool]:
        found, owner, is_bar = _SLOT.unpack_from(self._memory, self._offset(output))
        return owner - 1 if found == output and owner else None, bool(is_bar)

    def set(self, output: int, owner: int | None, is_bar: bool) -> None:
        _SLOT.pack_into(self._memory, self._offset(output), output, 0 if owner is None else owner + 1, is_bar)


class LineWriter:
    """One stream of one rank. An unfinished line waits a moment for its end, unless it is flushed or is a bar."""

    def __init__(
        self, write: Callable[[bytes], object], output: int, open_lines: OpenLines, rank: Callable[[], int]
    ) -> None:
        self._write, self._output, self._open_lines, self._rank = write, output, open_lines, rank
        self.has_labels, self._may_hold = False, True
        self._forget()

    def _forget(self) -> None:
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._held, self._held_at = b"", 0.0
        self._is_timed = self._is_open = False

    def write(self, data: bytes) -> int:
        if self._pid != os.getpid():
            self._forget()
            self._may_hold &= multiprocessing.parent_process() is not None  # any other fork may exit with no notice
            util.Finalize(None, self.close, exitpriority=0)
        with self._lock:
            held, self._held = self._held, b""
            text = held + bytes(data)
            end = text.rfind(b"\n") + 1
            if b"\r" in text[end:] or len(text) - end > _LONGEST_HELD or not self._may_hold:
                end = len(text)
            self._held = text[end:]
            if self._held and (end or not held):
                self._held_at = time.monotonic()
            self._emit(text[:end])
            if self._held and not self._is_timed:
                self._is_timed = True
                try:
                    start_thread("lines", self._release_when_due, "an unfinished line waits for its end")
                except RuntimeError:  # no thread can start while Python exits
                    self.release()
            return len(text) - len(held)

    def _release_when_due(self) -> None:
        while True:
            time.sleep(max(self._held_at + timing.LINE_WAIT - time.monotonic(), 0))
            with self._lock:
                if time.monotonic() >= self._held_at + timing.LINE_WAIT:
                    self._is_timed = False
                    return self.release()

    def release(self) -> None:
        if self._pid == os.getpid():
            with self._lock, contextlib.suppress(OSError, ValueError):
                held, self._held = self._held, b""
                self._emit(held)

    def close(self) -> None:
        self._may_hold = False
        self.release()

    def _emit(self, text: bytes) -> None:
        if not text:
            return
        rank, is_bar = self._rank(), b"\r" in text[text.rfind(b"\n") + 1 :]
        with self._open_lines.locked():
            owner, is_on_bar = self._open_lines.get(self._output)
            was_open, self._is_open = self._is_open, not text.endswith(b"\n")
            if was_open and owner is None:  # another rank has ended this one's line
                text = text.removeprefix(b"\n")
            if self.has_labels:  # a bar gets none, since it fills the terminal's width already
                start = b"" if owner == rank else b"\n"
                text = _LINE_STARTS.sub(b"[rank %d] " % rank, start + text)[len(start) :]
            draws_over = is_on_bar and text.startswith(b"\r") and b"\n" not in text
            if owner not in (None, rank) and not draws_over and not (was_open and text.startswith(b"\n")):
                text = b"\n" + text
            self._write(text)
            self._open_lines.set(self._output, rank if self._is_open else None, is_bar)


def intercept(patch: Patcher, open_lines: OpenLines, rank: Callable[[], int]) -> list[LineWriter]:
    """Put a writer beneath each standard stream, so that handlers and bars which hold the stream go through it too."""
    writers = []
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is not None and not stream.closed:
            stream.flush()
            writers.append(writer := LineWriter(_writing_to(stream.buffer), identity_of(stream), open_lines, rank))
            patch.callback(_set_line_buffering, stream, bool(stream.line_buffering))
            _set_line_buffering(stream, True)
            patch.replace(stream.buffer, "write", writer.write)
            patch.replace(stream.buffer, "flush", writer.release)  # flushed text must outlast a kill
            patch.callback(writer.close)
    return writers


def _set_line_buffering(stream: Any, is_on: bool) -> None:
    with contextlib.suppress(OSError, ValueError):  # the script may have closed or detached it
        stream.reconfigure(line_buffering=is_on)


def _writing_to(buffer: Any) -> Callable[[bytes], None]:
    write, flush = buffer.write, buffer.flush

    def write_all(data: bytes) -> None:
        while data:  # under `python -u` a signal may cut a write short
            data = data[write(data) or len(data) :]
        flush()

    return write_all
