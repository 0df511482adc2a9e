"""Walking the nests of dicts, lists and tuples that batches and states are made of."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch


def map_leaves(function: Callable[[Any], Any], data: Any) -> Any:
    """Apply `function` to every leaf. Containers keep their types, and one with no changed leaf is not copied."""
    if isinstance(data, torch.Tensor):
        return function(data)
    if isinstance(data, (list, tuple)):
        items = [map_leaves(function, item) for item in data]
        if all(new is old for new, old in zip(items, data, strict=True)):
            return data
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    if isinstance(data, (dict, MutableMapping)):
        changed = _changed(function, dict(data.items()))
        if not changed:
            return data
        result = dict(data) if type(data) is dict else _copy_mapping(data)
        for key, value in changed.items():
            result[key] = value
        return result
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        changed = _changed(
            function, {field.name: getattr(data, field.name, None) for field in dataclasses.fields(data)}
        )
        instance = copy.copy(data) if changed else data
        for name, value in changed.items():
            object.__setattr__(instance, name, value)  # it may be frozen
        return instance
    return function(data)


def _changed(function: Callable[[Any], Any], items: dict[Any, Any]) -> dict[Any, Any]:
    mapped = {key: map_leaves(function, value) for key, value in items.items()}
    return {key: value for key, value in mapped.items() if value is not items[key]}


def _copy_mapping(data: Any) -> Any:
    # A shallow copy of a home-made mapping would share its inner dict, and writing to it would change the original.
    return copy.copy(data) if isinstance(data, dict) or hasattr(data, "__copy__") else type(data)(dict(data))


def to_device(data: Any, device: torch.device) -> Any:
    """Move every tensor in a nest to `device`."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.device != device:
            return leaf.to(device)
        return leaf

    return map_leaves(move, data)
