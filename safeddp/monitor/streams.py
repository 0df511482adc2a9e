"""One group's sequence of collectives: writing this rank's, and comparing each with the other ranks' as it begins.

The later of two ranks to arrive sees the earlier one's record. It stops before its own call starts, so a mismatch can
neither abort the process nor give garbage.
"""

import sys
import threading
import time
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from safeddp.messages import describe_line, is_library
from safeddp.monitor import reports
from safeddp.monitor.journal import Call, Journal, Site


class Recorder:
    """What the streams of one rank share."""

    def __init__(self, rank: int, journals: Mapping[int, Journal], on_desync: Callable[[str], Any]) -> None:
        """`journals` are those of this node's ranks, its own among them."""
        self.rank, self.journals, self.on_desync = rank, journals, on_desync
        self.journal = journals[rank]
        self.main_thread = threading.get_ident()
        self.latest: Stream | None = None  # where the last collective began, if the main thread began it
        self.stopped_at: FrameType | None = None  # where the error that is ending this rank was raised
        self._sites: dict[Any, Site] = {}
        self._libraries: dict[str, bool] = {}

    def _user_frame(self, frame: FrameType | None) -> tuple[FrameType | None, str]:
        through, libraries = "", self._libraries
        while frame is not None:
            code = frame.f_code
            library = libraries.get(code.co_filename)
            if library is None:
                library = libraries[code.co_filename] = is_library(frame)
            if not library:
                break
            through, frame = code.co_name, frame.f_back
        return frame, through

    def site(self, operation: str, dtype: Any) -> Site:
        frame, through = self._user_frame(self.stopped_at or sys._getframe(1))
        if frame is None:  # autograd's own thread, as on a GPU
            frame, through = self._user_frame(sys._current_frames().get(self.main_thread))
        key = operation, dtype, through, frame and frame.f_code.co_filename, frame and frame.f_lineno
        site = self._sites.get(key)
        if site is None:
            line = describe_line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) if frame else ""
            site = self.journal.add_site(operation, str(dtype or "").removeprefix("torch."), through, line)
            if site.number >= 0:
                self._sites[key] = site
        return site


class Stream:
    def __init__(self, recorder: Recorder, key: int, members: list[int], is_default: bool) -> None:
        self.recorder, self.key, self.members, self.is_default = recorder, key, members, is_default
        self.journals = {rank: recorder.journals[rank] for rank in members if rank in recorder.journals}
        self._peers = [journal for rank, journal in self.journals.items() if rank != recorder.rank]
        self.count = 0
        self.lock = threading.RLock()
        recorder.journal.set_count(key, 0)

    @property
    def named_members(self) -> list[int] | None:
        return None if self.is_default else self.members

    def advance(self, by: int) -> None:
        self.count += by
        self.recorder.journal.set_count(self.key, self.count)

    def begin(self, operation: str, dtype: Any = None, size: int = 0, root: int = -1, shape: Any = ()) -> None:
        """Record this rank's next collective. `size` counts the elements that must be the same on all ranks."""
        with self.lock:
            self.record(self.count, operation, dtype, size, root, shape)
            self.advance(1)
        self.recorder.latest = self if threading.get_ident() == self.recorder.main_thread else None

    def record(self, index: int, operation: str, dtype: Any, size: int, root: int, shape: Any) -> None:
        recorder, key = self.recorder, self.key
        signature = recorder.journal.write(key, index, recorder.site(operation, dtype), size, root, shape)
        for peer in self._peers:
            if peer.contradicts(key, index, signature):
                time.sleep(0.1)  # for a record that was half written, and for the other ranks to add theirs
                if peer.contradicts(key, index, signature):
                    self.report(index)

    def expect(self, index: int, operation: str) -> None:
        """Check a collective of which only the operation is known."""
        others = (journal.read(self.key, index) for journal in self._peers)
        if any(call is not None and call.operation != operation for call in others):
            self.record(index, operation, None, 0, -1, ())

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

    def report(self, index: int) -> None:
        calls = self.calls(index)
        earlier = {rank: self.journals[rank].read(self.key, index - 1) for rank in calls}
        looping = [call for rank, call in calls.items() if (before := earlier[rank]) and before.line == call.line]
        self.recorder.on_desync(reports.disagreement(calls, looping, index, self.named_members))
