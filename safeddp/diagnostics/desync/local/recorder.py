"""Recording each collective of this rank in its journal, and comparing it with the other ranks' as it begins.

The later of two ranks to arrive sees the earlier one's record. It stops before its own call starts, so a mismatch can
neither give garbage nor abort the process, as gloo does: https://github.com/pytorch/gloo/pull/456
"""

import itertools
import mmap
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from safeddp.compat.torch_names import nccl_backend
from safeddp.diagnostics.desync import reports
from safeddp.diagnostics.desync.local import flight_recorder
from safeddp.diagnostics.desync.local.journal import (
    DEPTH,
    FINISHED,
    IDENTITY,
    RECORD,
    SIGNATURE,
    SITES,
    Journal,
    Site,
    encode,
)
from safeddp.diagnostics.desync.reports import Call
from safeddp.distributed import collectives
from safeddp.errors import DesyncError
from safeddp.patching.dynamo import runs_eagerly
from safeddp.utils import timing
from safeddp.utils.messages import (
    Line,
    describe_line,
    describe_stack,
    handler_within,
    is_handler_file,
    is_library,
    line_of,
)
from safeddp.utils.stacks import Frame, innermost_frame

# The operation, the dtype, how many elements must be the same on all ranks, the root, and the shape to show.
Collective = tuple[str, object, int, int, tuple[int, ...]]
_pack, _COMPARED, _thread_id = IDENTITY.pack, SIGNATURE.size, threading.get_ident


def bare(operation: str) -> Collective:
    return operation, None, 0, -1, ()


def _handling(error: BaseException) -> str:
    """A collective in `except` or `finally` may block, and then the exception is never shown."""
    if isinstance(error, (StopIteration, GeneratorExit)) or (isinstance(error, SystemExit) and not error.code):
        return ""
    frames = traceback.walk_tb(error.__traceback__)
    origin = describe_stack([Line(each.f_code.co_filename, line, each.f_code.co_name) for each, line in frames])
    text = traceback.format_exception_only(error)[0].partition("\n")[0]
    return f"    {reports.HANDLING} {text:.120}, from {origin.partition('    ')[0]}"


class Recorder:
    """What the histories of one rank share."""

    def __init__(self, rank: int, journals: Mapping[int, Journal], end_job: Callable[[DesyncError], None]) -> None:
        """`journals` are those of this node's ranks, its own among them."""
        self.rank, self.journals, self.end_job = rank, journals, end_job
        self.journal = journals[rank]
        self.main_thread = threading.get_ident()
        self.latest: History | None = None  # where the last collective began, if the main thread began it
        self.stopped_at: FrameType | None = None  # where the error that is ending this rank was raised
        self.stillness: Any = None  # a Stillness, unless that protection is off
        self._backward: tuple[int, Frame | None] = -1, None
        self._sites: dict[tuple[str, ...], Site] = {}
        self._records: dict[object, bytes] = {}
        self._codes: list[object] = []
        self._libraries: dict[str, tuple[bool, bool]] = {}  # by file: whether it is a library's, and a handler's

    def whereabouts(self, frame: Frame | None) -> str:
        loader = self.stillness.describe_wait() if self.stillness else ""
        return f"  at {line_of(frame) or 'no line of the script'}\n{reports.stack_of(frame)}{loader}" if frame else ""

    def describe(self, what: Collective, frame: Frame | None, own_thread: bool = True, is_new: bool = True) -> bytes:
        """Return the record of a collective that `frame` leads to. A loop repeats the same few, so they are kept."""
        libraries, through, innermost, has_handler = self._libraries, None, frame, False
        while frame is not None:
            code = frame.f_code
            kind = libraries.get(code.co_filename)
            if kind is None:
                kind = libraries[code.co_filename] = is_library(frame), is_handler_file(code.co_filename)
            if not kind[0]:
                error = sys.exc_info()[1]
                remark = collectives.purpose if error is None or not is_new else _handling(error) or collectives.purpose
                handler = handler_within(frame, innermost or frame) if has_handler else ""
                key = id(code), frame.f_lasti, id(through), remark, handler, what
                found = self._records.get(key)
                return found or self._encode(key, frame, through.co_name if through else "", remark, handler)
            through, frame, has_handler = code, frame.f_back, has_handler or kind[1]
        if own_thread:  # one with no code of the user's, such as autograd's on a GPU
            if (backward := torch._C._current_graph_task_id()) < 0 or backward != self._backward[0]:
                self._backward = backward, innermost_frame(self.main_thread)  # which stays there until it ends
            return self.describe(what, self._backward[1], False, False)
        return self._records.get((what,)) or self._encode((what,), None, "")

    def describe_past(self, what: Collective) -> bytes:
        """Return the record of a collective that C++ began, at a line that the script has left since."""
        key, through = ("past", what), "backward" if what[0] == "all_reduce" else ""
        return self._records.get(key) or self._encode(key, None, through, "inside torch, as in DDP")

    def _encode(
        self, key: tuple[Any, ...], frame: Frame | None, through: str, remark: str = "", handler: str = ""
    ) -> bytes:
        operation, dtype, size, root, shape = key[-1]
        line = describe_line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name + handler) if frame else ""
        texts = operation, str(dtype or "").removeprefix("torch."), through, line + remark
        site = self._sites.get(texts) or self.journal.add_site(*texts)
        if site.number >= 0:
            self._sites[texts] = site
        if len(self._records) > SITES:  # sizes that never repeat, as those of pickled objects
            self._records.clear()
            self._codes.clear()
        self._codes.append(frame and frame.f_code)  # kept alive, so that its id is not reused
        record = self._records[key] = encode(site, size, root, shape)
        return record


