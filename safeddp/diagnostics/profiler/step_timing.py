"""Timing each rank's steps. Rank 0 keeps all ranks' latest figures, for the profile and for the one notice."""

import math
import socket
import sys
import threading
import time
from collections import Counter
from dataclasses import asdict
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from safeddp.diagnostics import probes, sources
from safeddp.diagnostics.check import Listener
from safeddp.diagnostics.events import Forward, IterationStats, Optimization, Pass
from safeddp.diagnostics.profiler import verdicts
from safeddp.diagnostics.profiler.figures import COLUMNS, Figures, Loader
from safeddp.diagnostics.profiler.profile import profile_of
from safeddp.diagnostics.profiler.sampler import Sampler
from safeddp.diagnostics.profiler.samples import Samples
from safeddp.diagnostics.profiler.stopwatch import Account, Stopwatch
from safeddp.diagnostics.runner import Checks, Source
from safeddp.distributed import ranks
from safeddp.patching.patcher import Function, Patcher
from safeddp.utils import timing
from safeddp.utils.messages import describe_line

_WORTH_A_NOTICE = 0.25  # of the time
_SIZES = 64  # of the first steps' inputs
# "step" is from a DDP's forward to the end of the backward, and the optimizer's step, and "compute" is the rest.
# "restart" is the wait for new workers and their first batch.
_PART_OF = {"step": "compute", "restart": "data"}


