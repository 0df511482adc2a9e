"""Giving each rank, worker and epoch its own draws from MONAI's random transforms, in any DataLoader."""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, dataloader, get_worker_info

from safeddp import ranks
from safeddp.data.workers.hooks import LoaderView
from safeddp.patching import patches

_LEAVES = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor, type, ModuleType)
_DEEP = 100
_LONG = 64  # a container with more items than this, and data as its first, is taken to be all data


def mix(*numbers: Any) -> int:
    """Return a 62-bit seed that depends on all of `numbers`, so that near inputs give unrelated streams."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest(), "big") >> 2


def _seed_numpy(generator: Any, seed: int) -> None:
    generator.seed((seed & 0xFFFFFFFF, seed >> 32))  # it takes 32 bits at a time


class Found(NamedTuple):
    """A MONAI object with a generator."""

    owner: Any
    position: int  # a number for its place in the dataset
    holders: tuple[Any, ...]  # the objects with generators through which it was reached, outermost first


def randomizables(dataset: Any) -> list[Found]:
    """Return every MONAI object with a generator that `dataset` leads to.

    As in MONAI's own seeding, the datasets in a list start from the same position, which keeps a ZipDataset's image and
    label pipelines in step. Unlike that, it looks inside a dataset that has a generator, such as DecathlonDataset.
    """
    module = sys.modules.get("monai.transforms.transform")
    if module is None:
        return []
    found, seen = [], set()

    def visit(item: Any, parent: int, ordinal: int, holders: tuple[Any, ...], depth: int) -> int:
        if isinstance(item, _LEAVES) or id(item) in seen or depth > _DEEP:
            return ordinal
        seen.add(id(item))
        children = _references(item, module.Randomizable)
        if isinstance(item, module.Randomizable):
            position, inner = mix(parent, ordinal), 0
            found.append(Found(item, position, holders))
            for child in children:
                inner = visit(child, position, inner, (*holders, item), depth + 1)
            return ordinal + 1
        in_transform = bool(holders) and not isinstance(holders[-1], Dataset)
        side_by_side, start = isinstance(item, (list, tuple)) and not in_transform, ordinal
        for child in children:
            own_start = start if side_by_side and _is_dataset(child) else ordinal
            ordinal = max(ordinal, visit(child, parent, own_start, holders, depth + 1))
        return ordinal

    visit(dataset, 0, 0, (), 0)
    return found


def _is_dataset(item: Any) -> bool:
    is_indexed = hasattr(type(item), "__getitem__") and not isinstance(item, (list, tuple, dict))
    return isinstance(item, Dataset) or (is_indexed and not callable(item))


def state_of(generator: np.random.RandomState) -> Hashable:
    """Return a value that is equal for generators that will draw alike."""
    state: Any = generator.get_state(legacy=False)["state"]
    return (*state["key"][:4].tolist(), state["pos"]) if "key" in state else repr(state)


def _references(item: Any, randomizable: type) -> list[Any]:
    if isinstance(item, (list, tuple, dict)):
        values = item.values() if isinstance(item, dict) else item
        first = next(iter(values), None)
        return list(values) if len(item) <= _LONG or callable(first) or isinstance(first, Dataset) else []
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, FunctionType):
        named = [item.__globals__.get(name) for name in item.__code__.co_names]
        cells = []
        for cell in item.__closure__ or ():
            with contextlib.suppress(ValueError):  # not filled yet
                cells.append(cell.cell_contents)
        return cells + [each for each in named if isinstance(each, randomizable)]
    methods = [getattr(type(item), name, None) for name in ("__getitem__", "__iter__", "__call__")]  # may use globals
    return [*getattr(item, "__dict__", {}).values(), *(each for each in methods if isinstance(each, FunctionType))]


def _generators(dataset: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each generator to reseed, with a fingerprint of its state."""
    # An iterable dataset may shuffle alike on all ranks and then take its share, so its own generator stays.
    owners = [each.owner for each in randomizables(dataset) if not isinstance(each.owner, IterableDataset)]
    for generator in {id(each.R): each.R for each in owners if isinstance(each.R, np.random.RandomState)}.values():
        yield generator, state_of(generator)


class _SeedWorker:
    """A worker_init_fn that seeds the transforms first, so that the loader's own can still overrule it."""

    def __init__(self, worker_init_fn: Callable[[int], None] | None, rank: int) -> None:
        self._worker_init_fn, self._rank = worker_init_fn, rank

    def __call__(self, worker_id: int) -> None:
        info: Any = get_worker_info()
        # Generators that were equal stay equal: that is how scripts keep an image's and a label's transforms in step.
        kinds: dict[Any, int] = {}
        for generator, state in _generators(info.dataset):
            _seed_numpy(generator, mix(info.seed, self._rank, kinds.setdefault(state, len(kinds))))
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker_id)
        if self._rank and isinstance(info.dataset, IterableDataset):  # whose workers have one seed on all ranks
            _set_apart(info.dataset, self._rank)


def _set_apart(dataset: Any, rank: int) -> None:
    for generator, state in _generators(dataset):
        _seed_numpy(generator, mix(state, rank))


@contextlib.contextmanager
def seeds_differ_between_ranks() -> Iterator[None]:
    def start_pass(original: Any, iterator: Any, /, loader: Any) -> None:
        original(iterator, loader)
        rank = ranks.world()[0]
        if rank == 0 or getattr(loader, "seeds_samples", False):
            return
        if loader.num_workers == 0:
            _set_apart(loader.dataset, rank)
        elif loader._dataset_kind == dataloader._DatasetKind.Map:  # an iterable one may divide its data by this seed
            iterator._base_seed = mix(iterator._base_seed, rank)

    def start_workers(original: Any, iterator: Any, /, loader: Any) -> None:
        if not getattr(loader, "seeds_samples", False):
            loader = LoaderView(loader, worker_init_fn=_SeedWorker(loader.worker_init_fn, ranks.world()[0]))
        original(iterator, loader)

    with (
        patches.wrapped(dataloader._BaseDataLoaderIter, "__init__", start_pass),
        patches.wrapped(dataloader._MultiProcessingDataLoaderIter, "__init__", start_workers),
    ):
        yield
