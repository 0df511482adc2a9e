"""Walking the nests of dicts, lists and tuples that batches and states are made of."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch


def map_tensors(function: Callable[[Any], Any], data: Any) -> Any:
    """Apply `function` to every tensor. Containers keep their types, and one with no changed tensor is not copied."""
    return _map(function, data)[0]


def _map(function: Callable[[Any], Any], data: Any) -> tuple[Any, bool]:
    # Says whether it changed anything, because torch.compile cannot trace `is` between containers.
    if isinstance(data, torch.Tensor):
        result = function(data)
        return result, result is not data
    changes = {}
    for key, value in _children(data):
        result, changed = _map(function, value)
        if changed:
            changes[key] = result
    return (_with(data, changes), True) if changes else (data, False)


def _children(data: Any) -> list[tuple[Any, Any]]:
    if isinstance(data, (list, tuple)):
        return list(enumerate(data))
    if isinstance(data, (dict, MutableMapping)):
        return list(data.items())
    if hasattr(type(data), "__dataclass_fields__"):
        return [(field.name, getattr(data, field.name, None)) for field in dataclasses.fields(data)]
    return []


def _with(data: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(data, (list, tuple)):
        items = [changes.get(index, item) for index, item in enumerate(data)]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    if type(data) is dict:
        return {**data, **changes}
    if isinstance(data, MutableMapping):
        # A shallow copy of a home-made mapping would share its inner dict, so writing to it would change the original.
        copies = isinstance(data, dict) or hasattr(data, "__copy__")
        mapping = copy.copy(data) if copies else type(data)(dict(data))  # type: ignore[call-arg]
        for key, value in changes.items():
            mapping[key] = value
        return mapping
    instance = copy.copy(data)
    for name, value in changes.items():
        object.__setattr__(instance, name, value)  # the dataclass may be frozen
    return instance


def to_device(data: Any, device: torch.device) -> Any:
    """Move every tensor in a nest to `device`."""
    return map_tensors(lambda tensor: tensor if tensor.device == device else tensor.to(device), data)


def tensors_in(data: Any) -> list[torch.Tensor]:
    if isinstance(data, torch.Tensor):
        return [data]
    return [tensor for _, child in _children(data) for tensor in tensors_in(child)]
