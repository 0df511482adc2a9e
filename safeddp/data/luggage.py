"""A dataset's way to workers that are spawned. torch would spend a descriptor and /dev/shm on each cached tensor."""

import operator
import os
import weakref
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from safeddp.data.packing import Block, Packed, pack, unpack
from safeddp.data.slabs import map_bytes

ALIGNMENT = 64


class Luggage:
    """Unpickles as its contents. Their memory is written once for all workers, and shared copy-on-write."""

    def __init__(self, *contents: Any) -> None:
        self._contents = contents
        self._fd = os.memfd_create("safeddp-dataset")
        self.close = weakref.finalize(self, os.close, self._fd)
        self._written: dict[tuple[int, int], tuple[int, Block]] = {}  # the block too, so its address is not reused
        self._size = 0

    def _store(self, block: Block) -> tuple[int, int]:
        key = block.address, block.size
        if key not in self._written:
            self._written[key] = self._size, block
            done = 0
            while done < block.size:
                done += os.pwrite(self._fd, block.view()[done:], self._size + done)
            self._size += block.size + -block.size % ALIGNMENT
        return self._written[key][0], block.size

    def __reduce__(self) -> Any:
        # Packed again for each worker, since a lock or queue in the dataset registers with the process being started.
        packed, blocks = pack(self._contents)
        ranges = [self._store(block) for block in blocks]
        os.ftruncate(self._fd, self._size + 1)  # never empty, which cannot be mapped
        return _unpack, (packed, ranges, DupFd(self._fd), self._size + 1)


class Item:
    """Unpickles as one of the contents. They travel together, since collate_fn may be a method of the dataset."""

    def __init__(self, luggage: Luggage, index: int) -> None:
        self._place = luggage, index

    def __reduce__(self) -> Any:
        return operator.getitem, self._place


def _unpack(packed: Packed, ranges: list[tuple[int, int]], handle: Any, size: int) -> Any:
    fd = handle.detach()
    try:
        memory: np.ndarray = map_bytes(fd, size, private=True)
    finally:
        os.close(fd)
    return unpack(packed, [memory[start : start + length] for start, length in ranges])
