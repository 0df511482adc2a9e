"""Where a shared cache keeps its items: each rank appends to one memfd, and its node's processes read them all."""

import mmap
import os
import pickle
import struct
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from safeddp.data.transport.serialize import Packed, pack, unpack
from safeddp.data.transport.slabs import MAX_LENT
from safeddp.errors import SafeDDPError
from safeddp.system import memfd
from safeddp.system.memfd import MemFile

# From this size up a block is mapped copy-on-write, so that a crop reads only its own pages. Smaller ones are copied.
LARGE = 1024 * 1024
_PROGRESS = struct.Struct("qq")  # the items and the bytes that a segment holds so far

_mapped: "weakref.WeakSet[object]" = weakref.WeakSet()


def block_of(file: MemFile, start: int, size: int) -> np.ndarray:
    if size >= LARGE and len(_mapped) < MAX_LENT:
        block = file.map(size, private=True, offset=start)
        _mapped.add(block.base)
        return block
    return file.read(start, size)


def with_own_pixdim(item: Any) -> Any:
    """Copy `pixdim`, so that a `*_meta_dict` and its MetaTensor do not share it. MONAI 1.6 sets it in place."""
    for case in item if type(item) is list else [item]:
        for key, value in case.items() if type(case) is dict else ():
            if type(value) is dict and type(value.get("pixdim")) is np.ndarray:
                case[key] = {**value, "pixdim": value["pixdim"].copy()}
    return item


class Sample(NamedTuple):
    """A cached item, with the counts of its voxels. `fetch` hears of each part of a volume before it is read."""

    item: Any
    counts: np.ndarray | None
    fetch: Callable[[Any], None]
    unread: tuple[Any, ...] = ()  # the keys of the volumes that have only what was fetched
    again: Callable[[], Any] | None = None


class Segment:
    """One rank's part of the cache. It starts with that rank's progress."""

    def __init__(self, file: MemFile) -> None:
        self.file = file

    @classmethod
    def create(cls) -> "Segment":
        segment = cls(MemFile.create("cache"))
        segment.file.append(_PROGRESS.pack(0, 0))
        return segment

    def __reduce__(self) -> tuple[object, ...]:
        return _reopen, (self.file.address,)

    def __deepcopy__(self, memo: object) -> "Segment":
        return self

    def progress(self) -> tuple[int, int]:
        return _PROGRESS.unpack(os.pread(self.file.fd, _PROGRESS.size, 0))

    def put(self, item: object, aliases: Mapping[int, int]) -> tuple[int, int]:
        """Store an item, and return the offset and length to `get` it by."""
        packed, blocks = pack(item, aliases)
        ranges = [
            (self.file.append(each.view(), mmap.PAGESIZE if each.size >= LARGE else 1), each.size) for each in blocks
        ]
        for start, size in ranges:
            self.file.use_huge_pages(start, start + size)
        description = pickle.dumps((*packed, ranges))
        start = self.file.append(description)
        os.pwrite(self.file.fd, _PROGRESS.pack(self.progress()[0] + 1, self.file.size), 0)
        return start, len(description)

    def get(self, start: int, length: int, aliases: Sequence[int]) -> Any:
        """Return the item as the caller's own: nothing done to it reaches the segment."""
        data, layouts, ranges = pickle.loads(self.file.read(start, length).data)
        return unpack(Packed(data, layouts), [block_of(self.file, *each) for each in ranges], aliases)


def _reopen(address: memfd.Address) -> Segment:
    file = memfd.reopen(address)
    if file is None:
        raise SafeDDPError(
            "This SharedCacheDataset was pickled by a process that no longer has it, or is on another node. Its cache "
            "lives only in that node's memory, so build the dataset again."
        )
    return Segment(file)


class Items:
    """The cache as a list."""

    def __init__(self, segments: list[Segment], places: np.ndarray, aliases: list[int], kinds: object) -> None:
        """`places` holds each item's segment, start and length. Each is stored with its counts of those `kinds`."""
        self.kinds = kinds
        self._segments, self._places, self._aliases = segments, places, aliases

    def __len__(self) -> int:
        return len(self._places)

    @property
    def nbytes(self) -> int:
        return sum(segment.progress()[1] for segment in self._segments)

    def __getitem__(self, index: int) -> object:
        return self.sample(index).item

    def sample(self, index: int, cut_keys: object = None) -> Sample:
        segment, start, length = self._places[index].tolist()
        item, counts = self._segments[segment].get(start, length, self._aliases)
        return Sample(with_own_pixdim(item), counts, lambda array: None, again=lambda: self[index])
