"""A rank's notes for rank 0, as lines in a ring of shared memory. It has one writer and one reader."""

import mmap
import struct

_WRITTEN = struct.Struct("q")  # bytes, since the start
SIZE = 1 << 20
_RING = SIZE - _WRITTEN.size


class Mailbox:
    def __init__(self, memory: mmap.mmap, offset: int) -> None:
        self._memory, self._counter, self._start = memory, offset, offset + _WRITTEN.size
        self._read = 0

    def _written(self) -> int:
        return int(_WRITTEN.unpack_from(self._memory, self._counter)[0])

    def _spans(self, position: int, size: int) -> tuple[slice, slice]:
        at = position % _RING
        first = min(size, _RING - at)
        return slice(self._start + at, self._start + at + first), slice(self._start, self._start + size - first)

    def put(self, note: str) -> None:
        data, written = f"{note}\n".encode(), self._written()
        first, second = self._spans(written, len(data))
        split = first.stop - first.start
        self._memory[first], self._memory[second] = data[:split], data[split:]
        self._memory[self._counter : self._start] = _WRITTEN.pack(written + len(data))

    def take(self) -> list[str]:
        """Return the new notes. A writer never waits, so a reader that is half the ring behind loses the oldest."""
        written = self._written()
        if written == self._read:
            return []
        start = max(self._read, written - _RING // 2)
        data = b"".join(self._memory[span] for span in self._spans(start, written - start))
        is_cut, self._read = start > self._read, written
        return data.decode().splitlines()[is_cut:]
