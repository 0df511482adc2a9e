"""Passing the ranks' output on, where they cannot simply inherit the caller's streams."""

import codecs
import contextlib
import os
import sys
import time
from pathlib import Path

from safeddp.errors import LaunchError
from safeddp.session.lines import LineWriter
from safeddp.utils import timing
from safeddp.utils.messages import warn


def streams_are_inheritable() -> bool:
    """Tell whether printing goes to descriptors 1 and 2, which it does not in a notebook or under a redirection."""
    return sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__


class Log:
    """One rank's log. It is named on first use, by when a script that spans nodes has usually taken its global rank."""

    def __init__(self, folder: Path | None, rank: int) -> None:
        self.folder, self.rank = folder, rank

    def write(self, data: bytes) -> None:
        if self.folder is None:
            return
        try:
            with open(self.folder / f"rank{self.rank}.log", "ab") as file:
                file.write(data)
        except OSError as error:  # a full disk must not end the training
            warn(f"Rank {self.rank}'s log stops here: {error}")
            self.folder = None


def make_log_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LaunchError(f"log_dir {str(folder)!r} cannot be made: {error.strerror}. Choose another folder.") from None
    if not os.access(folder, os.W_OK):
        raise LaunchError(f"log_dir {str(folder)!r} is not writable. Choose another folder.")


class Relay:
    """Copies one of a rank's streams to the caller's stream of the same name, and to the rank's log."""

    def __init__(self, stream: str, log: Log, keeps_lines: bool) -> None:
        self._stream, self._log, self._keeps_lines = stream, log, keeps_lines
        self._lines, self._held_since = LineWriter(self._show), 0.0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def __call__(self, chunk: bytes) -> None:
        self._log.write(chunk)
        starts_line = b"\n" in chunk or not self._lines.held
        self._lines.write(chunk, flush=not self._keeps_lines)
        if starts_line:
            self._held_since = time.monotonic()

    def flush_if_due(self, now: float) -> None:
        """A read may end in the middle of a line. If the rest does not follow soon, the rank has flushed early."""
        if now > self._held_since + timing.LINE_WAIT:
            self._lines.flush()

    def _show(self, chunk: bytes) -> None:
        stream = getattr(sys, self._stream)
        with contextlib.suppress(OSError, ValueError):  # the terminal may have gone, while the log is still wanted
            stream.write(self._decoder.decode(chunk))
            stream.flush()
