"""What a rank's monitor thread does at each tick: publish where the rank waits, and look for waits on its node."""

import time
from collections.abc import Callable, Mapping

from safeddp.diagnostics.desync import reports
from safeddp.diagnostics.desync.detection import NO_GROUP, Detector, GroupState, Wait
from safeddp.diagnostics.desync.local import hooks
from safeddp.diagnostics.desync.local.recorder import History, Recorder
from safeddp.diagnostics.desync.local.stalls import Unfinished, has_failed
from safeddp.distributed import collectives
from safeddp.errors import DesyncError
from safeddp.patching import patcher
from safeddp.utils import timing
from safeddp.utils.stacks import FrameCopy, innermost_frame, thread_ids

# Where a thread stands while it waits for a collective that it began.
_WAITING_IN = ("torch.distributed.distributed_c10d", collectives.__name__)
# These stand between a collective's function and its C++.
_WRAPPERS = hooks.__name__, patcher.__name__, "safeddp.diagnostics.sources"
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


class NodeWatcher:
    def __init__(self, recorder: Recorder, warn_after: float, timeout: Callable[[], float]) -> None:
        self._recorder, self._warn_after, self._timeout = recorder, warn_after, timeout
        self._detector = Detector(warn_after, timeout, reports.print_notice, timing.TICK)
        self._unfinished: dict[int, Unfinished] = {}
        self._cpu_time = 0.0
        self._stack_shown = False
        self._last_look = time.monotonic()

    def look(self, histories: Mapping[int, History], is_paused: bool, is_alone: bool) -> None:
        """The node `is_alone` if no coordinator can speak for it."""
        recorder, now = self._recorder, time.monotonic()
        gap, self._last_look = now - self._last_look, now
        if gap > timing.SUSPENDED:
            self._detector.pause(gap)
            for own in self._unfinished.values():
                own.since += gap
        if recorder.stillness and (is_paused or gap > timing.SUSPENDED):
            recorder.stillness.restart()
        frame = innermost_frame(recorder.main_thread)
        while frame is not None and frame.f_globals.get("__name__") in _WRAPPERS:
            frame = frame.f_back
        for history in histories.values():
            history.check_leavers()
        self._publish(histories, frame, now, is_paused)

        states = {rank: journal.state() for rank, journal in recorder.journals.items()}
        groups = {
            key: GroupState(each.counts(), len(each.members), each.named_members) for key, each in histories.items()
        }
        for key in {each.blocked[0] for each in states.values() if each.blocked} - groups.keys():
            # A deadlock may lead through a group that this rank is not in, or has destroyed.
            begun = {rank: count for rank, each in recorder.journals.items() if (count := each.count(key)) is not None}
            groups.update({key: GroupState(begun, len(begun), list(begun))} if begun else {})
        waits = [each for each in self._detector.look(groups, states, now) if recorder.rank in each.places]
        waits = [
            each for each in waits if each.kind == "deadlock" or each.place[0] in (*histories, *[NO_GROUP] * is_alone)
        ]
        for wait in waits:
            self._report(wait, histories, now)
        for history in histories.values():
            if has_failed(history.group) == "TIMEOUT":  # other errors come of a lost peer, who is named in other ways
                report = reports.given_up(recorder.rank, "TIMEOUT", reports.stack_of(frame), history.named_members)
                recorder.end_job(DesyncError(report))
        is_wanted = any(map(self._wants_own_stack, waits))
        if is_wanted or self._stack_shown:
            self._stack_shown = is_wanted
            recorder.journal.set_stack(recorder.whereabouts(frame) if is_wanted else "")

    def _publish(self, histories: Mapping[int, History], frame: FrameCopy | None, now: float, is_paused: bool) -> None:
        recorder, latest = self._recorder, self._recorder.latest
        if latest is not None and self._is_blocked(frame) and not _other_thread_may_call(recorder.main_thread):
            recorder.journal.set_blocked(latest.key, latest.count - 1)
        else:
            recorder.journal.set_blocked(0, 0)
        self._unfinished = {key: self._unfinished.get(key) or Unfinished(each, now) for key, each in histories.items()}
        for own in self._unfinished.values():
            own.look(frame, now, min(self._warn_after, self._timeout()))
        found = [(own.since, key, own.index) for key, own in self._unfinished.items() if own.index is not None]
        begun = sum(each.count for each in histories.values())
        still = recorder.stillness.seconds(frame, begun, self._warn_after) if recorder.stillness else 0
        recorder.journal.set_wait(*min(found, default=(now, 0, 0))[1:], still, is_paused)

    def _is_blocked(self, frame: FrameCopy | None) -> bool:
        if frame is None:
            return False
        has_clock = hasattr(time, "pthread_getcpuclockid")  # macOS has none, so there a backward counts as computing
        used = time.clock_gettime(time.pthread_getcpuclockid(self._recorder.main_thread)) if has_clock else time.time()
        before, self._cpu_time = self._cpu_time, used
        if frame.f_code.co_name == "_engine_run_backward":  # where DDP waits, but also where backward computes
            return self._cpu_time == before
        unrecorded = ("send", "recv", "monitored_barrier", "_new_process_group_helper")
        return frame.f_globals.get("__name__") in _WAITING_IN and frame.f_code.co_name not in unrecorded

    def _wants_own_stack(self, wait: Wait) -> bool:
        is_near = wait.seconds >= min(self._warn_after, self._timeout()) - timing.STACK_LEAD
        return wait.kind == "stall" or (is_near and self._recorder.rank not in wait.waiting)

    def _report(self, wait: Wait, histories: Mapping[int, History], now: float) -> None:
        """The lowest waiting rank reports a late rank or a stall. Any rank reports a deadlock that it is in."""
        rank, journals = self._recorder.rank, self._recorder.journals
        if wait.kind == "deadlock":
            calls = {each: journals[each].read(*place) or reports.UNRECORDED for each, place in wait.places.items()}
            self._end_job_with(self._detector.report(wait, calls, {}))
            return
        is_ours = wait.is_due and rank == wait.waiting[0]
        if (history := histories.get(wait.place[0])) is None:
            if self._detector.claim(wait) and is_ours:
                self._detector.report(wait, {}, {each: journals[each].stack() for each in wait.waiting})
            return
        running = {each: journal for each, journal in history.journals.items() if not journal.finished}
        silent = {each for each, journal in running.items() if wait.kind == "stall" and journal.is_silent}
        if wait.kind == "stall":
            # Rank 0's coordinator reports for a group that spans nodes, unless rank 0 is the one that stands still.
            is_ours = (
                self._detector.claim(wait) and is_ours and (len(wait.places) == len(history.members) or 0 in silent)
            )
            own = self._unfinished[history.key]
            if rank in wait.waiting and own.index is not None and now - own.since > wait.timeout + timing.LAST_RESORT:
                places = dict.fromkeys(wait.places, (history.key, own.index))
                is_ours, wait = True, wait._replace(places=places, seconds=now - own.since)
        if is_ours:
            stacks = {each: "" if each in silent else journal.stack() for each, journal in running.items()}
            self._end_job_with(self._detector.report(wait, history.calls(wait.place[1]), stacks))

    def _end_job_with(self, error: DesyncError | None) -> None:
        if error is not None:
            self._recorder.end_job(error)


def _other_thread_may_call(main_thread: int) -> bool:
    """Tell whether another thread of the script could yet start the collective that a peer waits for."""
    for thread in thread_ids():
        if thread == main_thread or (frame := innermost_frame(thread)) is None:
            continue
        outermost = ""
        # Our own patches stand around threading's start-up, so only what that calls tells the thread's job.
        while frame is not None and frame.f_code.co_name != "_bootstrap_inner":
            if (module := frame.f_globals.get("__name__", "")) != "threading":
                outermost = module
            frame = frame.f_back
        if not outermost.startswith(_SERVICES):
            return True
    return False
