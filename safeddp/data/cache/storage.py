"""Where a shared cache keeps its items: each rank writes one segment, and all of its node's processes read them all."""

import itertools
import mmap
import os
import pickle
import struct
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from safeddp.data.transport.serialize import Packed, pack, unpack
from safeddp.data.transport.slabs import MAX_LENT, map_bytes
from safeddp.errors import SafeDDPError
from safeddp.system import memfd

# From this size up a block is mapped copy-on-write, so that a crop reads only its own pages. Smaller ones are copied.
LARGE = 1024 * 1024
_PROGRESS = struct.Struct("qq?")

_mapped: set[int] = set()
_numbers = itertools.count()


class FillProgress(NamedTuple):
    """How far a segment's rank has got."""

    items: int = 0
    size: int = 0
    failed: bool = False


class Segment:
    def __init__(self, fd: int, name: str) -> None:
        self._fd, self._name, self._end = fd, name, _PROGRESS.size
        weakref.finalize(self, os.close, fd).atexit = False

    @classmethod
    def create(cls) -> "Segment":
        segment = cls(*memfd.create("cache")[1:])
        segment.set_progress(FillProgress())
        return segment

    @classmethod
    def find(cls, address: memfd.Address) -> "Segment | None":
        fd = memfd.reopen(*address)
        return None if fd is None else cls(fd, address.name)

    @property
    def address(self) -> memfd.Address:
        return memfd.Address(os.getpid(), self._fd, self._name)

    def __reduce__(self) -> Any:
        return _reopen, (self.address,)

    def __deepcopy__(self, memo: Any) -> "Segment":
        return self

    def progress(self) -> FillProgress:
        return FillProgress(*_PROGRESS.unpack(os.pread(self._fd, _PROGRESS.size, 0)))

    def set_progress(self, progress: FillProgress) -> None:
        os.pwrite(self._fd, _PROGRESS.pack(*progress), 0)

    def _append(self, data: Any, alignment: int) -> tuple[int, int]:
        view = memoryview(data).cast("B")
        start, done = self._end + -self._end % alignment, 0
        while done < len(view):
            done += os.pwrite(self._fd, view[done:], start + done)
        self._end = start + done
        return start, done

    def put(self, item: Any, aliases: Mapping[int, int]) -> tuple[int, int, int]:
        """Return where the item's description is, its length, and how many bytes the segment now holds."""
        packed, blocks = pack(item, aliases)
        ranges = [
            self._append(each.view() if each.size else b"", mmap.PAGESIZE if each.size >= LARGE else 1)
            for each in blocks
        ]
        return *self._append(pickle.dumps((*packed, ranges)), 1), self._end

    def _block(self, start: int, size: int) -> np.ndarray:
        if size >= LARGE and len(_mapped) < MAX_LENT:
            block, number = map_bytes(self._fd, size, private=True, offset=start), next(_numbers)
            _mapped.add(number)
            weakref.finalize(block.base, _mapped.discard, number).atexit = False
            return block
        return self._read(start, size)

    def _read(self, start: int, size: int) -> np.ndarray:
        block, done = np.empty(size, np.uint8), 0
        while done < size:
            done += os.preadv(self._fd, [block[done:].data], start + done)
        return block

    def get(self, start: int, length: int, aliases: Sequence[int]) -> Any:
        """Return the item as the caller's own: nothing done to it reaches the segment."""
        data, layouts, ranges = pickle.loads(self._read(start, length).data)
        return unpack(Packed(data, layouts), [self._block(*each) for each in ranges], aliases)


def _reopen(address: memfd.Address) -> Segment:
    segment = Segment.find(address)
    if segment is None:
        raise SafeDDPError(
            "This SharedCacheDataset was pickled by a process that no longer has it, or is on another node. Its cache "
            "lives only in that node's memory, so build the dataset again."
        )
    return segment


class Items:
    """The cache as a list."""

    def __init__(self, segments: list[Segment], places: np.ndarray, aliases: list[int]) -> None:
        """`places` holds each item's segment, start and length."""
        self._segments, self._places, self._aliases = segments, places, aliases

    def __len__(self) -> int:
        return len(self._places)

    @property
    def nbytes(self) -> int:
        return sum(segment.progress().size for segment in self._segments)

    def __setitem__(self, index: int, item: Any) -> None:
        """CacheDataset takes an item that is None for missing, so it computes that again and stores it here."""

    def __getitem__(self, index: int) -> Any:
        segment, start, length = self._places[index].tolist()
        return self._segments[segment].get(start, length, self._aliases)
