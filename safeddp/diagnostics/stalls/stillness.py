"""Telling whether this rank stands still. The monitor asks at each tick, and gives a notice when all ranks do."""

import contextlib
import sys
import time
from typing import NamedTuple

import psutil
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from safeddp.diagnostics import sources
from safeddp.diagnostics.check import Listener
from safeddp.diagnostics.runner import Checks
from safeddp.diagnostics.stalls import workers
from safeddp.distributed import collectives
from safeddp.patching.patcher import Patcher
from safeddp.utils import timing
from safeddp.utils.messages import line_of
from safeddp.utils.stacks import FrameCopy, outwards

_BUSY_CPUS = 0.15  # safeddp's own threads, and others that only poll, take a few percent of one
_BUSY_BYTES = 100_000  # a second
_DEBUGGERS = ("bdb", "pydevd")
_FILLS = ("monai.data.dataset", "safeddp.data.cache.")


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


def _is_interactive() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", None)  # which a half-imported module lacks
    return hasattr(sys, "ps1") or (shell is not None and shell() is not None)


class Stillness(Listener):
    name = "stall_notice"
    follows = sources.passes, sources.indices, sources.buffers, sources.forwards, sources.backwards, sources.saves

    @classmethod
    def install(cls, patch: Patcher, runner: Checks) -> None:
        patch.wrap(_MultiProcessingDataLoaderIter, "__init__", workers.start_workers)
        (check := cls(runner)).subscribe(patch)
        patch.replace(runner.job.monitor, "stillness", check)

    def reset(self) -> None:
        self._mark: object = None  # which changes with any progress
        self._lines: set[str] = set()  # the user's, seen since then; a loop that polls comes to no new one
        self._request: tuple[object, str] = None, ""
        self.restart()

    def restart(self) -> None:
        self._since, self._is_still = time.monotonic(), False
        self._work: _Work | None = None

    def describe_wait(self) -> str:
        """Return what the rank's loader is doing, if the rank waits for it."""
        requests, mark = list(self.observer.requests.items()), self.observer.events
        if self.observer.activity != "data" or not requests:
            return ""
        if self._request[0] != mark:  # the monitor asks at each tick
            own = self.observer.training_thread
            thread, (started, iterator) = min(requests, key=lambda each: each[0] != own)
            self._request = mark, workers.describe_request(started, iterator, None if thread == own else thread)
        return self._request[1]

    def seconds(self, frame: FrameCopy | None, collectives_begun: int, warn_after: float) -> float:
        """Return for how long the rank has stood still, once that is too long, and else 0."""
        if (mark := (self.observer.events, collectives_begun)) != self._mark or not self.observer.is_on:
            self._mark, self._lines = mark, set()
            self.restart()
        elif time.monotonic() - self._since > min(warn_after / 4, 1):
            self.observer.run_for(self, self._look_closer, frame, warn_after)
        return (time.monotonic() - self._since) * self._is_still

    def _look_closer(self, frame: FrameCopy | None, warn_after: float) -> None:
        observer, line, now = self.observer, line_of(frame), time.monotonic()
        modules = [str(each.f_globals.get("__name__")) for each in outwards(frame)]
        is_loading = observer.activity == "data"
        is_attended = any(each.startswith(_DEBUGGERS) for each in modules) or (_is_interactive() and not is_loading)
        if is_attended or frame is None or (self._lines and line not in self._lines and not is_loading):
            self.restart()
        self._lines.add(line)
        may_be_long = observer.activity == "saving" or observer.validates or bool(collectives.forbidden_by)
        may_be_long = not is_loading and (may_be_long or any(each.startswith(_FILLS) for each in modules))
        waited, limit = now - self._since, warn_after * (timing.STALL_PATIENCE if may_be_long else 1)
        if self._is_still or waited < limit / 2:
            return
        if self._work is None:
            self._work = _Work.now()
        elif waited >= limit and now >= self._work.at + limit / 4:
            self._is_still, self._work = is_loading or not self._work.has_gone_on(), _Work.now()
