"""One rank's record of its collectives, in memory that the other ranks of its node can read.

It has a fixed size and one writer, and stays readable after its rank has died.
"""

import mmap
import os
import struct
import time
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from safeddp.diagnostics.desync.detection import RankState
from safeddp.diagnostics.desync.local import mailbox
from safeddp.diagnostics.desync.reports import Call
from safeddp.system import memfd
from safeddp.system.memfd import MemFile
from safeddp.utils import timing
from safeddp.utils.logging import log

SLOTS = 64  # groups that can be watched at once
DEPTH = 1024  # collectives kept for each; NCCL lets a rank run about this far ahead
SITES = 4096  # distinct lines that call collectives
MAX_DIMS = 5

_SITE_BYTES = 384
_STACK_BYTES = 16384
_COUNT = struct.Struct("qq")  # the group's key, and how many collectives it has had
_BLOCKED = struct.Struct("qqd")  # the group's key, the collective, and when it was last seen waiting there
_WAIT = struct.Struct("qqd?")  # the unfinished collective's key and index, the seconds still, and whether it is paused
SIGNATURE = struct.Struct("qqqqq")  # key and index, then what must be equal on all ranks: kind, size and root
_DETAILS = struct.Struct(f"qq{MAX_DIMS}q")  # site, and the shape to show
IDENTITY = struct.Struct("qq")  # the signature's start, which says which collective it is
RECORD = SIGNATURE.size + _DETAILS.size

FINISHED, _REPORTED, _BLOCKED_AT, _WAIT_AT, _COUNTS = 0, 8, 16, 40, 72
_STACK = _COUNTS + SLOTS * _COUNT.size
_TEXTS = _STACK + _STACK_BYTES
_RINGS = _TEXTS + SITES * _SITE_BYTES
_MAILBOX = _RINGS + SLOTS * DEPTH * RECORD
_SIZE = _MAILBOX + mailbox.SIZE


class Site(NamedTuple):
    """What a collective has in common with every other from the same line."""

    kind: int
    number: int


def encode(site: Site, size: int, root: int, shape: tuple[int, ...]) -> bytes:
    """Return a record, less the identity that it begins with."""
    shape = (size,) if len(shape) > MAX_DIMS else shape
    signature = SIGNATURE.pack(0, 0, site.kind, size, root)[IDENTITY.size :]
    return signature + _DETAILS.pack(site.number, len(shape), *shape, *[0] * (MAX_DIMS - len(shape)))


def _search_order(key: int) -> Iterator[int]:
    return ((key + step) % SLOTS for step in range(SLOTS))


