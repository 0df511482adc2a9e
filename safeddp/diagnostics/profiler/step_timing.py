"""Timing each rank's steps. Rank 0 keeps all ranks' latest figures, for the profile and for the one notice."""

import socket
import sys
import threading
import time
from dataclasses import asdict
from typing import Any, ClassVar

import psutil
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from safeddp.diagnostics import probes, sources
from safeddp.diagnostics.check import Listener
from safeddp.diagnostics.events import Forward, IterationStats, Pass
from safeddp.diagnostics.profiler import verdicts
from safeddp.diagnostics.profiler.figures import Figures, Loader
from safeddp.diagnostics.profiler.ledger import Ledger
from safeddp.diagnostics.profiler.profile import profile_of
from safeddp.diagnostics.profiler.samples import Samples
from safeddp.diagnostics.runner import Checks, Source
from safeddp.distributed import ranks
from safeddp.patching.patcher import Function, Patcher
from safeddp.utils import timing
from safeddp.utils.messages import describe_line

_WORTH_A_NOTICE = 0.25  # of the time
_MEMORY_POINTS = 32


class StepTiming(Listener):
    name = "step_timing"
    follows: ClassVar[tuple[Source, ...]] = (
        sources.passes,
        sources.buffers,
        sources.forwards,
        sources.backwards,
        sources.saves,
    )
    follows += sources.evaluations, sources.waits

    def __init__(self, runner: Checks, patch: Patcher) -> None:
        super().__init__(runner)
        self._ledger, self._samples, self._job = Ledger(), Samples(patch), runner.job
        self._trained: IterationStats | None = None  # the latest pass that trained
        self._latest: IterationStats | None = None
        self._restarts, self._has_advised = 0, False
        self._memory: list[list[int]] = []
        self._stride = 1  # steps between two looks at the memory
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
        """The ledger goes on, so that a script which makes several groups gets one profile."""
        self._figures: dict[int, Figures] = {}

    def pass_began(self, started: Pass, loader: DataLoader) -> None:
        if self._job.wants_profile:
            self._samples.watch(loader)
        if self._ledger.stopwatch.stream is None and torch.cuda.is_initialized():
            device = ranks.context().device
            if device.type == "cuda" and torch.cuda.memory_reserved(device):  # so that no context is made for this
                self._ledger.stopwatch.follow(torch.cuda.current_stream(device))

    def activity_changed(self) -> None:
        self._ledger.switch(self.observer.activity, self.observer.iteration)

    def batch_taken(self, started: Pass, batch: object) -> None:
        if self.observer.training_thread == threading.get_ident():
            self._latest = started.stats
            self._samples.collect()
            self._post_if_due()

    def backward_begins(self, losses: list[Tensor]) -> None:
        if losses and self._ledger.steps % 16 == 0 and (loss := probes.plain(losses[0].detach())).is_cuda:
            self._ledger.stopwatch.follow(torch.cuda.current_stream(loss.device))

    def backward_ended(self, reached: list[Forward]) -> None:
        stats, ledger = self.observer.iteration, self._ledger
        ledger.end_step(stats)
        if stats is not None and stats is not self._trained:
            self._restarts += stats.starts_workers and self._trained is not None and stats.rounds == 1
            self._trained = stats
        if self._job.wants_profile:
            self._samples.collect()
            if ledger.steps % self._stride == 0:
                self._note_memory()
        self._post_if_due()

    def _note_memory(self) -> None:
        host, stream = psutil.Process().memory_info(), self._ledger.stopwatch.stream
        on_gpu = torch.cuda.memory_allocated(stream.device) if stream else 0
        # Without what is shared, since a mapped cache grows as it is read.
        self._memory.append([self._ledger.steps, host.rss - getattr(host, "shared", 0), on_gpu])
        if len(self._memory) > _MEMORY_POINTS:
            self._memory, self._stride = self._memory[::2], 2 * self._stride

    def _post_if_due(self) -> None:
        if (now := time.monotonic()) > self._post_at:
            self._post_at, rank = now + timing.FIGURES_INTERVAL, ranks.world()[0]
            self.post(rank, self._own_figures(waits=False), [rank])

    def job_ends(self) -> None:
        if self._job.wants_profile:
            self.post("last", self._own_figures(waits=True))

    def _own_figures(self, waits: bool) -> dict[str, Any]:
        ledger = self._ledger
        if self.observer.activity == "compute":
            self.activity_changed()  # which ends the open interval
        ledger.stopwatch.read(waits)
        self._samples.collect()
        (seconds, restarting), loader = ledger.totals(), None
        # A long pass may have left the ledger's latest, and a job may only infer.
        if (stats := ledger.most_awaited() or self._trained or self._latest) is not None:
            line, loading = describe_line(*stats.line) if stats.line else "", self._samples.of(stats.dataset_id)
            loader = Loader(line, stats.workers, stats.batch_size, self._restarts, restarting, loading)
        node: str = socket.gethostname()
        counts = ledger.setup_seconds, ledger.steps, ledger.saves
        return asdict(
            Figures(node, self._job.cpus, *counts, seconds, loader, self._memory, self._job.debugger.was_used)
        )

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
