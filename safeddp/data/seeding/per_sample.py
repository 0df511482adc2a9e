"""Seeding each sample by itself, so that its augmentation is the same for any number of workers or ranks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from monai.transforms import Randomizable
from torch.utils.data import Subset, get_worker_info

from safeddp.data.loaders.draws import Repeat
from safeddp.data.loaders.samplers import TrainSampler
from safeddp.data.seeding.paired import paired_positions
from safeddp.data.seeding.transforms import mix, randomizables
from safeddp.utils.generators import globals_restored, seed_globals


class Request(NamedTuple):
    """What the loader asks of its dataset. The seed travels with it, so persistent workers need not know the epoch."""

    seed: int
    indices: Any


class SeededIndices:
    """A loader's batches of indices, as requests."""

    def __init__(self, indices: Any, sampler: TrainSampler) -> None:
        self._indices, self._sampler = indices, sampler

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Request]:
        seed = mix(*self._sampler.next_plan()[:2])
        return iter([Request(seed, indices) for indices in self._indices])


class SeededDataset:
    def __init__(self, dataset: Any, global_seed: int | None, in_background: Callable[[], bool] | None = None) -> None:
        """`global_seed` is that of MONAI's `set_determinism`. `in_background` is for loading with no workers."""
        self.dataset, self._global_seed, self._in_background = dataset, global_seed, in_background
        self._seeds_globals = True
        # Each owner, its position and its generator. Found on first use, so in the worker and after worker_init_fn.
        self._owners: list[tuple[Any, int, Any]] = []

    def __getitem__(self, request: Request) -> Any:
        with self._generators_restored():
            self._seed(request.seed, request.indices)
            return self.dataset[int(request.indices)]

    def __getitems__(self, request: Request) -> Any:
        with self._generators_restored():
            inner = self.dataset
            while isinstance(inner, Subset):
                inner = inner.dataset
            if getattr(inner, "__getitems__", None):  # it makes whole batches, so a batch is all that can be seeded
                self._seed(request.seed, request.indices[0])
                return self.dataset.__getitems__(list(map(int, request.indices)))
            samples = []
            for index in request.indices:
                self._seed(request.seed, index)
                samples.append(self.dataset[int(index)])
            return samples

    def _seed(self, epoch_seed: int, index: int) -> None:
        seed = mix(epoch_seed, int(index), index.earlier) if isinstance(index, Repeat) else mix(epoch_seed, index)
        if self._seeds_globals:
            seed_globals(seed)
        for owner, position, generator in self._owners[not self._seeds_globals :]:
            generator.seed((seed >> 30 ^ position) & 0xFFFFFFFF)
            owner.R = generator  # each time, since a dataset may replace it to keep image and label in step

    @contextlib.contextmanager
    def _generators_restored(self) -> Iterator[None]:
        """In the training process, put all generators back afterwards."""
        if not self._owners:
            # The class's own generator comes first. It is global, and serves transforms that are made on the fly.
            found = [(Randomizable, mix()), *paired_positions(randomizables(self.dataset), self._global_seed)]
            self._owners = [(owner, position, np.random.RandomState(0)) for owner, position in found]
        if get_worker_info() is not None:
            yield
            return
        # The loop draws from the global generators meanwhile, so a background thread must leave them alone.
        self._seeds_globals = not (self._in_background and self._in_background())
        before = [owner.R for owner, _, _ in self._owners]
        try:
            with globals_restored() if self._seeds_globals else contextlib.nullcontext():
                yield
        finally:
            for (owner, _, _), generator in zip(self._owners, before, strict=True):
                owner.R = generator


def show_real_dataset() -> None:
    """In a worker, make `get_worker_info().dataset` the user's own."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
