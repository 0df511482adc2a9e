"""Slabs: memfds that carry batches from a DataLoader worker, and go back to it to be filled again.

Once mapped, a slab needs no descriptor. Reusing one saves the kernel from clearing and mapping its pages again, which
is most of what a large batch costs.
"""

import itertools
import os
import weakref
from collections.abc import Callable
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

import numpy as np

from safeddp.system.memfd import MemFile

HEADER = 64  # its first byte is 1 while the receiver has the slab; the rest keeps the data aligned
MAX_LENT = 1024  # mappings that kept batches may hold in one process, of the 65,530 that Linux allows by default

_forks = 0
_lent: set[int] = set()
_loans = itertools.count()


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class SlabRef(NamedTuple):
    """Tells the receiver which slab holds how many bytes. `handle` passes its descriptor, the first time only."""

    number: int
    capacity: int
    size: int
    handle: Any  # from multiprocessing's DupFd


class Slab:
    """The worker's side of one slab."""

    def __init__(self, number: int, capacity: int) -> None:
        self.number, self.capacity, self.last_used = number, capacity, 0
        self._file = MemFile.create("batch")
        os.posix_fallocate(self._file.fd, 0, HEADER + capacity)  # an error now, not SIGBUS at the first write
        self._memory = self._file.map(HEADER + capacity)
        self._view: Callable[[], np.ndarray | None] = lambda: None

    @property
    def free(self) -> bool:
        return not self._memory[0] and self._view() is None  # a collate function may keep what it made

    def lend(self, size: int) -> np.ndarray:
        view = self._memory[HEADER : HEADER + size]
        self._view = weakref.ref(view)
        return view

    def send(self, size: int) -> SlabRef:
        handle = DupFd(self._file.fd) if self._file.close.alive else None
        self._file.close()
        self._memory[0] = 1
        return SlabRef(self.number, self.capacity, size, handle)


class Pool:
    """A worker's slabs. One that was last used more than `max_age` batches ago is left to whoever keeps it."""

    def __init__(self, max_age: int) -> None:
        self._max_age = max_age
        self._slabs: list[Slab] = []
        self._numbers = itertools.count()
        self._batches = 0

    def next_batch(self) -> None:
        self._batches += 1
        self._slabs = [slab for slab in self._slabs if self._batches - slab.last_used <= self._max_age]

    def numbers(self) -> list[int]:
        return [slab.number for slab in self._slabs]

    def take(self, size: int) -> tuple[Slab, np.ndarray]:
        free = [slab for slab in self._slabs if slab.free]
        fitting = [slab for slab in free if size <= slab.capacity <= 2 * size]
        if fitting:
            slab = min(fitting, key=lambda slab: (slab.capacity, -slab.last_used))
        else:
            # Batches of changing sizes would otherwise leave a slab of each size behind.
            stale = [slab for slab in free if slab.last_used < self._batches - self._max_age // 2]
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
            self._memory[ref.number] = MemFile(ref.handle.detach()).map(HEADER + ref.capacity)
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
