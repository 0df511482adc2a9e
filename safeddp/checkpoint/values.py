"""Turning training state into values that plain `torch.load(weights_only=True)` reads anywhere."""

import argparse
import enum
from collections import Counter, OrderedDict
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import nn

from safeddp.errors import CheckpointError
from safeddp.model.prepared import unwrap

_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.Size, torch.device, torch.dtype)


def _needs_other_opcodes(value: Any) -> bool:
    """Tell whether pickle writes this atom in a way that `weights_only` loading refuses."""
    return (type(value) is bytes and not value) or (type(value) is int and value.bit_length() > 2000)


def plain_state(model: nn.Module) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a state dict with no wrapper's part in its keys, at any depth, and the key that each has in the model."""
    model = unwrap(model)
    parts = [
        f"{path}.{'_orig_mod' if '_orig_mod' in layer._modules else 'module'}"
        for path, layer in model.named_modules(remove_duplicate=False)
        if unwrap(layer) is not layer
    ]

    def plain(key: str) -> str:
        for part in reversed(parts):  # the innermost first
            if f"{key}.".startswith(f"{part}."):
                key = part.rpartition(".")[0] + key[len(part) :]
        return key

    state: Any = model.state_dict()
    result: Any = OrderedDict((plain(key), value) for key, value in state.items())
    result._metadata = {plain(key): value for key, value in getattr(state, "_metadata", {}).items()}
    return result, {plain(key): key for key in (*getattr(state, "_metadata", ()), *state)}


def storable(value: Any, where: str) -> Any:
    """Return `value` as plain data on the CPU. `where` names it in the error, if it has no such form."""
    if type(value) in _ATOMS and not _needs_other_opcodes(value):
        return value
    if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
        return (
            value.as_subclass(torch.Tensor).detach().cpu() if type(value) is not torch.Tensor else value.detach().cpu()
        )
    if isinstance(value, nn.Module):
        return storable(plain_state(value)[0], where)
    if callable(getattr(value, "state_dict", None)) and not isinstance(value, type):
        return storable(value.state_dict(), where)
    if isinstance(value, enum.Enum):
        return storable(value.value, where)
    if isinstance(value, np.generic) and type(value.item()) in _ATOMS:
        return storable(value.item(), where)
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
