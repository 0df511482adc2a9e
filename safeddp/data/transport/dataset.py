"""Sending the dataset to spawned DataLoader workers through one memfd.

torch would spend a descriptor and /dev/shm on each of its cached tensors.
"""

import ctypes
import mmap
import operator
import os
import time
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from safeddp.data.transport.serialize import Block, Packed, StoragePart, pack, unpack
from safeddp.system.memfd import MemFile
from safeddp.utils import timing

ALIGNMENT = 64
# A worker that writes to a page stops seeing updates to it, so up to this many blocks get pages of their own.
MAX_PAGE_ALIGNED = 4096

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


class DatasetTransfer:
    """Unpickles as its contents. Their memory is written once for all workers, and shared copy-on-write."""

    def __init__(self, *contents: Any) -> None:
        self._contents = contents
        self.file = MemFile.create("dataset")
        self._written: dict[tuple[int, int], tuple[int, Block]] = {}  # the block too, so its address is not reused

    def _store(self, block: Block, alignment: int) -> tuple[int, int]:
        key = block.address, block.size
        if key not in self._written:
            self._written[key] = self.file.append(block.view(), alignment), block
        return self._written[key][0], block.size

    def __reduce__(self) -> Any:
        # Packed again for each worker, since a lock or queue in the dataset registers with the process being started.
        packed, blocks = pack(self._contents, in_place=True)
        alignment = mmap.PAGESIZE if len(blocks) <= MAX_PAGE_ALIGNED else ALIGNMENT
        ranges = [self._store(block, alignment) for block in blocks]
        os.ftruncate(self.file.fd, self.file.size + 1)  # never empty, which cannot be mapped
        return _unpack, (packed, ranges, DupFd(self.file.fd), self.file.size + 1)

    def updates(self) -> "TensorUpdates | None":
        """Return what keeps the workers' tensors current. Arrays stay copies, as they are in torch."""
        parts = [
            (block.owner, start, block.size)
            for start, block in self._written.values()
            if block.size and isinstance(block.owner, StoragePart)
        ]
        return TensorUpdates(self.file.map(self.file.size, populate=False), parts) if parts else None


class TensorUpdates:
    """Passes in-place changes of the dataset's tensors on to the workers. torch does so by sharing each tensor."""

    def __init__(self, memory: np.ndarray, parts: list[tuple[StoragePart, int, int]]) -> None:
        self._memory, self._parts = memory, parts
        self._counted = [each for each in parts if not each[0].tensor.is_inference()]  # the others have no version
        self._versions = self._current_versions()
        self._next_check = 0.0

    def _current_versions(self) -> list[int]:
        return [part.tensor._version for part, _, _ in self._counted]

    def _send(self, part: StoragePart, start: int, size: int) -> None:
        storage = part.tensor.untyped_storage()  # asked anew, since sharing or resizing it moves its memory
        if part.start + size <= storage.nbytes():
            target, source = self._memory.ctypes.data + start, storage.data_ptr() + part.start
            if _memcmp(target, source, size):
                ctypes.memmove(target, source, size)

    def before_pass(self) -> None:
        """Compare the bytes, which also finds changes that torch does not count: through numpy or `.data`."""
        for each in self._parts:
            self._send(*each)

    def before_batch(self) -> None:
        now = time.monotonic()
        if now >= self._next_check:
            before, self._versions = self._versions, self._current_versions()
            self._next_check = now + len(before) * timing.UPDATE_INTERVAL_PER_TENSOR
            if before != self._versions:
                for each, old, new in zip(self._counted, before, self._versions, strict=True):
                    if old != new:
                        self._send(*each)


class TransferPart:
    """Unpickles as one of the contents. They travel together, since collate_fn may be a method of the dataset."""

    def __init__(self, transfer: DatasetTransfer, index: int) -> None:
        self._place = transfer, index

    def __reduce__(self) -> Any:
        return operator.getitem, self._place


def _unpack(packed: Packed, ranges: list[tuple[int, int]], handle: Any, size: int) -> object:
    memory = MemFile(handle.detach()).map(size, private=True)
    return unpack(packed, [memory[start : start + length] for start, length in ranges])