class Journal:
    def __init__(self, file: MemFile) -> None:
        self._memory = mmap.mmap(file.fd, _SIZE)
        self.mailbox = mailbox.Mailbox(self._memory, _MAILBOX)
        self._sites = 0
        self._live: dict[int, int] = {}  # by key, the slots of the writer's groups

    @staticmethod
    def create_file() -> MemFile:
        if reason := memfd.why_unavailable():
            log.debug("the journal is in a temporary file, because %s", reason)
            return MemFile.on_disk(_SIZE)
        file = MemFile.create("journal")
        os.ftruncate(file.fd, _SIZE)
        return file

    def _write_text(self, offset: int, size: int, text: str) -> None:
        self._memory[offset : offset + size] = text.encode(errors="replace")[:size].ljust(size, b"\0")

    def _read_text(self, offset: int, size: int) -> str:
        return self._memory[offset : offset + size].rstrip(b"\0").decode(errors="replace")

    def add_site(self, operation: str, dtype: str, through: str, line: str) -> Site:
        kind = zlib.crc32(f"{operation} {dtype}".encode())
        if self._sites == SITES:
            return Site(kind, -1)
        self._write_text(_TEXTS + self._sites * _SITE_BYTES, _SITE_BYTES, "\n".join((operation, dtype, through, line)))
        self._sites += 1
        return Site(kind, self._sites - 1)

    def open_slot(self, key: int) -> bool:
        """Make room for a group's records. Return False if all slots are taken."""
        free = (slot for slot in _search_order(key) if slot not in self._live.values())
        if (slot := next(free, None)) is None:
            return False
        self._live[key] = slot
        self._memory[self._count_field(slot)] = _COUNT.pack(key, 0)
        return True

    def close_slot(self, key: int) -> None:
        """The records stay readable until another group takes the slot."""
        del self._live[key]

    def _slot(self, key: int) -> int | None:
        # Each rank chooses its own, since it knows only the groups that it belongs to.
        slots = (slot for slot in _search_order(key) if _COUNT.unpack(self._memory[self._count_field(slot)])[0] == key)
        return next(slots, None)

    def ring(self, key: int) -> tuple[mmap.mmap, int] | None:
        """Return the memory, and where a group's records begin in it, for the code that runs at every collective."""
        slot = self._slot(key)
        return None if slot is None else (self._memory, _RINGS + slot * DEPTH * RECORD)

    def _record(self, key: int, index: int) -> bytes:
        """Return the bytes where that collective's record would be."""
        ring = self.ring(key)
        if ring is None:
            return bytes(RECORD)
        start = ring[1] + index % DEPTH * RECORD
        return self._memory[start : start + RECORD]

    def contradicts(self, key: int, index: int, signature: bytes) -> bool:
        """Tell whether this rank has recorded that collective as another, or has left without it."""
        own = self._record(key, index)[: SIGNATURE.size]
        if own == signature:
            return False
        return own[: IDENTITY.size] == signature[: IDENTITY.size] or self.left_before(key, index)

    def read(self, key: int, index: int) -> Call | None:
        record = self._record(key, index)
        *identity, _, size, root = SIGNATURE.unpack_from(record)
        if identity != [key, index]:
            return None
        site, dims, *shape = _DETAILS.unpack_from(record, SIGNATURE.size)
        text = self._read_text(_TEXTS + site * _SITE_BYTES, _SITE_BYTES) if site >= 0 else "a collective\n\n\n"
        operation, dtype, through, line = text.split("\n", 3)
        return Call(operation, dtype, line, through, tuple(shape[:dims]), root, size)

    def digests(self, key: int, start: int, stop: int) -> bytes:
        """Return four bytes for each collective, which are equal on ranks that agree, and zero where it is unknown."""
        memory, ring = self.ring(key) or (bytes(DEPTH * RECORD), 0)
        signatures = (
            memory[(at := ring + index % DEPTH * RECORD) : at + SIGNATURE.size] for index in range(start, stop)
        )
        return b"".join(
            (zlib.crc32(each) | 1 if each.startswith(IDENTITY.pack(key, index)) else 0).to_bytes(4, "big")
            for index, each in enumerate(signatures, start)
        )

    def _count_field(self, slot: int) -> slice:
        return slice(_COUNTS + slot * _COUNT.size, _COUNTS + (slot + 1) * _COUNT.size)

    def count_field(self, key: int) -> slice:
        """Return where an own group's key and count go. Assign to it: a reader could see pack_into clear it first."""
        return self._count_field(self._live[key])

    def count(self, key: int) -> int | None:
        """Return how many collectives this rank has begun in a group, or None if it does not record that group."""
        if (slot := self._slot(key)) is None:
            return None
        found, count = _COUNT.unpack(self._memory[self._count_field(slot)])
        return int(count) if found == key else None

    def left_before(self, key: int, index: int) -> bool:
        count = self.count(key) if self.finished else None
        return count is not None and count <= index

    @property
    def finished(self) -> bool:
        return bool(self._memory[FINISHED])

    def finish(self) -> None:
        self._memory[FINISHED] = 1

    def claim_report(self) -> bool:
        """Return True to the first rank that asks. All ask the same journal."""
        first, self._memory[_REPORTED] = not self._memory[_REPORTED], 1
        return first

    def set_blocked(self, key: int, index: int) -> None:
        """The rank's monitor calls this at each tick, so it is its heartbeat too. The key 0 means not blocked."""
        self._memory[_BLOCKED_AT : _BLOCKED_AT + _BLOCKED.size] = _BLOCKED.pack(key, index, time.monotonic())

    def set_wait(self, key: int, index: int, still: float, is_paused: bool) -> None:
        self._memory[_WAIT_AT : _WAIT_AT + _WAIT.size] = _WAIT.pack(key, index, still, is_paused)

    @property
    def is_silent(self) -> bool:
        """Whether the rank's monitor stands still, as when the process is stopped."""
        return time.monotonic() - _BLOCKED.unpack_from(self._memory, _BLOCKED_AT)[2] > 2 * timing.STACK_LEAD

    def state(self) -> RankState:
        key, index, when = _BLOCKED.unpack_from(self._memory, _BLOCKED_AT)
        blocked = (key, index) if key and time.monotonic() - when < 2 * timing.TICK else None
        key, index, still, is_paused = _WAIT.unpack_from(self._memory, _WAIT_AT)
        unfinished = (key, index) if key and not self.is_silent else None
        return RankState(int(when / timing.TICK), blocked, unfinished, self.finished, is_paused, still)

    def set_stack(self, text: str) -> None:
        self._write_text(_STACK, _STACK_BYTES, text[-_STACK_BYTES // 2 :])

    def stack(self) -> str:
        return self._read_text(_STACK, _STACK_BYTES)
