"""Telling whether the ranks mean the same cases and the same transforms, which are other objects in each process."""

import dataclasses
import hashlib
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from monai.data import Dataset
from monai.transforms import Transform
from torch.utils.data import ConcatDataset, Subset

_LISTS = (list, tuple, range, np.ndarray, torch.Tensor)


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


def summarize_case(case: Any, content: Callable[[np.ndarray], Any] = lambda array: f"array{list(array.shape)}") -> Any:
    """Return what names a case, in a form that is the same in every process."""
    if dataclasses.is_dataclass(case) or type(case).__name__ in ("Namespace", "SimpleNamespace"):
        case = getattr(case, "__dict__", None) or {
            each.name: getattr(case, each.name) for each in dataclasses.fields(case)
        }
    if isinstance(case, Mapping):
        return {str(key): summarize_case(case[key], content) for key in sorted(case, key=str)}
    if isinstance(case, torch.Tensor) and case.layout is torch.strided:
        dense = case.detach().as_subclass(torch.Tensor).cpu()
        case = (dense.float() if dense.dtype is torch.bfloat16 else dense).numpy()
    if isinstance(case, np.ndarray):
        return summarize_case(case.tolist(), content) if case.dtype.kind in "OU" else content(case)
    if isinstance(case, (list, tuple, range)):
        return [summarize_case(each, content) for each in case]
    return str(case) if isinstance(case, (str, bytes, os.PathLike, numbers.Number)) else type(case).__name__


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
    return data if isinstance(data, _LISTS) else None


def fingerprint(value: object) -> str:
    whole = summarize_case(value, lambda array: hashlib.sha256(array.tobytes()).hexdigest())
    return hashlib.sha256(repr(whole).encode(errors="replace")).hexdigest()[:8]
