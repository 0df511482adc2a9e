"""Turning training state into values that plain `torch.load(weights_only=True)` reads anywhere."""

import argparse
import enum
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import nn

from safeddp.checkpoint import sharding
from safeddp.errors import CheckpointError
from safeddp.model.prepared import unwrap

MAX_DEPTH = 100  # of containers in containers
_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.Size, torch.device, torch.dtype)


def _needs_other_opcodes(value: object) -> bool:
    """Tell whether pickle writes this atom in a way that `weights_only` loading refuses."""
    return (type(value) is bytes and not value) or (type(value) is int and value.bit_length() > 2000)


def metadata_of(state: object) -> Mapping[str, Any]:
    """Return a state dict's records of its layers, such as their versions."""
    metadata = getattr(state, "_metadata", None)
    return metadata if isinstance(metadata, Mapping) else {}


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


def storable(state: object, where: str, on_shard: Callable[[Any, str], object]) -> Any:
    """Return `state` as plain data on the CPU. `where` names it in the error, if it has no such form.

    What the ranks hold in parts is replaced by `on_shard(value, where)`. Shared containers stay shared, as in a pickle.
    """
    done: dict[int, tuple[object, object]] = {}  # by id: the result, and the value to keep it alive
    open_places: dict[int, str] = {}

    def convert(value: object, where: str) -> Any:
        if type(value) in _ATOMS and not _needs_other_opcodes(value):
            return value
        if id(value) in open_places:
            raise CheckpointError(f"{where} is {open_places[id(value)]}, which thus contains itself. Leave it out.")
        if len(open_places) > MAX_DEPTH:
            raise CheckpointError(f"{where:.100}... is nested more than {MAX_DEPTH} deep. Save it in a flatter form.")
        if id(value) not in done:
            sharding.require_supported(value, where)
            open_places[id(value)] = where
            is_shard = sharding.is_shard(value)
            result = on_shard(value, where) if is_shard else _plain_form(value, where, convert)  # noqa: F821
            del open_places[id(value)]
            done[id(value)] = result, value
        return done[id(value)][0]

    try:
        return convert(state, where)
    finally:  # it refers to itself, and would keep the model and its copies until the next garbage collection
        del convert


def _plain_form(value: Any, where: str, convert: Callable[[Any, str], Any]) -> Any:
    if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
        return (
            value.as_subclass(torch.Tensor).detach().cpu() if type(value) is not torch.Tensor else value.detach().cpu()
        )
    if isinstance(value, nn.Module):
        return convert(plain_state(value)[0], where)
    if callable(getattr(value, "state_dict", None)) and not isinstance(value, type):
        return convert(value.state_dict(), where)
    if isinstance(value, enum.Enum):
        return convert(value.value, where)
    if isinstance(value, np.generic) and type(value.item()) in _ATOMS:
        return convert(value.item(), where)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, argparse.Namespace):
        return convert(vars(value), where)
    if isinstance(value, Mapping):
        items = {convert(key, f"a key of {where}"): convert(each, f"{where}[{key!r}]") for key, each in value.items()}
        kind: Any = type(value) if type(value) in (OrderedDict, Counter) else dict
        result = kind(items)
        if kind is OrderedDict and hasattr(value, "_metadata"):  # the layers' versions, which loading consults
            result._metadata = convert(value._metadata, where)
        return result
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(convert(each, f"{where}[{index}]") for index, each in enumerate(value))
    raise CheckpointError(
        f"{where} is a {type(value).__module__}.{type(value).__qualname__}, which could not be read back without "
        "running code. Store numbers, strings, tensors, containers of those, or an object that has state_dict()."
    )
