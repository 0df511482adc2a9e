"""Where two items differ by more than rounding, which varies with the processor and the number of threads."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from monai.utils import TraceKeys

_ROUNDING = 1e-5  # of float32, in which a float64 result may have been computed too


def _are_close(one: np.ndarray, other: np.ndarray, eps: float = 0.0) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if np.array_equal(one, other, equal_nan=one.dtype.kind in "Mm"):
        return True
    if one.dtype.kind not in "fc":
        return False
    tolerance, finite = max(_ROUNDING, 2 * eps, 2 * float(np.finfo(one.dtype).eps)), np.abs(one[np.isfinite(one)])
    typical = float(finite.mean(dtype=np.float64)) if finite.size else 0.0  # a sum near zero rounds as its terms do
    return bool(np.isclose(one, other, tolerance, tolerance * typical, equal_nan=True).all())


def _voxels(tensor: torch.Tensor) -> np.ndarray:
    plain = tensor.detach().as_subclass(torch.Tensor)
    return (plain.float() if plain.dtype is torch.bfloat16 else plain).numpy(force=True)


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor):
        eps = torch.finfo(one.dtype).eps if one.is_floating_point() else 0.0
        return one.dtype == other.dtype and _are_close(_voxels(one), _voxels(other), eps)
    if isinstance(one, (np.ndarray, np.generic, float, complex)):
        return _are_close(np.asarray(one), np.asarray(other))
    return one is other or bool(one == other)


def differences(one: Any, other: Any, place: str = "item") -> Iterator[str]:
    if type(one) is not type(other):
        yield place
    elif isinstance(one, Mapping):
        if one.keys() != other.keys() or (place == "item" and list(one) != list(other)):
            yield f"the keys of {place}"
        for key in one:
            # A transform's record has the address of an object that may have lasted for one call.
            if key in other and not (key == TraceKeys.ID and TraceKeys.CLASS_NAME in one):
                yield from differences(one[key], other[key], f"{place}[{key!r}]")
    elif isinstance(one, np.ndarray) and one.dtype.hasobject:
        yield from differences(one.tolist(), other.tolist(), place)
    elif isinstance(one, (list, tuple)):
        if len(one) != len(other):
            yield f"the length of {place}"
        for index, pair in enumerate(zip(one, other, strict=False)):
            yield from differences(*pair, f"{place}[{index}]")
    else:
        if not _are_equal(one, other):
            yield place
        if isinstance(one, torch.Tensor):
            yield from differences(vars(one), vars(other), f"{place}.__dict__")
