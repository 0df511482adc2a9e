"""Lending the caller's terminal to its ranks, for their debuggers. Their own sessions have none."""

import contextlib
import os
import termios
from collections.abc import Callable


def lend(cleanup: contextlib.ExitStack, was_used: Callable[[], bool]) -> int | None:
    """Return a descriptor for the terminal, unless there is none or the caller runs in its background."""
    with contextlib.suppress(OSError):  # of one that is not this session's own, nothing can be asked
        if os.tcgetpgrp(0) != os.getpgrp():
            return None
    if not os.isatty(0):
        return None
    fd, modes = os.dup(0), termios.tcgetattr(0)

    def restore() -> None:
        if was_used():  # a rank that is killed at its prompt leaves the echo off
            with contextlib.suppress(termios.error):
                termios.tcsetattr(fd, termios.TCSANOW, modes)

    cleanup.callback(os.close, fd)
    cleanup.callback(restore)
    return fd
