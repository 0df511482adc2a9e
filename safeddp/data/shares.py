"""Which cases each rank gets."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DistributedSampler


def eval_share(length: int, rank: int, world_size: int) -> range:
    """Return a contiguous share with no padding. The first ranks get the odd cases, so rank 0 is never empty."""
    size, odd = divmod(length, world_size)
    start = rank * size + min(rank, odd)
    return range(start, start + size + (rank < odd))


def train_share(order: Sequence[int], done: int, rank: int, world_size: int) -> list[int]:
    """Return a rank's part of `order` after its first `done` cases, padded from its start to the others' length."""
    stop = done + math.ceil((len(order) - done) / world_size) * world_size
    return [order[position % len(order)] for position in range(done + rank, stop, world_size)]


class EvalSampler(DistributedSampler[int]):
    """A DistributedSampler, so that frameworks do not divide the share again."""

    pads = False

    def __init__(self, dataset: Any, rank: int, world_size: int) -> None:
        super().__init__(dataset, world_size, rank, shuffle=False)
        self._share = eval_share(len(dataset), rank, world_size)
        self.num_samples, self.total_size = len(self._share), len(dataset)

    def __iter__(self) -> Iterator[int]:
        return iter(self._share)


class TrainSampler(DistributedSampler[int]):
    """A DistributedSampler that can start in the middle of an epoch."""

    def __init__(self, dataset: Any, rank: int, world_size: int, shuffle: bool, seed: int) -> None:
        super().__init__(dataset, world_size, rank, shuffle, seed)
        self.start = 0  # cases of this epoch, on all ranks together, that a restored run skips
        self.handed_out = 0  # batches that this rank's latest pass has given to the loop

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
        return iter(train_share(self.order(), self.start, self.rank, self.num_replicas))

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.num_replicas)  # type: ignore[arg-type]
