"""`reduce`: one value from all ranks' values.

Every rank gets all the values and combines them itself, in rank order, so the results are bit-equal.
"""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from safeddp.distributed import collectives, on_device, ranks
from safeddp.distributed.on_device import Layout
from safeddp.errors import SafeDDPError
from safeddp.patching.dynamo import runs_eagerly
from safeddp.utils.messages import by_rank
from safeddp.utils.meta_tensors import as_plain
from safeddp.utils.tree import Keys, by_keys, subscripts

_OPS = ("mean", "sum", "min", "max", "any", "all")


class _Value(NamedTuple):
    kind: int  # 0 for a number, 1 for numpy's and 2 for torch's. The result is of the highest on any rank.
    layout: Layout
    data: Tensor | None  # None if it is on a GPU, where reading it would make the host wait


def _describe(value: Any, key: Keys) -> _Value:
    if isinstance(value, Tensor) and not value.is_complex():
        kind, data = 2, as_plain(value).detach()
    elif isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
        kind, data = 1, torch.from_numpy(np.array(value, order="C"))
    elif isinstance(value, (bool, int, float)):
        kind, data = 0, torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
    else:
        raise SafeDDPError(
            f"reduce() takes a real number, bool, array or tensor, or a dict of those, but value{subscripts(key)} is a "
            f"{type(value).__name__}. Make a tensor of it, or use gather()."
        )
    return _Value(kind, Layout.of(data), data.clone() if data.is_cpu else None)


def _checked_weight(op: object, weight: object) -> float | None:
    if not isinstance(op, str) or op not in _OPS:
        raise SafeDDPError(f"reduce() has no op {op!r}. It has {', '.join(map(repr, _OPS))}.")
    if weight is None:
        return None
    if op != "mean":
        raise SafeDDPError(f"reduce() weighs only a mean, but op is {op!r}. Leave weight out.")
    if isinstance(weight, (Tensor, np.ndarray, np.generic)) and math.prod(weight.shape) == 1:
        weight = weight.item()
    if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
        raise SafeDDPError(f"reduce() needs one finite weight of 0 or more, but got {weight!r:.80}.")
    return float(weight)


def _combine(rows: Tensor, op: str, weights: Sequence[float]) -> Tensor:
    if op in ("any", "all"):
        return getattr(rows.bool(), op)(0)
    if op in ("min", "max"):
        if rows.dtype in (torch.uint16, torch.uint32, torch.uint64):  # for which torch has neither
            return torch.from_numpy(getattr(rows.cpu().numpy(), op)(0, keepdims=True))[0].to(rows.device)
        return getattr(rows, f"a{op}")(0)
    wide = rows.double() if op == "mean" or rows.is_floating_point() else rows.long()
    terms = [row if weight == 1 else row * weight for row, weight in zip(wide, weights, strict=True)]
    total = sum(terms[1:], terms[0])  # one by one, since the order within torch.sum depends on the threads
    total = total / sum(weights) if op == "mean" else total
    return total.to(rows.dtype) if rows.is_floating_point() else total


def _reduce_one(values: dict[int, _Value], own: Any, key: Keys, op: str, weights: list[float]) -> Any:
    """`values` are those of the ranks that count."""
    layouts, (rank, size) = [each.layout for each in values.values()], ranks.world()
    if len({each.shape for each in layouts}) > 1:
        rows = by_rank((each, str(value.layout)) for each, value in values.items())
        raise SafeDDPError(
            f"reduce() needs value{subscripts(key)} in one shape on every rank.\n{rows}\nOr use gather()."
        )
    kind = max(each.kind for each in values.values())
    # As in torch, a number takes the precision of the tensors beside it.
    dtypes = [each.layout.dtype for each in values.values() if each.kind == kind]
    dtype = dtypes[0]
    for other in (*dtypes, *(each.dtype for each in layouts if not torch.can_cast(each.dtype, dtype))):
        dtype = torch.promote_types(dtype, other)
    if all(each.data is not None for each in values.values()):
        stacked = torch.stack([each.data.to(dtype) for each in values.values() if each.data is not None])
    else:
        if rank not in values:
            row = torch.zeros(layouts[0].shape, dtype=dtype, device=ranks.context().device)
        elif (data := values[rank].data) is not None:
            row = data.to(ranks.context().device, dtype)
        else:
            row = as_plain(own).detach().to(dtype)
        whole = on_device.all_gather(row[None], [1] * size, "reduce()") if size > 1 else row[None]
        stacked = torch.stack([whole[each] for each in values])
    result = _combine(stacked, op, [weights[each] for each in values])
    return (result.item, lambda: result.numpy()[()], lambda: result)[kind]()


@runs_eagerly(callees_too=True)
def reduce(value: Any, op: str = "mean", *, weight: float | Tensor | None = None) -> Any:
    """Collective. Return the mean, or another `op`, of the ranks' values: of the same kind, and bit-equal on all ranks.

    Args:
        value: A number, bool, array or tensor, or a dict of those. A tensor comes back detached, on its device.
        op: "mean", "sum", "min", "max", "any" or "all".
        weight: This rank's weight in a mean, such as its number of cases. With 0, its value is ignored, even a NaN.

    Example:
        scheduler.step(safeddp.reduce(validation_loss, weight=validation_cases))
        is_bad = safeddp.reduce(not loss.isfinite(), "any")
    """
    own = by_keys(value)

    def describe() -> tuple[str, float | None, dict[Keys, _Value]]:
        checked = _checked_weight(op, weight)
        return op, checked, {} if checked == 0 else {key: _describe(each, key) for key, each in own.items()}

    ops, given, described = zip(*collectives.exchange(describe, "reduce()"), strict=True)
    calls = (
        f"{each!r}, with {'no' if weighs is None else 'a'} weight" for each, weighs in zip(ops, given, strict=True)
    )
    collectives.require_same(calls, "reduce() needs one op, and a weight on all ranks or none.")
    weights = [1.0 if each is None else each for each in given]
    counted = {rank: each for rank, each in enumerate(described) if weights[rank]}
    if not counted:
        raise SafeDDPError("reduce() got a weight of 0 on every rank, so there is no mean. Did no rank have a case?")
    first = next(iter(counted.values()))
    if any(each.keys() != first.keys() for each in counted.values()):
        keys = by_rank(
            (rank, ", ".join(f"value{subscripts(key)}" for key in each) or "no keys") for rank, each in counted.items()
        )
        raise SafeDDPError(f"reduce() needs the same keys on every rank, but for those with weight=0.\n{keys}")
    result: dict[object, Any] = {}
    for key in first:
        reduced = _reduce_one({rank: each[key] for rank, each in counted.items()}, own.get(key), key, op, weights)
        if not key:
            return reduced
        place = result
        for name in key[:-1]:
            place = place.setdefault(name, {})
        place[key[-1]] = reduced
    return result
