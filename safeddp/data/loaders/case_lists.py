"""Which cases a dataset lists, without loading any, and whether the ranks list the same. It imports no MONAI."""

import bisect
import hashlib
import numbers
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Sized
from itertools import takewhile, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from safeddp.utils.messages import by_rank

COMPARED = 2000  # evenly spaced cases of a longer list
_MARKS = 64  # cases whose places are compared
_VALUES = 8  # of an array
_LISTS = (list, tuple, range, np.ndarray, torch.Tensor)
_FROM_LISTS = "Dataset", "CacheDataset", "PersistentDataset", "SharedCacheDataset"


class Index(int):
    """A place in a dataset whose cases only loading would tell."""


def _follows_its_list(data: Any) -> bool:
    """Return whether an item of one of MONAI's datasets is made from its entry in `data` alone."""
    methods = type(data).__getitem__, type(data)._transform
    return all(
        each.__module__.startswith(("monai.", "safeddp.")) and each.__qualname__.partition(".")[0] in _FROM_LISTS
        for each in methods
    )


def case_at(data: Any, index: int, may_guess: bool = True) -> object:
    """Return a case's entry. A guess is good enough to show, or to compare the ranks, but not to stand for the case."""
    if isinstance(data, Subset):
        return case_at(data.dataset, int(data.indices[index]), may_guess)
    if isinstance(data, ConcatDataset):
        part = bisect.bisect_right(data.cumulative_sizes, index)
        return case_at(data.datasets[part], index - (data.cumulative_sizes[part - 1] if part else 0), may_guess)
    if isinstance(data, TensorDataset):
        return [each[index] for each in data.tensors]
    if isinstance(data, _LISTS):
        return data[index]
    length, monai_data = len(data), sys.modules.get("monai.data")
    if type(data) is getattr(monai_data, "ImageDataset", None) and not may_guess:
        return [each[index] for each in (data.image_files, data.seg_files, data.labels) if each is not None]
    if isinstance(data, getattr(monai_data, "Dataset", ())) and hasattr(data, "data"):
        # A SmartCacheDataset, for one, is shorter than its list.
        is_whole = isinstance(data.data, Sized) and len(data.data) == length
        is_known = is_whole and (may_guess or _follows_its_list(data))
        return case_at(data.data, index, may_guess) if is_known else Index(index)
    if not may_guess:
        return Index(index)
    # A script's own dataset usually keeps a list of its files. Its other lists may hold anything, such as a cache.
    lists = [each for each in getattr(data, "__dict__", {}).values() if isinstance(each, (list, tuple, np.ndarray))]
    entries = [each[index] for each in lists if getattr(each, "ndim", 1) and len(each) == length]
    table = getattr(sys.modules.get("pandas"), "DataFrame", ())
    tables = [each for each in getattr(data, "__dict__", {}).values() if isinstance(each, table)]
    entries += [each.iloc[index].tolist() for each in tables if len(each) == length]
    return next(filter(None, map(names_in, entries)), None) or Index(index)


def _leaves(case: object, depth: int = 4) -> Iterator[object]:
    if isinstance(case, Mapping) and depth:
        for key in sorted(case, key=str):
            yield from _leaves(case[key], depth - 1)
    elif isinstance(case, (list, tuple)) and depth:
        for each in case[: 4 * _VALUES]:
            yield from _leaves(each, depth - 1)
    else:
        yield case


def names_in(case: object) -> list[str]:
    """Return the paths and other texts in a case."""
    return [str(each) for each in _leaves(case) if isinstance(each, (str, os.PathLike))]


def few_values(array: np.ndarray | torch.Tensor) -> list[Any] | None:
    """Return values from all over an array, or None if reading them would wait for a GPU."""
    if isinstance(array, torch.Tensor):
        if not array.is_cpu or array.layout is not torch.strided or array.is_nested:
            return None
        array = array.as_subclass(torch.Tensor).detach()
        array = (array.float() if array.dtype is torch.bfloat16 else array).numpy()
    return array.flat[:: array.size // _VALUES | 1].tolist() if array.dtype.kind in "biuf" else None


def _values_in(case: object) -> list[str]:
    found = []
    for each in _leaves(case):
        values = few_values(each) if isinstance(each, (np.ndarray, torch.Tensor)) else [each]
        numbers_only = [value for value in values or () if isinstance(value, numbers.Real)]
        # Rounded, since nodes may compute them a little differently.
        found += [f"{value:.4g}" if isinstance(value, float) else str(value) for value in numbers_only]
    return found


def _without_folders(paths: Sequence[str]) -> list[str]:
    """Keep only the last parts that tell them apart, since each node or rank may have its own folder."""
    parts, distinct = [each.split("/") for each in paths], len(set(paths))
    if len(parts) == 1:
        return parts[0][-1:]
    folders = zip(*(each[:-1] for each in parts), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, folders)))
    kept = [""] * len(parts)
    for names in zip_longest(*(each[shared:][::-1] for each in parts), fillvalue=""):
        if len(set(names)) > 1 and len(set(kept)) < distinct:
            kept = [f"{name}/{rest}" if rest else name for name, rest in zip(names, kept, strict=True)]
    return kept


