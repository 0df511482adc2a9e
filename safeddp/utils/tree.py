"""Walking the nests of dicts, lists and tuples that batches and states are made of."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch


def map_tensors(function: Callable[[Any], Any], data: object, whole: tuple[type, ...] = ()) -> Any:
    """Apply `function` to every tensor, and to containers of the types in `whole`.

    Other containers keep their types, and one with no changed tensor is not copied.
    """
    return _map(function, data, (torch.Tensor, *whole))[0]


def _map(function: Callable[[Any], Any], data: object, leaves: tuple[type, ...]) -> tuple[Any, bool]:
    # Says whether it changed anything, because torch.compile cannot trace `is` between containers.
    if isinstance(data, leaves):
        result = function(data)
        return result, result is not data
    changes = {}
    for key, value in children(data):
        result, changed = _map(function, value, leaves)
        if changed:
            changes[key] = result
    return (_with(data, changes), True) if changes else (data, False)


def children(data: Any) -> list[tuple[Any, Any]]:
    if isinstance(data, (list, tuple)):
        return list(enumerate(data))
    if isinstance(data, (dict, MutableMapping)):
        return list(data.items())
    if hasattr(type(data), "__dataclass_fields__"):
        return [(field.name, getattr(data, field.name, None)) for field in dataclasses.fields(data)]
    return []


def _with(data: object, changes: dict[Any, Any]) -> Any:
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


def _put(data: object, key: Any, value: Any) -> None:
    if isinstance(data, (list, MutableMapping)):
        data[key] = value
    else:
        object.__setattr__(data, key, value)


@contextmanager
def replaced_in_place(function: Callable[[Any], Any], data: object) -> Iterator[Any]:
    """Like `map_tensors`, but mutable containers stay themselves, and get their tensors back after the block."""
    originals: dict[int, tuple[Any, Any]] = {}  # by the replacement's id, which keeping it reserves
    changed = []

    def visit(value: object) -> Any:
        if isinstance(value, torch.Tensor):
            result = function(value)
        else:
            changes = {key: new for key, child in children(value) if (new := visit(child)) is not child}
            result = _with(value, changes) if changes and isinstance(value, tuple) else value
            if changes and result is value:
                changed.append(value)
                for key, new in changes.items():
                    _put(value, key, new)
        originals[id(result)] = value, result
        return result

    try:
        yield visit(data)
    finally:
        for container in changed:
            for key, child in children(container):
                if id(child) in originals:
                    _put(container, key, originals[id(child)][0])
        originals.clear()  # `visit` refers to itself, and would keep each batch until the next garbage collection
        changed.clear()


def to_device(data: object, device: torch.device) -> Any:
    """Move every tensor in a nest to `device`."""
    return map_tensors(lambda tensor: tensor if tensor.device == device else tensor.to(device), data)


def tensors_in(data: object, within_objects: int = 0) -> list[torch.Tensor]:
    """`within_objects` is how deep to look into the attributes of objects that are neither containers nor modules."""
    if isinstance(data, torch.Tensor):
        return [data]
    inner = children(data)
    if within_objects and not inner and not callable(data):
        return tensors_in(getattr(data, "__dict__", None), within_objects - 1)
    return [tensor for _, child in inner for tensor in tensors_in(child, within_objects)]
