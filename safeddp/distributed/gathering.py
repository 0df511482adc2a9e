"""`gather`: every rank's values, concatenated along the first axis."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch

from safeddp.distributed import collectives, on_device
from safeddp.errors import SafeDDPError
from safeddp.patching.dynamo import runs_eagerly
from safeddp.utils.messages import by_rank
from safeddp.utils.meta_tensors import to_tensor
from safeddp.utils.tree import Keys, by_keys, map_tensors, subscripts, to_device


def compact(data: Any) -> Any:
    """Detach the tensors in a nest, and copy those that are views, whose whole base would otherwise be sent."""

    def visit(value: torch.Tensor) -> Any:
        if value.layout == torch.strided and value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone()
        return value.detach() if value.requires_grad else value

    return map_tensors(visit, data)


class _Scalar(NamedTuple):
    """Kept apart from a part of length 1: a scalar on one rank and a list on another is a mistake."""

    part: Any


def _part(values: object) -> Any:
    if isinstance(values, Mapping):
        return {key: _part(each) for key, each in values.items()}
    if isinstance(values, (torch.Tensor, np.ndarray, np.generic)) and not isinstance(values, str):
        part = compact(to_tensor(values))
        return part if part.ndim else _Scalar(part[None])
    if isinstance(values, (list, tuple, range)):
        return compact(list(values))
    if isinstance(values, (Number, str)):
        return _Scalar([values])
    raise SafeDDPError(
        f"gather() takes a list, array, tensor, number or string, or a dict of those, not a {type(values).__name__}. "
        "Write gather([value])."
    )


def _kind(part: Any) -> Any:
    """Return what must be equal for two parts to be concatenated."""
    if isinstance(part, list):
        return list
    text = isinstance(part, np.ndarray) and part.dtype.kind in "SU"  # the width is only that of the longest string
    return type(part), part.dtype.kind if text else part.dtype, tuple(part.shape[1:])


def _describe(part: Any) -> str:
    if isinstance(part, _Scalar):
        return f"a scalar {type(part.part[0]).__name__ if isinstance(part.part, list) else part.part.dtype}"
    if isinstance(part, dict):
        return f"a dict of {list(part)}"
    if isinstance(part, list):
        return f"a list of {len(part)}"
    kind = "array" if isinstance(part, np.ndarray) else "tensor"
    return f"{kind} {part.dtype}{list(part.shape)}".replace("torch.", "")


def _cannot_concatenate(what: str, parts: Sequence[object], advice: str) -> SafeDDPError:
    return SafeDDPError(
        f"{what} cannot concatenate the ranks' values.\n{by_rank(enumerate(map(_describe, parts)))}\n{advice}"
    )


def concatenate(parts: Sequence[Any], what: str = "gather()") -> Any:
    """Concatenate one part per rank. An empty one fits anything, as a rank with no cases cannot know the shape."""
    filled = [part for part in parts if len(part)]
    if not filled:
        return max(parts, key=lambda part: getattr(part, "ndim", 0))
    if len({_kind(part) for part in filled}) > 1:
        advice = "They may differ only along the first axis. For cases of different shapes, gather a list of them."
        raise _cannot_concatenate(what, parts, advice)
    if isinstance(filled[0], list):
        return [item for part in filled for item in part]
    return np.concatenate(filled) if isinstance(filled[0], np.ndarray) else torch.cat(filled)


def _concatenate_nested(parts: Sequence[Any], own: object, path: str = "") -> Any:
    """`own` is this rank's value as it was given, which tells where a tensor goes."""
    what = f"gather(){path and ' of '}{path}"
    filled = [part for part in parts if len(part)] or [part for part in parts if isinstance(part, dict)]
    if any(isinstance(part, dict) for part in filled):
        if not all(isinstance(part, dict) and part.keys() == filled[0].keys() for part in filled):
            raise _cannot_concatenate(
                what, parts, "Dicts need the same keys, or none. For a table, gather a list of rows."
            )
        given = own if isinstance(own, Mapping) else {}
        return {
            key: _concatenate_nested(
                [part[key] if len(part) else [] for part in parts], given.get(key), f"{path}[{key!r}]"
            )
            for key in filled[0]
        }
    if len({isinstance(part, _Scalar) for part in filled}) > 1:
        raise _cannot_concatenate(what, parts, "Give a scalar on every rank, or on none.")
    if len({type(part.part) for part in filled if isinstance(part, _Scalar)}) > 1:  # such as 0.0 beside np.mean(...)
        parts = [each.part if isinstance(each.part, list) else each.part.tolist() for each in filled]
    whole = concatenate([part.part if isinstance(part, _Scalar) else part for part in parts], what)
    if isinstance(whole, torch.Tensor):
        return whole.to(own.device) if isinstance(own, torch.Tensor) else whole
    return to_device(whole, torch.device("cpu")) if isinstance(whole, list) else whole


def _layout_of(value: object) -> on_device.Layout:
    if not isinstance(value, torch.Tensor):
        raise SafeDDPError(
            f"gather(grad=True) takes a tensor or a dict of tensors, not a {type(value).__name__}. Stack the tensors "
            "of a list first, and gather other values without grad."
        )
    return on_device.Layout.of(value)


def _gather_in_graph(values: object) -> Any:
    what, own = "gather(grad=True)", by_keys(values)
    own = map_tensors(lambda each: torch.atleast_1d(to_tensor(each)), own)
    found = collectives.exchange(lambda: {at: _layout_of(each) for at, each in own.items()}, what)
    if any(each.keys() != own.keys() for each in found):
        keys = (", ".join(subscripts(at) or "a tensor" for at in each) or "an empty dict" for each in found)
        raise SafeDDPError(f"{what} needs the same keys on every rank.\n{by_rank(enumerate(keys))}")
    for at in found[0]:
        on_device.require_same_layout([each[at] for each in found], f"{what} of {subscripts(at)}" if at else what)
    whole = {at: on_device.concatenate(own[at], [each[at] for each in found], what) for at in found[0]}

    def rebuild(value: object, keys: Keys) -> Any:
        if isinstance(value, Mapping):
            return {key: rebuild(each, (*keys, key)) for key, each in value.items()}
        return whole[keys]

    return rebuild(values, ())


@runs_eagerly(callees_too=True)
def gather(values: object, *, grad: bool = False) -> Any:
    """Collective. Concatenate each rank's list, array or tensor along the first axis, in rank order, on every rank.

    A scalar counts as a part of length 1, and a dict is gathered key by key. A tensor comes back plain, detached and
    on the device that it was on. Tensors inside a list come back on the CPU.

    Args:
        values: This rank's part. The parts may differ in length, and may be empty.
        grad: Keep a tensor, or a dict of tensors, in the graph. A loss on the result then gives one process's
            gradients after DDP's averaging. Every rank must run its backward.

    Example:
        table = safeddp.gather({"case": own_names, "dice": own_scores})
        features = safeddp.gather(model(images), grad=True)
    """
    if grad:
        return _gather_in_graph(values)
    return _concatenate_nested(collectives.exchange(lambda: _part(values), "gather()"), values)
