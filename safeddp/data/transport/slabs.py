"""Blocks of anonymous shared memory that carry batches from a worker, and go back to it to be filled again.

A memfd needs no /dev/shm and vanishes with its last user. Once mapped it needs no descriptor either. Reusing one saves
the kernel from clearing and mapping its pages again, which is most of what a large batch costs.
"""

import ctypes
import itertools
import mmap
import os
import weakref
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

import numpy as np

from safeddp.system import memfd

HEADER = 64  # its first byte is 1 while the receiver has the slab; the rest keeps the data aligned
MAX_LENT = 1024  # mappings that kept batches may hold in one process, of the 65,530 that Linux allows by default

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

_forks = 0
_lent: set[int] = set()
_loans = itertools.count()


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class _Mapping:
    """Not Python's mmap, which keeps a descriptor open."""

    def __init__(self, fd: int, size: int, flags: int, offset: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
        weakref.finalize(self, _libc.munmap, address, size).atexit = False  # tensors may outlive the exit handlers


def map_bytes(fd: int, size: int, *, private: bool = False, populate: bool = True, offset: int = 0) -> np.ndarray:
    """Return a file's bytes as an array, which stays mapped for as long as it or a view of it lives."""
    flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0)
    return np.asarray(_Mapping(fd, size, flags, offset))


class SlabRef(NamedTuple):
    """Tells the receiver which slab holds how many bytes. `handle` passes its descriptor, the first time only."""

    number: int
    capacity: int
    size: int
    handle: Any


class Slab:
    """The worker's side of one slab."""

    def __init__(self, number: int, capacity: int) -> None:
        self.number, self.capacity, self.last_used = number, capacity, 0
        self._fd = memfd.memfd_create("safeddp-batch")
        self._close = weakref.finalize(self, os.close, self._fd)
        os.ftruncate(self._fd, HEADER + capacity)
        os.posix_fallocate(self._fd, 0, HEADER + capacity)  # an error now, not SIGBUS at the first write
        self._memory = map_bytes(self._fd, HEADER + capacity)
        self._view: Any = lambda: None

    @property
    def free(self) -> bool:
        return not self._memory[0] and self._view() is None  # a collate function may keep what it made

    def lend(self, size: int) -> np.ndarray:
        view = self._memory[HEADER : HEADER + size]
        self._view = weakref.ref(view)
        return view

    def send(self, size: int) -> SlabRef:
        handle = DupFd(self._fd) if self._close.alive else None
        self._close()
        self._memory[0] = 1
        return SlabRef(self.number, self.capacity, size, handle)


class Pool:
    """A worker's slabs. One that has not come back after `patience` batches is left to whoever keeps it."""

    def __init__(self, patience: int) -> None:
        self._timeouts = patience
        self._slabs: list[Slab] = []
        self._numbers = itertools.count()
        self._batches = 0

    def next_batch(self) -> None:
        self._batches += 1
        self._slabs = [slab for slab in self._slabs if self._batches - slab.last_used <= self._timeouts]

    def numbers(self) -> list[int]:
        return [slab.number for slab in self._slabs]

    def take(self, size: int) -> tuple[Slab, np.ndarray]:
        free = [slab for slab in self._slabs if slab.free]
        fitting = [slab for slab in free if size <= slab.capacity <= 2 * size]
        if fitting:
            slab = min(fitting, key=lambda slab: (slab.capacity, -slab.last_used))
        else:
            # Batches of changing sizes would otherwise leave a slab of each size behind.
            stale = [slab for slab in free if slab.last_used < self._batches - self._timeouts // 2]
            if stale:
                self._slabs.remove(min(stale, key=lambda slab: slab.last_used))
            slab = Slab(next(self._numbers), size)
            self._slabs.append(slab)
        slab.last_used = self._batches
        return slab, slab.lend(size)


class SlabMappings:
    """The receiver's mappings of one worker's slabs."""

    def __init__(self) -> None:
        self._memory: dict[int, np.ndarray] = {}

    def keep_only(self, numbers: list[int]) -> None:
        self._memory = {number: self._memory[number] for number in numbers if number in self._memory}

    def receive(self, ref: SlabRef) -> np.ndarray:
        """Return the slab's bytes. It goes back to the worker once the returned array is gone."""
        if ref.handle is not None:
            fd = ref.handle.detach()
            try:
                self._memory[ref.number] = map_bytes(fd, HEADER + ref.capacity)
            finally:
                os.close(fd)
        memory = self._memory[ref.number]
        view = memory[HEADER : HEADER + ref.size]
        loan = next(_loans)
        _lent.add(loan)
        weakref.finalize(view, _give_back, memory, loan, _forks).atexit = False
        return view if len(_lent) <= MAX_LENT else view.copy()


def _give_back(memory: np.ndarray, loan: int, forks: int) -> None:
    _lent.discard(loan)
    if forks == _forks:  # otherwise a forked child may still be reading this batch
        memory[0] = 0
