"""What the thread that trains is doing: computing, waiting or saving, and whether it validates."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from safeddp.diagnostics.emitter import Emitter
from safeddp.diagnostics.events import Activity, IterationStats, Model, Pass, innermost
from safeddp.patching.dynamo import runs_eagerly
from safeddp.utils.messages import Line


class ActivityTracker(Emitter):
    def __init__(self) -> None:
        super().__init__()
        self.follows_waits = False
        # Timing a collective costs as much as starting it. The first few after a batch or a backward show who is late.
        self.waits, self.most_waits = 0, 3.0
        self.requests: dict[int, tuple[Pass, object]] = {}  # by thread, the iterator that it waits for
        self.events = 0  # of any kind, as a sign of progress
        self._served = WeakIdKeyDictionary()  # the loaders that have begun a pass
        self.reset()

    def reset(self) -> None:
        self.backwards = 0
        self.activity: Activity = "compute"
        self.validates = False
        self.iteration: IterationStats | None = None  # that was last asked for a batch
        self._trained: Model | None = None  # that the last backward came to, if it was in training mode
        self._asked: deque[IterationStats] = deque(maxlen=8)  # since the last backward
        self.training_thread = threading.get_ident()
        self._backward_thread: int | None = None  # on a GPU, autograd has one of its own

    def is_in_eval_mode(self) -> bool:
        """Tell whether the model that was trained has been put in it."""
        ddp = self._trained.ddp() if self._trained else None
        return ddp is not None and not ddp.module.training

    def set_validates(self, validates: bool) -> None:
        if validates != self.validates and threading.get_ident() == self.training_thread:
            self.validates = validates
            self.emit("activity_changed")

    def begin(self, activity: Activity, stats: IterationStats | None = None) -> bool:
        """Return whether it counts, and must be ended: not on another thread, or inside another activity."""
        if self.activity != "compute" or threading.get_ident() not in (self.training_thread, self._backward_thread):
            return False
        if stats is not None:
            self.iteration, stats.requests, self.waits = stats, stats.requests + 1, 0
            self.validates = stats.is_of_eval_loader or not torch.is_grad_enabled() or self.is_in_eval_mode()
            if stats not in self._asked:
                self._asked.append(stats)
        self.activity, self.events = activity, self.events + 1
        self.emit("activity_changed")
        return True

    @runs_eagerly(callees_too=True)
    def end(self) -> None:
        self.activity, self.events = "compute", self.events + 1
        self.safely(self.emit, "activity_changed")

    @contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        has_begun = self.safely(self.begin, activity)
        try:
            yield
        finally:
            if has_begun:
                self.end()

    def fetch(self, stats: IterationStats, take: Callable[[Any], Any], source: object) -> Any:
        """Return `take(source)`, as a wait for data."""
        if not self.safely(self.begin, "data", stats):
            return take(source)
        try:
            batch = take(source)
        except StopIteration:
            stats.is_over, self.validates = True, self.is_in_eval_mode()
            raise
        finally:
            self.end()
        self.safely(self.emit, "batch_received", batch)
        return batch

    def _note_backward(self) -> None:
        """A pass trains if a backward follows its batch directly or, as with two loaders in one loop, regularly."""
        self.training_thread = threading.get_ident()
        self.backwards, self.events = self.backwards + 1, self.events + 1
        self.set_validates(False)
        while self._asked:
            if not (stats := self._asked.pop()).is_over:
                stats.rounds += 1
                is_repeated = stats.rounds > 1
                is_frequent = 4 * stats.rounds > self.backwards - stats.first_backward
                stats.trains |= stats is self.iteration or (is_repeated and is_frequent)

    def new_stats(self, source: object, line: Line | None) -> IterationStats:
        if not isinstance(source, DataLoader):
            return IterationStats(line, first_backward=self.backwards)
        is_new = not (source.persistent_workers and source in self._served)
        self._served[source] = True
        starts = source.num_workers > 0 and is_new
        return IterationStats(line, id(innermost(source.dataset)), source.num_workers, starts, self.backwards)
