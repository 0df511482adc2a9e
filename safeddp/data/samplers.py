"""The samplers of `train_loader` and `eval_loader`: which cases each rank gets."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from safeddp import collectives, ranks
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

    def join_group(self) -> None:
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

    def _share(self) -> range:
        return eval_share(len(self.dataset), self.rank, self.num_replicas)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[int]:
        self._require_current()
        return iter(self._share())

    def __len__(self) -> int:
        return len(self._share())


class TrainSampler(RankSampler):
    """Shuffles all cases alike on every rank, takes this rank's share, and can start in the middle of an epoch."""

    start = 0  # cases of this epoch, on all ranks together, that a restored run skips
    handed_out = 0  # batches that this rank's latest pass has given to the loop

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self.start = epoch, 0
        self.handed_out = 0

    def order(self) -> Sequence[int]:
        """Return this epoch's order of all cases, which is the same for any number of ranks."""
        length = len(self.dataset)  # type: ignore[arg-type]
        if not self.shuffle:
            return range(length)
        generator = torch.Generator().manual_seed((self.seed + self.epoch) % 2**64)
        return torch.randperm(length, generator=generator, device="cpu").tolist()

    def __iter__(self) -> Iterator[int]:
        self._require_current()
        return iter(train_share(self.order(), self.start, self.rank, self.num_replicas))

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.num_replicas)  # type: ignore[arg-type]