class History:
    """One group's sequence of collectives, on this rank and on its node's other members. A subclass hooks it."""

    def __init__(self, recorder: Recorder, key: int, group: dist.ProcessGroup) -> None:
        self.recorder, self.key, self.group = recorder, key, group
        self.members, self.is_default = dist.get_process_group_ranks(group), group is dist.group.WORLD
        self.doubted: int | None = None  # a collective that was only counted here, and that another node has recorded
        self.journals = {rank: recorder.journals[rank] for rank in self.members if rank in recorder.journals}
        self.count = self._last_begun = 0
        self._queues = nccl_backend(group) is not None  # its calls return before they have run
        flight_recorder.is_safe_under_nccl()
        ring = recorder.journal.ring(key)
        assert ring is not None
        self._memory, self._ring = ring
        self._count_field = recorder.journal.count_field(key)
        self._peers = [peer for rank, peer in self.journals.items() if rank != recorder.rank]
        self._peers_rings: list[tuple[Journal, mmap.mmap, int]] = []  # of those that have opened the group so far
        self.advance(0)
        self.register()

    def register(self) -> None:
        """Have `begin` called at the group's collectives."""
        raise NotImplementedError

    def catch_up(self, *, look_closer: bool = False) -> None:
        """Count the collectives that the hook cannot see. With `look_closer`, also find out what they were."""

    @runs_eagerly(callees_too=True)
    def begin_own(self, operation: str) -> None:
        self.begin(bare(operation), sys._getframe())

    def close(self) -> None:
        del self.group  # a history is in a cycle, and a destroyed group must not be freed later, in a forked worker

    @property
    def named_members(self) -> list[int] | None:
        return None if self.is_default else self.members

    def advance(self, by: int) -> None:
        self.count += by
        self.indices = itertools.count(self.count)  # atomic, for collectives that callback threads begin
        self._memory[self._count_field] = _pack(self.key, self.count)

    def begin(self, what: Collective, frame: FrameType | None) -> None:
        """Record this rank's next collective. This runs at each one, with cold caches, so it makes few calls."""
        if collectives.forbidden_by and len(self.members) > 1:
            collectives.require_allowed(what[0])
        recorder, index = self.recorder, next(self.indices)
        self._record(index, recorder.describe(what, frame))
        self.count, self._last_begun = index + 1, index
        self._memory[self._count_field] = _pack(self.key, index + 1)
        recorder.latest = self if _thread_id() == recorder.main_thread else None

    def fill_in(self, index: int, what: Collective) -> None:
        """Record a collective that was only counted when it began."""
        recorder = self.recorder
        if self._queues or index < self._last_begun:
            self._record(index, recorder.describe_past(what))
        else:
            self._record(index, recorder.describe(what, recorder.stopped_at or sys._getframe(), is_new=False))

    def _rings_of_peers(self) -> list[tuple[Journal, mmap.mmap, int]]:
        if len(self._peers_rings) < len(self._peers):
            self._peers_rings = [(peer, *found) for peer in self._peers if (found := peer.ring(self.key))]
        return self._peers_rings

    def peer_has_record(self, index: int) -> bool:
        identity, offset = _pack(self.key, index), index % DEPTH * RECORD
        return any(
            memory[(at := ring + offset) : at + len(identity)] == identity for _, memory, ring in self._rings_of_peers()
        )

    def _record(self, index: int, description: bytes) -> None:
        offset = index % DEPTH * RECORD
        start = self._ring + offset
        identity = _pack(self.key, index)
        record = self._memory[start : start + RECORD] = identity + description
        signature = record[:_COMPARED]
        for peer, memory, ring in self._rings_of_peers():
            theirs = memory[ring + offset : ring + offset + _COMPARED]
            if theirs == signature or not (memory[FINISHED] or theirs.startswith(identity)):
                continue  # the peer agrees, or has not come this far
            if peer.contradicts(self.key, index, signature):
                time.sleep(timing.RECORD_SETTLE)
                if peer.contradicts(self.key, index, signature):
                    self.report(index)

    def expect(self, index: int, operation: str) -> None:
        """Check a collective of which only the operation is known."""
        others = (journal.read(self.key, index) for journal in self._peers)
        if any(call is not None and call.operation != operation for call in others):
            self.fill_in(index, bare(operation))

    def counts(self) -> dict[int, int]:
        counts = {rank: journal.count(self.key) for rank, journal in self.journals.items()}
        return {rank: count for rank, count in counts.items() if count is not None}

    def check_leavers(self) -> None:
        """Report a rank that has left while another has begun more collectives than it did."""
        left = [rank for rank, journal in self.journals.items() if journal.finished]
        counts = self.counts()  # read second, so that a leaver's is final
        reached = min((counts[rank] for rank in left if rank in counts), default=None)
        if reached is not None and reached < max(counts.values()):
            self.report(reached)

    def calls(self, index: int) -> dict[int, Call]:
        """Return what each rank that has got that far did there."""
        found = {}
        for rank, count in self.counts().items():
            call = self.journals[rank].read(self.key, index)
            if call is not None or count > index:
                found[rank] = call or reports.UNRECORDED
            elif self.journals[rank].finished:
                found[rank] = reports.RETURNED
        return found

    def _is_in_doubt(self, index: int) -> bool:
        begun = [self.journals[rank] for rank, count in self.counts().items() if count > index]
        return len({journal.read(self.key, index) is None for journal in begun}) > 1

    def _is_mismatch(self, index: int) -> bool:
        return len({each.digests(self.key, index, index + 1) for each in self.journals.values()} - {bytes(4)}) > 1

    def report(self, index: int) -> None:
        recent = range(max(index - DEPTH // 4, 0), index if self._queues else 0)
        if any(map(self._is_in_doubt, recent)):
            # The first mismatch may be there. The rank that only counted that collective looks it up meanwhile.
            self.catch_up(look_closer=True)
            time.sleep(timing.UNRECORDED_TICKS * timing.TICK)
        index = next(filter(self._is_mismatch, recent), index)
        calls = self.calls(index)
        earlier = {rank: self.journals[rank].read(self.key, index - 1) for rank in calls}
        looping = [call for rank, call in calls.items() if (before := earlier[rank]) and before.line == call.line]
        self.recorder.end_job(DesyncError(reports.disagreement(calls, looping, index, self.named_members)))
