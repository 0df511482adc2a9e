"""Checks of how a script uses its samplers. Rank 0 can make them alone."""

import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from safeddp.data.loaders.samplers import TrainSampler
from safeddp.diagnostics import sources
from safeddp.diagnostics.check import Check
from safeddp.diagnostics.events import Pass, Save
from safeddp.distributed import ranks
from safeddp.utils.messages import Line
from safeddp.utils.tree import children


def _is_second_batch(started: Pass) -> bool:
    """One batch alone is a peek."""
    return started.batches == 1 and started.sampler is not None and ranks.context().is_main


class RepeatedOrder(Check):
    """https://github.com/pytorch/pytorch/issues/31232"""

    name, follows = "set_epoch_warning", (sources.passes, sources.epochs)

    def reset(self) -> None:
        self._used = WeakIdKeyDictionary()  # by sampler: the order of its last pass

    def epoch_set(self, sampler: object) -> None:
        self._used.pop(sampler, None)

    def batch_wanted(self, started: Pass) -> None:
        sampler = started.sampler
        if _is_second_batch(started) and getattr(sampler, "shuffle", False) and not isinstance(sampler, TrainSampler):
            order = sampler.epoch, getattr(sampler, "seed", 0)
            before, self._used[sampler] = self._used.get(sampler), (order, weakref.ref(started))
            if before is not None and before[0] == order and before[1]() is not started:
                self.report(
                    "this DistributedSampler repeats its last order, because set_epoch() was not called since its last "
                    "pass.\nCall sampler.set_epoch(epoch) before each pass, or use safeddp.train_loader.",
                    started.line,
                )


class Padding(Check):
    """https://github.com/pytorch/pytorch/issues/25162"""

    name, follows = "padding_warning", (sources.passes, sources.forwards, sources.backwards, sources.evaluations)

    def reset(self) -> None:
        self._untrained: weakref.WeakSet[Pass] = weakref.WeakSet()

    def pass_began(self, started: Pass, loader: DataLoader) -> None:
        if threading.get_ident() not in self.observer.requests:  # or a dataset fills its queue from this loader
            self._untrained.add(started)

    def backward_begins(self, losses: list[Tensor]) -> None:
        self._untrained.clear()

    def batch_wanted(self, started: Pass) -> None:
        sampler = started.sampler
        if not _is_second_batch(started) or started not in self._untrained:
            return
        in_eval_mode = [not each.ddp().module.training for each in self.observer.models()]
        if torch.is_grad_enabled() and not any(in_eval_mode or [self.observer.has_evaluated]):
            return
        # A loader's own thread runs ahead of the loop, so there the lack of a backward proves nothing.
        if threading.current_thread() is not threading.main_thread() and getattr(sampler, "shuffle", False):
            return
        pads = getattr(sampler, "pads", True) and getattr(sampler, "make_even", True)
        pads = pads and not hasattr(sampler, "valid_length")  # by which MONAI's research scripts leave the padding out
        if pads and sampler.total_size > (cases := len(sampler.dataset)):
            self.report(
                f"this loop seems to evaluate through a sampler that pads {cases} cases to {sampler.total_size} for "
                f"{sampler.num_replicas} ranks, so {sampler.total_size - cases} count twice in a metric, unless the "
                "script leaves the padding out itself.\nIf it does not, use safeddp.eval_loader, and safeddp.aggregate "
                "after the loop. If it does, pass disable=['padding_warning'].",
                started.line,
            )


@dataclass
class _Counted:
    """A pass that may move a train_loader's epoch."""

    epoch: int
    origin: object  # the sampler's, which is a new object after each set_epoch or restore
    backwards: int  # before it
    line: Line | None
    site: str


class LostEpoch(Check):
    """A pass is idle if no backward comes before the loader's next pass, since a script may first list its batches."""

    name, follows = "epoch_check", (sources.passes, sources.backwards)

    def reset(self) -> None:
        self._latest = WeakIdKeyDictionary()  # by sampler
        self._idle = WeakIdKeyDictionary()  # likewise, until it shows whether the job trains

    def _idle_pass(self, sampler: Any) -> _Counted | None:
        last = self._latest.get(sampler)
        has_moved = last and last.origin is sampler.origin and not sampler.is_held and sampler.epoch > last.epoch
        return last if has_moved and last.backwards == self.observer.backwards else None

    def pass_began(self, started: Pass, loader: DataLoader) -> None:
        sampler = started.sampler
        if isinstance(sampler, TrainSampler) and not sampler.is_held and ranks.context().is_main:
            # A short loader that is cycled may give a step several passes.
            if (idle := self._idle_pass(sampler)) and idle.site != started.site:
                self._idle.setdefault(sampler, idle)
            self._latest[sampler] = _Counted(
                sampler.epoch, sampler.origin, self.observer.backwards, started.line, started.site
            )

    def backward_begins(self, losses: list[Tensor]) -> None:
        for sampler, idle in list(self._idle.items()) if len(self._idle) else ():
            del self._idle[sampler]
            if idle.origin is sampler.origin and not sampler.is_held:
                self._report(idle)

    def save_begins(self, save: Save) -> None:
        for _, entry in children(save.state) if self.observer.backwards and save.kind != "torch.save" else ():
            sampler = entry.sampler if isinstance(entry, DataLoader) else None
            if isinstance(sampler, TrainSampler) and (idle := self._idle_pass(sampler)):
                self._report(idle)

    def _report(self, idle: _Counted) -> None:
        self.report(
            f"this pass over a train_loader had no backward(), but it used up epoch {idle.epoch}. So loader.epoch runs "
            "ahead, and a run that resumes by it trains too little.\nLoop with `for epoch in loader.epochs(n)`, in "
            "which only each epoch's first pass counts, or read the cases through safeddp.eval_loader.",
            idle.line,
        )