def _hash(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(errors="replace"), digest_size=6).hexdigest()


class CaseList(NamedTuple):
    length: int
    in_order: str  # a hash
    as_set: str
    start: str  # its first cases, to show
    names: list[str]  # a hash of each field's file names, and of its shortened paths, unless they are a few classes
    places: dict[str, int]  # of the cases with the lowest hashes, which another rank that has them picks too

    @classmethod
    def of(cls, dataset: Any, most: int = COMPARED) -> "CaseList":
        length = len(dataset)
        count = min(length, most)
        cases = [case_at(dataset, position * length // count) for position in range(count)]
        names = [names_in(each) for each in cases]
        fields: list[Any] = [cases] if cases and all(isinstance(each, Index) for each in cases) else []
        for field in range(max(map(len, names), default=0)):
            rows = [each for each in names if len(each) > field]
            fields.append([os.path.basename(each[field]) for each in rows])
            shortened = _without_folders([each[field] for each in rows])
            fields += [shortened] * (not all(each.startswith("tmp") for each in shortened))  # as from mkdtemp
            for row, name in zip(rows, shortened, strict=True):
                row[field] = name
        rows = [list(filter(None, each)) or _values_in(case) for each, case in zip(names, cases, strict=True)]
        texts = [" ".join(each) for each in rows]
        start = ", ".join(f"{each[0]:.40}" if each else "?" for each in rows[:3])
        varying = [_hash(each) for each in fields if len(set(each)) > max(1, min(4, count - 1))][: 2 * _VALUES]
        counts = Counter(texts)
        places = sorted((_hash(text), place) for place, text in enumerate(texts) if counts[text] == 1)
        return cls(length, _hash(texts), _hash(sorted(texts)), start, varying, dict(places[:_MARKS]))


def _surely_differ(one: CaseList, other: CaseList) -> bool:
    """Folders may be a rank's own, and so may values, such as random stand-ins for images."""
    if one.length != other.length:
        return True
    if one.in_order == other.in_order:
        return False
    if one.names and other.names and set(one.names).isdisjoint(other.names):
        return True
    moved = sum(other.places.get(case, place) != place for case, place in one.places.items())
    return one.as_set == other.as_set or moved > len(one.places) / 8


class Difference(NamedTuple):
    text: str
    topic: str
    is_certain: bool


def difference(lists: Mapping[int, CaseList], user: str) -> Difference | None:
    """Describe how the ranks' lists differ, if they do. `user` is what divides them."""
    hashes = sorted({f"{each.length} {each.in_order}" for each in lists.values()})
    if len(hashes) == 1:
        return None
    unordered = (
        "Sort a list that comes from a set, glob or listdir, and give a shuffle one seed on all ranks. Or use rank 0's "
        "list everywhere: cases = safeddp.broadcast(cases)."
    )
    other_cases = (
        "Give a random split one seed on all ranks, and do not partition the data first: each rank needs all of it."
    )
    if len({(each.length, each.as_set) for each in lists.values()}) == 1:
        cause = f"They have the same cases in different orders. {unordered}"
    elif all(each.length <= COMPARED for each in lists.values()):
        cause = f"They have different cases. {other_cases} {unordered}"
    else:
        cause = f"Their cases or their orders differ. {other_cases} {unordered}"
    rows = [(rank, f"{each.length} cases: {each.start}, ... (hash {each.in_order})") for rank, each in lists.items()]
    problem = f"the ranks give {user} different lists of cases, so a pass misses some cases or repeats others."
    first, *others = lists.values()
    is_certain = any(_surely_differ(first, each) for each in others)
    return Difference(f"{problem}\n{by_rank(sorted(rows))}\n{cause}", repr(hashes), is_certain)
