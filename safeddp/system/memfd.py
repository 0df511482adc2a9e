"""Files in anonymous memory that a user's other processes on the node can open. They vanish with their last user."""

import contextlib
import ctypes
import errno
import os
import platform
import secrets
import sys
from typing import NamedTuple

_MFD_CLOEXEC = 1
# For a libc from before glibc 2.27, as on CentOS 7, whose kernel has the call.
_SYSCALL_NUMBERS = {"x86_64": 319, "aarch64": 279, "riscv64": 279, "ppc64le": 360, "s390x": 350}
_libc = ctypes.CDLL(None, use_errno=True)


class Address(NamedTuple):
    pid: int
    fd: int
    name: str


def memfd_create(name: str) -> int:
    """Not `os.memfd_create`, which conda-forge's Pythons lack, since they are built against an old glibc."""
    if hasattr(_libc, "memfd_create"):
        fd = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    elif sys.platform == "linux" and platform.machine() in _SYSCALL_NUMBERS:
        number = _SYSCALL_NUMBERS[platform.machine()]
        fd = _libc.syscall(ctypes.c_long(number), name.encode(), ctypes.c_long(_MFD_CLOEXEC))
    else:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(fd)


def why_unavailable() -> str | None:
    """Try to make and fill such a file. Return why that fails here, to follow "because", or None."""
    try:
        with open(memfd_create("safeddp-probe"), "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, 1)
            os.preadv(file.fileno(), [bytearray(1)], 0)
    except (OSError, AttributeError) as error:
        return f"this system gives no anonymous shared memory (memfd_create): {error}"
    return None


def create(purpose: str) -> Address:
    """The address holds for as long as this process keeps its descriptor open."""
    name = f"safeddp-{purpose}-{secrets.token_hex(8)}"
    return Address(os.getpid(), memfd_create(name), name)


def reopen(pid: int, fd: int, name: str, flags: int = os.O_RDONLY) -> int | None:
    """Return a new descriptor, or None if the owner has gone or is on another node."""
    path = f"/proc/{pid}/fd/{fd}"
    with contextlib.suppress(OSError):
        if name in os.readlink(path):
            return os.open(path, flags)
    return None
