"""Checks that the ranks divide one list of cases, and train on different batches of it."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.weak import WeakIdKeyDictionary

from safeddp.data.loaders import case_lists
from safeddp.data.loaders.case_lists import CaseList, case_at, few_values, names_in
from safeddp.data.loaders.samplers import DrawnSampler, EvalSampler, RankSampler, TrainSampler
from safeddp.diagnostics import probes, sources
from safeddp.diagnostics.check import Check
from safeddp.diagnostics.events import Forward, IterationStats, Pass
from safeddp.distributed import ranks
from safeddp.utils.messages import by_rank, name_ranks

_LOADERS_PER_SITE = 16  # a script may make a new one for each epoch


def _order_of(sampler: Any) -> str:
    """Describe what decides a sampler's order. That of a class of the script's own may mean anything."""
    if isinstance(sampler, DrawnSampler):
        return f"draws with the hash {zlib.crc32(np.asarray(sampler.order(sampler.next_plan())).tobytes()):08x}"
    if isinstance(sampler, TrainSampler) and sampler.shuffle:
        return "seed {}, epoch {}".format(*sampler.next_plan())
    is_known = type(sampler).__module__.partition(".")[0] in ("safeddp", "torch", "monai")
    return f"seed {sampler.seed}, epoch {sampler.epoch}" if is_known and sampler.shuffle else ""


class CaseLists(Check):
    name, follows = "case_list_check", (sources.passes,)

    def reset(self) -> None:
        self._passes: Counter[tuple[str, int]] = Counter()  # by site, and the sampler's number there
        self._samplers: Counter[str] = Counter()
        self._numbers = WeakIdKeyDictionary()  # by sampler and site, since one rank alone may peek elsewhere

    def pass_began(self, started: Pass, loader: DataLoader) -> None:
        sampler = started.sampler
        if started.share is None or sampler.num_replicas == 1 or not isinstance(started.dataset, Sized):
            return
        numbers = self._numbers.setdefault(sampler, {})
        if started.site not in numbers:
            numbers[started.site] = self._samplers[started.site] % _LOADERS_PER_SITE
            self._samplers[started.site] += 1
        self._passes[key := (started.site, numbers[started.site])] += 1
        count = self._passes[key]
        if count.bit_count() == 1 and self._samplers[started.site] <= _LOADERS_PER_SITE:  # passes 1, 2, 4 and so on
            kinds = {TrainSampler: "train_loader()", EvalSampler: "eval_loader()"}
            user = next((name for kind, name in kinds.items() if isinstance(sampler, kind)), "a DistributedSampler")
            number = sampler.number if isinstance(sampler, EvalSampler) else None
            self.post([key, count], [CaseList.of(started.dataset), _order_of(sampler), number, user, started.line])

    def compare(self, values: dict[int, Any]) -> None:
        *_, user, line = next(iter(values.values()))
        if len({each[2] for each in values.values()}) > 1:  # other loaders, as when a rank skips an empty share
            return
        orders = {rank: order for rank, (_, order, *_) in values.items()}
        if found := case_lists.difference({rank: CaseList(*each[0]) for rank, each in values.items()}, user):
            self.report(found.text, line, found.topic, is_error=found.is_certain and user.endswith("_loader()"))
        elif len(set(orders.values())) > 1:
            self.report(
                f"the ranks shuffle the cases of {user} differently, so a pass misses some cases and repeats others.\n"
                f"{by_rank((rank, order or 'no shuffle') for rank, order in orders.items())}\n"
                "Give the sampler the same seed and weights on all ranks, and call set_epoch(epoch) on all.",
                line,
            )


_EVIDENCE = 24  # bits; independent ranks draw alike by chance about once in 2**this times
_BITS_OF_A_STREAM = 8  # in a batch of an iterable dataset, whose size is unknown
_BATCHES_SEEN = 64  # of a loader, at most


class _Start:
    """The first batches of one loader."""

    def __init__(self, key: object, started: Pass, is_in_order: bool) -> None:
        self.key, self.line, self.is_in_order = key, started.line, is_in_order
        self.is_iterable = isinstance(started.dataset, IterableDataset) or not isinstance(started.dataset, Sized)
        self.marks: list[int | None] = []  # a hash for each batch
        self.bits, self.trained, self.size, self.example = 0.0, 0, 0, ""
        self.is_over = False

    def add(self, started: Pass, batch: object) -> None:
        indices = started.indices_of(started.batches - 1) if self.is_in_order and not self.is_iterable else []
        names = [name for index in indices[:8] for name in names_in(case_at(started.dataset, index))]
        tensors = probes.first_tensors(batch, 8)
        values = list(map(few_values, tensors))
        known = values if values and None not in values else names
        self.marks.append(_hash(known) if known else None)
        self.size = len(tensors[0]) if tensors and tensors[0].ndim else 0
        self.example = self.example or ", ".join(names[:2])
        seen = self.marks
        if seen[-1] not in seen[:-1]:
            cases = max(len(started.dataset), 2) if indices else 0
            self.bits += math.log2(cases) * min(len(indices), 8) if cases else _BITS_OF_A_STREAM
        elif len(set(seen)) > 1:  # a small dataset repeats itself; one constant batch is a stand-in
            self.bits += 0.5


def _hash(value: object) -> int:
    return zlib.crc32(repr(value).encode(errors="replace"))


class SameBatches(Check):
    """Batches are compared by their values. Names count only where those cannot be read, as on a GPU."""

    name = "same_batch_check"
    follows = sources.passes, sources.indices, sources.buffers, sources.forwards, sources.backwards

    def reset(self) -> None:
        self._of_loaders = WeakIdKeyDictionary()
        self._of_passes = WeakIdKeyDictionary()
        self._loaders: Counter[str] = Counter()
        self._fresh: dict[_Start, IterationStats] = {}  # that have given a batch since the last backward
        self._largest: int | None = None  # batch that a forward has had since then

    def pass_began(self, started: Pass, loader: DataLoader) -> None:
        if isinstance(started.sampler, RankSampler) or ranks.world()[1] == 1:
            return
        if loader not in self._of_loaders and self._loaders[started.site] < _LOADERS_PER_SITE:
            self._loaders[started.site] += 1
            key = started.site, self._loaders[started.site]
            self._of_loaders[loader] = _Start(key, started, getattr(loader, "in_order", True))
        if loader in self._of_loaders and not self._of_loaders[loader].is_over:
            self._of_passes[started] = self._of_loaders[loader]

    def batch_taken(self, started: Pass, batch: object) -> None:
        start = self._of_passes.get(started)
        if start is not None and len(start.marks) == _BATCHES_SEEN:
            start.is_over = True
        if start is not None and not start.is_over:
            with torch.inference_mode(False):
                start.add(started, batch)
            self._fresh[start] = started.stats

    def forward_begins(self, forward: Forward, inputs: list[Tensor]) -> None:
        if self._fresh and forward.batch_size is not None:
            self._largest = max(self._largest or 0, forward.batch_size)

    def backward_ended(self, reached: list[Forward]) -> None:
        if not self._fresh or not (shared := [each for each in reached if each.model.is_shared]):
            return
        # A pass with no requests is read by a thread of the script's own, which hides what becomes of its batches.
        fresh = self._fresh.copy().items()
        starts = [start for start, stats in fresh if (stats.trains or not stats.requests) and not start.is_over]
        largest, self._fresh, self._largest = self._largest, {}, None
        for start in starts:
            # A script may divide the data itself: by slicing each batch, or by skipping the other ranks' batches.
            start.is_over = largest is not None and largest * 1.5 <= max(each.size for each in starts)
            start.trained += 1
            if not start.is_over and start.bits >= _EVIDENCE and start.trained > max(0.6 * len(start.marks), 1):
                start.is_over = True
                self.post(start.key, [start.marks, start.example, start.is_iterable, start.line], shared[0].model.peers)

    def compare(self, values: dict[int, Any]) -> None:
        # A thread that prefetches may be further ahead on one rank.
        length = min(len(marks) for marks, *_ in values.values())
        alike = defaultdict(list)
        for rank, (marks, *_) in values.items():
            if None not in marks and len(set(marks[:length])) > 1:
                alike[tuple(marks[:length])].append(rank)
        if same := next((each for each in alike.values() if len(each) > 1), None):
            _, example, is_iterable, line = values[same[0]]
            remedy = (
                "The dataset is iterable, and seems to ignore the rank. Have each rank yield its own part, as by "
                "safeddp.context().rank and .world_size."
                if is_iterable
                else "Use safeddp.train_loader(dataset), which also takes a sampler= such as a weighted one, or give "
                "each rank's DistributedSampler its own global rank. If the dataset ignores its index, as a patch "
                "queue does, give each rank its own cases or seed inside it, as by TorchIO's subject_sampler=."
            )
            self.report(
                f"{name_ranks(same)} train on the same batches, so they do one rank's work {len(same)} times.\n"
                f"  The first {length} are the same{f', beginning with {example:.200}' if example else ''}.\n"
                f"{remedy}",
                line,
            )
