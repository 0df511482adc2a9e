"""What shows only over time: ranks that wait for each other, and a late rank, a stall. A thread on each rank looks."""

import itertools
import math
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from types import FrameType

from safeddp.monitor import reports
from safeddp.monitor.local.recorder import Recorder, Stream
from safeddp.monitor.local.stalls import LEAD_SECONDS, StallClock, Unfinished, has_failed

TICK_SECONDS = 0.2
DEADLOCK_TICKS = 3  # in a row, so that no rank's word is out of date

# Where a thread stands while it waits for a collective that it began.
_WAITING_IN = ("torch.distributed.distributed_c10d", "safeddp.ranks")
# Threads that run these modules serve a loader, a progress bar or a logger, and start no collective.
_SERVICES = (
    "safeddp.",
    "torch.utils.data.",
    "multiprocessing.queues",
    "multiprocessing.resource_sharer",
    "tqdm.",
    "monai.data.",
    "tensorboard",
    "wandb.",
    "mlflow.",
)
SUSPENDED_SECONDS = 5  # a longer gap between two looks means that the job was stopped, as by Ctrl-Z
LAST_RESORT_SECONDS = 6  # after the timeout, when no verdict has come from rank 0 and torch's own is near


class Waits:
    def __init__(self, recorder: Recorder, warn_after: float, timeout: Callable[[], float]) -> None:
        self._recorder, self._warn_after, self._timeout = recorder, warn_after, timeout
        self._since: dict[int, tuple[int, float]] = {}  # by group: the collective that some rank lacks, and since when
        self._unfinished: dict[int, Unfinished] = {}
        self._clocks: dict[int, StallClock] = {}
        self._noticed: set[tuple[str, tuple[int, ...]]] = set()
        self._stuck_ticks = 0
        self._cpu_time = 0.0
        self._stack_shown = False
        self._last_look = time.monotonic()

    def look(self, streams: Mapping[int, Stream]) -> None:
        gap, self._last_look = time.monotonic() - self._last_look, time.monotonic()
        if gap > SUSPENDED_SECONDS:
            self._since = {key: (index, since + gap) for key, (index, since) in self._since.items()}
            for key, own in self._unfinished.items():
                own.since += gap
                self._clocks[key].pause(gap)
        frame = sys._current_frames().get(self._recorder.main_thread)
        while frame is not None and frame.f_globals.get("__name__") in (
            "safeddp.monitor.local.hooks",
            "safeddp.patching.patches",
        ):
            frame = frame.f_back  # before torch 2.14, these stand between a collective's function and its C++
        for stream in streams.values():
            stream.check_leavers()
        self._look_for_deadlock(streams, frame)
        self._post_unfinished(streams, frame)
        is_asked = [self._look_for_stall(each, frame) or self._look_for_lateness(each) for each in streams.values()]
        if any(is_asked) or self._stack_shown:
            self._stack_shown = any(is_asked)
            self._recorder.journal.set_stack(stack_of(frame) if frame and self._stack_shown else "")

    def _post_unfinished(self, streams: Mapping[int, Stream], frame: FrameType | None) -> None:
        now = time.monotonic()
        self._unfinished = {key: self._unfinished.get(key) or Unfinished(each, now) for key, each in streams.items()}
        self._clocks = {key: self._clocks.get(key) or StallClock() for key in streams}
        for own in self._unfinished.values():
            own.look(frame, now, min(self._warn_after, self._timeout()))
        found = [(own.since, key, own.index) for key, own in self._unfinished.items() if own.index is not None]
        self._recorder.journal.set_unfinished(*min(found, default=(now, 0, 0))[1:])

    def _look_for_stall(self, stream: Stream, frame: FrameType | None) -> bool:
        """Speak if this is the first rank that waits. Return whether one waits for what the node's ranks all began."""
        rank, now, begun = self._recorder.rank, time.monotonic(), min(stream.counts().values())
        silent = {each for each, journal in stream.journals.items() if journal.is_silent(2 * LEAD_SECONDS)}
        posted = {each: journal.unfinished() for each, journal in stream.journals.items() if each not in silent}
        waiting = {each: at[1] for each, at in posted.items() if at and at[0] == stream.key and at[1] < begun}

        def report(index: int, seconds: float) -> str:
            running = {each: journal for each, journal in stream.journals.items() if not journal.finished}
            stacks = {each: "" if each in silent else journal.stack() for each, journal in running.items()}
            return reports.stall(stream.calls(index), stacks, seconds, index, stream.named_members)

        # A script's own group has its own timeout, which torch enforces.
        timeout = self._timeout() if stream.is_default else math.inf
        stall = self._clocks[stream.key].look(begun, list(waiting.values()), now, self._warn_after, timeout)
        # Rank 0 speaks for a group that spans nodes, unless it is the one that stands still.
        is_ours = len(stream.journals) == len(stream.members) or (0 in silent and not stream.journals[0].finished)
        if stall is not None and is_ours and rank == min(waiting):
            if stall.topic == "stall":
                give_notice(report(*stall[1:]))
            else:
                self._recorder.on_desync(reports.timed_out(report(*stall[1:]), timeout))
        if rank in waiting and (seconds := now - self._unfinished[stream.key].since) > timeout + LAST_RESORT_SECONDS:
            self._recorder.on_desync(reports.timed_out(report(waiting[rank], seconds), timeout))
        if has_failed(stream.group) == "TIMEOUT":  # other errors come of a lost peer, who is named in other ways
            stack = stack_of(frame) if frame else ""
            self._recorder.on_desync(reports.given_up(rank, "TIMEOUT", stack, stream.named_members))
        return bool(waiting)

    def _is_blocked(self, frame: FrameType | None) -> bool:
        if frame is None:
            return False
        before, self._cpu_time = (
            self._cpu_time,
            time.clock_gettime(time.pthread_getcpuclockid(self._recorder.main_thread)),
        )
        if frame.f_code.co_name == "_engine_run_backward":  # where DDP waits, but also where backward computes
            return self._cpu_time == before
        waits_for_peer = frame.f_code.co_name in ("send", "recv", "monitored_barrier", "_new_process_group_helper")
        return frame.f_globals.get("__name__") in _WAITING_IN and not waits_for_peer

    def _look_for_deadlock(self, streams: Mapping[int, Stream], frame: FrameType | None) -> None:
        recorder, latest = self._recorder, self._recorder.latest
        if latest is not None and self._is_blocked(frame) and not _may_have_help(recorder.main_thread):
            recorder.journal.set_blocked(latest.key, latest.count - 1)
        else:
            recorder.journal.set_blocked(0, 0)
        blocked = {rank: found for rank, each in recorder.journals.items() if (found := each.blocked(2 * TICK_SECONDS))}
        stuck = reports.deadlocked({rank: self._awaited(streams, *found) for rank, found in blocked.items()})
        self._stuck_ticks = self._stuck_ticks + 1 if recorder.rank in stuck else 0
        if self._stuck_ticks >= DEADLOCK_TICKS:
            calls = {rank: recorder.journals[rank].read(*blocked[rank]) or reports.UNRECORDED for rank in stuck}
            recorder.on_desync(reports.deadlock(calls))

    def _awaited(self, streams: Mapping[int, Stream], key: int, index: int) -> list[int]:
        """Return the ranks that have not begun a collective, or none where this rank cannot tell."""
        counts = {rank: each.count(key) for rank, each in self._recorder.journals.items()}
        known = {rank: count for rank, count in counts.items() if count is not None}
        if key in streams and len(known) < len(streams[key].members):
            return []
        return [rank for rank, count in known.items() if count <= index]

    def _look_for_lateness(self, stream: Stream) -> bool:
        """Speak if this is the first of the ranks that wait. Return whether this rank is one that they wait for."""
        counts = stream.counts()
        index, now = min(counts.values()), time.monotonic()
        late = [rank for rank, count in counts.items() if count == index]
        if len(late) == len(counts):
            self._since.pop(stream.key, None)
            return False
        if self._since.get(stream.key, (None,))[0] != index:
            self._since[stream.key] = index, now
        seconds = now - self._since[stream.key][1]
        if self._recorder.rank == min(counts.keys() - set(late)):
            self._speak(stream, index, late, seconds)
        return self._recorder.rank in late and seconds >= min(self._warn_after, self._timeout()) - 1

    def _speak(self, stream: Stream, index: int, late: list[int], seconds: float) -> None:
        # A script's own group has its own timeout, which torch enforces.
        over = stream.is_default and seconds >= self._timeout()
        if seconds < self._warn_after and not over:
            return
        calls = stream.calls(index)
        topic = calls[self._recorder.rank].line, tuple(late)
        if topic in self._noticed and not over:
            return
        self._noticed.add(topic)
        stacks = {rank: stream.journals[rank].stack() for rank in late}
        report = reports.lateness(calls, stacks, seconds, index, stream.named_members)
        if over:
            self._recorder.on_desync(reports.timed_out(report, self._timeout()))
        else:
            give_notice(report)


def _may_have_help(main_thread: int) -> bool:
    """Tell whether another thread could yet start the collective that a peer waits for."""
    for thread, frame in sys._current_frames().items():
        # Our own patches stand around threading's start-up, so only what that calls tells the thread's job.
        frames = itertools.takewhile(
            lambda pair: pair[0].f_code.co_name != "_bootstrap_inner", traceback.walk_stack(frame)
        )
        modules = [name for each, _ in frames if (name := each.f_globals.get("__name__", "")) != "threading"]
        if thread != main_thread and not (modules and modules[-1].startswith(_SERVICES)):
            return True
    return False


def give_notice(report: str) -> None:
    print(f"safeddp: {report}\nThe job goes on waiting.", file=sys.stderr, flush=True)


def stack_of(frame: FrameType) -> str:
    entries = [each for each in traceback.extract_stack(frame) if "safeddp/launcher/" not in each.filename]
    return "".join(traceback.format_list([each for each in entries if each.filename != "<string>"][-12:]))
