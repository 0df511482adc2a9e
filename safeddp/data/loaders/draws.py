"""An ordinary sampler's draws for one epoch, made so that they depend only on the seed and the epoch."""

import contextlib
import hashlib
import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import Dataset

from safeddp.data.seeding.transforms import mix
from safeddp.distributed import ranks
from safeddp.errors import SafeDDPError
from safeddp.utils.generators import GENERATORS, globals_restored, seed_globals, seeded
from safeddp.utils.messages import warn

# A sampler is taken to be endless beyond this many draws, and ten times its own or the dataset's length.
ENDLESS = 10**6
_NESTING = 3


class Repeat(int):
    """An index that the epoch has drawn before, and that gets another augmentation this time."""

    earlier: int


def with_repeats_marked(batches: Iterable[Iterable[int]]) -> list[list[int]]:
    counts: Counter[int] = Counter()

    def mark(index: int) -> int:
        counts[index] += 1
        if counts[index] == 1:
            return index
        repeat = Repeat(index)
        repeat.earlier = counts[index] - 1
        return repeat

    return [list(map(mark, batch)) for batch in batches]


def _parts(sampler: object, depth: int = _NESTING) -> Iterator[Any]:
    """Yield a sampler, the samplers that it wraps, and their generators."""
    yield sampler
    for value in list(getattr(sampler, "__dict__", {}).values()) if depth else ():
        is_short_list = isinstance(value, (list, tuple)) and len(value) <= 64
        for each in value if is_short_list else [value]:
            is_sampler = (
                isinstance(each, Iterable) and not isinstance(each, Dataset) and not hasattr(each, "__getitem__")
            )
            if is_sampler or isinstance(each, GENERATORS):
                yield from _parts(each, depth - 1)
    if isinstance(shared := getattr(type(sampler), "R", None), GENERATORS):  # that of MONAI's Randomizable
        yield shared


class Draws:
    """Gives the draws of a `sampler` as batches of one, so that both kinds are dealt to the ranks alike."""

    def __init__(self, sampler: Any, cases: int, is_batched: bool) -> None:
        self._sampler, self._cases, self.is_batched = sampler, cases, is_batched
        self._name = f"train_loader()'s {'batch_sampler' if is_batched else 'sampler'}, a {type(sampler).__name__},"
        if isinstance(sampler, type) or not isinstance(sampler, Iterable):
            raise SafeDDPError(f"{self._name} cannot be iterated. Pass an instance, such as RandomSampler(dataset).")
        for part in _parts(sampler):
            if hasattr(part, "num_replicas") or (hasattr(part, "rank") and hasattr(part, "world_size")):
                raise SafeDDPError(
                    f"{self._name} is distributed already, so the cases would be divided twice. Pass one over the "
                    "whole dataset, such as WeightedRandomSampler, or none in place of a DistributedSampler."
                )

    def of_epoch(self, seed: int, epoch: int) -> list[list[int]]:
        sampler = self._sampler
        with globals_restored(), torch.device("cpu"), contextlib.ExitStack() as borrowed:
            seed_globals(mix("draws", seed, epoch))
            for position, part in enumerate(list(_parts(sampler))):
                if isinstance(part, GENERATORS):
                    borrowed.enter_context(seeded(part, mix("draws", seed, epoch, position)))
                elif callable(getattr(part, "set_epoch", None)):
                    part.set_epoch(epoch)
            limit = max(ENDLESS // (100 if self.is_batched else 1), 10 * self._cases, 10 * self._stated_length())
            drawn = [self._checked(each) for each in itertools.islice(sampler, limit + 1)]
        if len(drawn) > limit:
            raise SafeDDPError(f"{self._name} had not ended after {limit} draws. Have it end with the epoch.")
        if not drawn:
            raise SafeDDPError(
                f"{self._name} drew nothing for epoch {epoch}. It must give its draws each time that it is iterated."
            )
        return drawn

    def _stated_length(self) -> int:
        with contextlib.suppress(TypeError, NotImplementedError):
            return min(len(self._sampler), 100 * ENDLESS) if isinstance(self._sampler, Sized) else 0
        return 0

    def _checked(self, drawn: Any) -> list[int]:
        try:
            indices = [_index(each) for each in drawn] if self.is_batched else [_index(drawn)]
        except TypeError:
            indices = []
        if not indices:
            wanted = "a list of indices" if self.is_batched else "an index"
            raise SafeDDPError(
                f"{self._name} drew {drawn!r:.60}, which is not {wanted}. A sampler gives whole numbers, and a "
                "batch_sampler lists of them."
            )
        for index in indices:
            if not 0 <= index < self._cases:
                raise SafeDDPError(
                    f"{self._name} drew the index {index}, but the dataset has {self._cases} cases. Make it from this "
                    "same dataset, as with one weight for each of its cases."
                )
        return indices

    def _numbers(self) -> set[tuple[tuple[int, str], float]]:
        parts = enumerate(getattr(part, "__dict__", {}) for part in _parts(self._sampler))
        values = (((index, name), value) for index, part in parts for name, value in part.items())
        return {(key, value) for key, value in values if isinstance(value, (int, float))}

    def fingerprint(self, seed: int, epoch: int) -> str:
        """Return a text that tells the epoch's draws from others, having checked that they can be repeated."""
        drawn = None if isinstance(self._sampler, Iterator) else self.of_epoch(seed, epoch)
        numbers = self._numbers()
        if drawn is None or self.of_epoch(seed, epoch) != drawn:
            raise SafeDDPError(
                f"{self._name} does not repeat its draws for the same seed, so ranks and resumed runs could not agree "
                "on them. Its __iter__ must start afresh, change nothing, such as a list by shuffling it in place, and "
                "draw from the global generators of torch, numpy or Python, or from one that is its attribute."
            )
        changed = [name for (_, name), _ in numbers - self._numbers()]
        if changed and ranks.world()[0] == 0:
            warn(
                f"{self._name} changes its {min(changed)} each time that it is iterated, which safeddp does more than "
                "once per epoch. If its draws depend on that, as in a curriculum, give it a set_epoch(epoch) instead."
            )
        return f"{len(drawn)} draws, with the hash {hashlib.blake2b(repr(drawn).encode(), digest_size=4).hexdigest()}"


def _index(value: Any) -> int:
    if isinstance(value, bool) or getattr(value, "dtype", None) is torch.bool:  # a mask is not a list of indices
        raise TypeError
    return operator.index(value)
