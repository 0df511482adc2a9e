"""What happens in a rank between a fatal signal and its death."""

import contextlib
import ctypes
import faulthandler
import signal
from collections.abc import Iterator

_stack_fd = 2


def write_stacks_to(fd: int) -> None:
    global _stack_fd
    _stack_fd = fd
    faulthandler.enable(fd)


@contextlib.contextmanager
def _beneath_faulthandler() -> Iterator[None]:
    """It passes a signal on to the handler that it found, and puts that one back when it is switched off."""
    was_on = faulthandler.is_enabled()
    faulthandler.disable()
    yield
    if was_on:
        faulthandler.enable(_stack_fd)


@contextlib.contextmanager
def abort_is_delayed() -> Iterator[None]:
    """Gloo aborts on a message of the wrong size, before other nodes have learnt what this rank was doing.

    With libc's `sleep` as the handler, the aborting thread sleeps for the signal's number, 6 s, and the others run on.
    """
    libc = ctypes.CDLL(None)
    libc.signal.restype, libc.signal.argtypes = ctypes.c_void_p, [ctypes.c_int, ctypes.c_void_p]
    with _beneath_faulthandler():
        before = libc.signal(signal.SIGABRT, libc.sleep)
    try:
        yield
    finally:
        with _beneath_faulthandler():
            libc.signal(signal.SIGABRT, before)
