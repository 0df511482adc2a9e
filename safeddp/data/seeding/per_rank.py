"""Giving each rank, worker and epoch its own draws from MONAI's random transforms, in any DataLoader.

https://github.com/Project-MONAI/MONAI/issues/1068
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter, _MultiProcessingDataLoaderIter

from safeddp.data.seeding.transforms import mix, randomizables, state_of
from safeddp.data.workers.hooks import LoaderView
from safeddp.distributed import ranks
from safeddp.patching.patcher import Function, Patcher


def _seed_numpy(generator: np.random.RandomState, seed: int) -> None:
    generator.seed((seed & 0xFFFFFFFF, seed >> 32))  # it takes 32 bits at a time


def _generators(dataset: object) -> Iterator[tuple[Any, Any]]:
    """Yield each generator to reseed, with a fingerprint of its state."""
    # An iterable dataset may shuffle alike on all ranks and then take its share, so its own generator stays.
    owners = [each.owner for each in randomizables(dataset) if not isinstance(each.owner, IterableDataset)]
    for generator in {id(each.R): each.R for each in owners if isinstance(each.R, np.random.RandomState)}.values():
        yield generator, state_of(generator)


def _seed_worker(worker_init_fn: Callable[[int], None] | None, rank: int, worker_id: int) -> None:
    """Seed the transforms first, so that the loader's own `worker_init_fn` can still overrule it."""
    info: Any = get_worker_info()
    # Generators that were equal stay equal: that is how scripts keep an image's and a label's transforms in step.
    kinds: dict[Any, int] = {}
    for generator, state in _generators(info.dataset):
        _seed_numpy(generator, mix(info.seed, rank, kinds.setdefault(state, len(kinds))))
    if worker_init_fn is not None:
        worker_init_fn(worker_id)
    if rank and isinstance(info.dataset, IterableDataset):  # whose workers have one seed on all ranks
        _mix_in_rank(info.dataset, rank)


def _mix_in_rank(dataset: object, rank: int) -> None:
    for generator, state in _generators(dataset):
        _seed_numpy(generator, mix(state, rank))


def seed_each_rank(patch: Patcher) -> None:
    def start_pass(original: Function, iterator: object, /, loader: DataLoader) -> None:
        original(iterator, loader)
        rank = ranks.world()[0]
        if rank == 0 or getattr(loader, "seeds_samples", False):
            return
        if loader.num_workers == 0:
            _mix_in_rank(loader.dataset, rank)
        elif not isinstance(loader.dataset, IterableDataset):  # which may divide its data by this seed
            iterator._base_seed = mix(iterator._base_seed, rank)  # type: ignore[attr-defined]

    def start_workers(original: Function, iterator: object, /, loader: Any) -> None:
        if not getattr(loader, "seeds_samples", False):
            loader = LoaderView(loader, worker_init_fn=partial(_seed_worker, loader.worker_init_fn, ranks.world()[0]))
        original(iterator, loader)

    patch.wrap(_BaseDataLoaderIter, "__init__", start_pass)
    patch.wrap(_MultiProcessingDataLoaderIter, "__init__", start_workers)