class StepTiming(Listener):
    name = "step_timing"
    follows: ClassVar[tuple[Source, ...]] = sources.passes, sources.buffers, sources.forwards, sources.backwards
    follows += sources.steps, sources.saves, sources.evaluations, sources.waits

    def __init__(self, runner: Checks, patch: Patcher) -> None:
        super().__init__(runner)
        self._stopwatch, self._samples, self._job, self._patch = Stopwatch(), Samples(patch), runner.job, patch
        self._sampler: Sampler | None = None
        self._made_at = self._began_at = time.monotonic()
        self._steps = -1  # the first belongs to the set-up: workers start, kernels are chosen, and the ranks line up
        self._is_in_step = self._has_advised = False
        self._passes: dict[int, IterationStats] = {}  # the latest over each dataset
        self._saves = self._peak = 0
        self._sizes: list[int] = []
        self._post_at = time.monotonic() + timing.FIGURES_INTERVAL

    @classmethod
    def install(cls, patch: Patcher, runner: Checks) -> None:
        if not runner.job.has_real_speed:
            return
        check = cls(runner, patch)

        def start_workers(original: Function, iterator: object, /, loader: DataLoader) -> None:
            original(iterator, check._samples.view_for_workers(loader) if runner.job.wants_profile else loader)

        patch.wrap(_MultiProcessingDataLoaderIter, "__init__", start_workers)
        check.subscribe(patch)

    def reset(self) -> None:
        """The stopwatch goes on, so that a script which makes several groups gets one profile."""
        self._figures: dict[int, Figures] = {}

    def _begin(self) -> None:
        """Count all earlier time as set-up."""
        self._stopwatch, self._began_at, self._saves = Stopwatch(self._stopwatch.stream), time.monotonic(), 0
        if self._sampler is not None:
            self._sampler.clear()

    def profile_wanted(self) -> None:
        self._sampler = Sampler(self.observer)
        self._patch.callback(self._sampler.stop)
        self._patch.replace(self.observer, "most_waits", math.inf)

    def pass_began(self, started: Pass, loader: DataLoader) -> None:
        if self._job.wants_profile:
            self._samples.watch(loader)
        if self._stopwatch.stream is None and torch.cuda.is_initialized():
            device = ranks.context().device
            if device.type == "cuda" and torch.cuda.memory_reserved(device):  # so that no context is made for this
                self._stopwatch.follow(torch.cuda.current_stream(device))

    def activity_changed(self) -> None:
        observer, stats = self.observer, self.observer.iteration
        account = Account(observer.activity, observer.validates)
        if account.kind == "data" and stats is not None:
            is_restart = stats.starts_workers and stats.requests <= 2
            account = Account("restart" if is_restart else "data", account.validates, stats.dataset_id)
            self._passes[stats.dataset_id], self._is_in_step = stats, False
        elif account.kind == "compute" and self._is_in_step:
            account = Account("step", account.validates)
        if not self._stopwatch.is_running and self._steps < 0:
            if account.kind in ("ranks", "compute") and not account.validates:
                return
            self._begin()
        self._saves += account.kind == "saving"
        self._stopwatch.switch(account)

    def _set_in_step(self, is_in_step: bool) -> None:
        if is_in_step != self._is_in_step and self.observer.training_thread == threading.get_ident():
            self._is_in_step = is_in_step
            self.activity_changed()

    def batch_received(self, batch: object) -> None:
        self._samples.collect()
        self._post_if_due()

    def forward_begins(self, forward: Forward, inputs: list[Tensor]) -> None:
        self._set_in_step(True)
        if 0 <= self._steps == len(self._sizes) < _SIZES:
            self._sizes.append(sum(probes.plain(each).numel() for each in inputs))

    def backward_begins(self, losses: list[Tensor]) -> None:
        if losses and self._steps % 16 == 15 and (loss := probes.plain(losses[0].detach())).is_cuda:
            self._stopwatch.follow(torch.cuda.current_stream(loss.device))
        self._set_in_step(True)

    def backward_ended(self, reached: list[Forward]) -> None:
        if not reached and self.observer.latest_share == "evaluation":  # as for a saliency map
            self._set_in_step(False)
            return
        self._steps += 1
        if self._steps == 0:
            self._begin()
        self._set_in_step(False)
        self._stopwatch.read()
        self._post_if_due()

    def step_begins(self) -> None:
        self._set_in_step(True)

    def stepped(self, record: Optimization, optimizer: Optimizer) -> None:
        self._set_in_step(False)

    def _post_if_due(self) -> None:
        if (now := time.monotonic()) > self._post_at:
            self._post_at, rank = now + timing.FIGURES_INTERVAL, ranks.context().rank
            self.post(rank, self._own_figures(waits=False), [rank])

    def job_ends(self) -> None:
        if self._job.wants_profile:
            self.post("last", self._own_figures(waits=True))

    def _own_figures(self, waits: bool) -> dict[str, Any]:
        stopwatch, seconds = self._stopwatch, dict.fromkeys(COLUMNS, 0.0)
        if self.observer.activity == "compute":
            self.activity_changed()  # which ends the open interval
        stopwatch.read(waits)
        self._samples.collect()
        parts: Any = Counter()
        awaited: Any = Counter()
        for (kind, validates, dataset_id), spent in stopwatch.seconds.items():
            if validates and self._steps >= 0 and kind not in ("ranks", "saving"):  # inference alone is the work itself
                seconds["validation"] += spent
                parts["validation's data"] += spent * (kind in ("data", "restart"))
                continue
            seconds[_PART_OF.get(kind, kind)] += spent
            parts[kind] += spent
            awaited.update({dataset_id: spent} if kind in ("data", "restart") else {})
        loader = None
        for dataset_id, _ in awaited.most_common(1):
            stats = self._passes[dataset_id]
            line, loading = describe_line(*stats.line) if stats.line else "", self._samples.of(dataset_id)
            loader = Loader(line, stats.workers, parts["restart"], loading)
        if stopwatch.stream is not None:  # the largest so far, since the script may reset torch's
            self._peak = max(self._peak, torch.cuda.max_memory_allocated(stopwatch.stream.device))
        figures = Figures(
            node=socket.gethostname(),
            cpus=self._job.cpus,
            setup_seconds=self._began_at - self._made_at,
            steps=max(self._steps, 0),
            saves=self._saves,
            seconds=seconds,
            loader=loader,
            was_debugged=self._job.debugger.was_used,
            outside_seconds=parts["compute"],
            validation_data_seconds=parts["validation's data"],
            lines=self._sampler.lines() if self._sampler else [],
            input_sizes=self._sizes,
            peak_gpu_bytes=self._peak,
        )
        return asdict(figures)

    def compare(self, values: dict[int, Any]) -> None:
        self._figures.update({rank: Figures.of(fields) for rank, fields in values.items()})
        known, size = dict(sorted(self._figures.items())), ranks.context().world_size
        if self._job.wants_profile:
            if 0 in values or len(known) <= 16:  # a large job's is not made again for each rank
                self._job.keep_profile(profile_of(known, size))
        elif 0 in values and len(known) == size and not self._has_advised:
            self._advise(known)

    def _advise(self, known: dict[int, Figures]) -> None:
        if min(each.total for each in known.values()) < timing.ADVICE_AFTER:
            return
        found = verdicts.losses(known, _WORTH_A_NOTICE)
        if found and not any(each.was_debugged for each in known.values()):
            self._has_advised = True
            print(
                f"safeddp: this job could be faster. {found[0].text}\nprofile=True, or --profile, shows more. "
                f"disable=[{self.name!r}] switches this notice off.",
                file=sys.stderr,
                flush=True,
            )
