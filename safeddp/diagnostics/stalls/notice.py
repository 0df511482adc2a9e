"""Each rank tells rank 0 when it stands still, and rank 0 gives one notice when all do."""

import contextlib
import sys
import time
from typing import Any, NamedTuple

import psutil
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from safeddp.diagnostics import sources
from safeddp.diagnostics.check import Listener
from safeddp.diagnostics.desync import reports
from safeddp.diagnostics.runner import Checks
from safeddp.diagnostics.stalls import workers
from safeddp.distributed import collectives, ranks
from safeddp.patching.patcher import Patcher
from safeddp.utils import timing
from safeddp.utils.messages import by_rank, line_of, name_ranks
from safeddp.utils.stacks import FrameCopy, innermost_frame, outwards

_BUSY_CPUS = 0.15  # safeddp's own threads, and others that only poll, take a few percent of one
_BUSY_BYTES = 100_000  # a second
_DEBUGGERS = ("bdb", "pydevd")
_FILLS = ("monai.data.dataset", "safeddp.data.cache.")
_TOPICS = 20  # notices in one job, at most


class _Work(NamedTuple):
    """What this process and its descendants have done so far."""

    at: float
    cpu: float
    moved: int  # bytes read and written

    @classmethod
    def now(cls) -> "_Work":
        own, cpu, moved = psutil.Process(), 0.0, 0
        for process in (own, *own.children(recursive=True)):
            with contextlib.suppress(psutil.Error, AttributeError, ValueError):  # not every system counts bytes
                cpu += sum(process.cpu_times()[:4])
                counters = process.io_counters()
                moved += counters.write_chars + counters.read_bytes
        return cls(time.monotonic(), cpu, moved)

    def has_gone_on(self) -> bool:
        later = self.now()
        seconds = later.at - self.at
        return later.cpu - self.cpu > _BUSY_CPUS * seconds or later.moved - self.moved > _BUSY_BYTES * seconds


def _modules(frame: FrameCopy | None) -> list[str]:
    return [str(each.f_globals.get("__name__")) for each in outwards(frame)]


def _is_interactive() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", None)  # which a half-imported module lacks
    return hasattr(sys, "ps1") or (shell is not None and shell() is not None)


class StallNotice(Listener):
    name = "stall_notice"
    follows = sources.passes, sources.indices, sources.buffers, sources.forwards, sources.backwards, sources.saves

    @classmethod
    def install(cls, patch: Patcher, runner: Checks) -> None:
        patch.wrap(_MultiProcessingDataLoaderIter, "__init__", workers.start_workers)
        (check := cls(runner)).subscribe(patch)
        patch.replace(runner.observer, "describe_wait", check.describe_wait)

    def reset(self) -> None:
        self._mark: object = None  # which changes with any progress
        self._since = self._looked_at = time.monotonic()
        self._lines: tuple[object, object] = None, None  # the user's: where it has stayed, and where it was last seen
        self._work: _Work | None = None
        self._has_posted = self._has_left = False
        self._request: tuple[object, str] = None, ""
        self._states: dict[int, Any] = {}  # on rank 0: what each rank has last posted
        self._told: set[object] = set()

    def describe_wait(self) -> str:
        """In any thread. Return what the rank's loader is doing, if the rank waits for it."""
        requests, mark = list(self.observer.requests.items()), self.observer.events
        if self.observer.activity != "data" or not requests:
            return ""
        if self._request[0] != mark:  # the monitor asks at each tick
            own = self.observer.training_thread
            thread, (started, iterator) = min(requests, key=lambda each: each[0] != own)
            self._request = mark, workers.describe_request(started, iterator, None if thread == own else thread)
        return self._request[1]

    def _note_progress(self, now: float) -> None:
        self._since, self._work = now, None
        if self._has_posted:
            self._has_posted = False
            self._post("moves")

    def _post(self, state: object) -> None:
        rank = ranks.context().rank
        self.post([rank, time.monotonic()], state, [rank])

    def tick(self) -> None:
        if self._has_left:
            return
        now, job = time.monotonic(), self.runner.job
        mark, gap, self._looked_at = (self.observer.events, job.monitor.collectives_begun), now - self._looked_at, now
        if mark != self._mark or job.debugger.is_stopped or gap > timing.SUSPENDED:
            self._mark = mark
            self._note_progress(now)
        elif now - self._since > min(job.monitor.warn_after / 4, 1):
            self._look_closer(now, innermost_frame(self.observer.training_thread))

    def _look_closer(self, now: float, frame: FrameCopy | None) -> None:
        observer, job, line = self.observer, self.runner.job, line_of(frame)
        (settled, last), modules = self._lines, _modules(frame)
        self._lines = line if line == last or settled is None else settled, line  # twice, since a loop may poll
        is_loading = observer.activity == "data"
        is_attended = any(each.startswith(_DEBUGGERS) for each in modules) or (_is_interactive() and not is_loading)
        if is_attended or frame is None or (not is_loading and settled not in (None, self._lines[0])):
            self._note_progress(now)
            return
        stats = observer.iteration
        may_be_long = observer.activity == "saving" or collectives.is_forbidden
        may_be_long = may_be_long or any(each.startswith(_FILLS) for each in modules)
        is_in_step = (
            not (may_be_long or observer.validates) and stats is not None and stats.trains and not stats.is_over
        )
        is_long = not is_loading and (may_be_long or observer.validates)
        waited, limit = now - self._since, job.monitor.warn_after * (timing.STALL_PATIENCE if is_long else 1)
        if self._has_posted or waited < limit / 2:
            return
        if self._work is None:
            self._work = _Work.now()
        elif waited >= limit and now >= self._work.at + limit / 4:
            is_endless = is_in_step and waited >= job.monitor.warn_after * timing.STALL_PATIENCE
            if not (is_loading or is_endless) and self._work.has_gone_on():
                self._work = _Work.now()
            elif not job.monitor.awaits_collective:  # then the monitor speaks, with the same details
                self._has_posted = True
                state = [line, reports.stack_of(frame) + self.describe_wait(), waited, job.monitor.counts()]
                if job.monitor.has_lost_rank_zero:
                    self._tell({ranks.context().rank: state})
                else:
                    self._post(state)

    def job_ends(self) -> None:
        self._has_left = True
        self._post("has left")

    def compare(self, values: dict[int, Any]) -> None:
        self._states.update(values)
        still = {rank: state for rank, state in self._states.items() if isinstance(state, list)}
        if still and all(self._states.get(rank, "moves") != "moves" for rank in self.runner.senders):
            counts = {(group, count) for *_, each in still.values() for group, count in each.items()}
            if len(counts) == len(dict(counts)):  # or a rank is late for a collective, which the monitor tells
                self._tell(dict(sorted(still.items())))

    def _tell(self, still: dict[int, Any]) -> None:
        topic = frozenset(state[0] for state in still.values())  # one notice for a wait that comes at each epoch
        if topic in self._told or len(self._told) == _TOPICS:
            return
        self._told.add(topic)
        seconds = min(state[2] for state in still.values())
        places = by_rank((rank, state[0] or "outside the script's own code") for rank, state in still.items())
        stacks = reports.stacks_by_rank({rank: state[1] for rank, state in still.items()})
        reports.print_notice("\n".join([f"{name_ranks(still)} made no progress for {seconds:.0f} s.", places, *stacks]))
