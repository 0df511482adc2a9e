"""The samplers of `train_loader` and `eval_loader`: which cases each rank gets."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from safeddp.data.loaders.costs import Steps, cuts_by_cost
from safeddp.data.loaders.draws import Draws, with_repeats_marked
from safeddp.data.loaders.position import Plan, Position
from safeddp.data.seeding.transforms import mix
from safeddp.distributed import collectives, ranks
from safeddp.errors import SafeDDPError


def eval_share(length: int, rank: int, world_size: int) -> range:
    """Return a contiguous share with no padding. The first ranks get the odd cases, so rank 0 is never empty."""
    size, odd = divmod(length, world_size)
    start = rank * size + min(rank, odd)
    return range(start, start + size + (rank < odd))


def train_share(order: Sequence[int], done: int, rank: int, world_size: int) -> list[int]:
    """Return a rank's part of `order` after its first `done` cases, padded from its start to the others' length."""
    stop = done + math.ceil((len(order) - done) / world_size) * world_size
    return [order[position % len(order)] for position in range(done + rank, stop, world_size)]


class RankSampler(DistributedSampler[int]):
    """A DistributedSampler, so that frameworks do not divide the share again."""

    def __init__(self, dataset: Any, rank: int, world_size: int, shuffle: bool = False, seed: int = 0) -> None:
        super().__init__(dataset, world_size, rank, shuffle, seed)
        self.made_early = not ranks.has_group()

    def follow_group(self) -> None:
        """Collective. Take this rank's share of a group that came up after the sampler was made."""
        self.rank, self.num_replicas = ranks.world()
        self.seed = collectives.exchange(lambda: self.seed, "the loader's set-up")[0]
        self.num_samples, self.made_early = len(self), False
        self.total_size = self.num_samples * self.num_replicas

    def _require_current(self) -> None:
        if self.made_early and self.num_replicas < ranks.world()[1]:
            raise SafeDDPError(
                "This loader was made before the process group, so it would give every rank all the cases. Make it "
                "inside main_worker, or after safeddp.init()."
            )


class EvalSampler(RankSampler):
    pads = False
    made = 0  # in this process

    def __init__(self, dataset: Any, rank: int, world_size: int, costs: list[float] | None = None) -> None:
        super().__init__(dataset, rank, world_size)
        self.number = EvalSampler.made = EvalSampler.made + 1
        self._costs, self._cuts = costs, costs and cuts_by_cost(costs, world_size)

    def follow_group(self) -> None:
        self._costs = collectives.exchange(lambda: self._costs, "the loader's set-up")[0]
        self._cuts = self._costs and cuts_by_cost(self._costs, ranks.world()[1])
        super().follow_group()

    def _share(self) -> range:
        length = len(self.dataset)  # type: ignore[arg-type]
        if not self._cuts:
            return eval_share(length, self.rank, self.num_replicas)
        if length != self._cuts[-1]:
            raise SafeDDPError(f"eval_loader() has {self._cuts[-1]} costs, but its dataset now has {length} cases.")
        return range(*self._cuts[self.rank : self.rank + 2])

    def __iter__(self) -> Iterator[int]:
        self._require_current()
        return iter(self._share())

    def __len__(self) -> int:
        return len(self._share())


class TrainSampler(Position, RankSampler):
    """Shuffles all cases alike on every rank, takes this rank's share, and can start in the middle of an epoch."""

    def __init__(self, dataset: Any, rank: int, world_size: int, shuffle: bool, seed: int) -> None:
        RankSampler.__init__(self, dataset, rank, world_size, shuffle, seed)
        Position.__init__(self)
        self.steps: Steps | None = None  # with `cost` or `total_batch_size`

    def refresh(self) -> None:
        """Called as a pass begins."""

    def size(self, plan: Plan | None = None) -> int:
        """Return how many cases a pass has on all ranks together, without padding. By default, the epoch's first."""
        length = len(self.dataset)  # type: ignore[arg-type]
        return self.steps.rounded(length) if self.steps else length

    def order(self, plan: Plan) -> Sequence[int]:
        """Return a pass's order of all cases, which is the same for any number of ranks."""
        order: Sequence[int] = range(len(self.dataset))  # type: ignore[arg-type]
        if self.shuffle:
            generator = torch.Generator().manual_seed((plan.seed + plan.epoch) % 2**64)
            order = torch.randperm(len(order), generator=generator, device="cpu").tolist()
        if self.steps is None:
            return order
        return self.steps.arrange(order, lambda index: [index], mix("steps", *plan[:2]) if self.shuffle else None)

    def __iter__(self) -> Iterator[int]:
        self._require_current()
        plan = self.next_plan()
        return iter(train_share(self.order(plan), plan.start, self.rank, self.num_replicas))

    def __len__(self) -> int:
        return math.ceil(self.size() / self.num_replicas)


class DrawnSampler(TrainSampler):
    """Deals out the draws of the script's own sampler. For a batch sampler, it counts batches in place of cases."""

    pads = False  # for padding_warning, which takes more samples than cases for padding

    def __init__(self, dataset: Any, rank: int, world_size: int, seed: int, draws: Draws) -> None:
        super().__init__(dataset, rank, world_size, True, seed)
        self._draws = draws
        self._known: dict[tuple[int, int], list[list[int]]] = {}  # by seed and epoch, since the last pass began

    def require_same_draws(self) -> None:
        """Collective."""
        collectives.require_same(
            collectives.exchange(lambda: self._draws.fingerprint(self.seed, self.epoch), "train_loader()"),
            "train_loader()'s sampler draws differently on the ranks.",
            "Give each the same sampler over the whole dataset: the same weights, no seed of the rank's own, and no "
            "set's order.",
        )

    def follow_group(self) -> None:
        super().follow_group()
        self.require_same_draws()

    def refresh(self) -> None:
        self._known = {}  # the script may have changed the sampler's weights

    def _drawn(self, plan: Plan | None) -> list[list[int]]:
        if (key := (plan.seed, plan.epoch) if plan else (self.seed, self.epoch)) not in self._known:
            drawn = self._draws.of_epoch(*key)
            drawn = self.steps.arrange(drawn, list, mix("steps", *key)) if self.steps else drawn
            self._known = {**dict(list(self._known.items())[-1:]), key: drawn}
        return self._known[key]

    def order(self, plan: Plan) -> Sequence[int]:
        return [index for batch in self._drawn(plan) for index in batch]

    def size(self, plan: Plan | None = None) -> int:
        return len(self._drawn(plan))

    def batches(self) -> list[list[int]]:
        """Return this rank's share of the draws. A repeat is counted in the whole epoch, padding included."""
        self._require_current()
        plan = self.next_plan()
        drawn, skipped, size = self._drawn(plan), plan.start, self.num_replicas
        stop = skipped + math.ceil((len(drawn) - skipped) / size) * size
        return with_repeats_marked(drawn[each % len(drawn)] for each in range(stop))[skipped + self.rank :: size]

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self.batches())


class WholeBatches:
    """The `batch_sampler` of a loader that was given one."""

    def __init__(self, sampler: DrawnSampler) -> None:
        self.sampler = sampler

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.sampler.batches())

    def __len__(self) -> int:
        return len(self.sampler)
