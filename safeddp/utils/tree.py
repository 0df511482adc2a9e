"""Walking the nests of dicts, lists and tuples that batches and states are made of."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

Keys = tuple[object, ...]  # the way to a value through nested dicts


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
    return (with_children(data, changes), True) if changes else (data, False)


def children(data: Any) -> list[tuple[Any, Any]]:
    if isinstance(data, (list, tuple)):
        return list(enumerate(data))
    if isinstance(data, (dict, MutableMapping)):
        return list(data.items())
    if hasattr(type(data), "__dataclass_fields__"):
        return [(field.name, getattr(data, field.name, None)) for field in dataclasses.fields(data)]
    return []


def with_children(data: object, changes: dict[Any, Any]) -> Any:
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


def _contents(container: Any) -> dict[Any, Any]:
    return dict(children(container)) if isinstance(container, (list, MutableMapping)) else dict(vars(container))


def _pairs(original: object, copied: object) -> Iterator[tuple[Any, Any]]:
    if original is not copied:
        yield original, copied
        for (_, ours), (_, theirs) in zip(children(original), children(copied), strict=True):
            yield from _pairs(ours, theirs)


def write_back(original: object, copied: object) -> Callable[..., None]:
    """`copied` is from `map_tensors`. Return a function that repeats in `original` what was since written into it.

    That function may be given another, which it applies to each new value.
    """
    pairs = list(_pairs(original, copied))
    originals = {id(theirs): ours for ours, theirs in pairs}
    mutable = [each for each in pairs if isinstance(each[0], (list, MutableMapping)) or _is_plain_dataclass(each[0])]
    snapshots = [_contents(theirs) for _, theirs in mutable]

    def write(finish: Callable[[Any], Any] = lambda value: value) -> None:
        for (ours, theirs), before in zip(mutable, snapshots, strict=True):
            now, kept = _contents(theirs), set(map(id, before.values()))
            if now.keys() == before.keys() and all(now[key] is before[key] for key in now):
                continue
            now = {
                key: originals.get(id(each), each) if id(each) in kept else finish(each) for key, each in now.items()
            }
            if isinstance(ours, list):
                ours[:] = now.values()
            else:
                table = ours if isinstance(ours, MutableMapping) else vars(ours)
                for key in before.keys() - now.keys():
                    del table[key]
                table.update(now)
        pairs.clear()  # which has kept the ids apart

    return write


def _is_plain_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and hasattr(value, "__dict__")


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


def by_keys(value: object, keys: Keys = ()) -> dict[Keys, Any]:
    """Flatten nested dicts."""
    if isinstance(value, Mapping):
        return {at: leaf for key, each in value.items() for at, leaf in by_keys(each, (*keys, key)).items()}
    return {keys: value}


def subscripts(keys: Keys) -> str:
    return "".join(f"[{each!r}]" for each in keys)
