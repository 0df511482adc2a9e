"""Computing the items that a cache keeps, with errors that name the case."""

import collections
import contextlib
import copy
import errno
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from monai.data import CacheDataset, Dataset
from monai.transforms import Transform
from torch.utils.data import ConcatDataset, Subset

from safeddp.data.loaders.case_lists import case_at, names_in
from safeddp.errors import SafeDDPError
from safeddp.system import limits

T = TypeVar("T")


def transforms_in(item: object, found: dict[int, Any]) -> dict[int, Any]:
    """Return the transforms by id, in an order that is the same on all ranks.

    `applied_operations` names a transform by its id, which `Invertd` checks, and which differs between processes.
    """
    if isinstance(item, Transform) and id(item) not in found:
        found[id(item)] = item
        item = vars(item)
    if isinstance(item, (list, tuple, dict)):
        for each in item.values() if isinstance(item, dict) else item:
            transforms_in(each, found)
    return found


def cases_of(data: object) -> Any:
    """Return the cases of `data` without loading any, or None if only loading them would tell."""
    if isinstance(data, Subset):
        cases = cases_of(data.dataset)
        return None if cases is None else [cases[index] for index in data.indices]
    if isinstance(data, ConcatDataset):
        parts = [cases_of(each) for each in data.datasets]
        return None if any(each is None for each in parts) else [case for each in parts for case in each]
    if isinstance(data, Dataset) and len(data) == len(data.data):
        return cases_of(data.data)
    return data if isinstance(data, (list, tuple, range, np.ndarray, torch.Tensor)) else None


def copy_with(original: T, **changes: object) -> T:
    """The copy shares the original's parts, whose generators draw, and whose ids go into `applied_operations`."""
    made = object.__new__(type(original))
    vars(made).update(vars(original), **changes)
    return made


class _Copies(Sequence[Any]):
    """A first transform may write into the case that it is given, which is then no longer the same case."""

    def __init__(self, cases: Any) -> None:
        self._cases = cases

    def __len__(self) -> int:
        return len(self._cases)

    def __getitem__(self, index: Any) -> Any:
        case = self._cases[index]
        try:
            return copy.deepcopy(case)
        except Exception:  # it holds an open file or the like
            return copy.copy(case) if isinstance(case, (dict, list)) else case


class Source:
    """A dataset's cached cases, by their positions in its cache."""

    def __init__(self, dataset: CacheDataset, indices: Sequence[int], copies: bool) -> None:
        # A copy with no cache, which keeps these cases and transforms whatever the script does with the dataset.
        cases = list(dataset.data) if type(dataset.data) is list else dataset.data
        self.dataset, self.indices = copy_with(dataset, _cache=[], data=cases), indices
        self._loader = copy_with(self.dataset, data=_Copies(cases)) if copies else self.dataset

    def __len__(self) -> int:
        return len(self.indices)

    def case(self, position: int) -> object:
        return self.dataset.data[self.indices[position]]

    def load(self, position: int) -> Any:
        with self.naming_case(position, "loaded"):
            return self._loader._load_cache_item(self.indices[position])

    @contextlib.contextmanager
    def naming_case(self, position: int, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__ is not None:  # MONAI's own says only which transform it was applying
                cause = cause.__cause__
            index = self.indices[position]
            names = names_in(case_at(self.dataset.data, index))
            case = f" ({', '.join(names):.500})" * bool(names)
            hint = " `ulimit -f` holds for shared memory too." * (getattr(cause, "errno", 0) == errno.EFBIG)
            raise SafeDDPError(f"Case {index}{case} cannot be {verb}: {type(cause).__name__}: {cause}{hint}") from error

    def map(self, function: Callable[[int], T], positions: Sequence[int]) -> Generator[T, None, None]:
        """Use the dataset's `num_workers` threads. Unlike a pool's map, this holds no more results than that."""
        threads = self.dataset.num_workers or limits.usable_cpus()
        if threads == 1:
            yield from map(function, positions)
            return
        with ThreadPoolExecutor(threads) as pool:
            submitted = (pool.submit(function, each) for each in positions)
            running = collections.deque(itertools.islice(submitted, threads))
            while running:
                running.extend(itertools.islice(submitted, 1))
                yield running.popleft().result()
