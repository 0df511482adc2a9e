"""Finding the random MONAI transforms that a dataset leads to, and deriving seeds for them."""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Hashable
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

_LEAVES = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor, type, ModuleType)
_DEEP = 100
_LONG = 64  # a container with more items than this, and data as its first, is taken to be all data


def mix(*numbers: object) -> int:
    """Return a 62-bit seed that depends on all of `numbers`, so that near inputs give unrelated streams."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest(), "big") >> 2


class Found(NamedTuple):
    """A MONAI object with a generator."""

    owner: Any
    position: int  # a number for its place in the dataset
    holders: tuple[Any, ...]  # the objects with generators through which it was reached, outermost first


def randomizables(dataset: object) -> list[Found]:
    """Return every MONAI object with a generator that `dataset` leads to.

    As in MONAI's own seeding, the datasets in a list start from the same position, which keeps a ZipDataset's image and
    label pipelines in step. Unlike that, it looks inside a dataset that has a generator, such as DecathlonDataset.
    """
    module = sys.modules.get("monai.transforms.transform")
    if module is None:
        return []
    found, seen = [], set()

    def visit(item: object, parent: int, ordinal: int, holders: tuple[Any, ...], depth: int) -> int:
        if isinstance(item, _LEAVES) or id(item) in seen or depth > _DEEP:
            return ordinal
        seen.add(id(item))
        children = _references(item, module.Randomizable)
        if isinstance(item, module.Randomizable):
            position, inner = mix(parent, ordinal), 0
            found.append(Found(item, position, holders))
            for child in children:
                inner = visit(child, position, inner, (*holders, item), depth + 1)  # noqa: F821
            return ordinal + 1
        in_transform = bool(holders) and not isinstance(holders[-1], Dataset)
        side_by_side, start = isinstance(item, (list, tuple)) and not in_transform, ordinal
        for child in children:
            own_start = start if side_by_side and _is_dataset(child) else ordinal
            ordinal = max(ordinal, visit(child, parent, own_start, holders, depth + 1))  # noqa: F821
        return ordinal

    visit(dataset, 0, 0, (), 0)
    del visit  # it refers to itself, and would keep the dataset until the next garbage collection
    return found


def _is_dataset(item: object) -> bool:
    is_indexed = hasattr(type(item), "__getitem__") and not isinstance(item, (list, tuple, dict))
    return isinstance(item, Dataset) or (is_indexed and not callable(item))


def state_of(generator: np.random.RandomState) -> Hashable:
    """Return a value that is equal for generators that will draw alike."""
    state: Any = generator.get_state(legacy=False)["state"]
    return (*state["key"][:4].tolist(), state["pos"]) if "key" in state else repr(state)


def _references(item: object, randomizable: type) -> list[Any]:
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
