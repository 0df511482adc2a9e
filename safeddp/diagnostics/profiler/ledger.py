"""Dividing one rank's time. It is booked to passes, since only later does it show whether one trains or validates."""

import time
from collections import defaultdict, deque
from dataclasses import dataclass, field

from safeddp.diagnostics.events import Activity, IterationStats
from safeddp.diagnostics.profiler.stopwatch import Stopwatch

COLUMNS = "data", "compute", "ranks", "validation", "saving"
_UNDECIDED = 8  # passes whose role may yet change
_NO_WORK = 0.001  # seconds for each batch
_RESTART = "restart"  # the wait for workers to start, to make their first batch and to end


@dataclass(eq=False)
class _Account:
    stats: IterationStats | None = None
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))


class Ledger:
    def __init__(self) -> None:
        self.stopwatch, self._made_at = Stopwatch(), time.monotonic()
        self._began_at: float | None = None
        self.steps = self.saves = 0
        self._has_trained = False
        self._training, self._validation = _Account(), _Account()  # the first also has all time outside of passes
        self._latest: deque[_Account] = deque()
        self._activity: Activity = "compute"

    @property
    def setup_seconds(self) -> float:
        """Those before the ones that are divided."""
        return (self._began_at or time.monotonic()) - self._made_at

    def _account_of(self, stats: IterationStats) -> _Account:
        if not isinstance(account := stats.account, _Account):
            account = stats.account = _Account(stats)
            self._latest.append(account)
            if len(self._latest) > _UNDECIDED:
                self._close(self._latest.popleft())
        return account

    def _trains(self, account: _Account) -> bool:
        if (stats := account.stats) is None or stats.trains:
            return True
        # A loop that does nothing with its batches, as list(loader), loads them for later.
        is_drained = stats.is_over and account.seconds.get("compute", 0) < _NO_WORK * stats.requests
        return is_drained and not stats.is_without_grad

    def most_awaited(self) -> IterationStats | None:
        """Return a pass over the loader that has lately held training up the most."""
        waits: dict[int, float] = defaultdict(float)
        by_dataset = {}
        for account in filter(self._trains, self._latest):
            if (stats := account.stats) is not None:
                waits[stats.dataset_id] += account.seconds.get("data", 0) + account.seconds.get(_RESTART, 0)
                by_dataset[stats.dataset_id] = stats
        return by_dataset[max(waits, key=waits.__getitem__)] if waits else None

    def _close(self, account: _Account) -> None:
        total = self._training if self._trains(account) else self._validation
        for column, seconds in account.seconds.items():
            total.seconds[column] += seconds
        account.seconds = total.seconds  # for what is still to come

    def switch(self, activity: Activity, stats: IterationStats | None) -> None:
        """`stats` are of the iteration that was last asked for a batch, unless the script has moved on from it."""
        if self._began_at is None:
            if activity == "ranks" or (activity == "compute" and stats is None):
                return
            self._began_at = time.monotonic()
        self.saves += activity == "saving"
        column, before, self._activity = str(activity), self._activity, activity
        if stats is not None and stats.starts_workers:
            if activity == "data" and stats.requests <= 2:
                column = _RESTART
            elif before == "data" and stats.is_over:
                self.stopwatch.rename(_RESTART)
        self.stopwatch.switch(self._training if stats is None else self._account_of(stats), column)

    def end_step(self, stats: IterationStats | None) -> None:
        """The first step belongs to the set-up: in it workers start, kernels are chosen, and the ranks line up."""
        if self._has_trained:
            self.steps += 1
            self.stopwatch.read()
            return
        stream, self._has_trained = self.stopwatch.stream, True
        self.stopwatch, self._began_at, self.saves = Stopwatch(), time.monotonic(), 0
        self.stopwatch.stream = stream
        for account in (self._training, self._validation, *self._latest):
            account.seconds.clear()
        self.switch("compute", stats)

    def totals(self) -> tuple[dict[str, float], float]:
        """Return the seconds in each column, and those of the wait for data that training's workers took to start."""
        found, restarts = dict.fromkeys(COLUMNS, 0.0), 0.0
        for account in (self._training, self._validation, *self._latest):
            # In a job that only infers, the passes are the work itself.
            is_work = not self._has_trained or (account is not self._validation and self._trains(account))
            for column, seconds in account.seconds.items():
                if column in ("ranks", "saving"):
                    found[column] += seconds
                elif is_work:
                    found["data" if column == _RESTART else column] += seconds
                    restarts += seconds * (column == _RESTART)
                else:
                    found["validation"] += seconds
        return found, restarts
