"""Gathering all ranks' arguments to a loss whose formula is unknown."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor, nn

from safeddp.distributed import collectives, on_device
from safeddp.distributed.on_device import Layout
from safeddp.errors import SafeDDPError
from safeddp.utils.tree import children, map_tensors, tensors_in

OPERATION = "sync_loss()"
_ADVICE = "Or call gather(..., grad=True) on what holds the cases, and the loss itself on the results."


def _leaves(value: object, name: str) -> dict[str, Any]:
    inner = children(value)
    found = {at: leaf for key, each in inner for at, leaf in _leaves(each, f"{name}[{key!r}]").items()}
    return found if inner else {name: value}


def holds_cases(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and not isinstance(value, nn.Parameter)


def _describe(name: str, value: Any) -> Layout | str:
    """Return the layout of what is gathered, or else a text that must be the same on all ranks."""
    if holds_cases(value):
        return Layout.of(value)
    if isinstance(value, nn.Parameter) or callable(value):
        return f"a {type(value).__name__}"
    if isinstance(value, (Tensor, np.ndarray)) and value.ndim == 0:
        return repr(value.item())
    if isinstance(value, (np.ndarray, set)) or tensors_in(value, within_objects=3):
        raise SafeDDPError(f"It cannot gather {name}, which is a {type(value).__name__}. Pass tensors. {_ADVICE}")
    is_plain = value is None or isinstance(value, (Number, np.generic, str, bytes))
    return repr(value) if is_plain else f"a {type(value).__name__}"


def _describe_all(leaves: Mapping[str, object]) -> dict[str, Layout | str]:
    found = {name: _describe(name, value) for name, value in leaves.items()}
    batches = {name: each for name, each in found.items() if isinstance(each, Layout)}
    if len({each.shape[0] for each in batches.values()}) != 1:
        shapes = (
            ", ".join(f"{name} is {list(each.shape)}" for name, each in batches.items()) or "there is no such tensor"
        )
        raise SafeDDPError(
            f"This loss's tensors are concatenated along the first axis, so each needs one row per case, but "
            f"{shapes}. Keep what is not per case, such as class weights, inside the loss. {_ADVICE}"
        )
    return found


def gathered(args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[tuple[object, ...], dict[str, object]]:
    """Collective. Return the arguments with all ranks' cases in each batch-first tensor."""
    named = {**{f"argument {index + 1}": each for index, each in enumerate(args)}, **kwargs}
    leaves = {at: leaf for name, each in named.items() for at, leaf in _leaves(each, name).items()}
    described = collectives.exchange(lambda: _describe_all(leaves), OPERATION)
    layouts: dict[str, list[Any]] = {}
    for name, parts in collectives.by_name(described, "absent").items():
        if all(isinstance(each, Layout) for each in parts):
            on_device.require_same_layout(parts, f"{OPERATION}, for {name},")
            layouts[name] = parts
        else:
            problem = f"{OPERATION} cannot gather {name}, which differs between the ranks and is no batch-first tensor."
            collectives.require_same(parts, problem, f"Make it one, or give every rank the same value. {_ADVICE}")
    whole = {
        id(leaves[name]): on_device.concatenate(leaves[name], parts, OPERATION, used_alike=True)
        for name, parts in layouts.items()
    }
    return map_tensors(lambda tensor: whole.get(id(tensor), tensor), (args, kwargs))
