"""Turning training state into values that plain `torch.load(weights_only=True)` reads anywhere."""

import argparse
from collections import Counter, OrderedDict
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import nn

from safeddp.errors import CheckpointError
from safeddp.model.plain import to_tensor
from safeddp.model.prepared import unwrap

_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.Size, torch.device, torch.dtype)


def storable(value: Any, where: str) -> Any:
    """Return `value` as plain data on the CPU. `where` names it in the error, if it has no such form."""
    if type(value) in _ATOMS:
        return value
    if isinstance(value, torch.Tensor):
        return to_tensor(value).detach().cpu()
    if callable(getattr(value, "state_dict", None)) and not isinstance(value, type):
        return storable((unwrap(value) if isinstance(value, nn.Module) else value).state_dict(), where)
    if isinstance(value, np.generic) and type(value.item()) in _ATOMS:
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, argparse.Namespace):
        return storable(vars(value), where)
    if isinstance(value, Mapping):
        items = {storable(key, f"a key of {where}"): storable(each, f"{where}[{key!r}]") for key, each in value.items()}
        kind: Any = type(value) if type(value) in (OrderedDict, Counter) else dict
        result = kind(items)
        if kind is OrderedDict and hasattr(value, "_metadata"):  # the layers' versions, which loading consults
            result._metadata = storable(value._metadata, where)
        return result
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(storable(each, f"{where}[{index}]") for index, each in enumerate(value))
    raise CheckpointError(
        f"{where} is a {type(value).__module__}.{type(value).__qualname__}, which could not be read back without "
        "running code. Store numbers, strings, tensors, containers of those, or an object that has state_dict()."
    )
