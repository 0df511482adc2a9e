"""Shared memory through memfds: anonymous files that need no /dev/shm, and vanish with their last user."""

import contextlib
import ctypes
import errno
import mmap
import os
import platform
import secrets
import sys
import tempfile
import weakref
from typing import NamedTuple

import numpy as np

from safeddp.utils.logging import log

_MFD_CLOEXEC, _MAP_FIXED, _MADV_COLLAPSE = 1, 0x10, 25
_HUGE_PAGE = 2 << 20
# For a libc from before glibc 2.27, as on CentOS 7, whose kernel has the call.
_SYSCALL_NUMBERS = {"x86_64": 319, "aarch64": 279, "riscv64": 279, "ppc64le": 360, "s390x": 350}
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Address(NamedTuple):
    """Where a process's own workers can open a memfd, for as long as its owner keeps it open."""

    pid: int
    fd: int
    name: str


def memfd_create(name: str) -> int:
    """Not `os.memfd_create`, which Pythons that are built against an old glibc lack, as conda-forge's are.

    https://github.com/python/cpython/issues/153400
    """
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


def _mmap(*args: int) -> int:
    address: int = _libc.mmap(*args)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


class _Mapping:
    """Not Python's mmap, which keeps a descriptor open: https://github.com/python/cpython/issues/78502"""

    def __init__(self, fd: int, size: int, flags: int, offset: int, is_aligned: bool) -> None:
        # A huge page is mapped as one only at an address that is aligned as its place in the file is.
        spare, access = _HUGE_PAGE * (is_aligned and size >= _HUGE_PAGE), mmap.PROT_READ | mmap.PROT_WRITE
        address = _mmap(0, size + spare, 0 if spare else access, flags, fd, offset)
        weakref.finalize(self, _libc.munmap, address, size + spare).atexit = False  # tensors may outlive exit handlers
        if spare:
            address = _mmap(address + (offset - address) % spare, size, access, flags | _MAP_FIXED, fd, offset)
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}


class MemFile:
    """One memfd, or another file to map. Its descriptor is closed by `close()`, or when this object goes."""

    def __init__(self, fd: int, name: str = "") -> None:
        self.fd, self.name, self.size = fd, name, 0  # the size counts only what this process has appended
        self.close = weakref.finalize(self, os.close, fd)
        self.close.atexit = False

    @classmethod
    def create(cls, purpose: str) -> "MemFile":
        name = f"safeddp-{purpose}-{secrets.token_hex(8)}"
        return cls(memfd_create(name), name)

    @classmethod
    def on_disk(cls, size: int) -> "MemFile":
        """For a system with no memfds: an unlinked temporary file, written whole so that a full disk shows now."""
        with tempfile.TemporaryFile(prefix="safeddp-") as unlinked:
            file = cls(os.dup(unlinked.fileno()))
        file.append(bytes(size))
        return file

    @property
    def address(self) -> Address:
        return Address(os.getpid(), self.fd, self.name)

    def append(self, data: bytes | memoryview, alignment: int = 1) -> int:
        """Write `data` at the next multiple of `alignment`, and return that offset."""
        view = memoryview(data).cast("B")
        start, done = self.size + -self.size % alignment, 0
        while done < len(view):
            done += os.pwrite(self.fd, view[done:], start + done)
        self.size = start + done
        return start

    def read(self, start: int, size: int) -> np.ndarray:
        return self.read_into(np.empty(size, np.uint8), start)

    def read_into(self, target: np.ndarray, start: int) -> np.ndarray:
        done = 0
        while done < len(target):
            if not (count := os.preadv(self.fd, [target[done:].data], start + done)):
                raise EOFError("it ends early")
            done += count
        return target

    def map(self, size: int, *, private: bool = False, populate: bool = True, offset: int = 0) -> np.ndarray:
        """Return bytes as an array, which stays mapped while it or a view lives. `private` is copy-on-write."""
        flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0)
        return np.asarray(_Mapping(self.fd, size, flags, offset, is_aligned=not flags & mmap.MAP_POPULATE))

    def use_huge_pages(self, start: int, end: int) -> None:
        """Move written bytes to huge pages, where a crop costs few page faults. Linux 6.1 can, if it has some free."""
        first, last = start + -start % _HUGE_PAGE, end - end % _HUGE_PAGE
        if last > first:
            memory = self.map(last - first, populate=False, offset=first)
            if _libc.madvise(memory.ctypes.data, len(memory), _MADV_COLLAPSE):
                log.debug("part of %s stays in small pages: %s", self.name, os.strerror(ctypes.get_errno()))


def reopen(address: Address) -> MemFile | None:
    """Open another process's memfd. Return None if its owner has gone, or cannot be seen through /proc."""
    pid, fd, name = address
    path = f"/proc/{pid}/fd/{fd}"
    with contextlib.suppress(OSError):
        if name in os.readlink(path):
            return MemFile(os.open(path, os.O_RDONLY), name)
    return None


def why_unavailable() -> str | None:
    """Try to make and fill a memfd. Return why that fails here, to follow "because", or None."""
    try:
        with contextlib.closing(MemFile.create("probe")) as file:
            os.posix_fallocate(file.fd, 0, 1)
            file.read(0, 1)
    except (OSError, AttributeError) as error:
        return f"this system gives no anonymous shared memory (memfd_create): {error}"
    return None
