"""`gather`: every rank's values, joined along the first axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from safeddp import collectives
from safeddp.errors import SafeDDPError
from safeddp.model.plain import to_tensor
from safeddp.utils.messages import by_rank
from safeddp.utils.tree import map_tensors, to_device

NO_CASES = "aggregate() found no cases in this {} on any rank. Call the metric on each batch first, and reset() after."


def compact(data: Any) -> Any:
    """Detach the tensors in a nest, and copy those that are views, whose whole base would otherwise be sent."""

    def visit(value: torch.Tensor) -> Any:
        if value.layout == torch.strided and value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone()
        return value.detach() if value.requires_grad else value

    return map_tensors(visit, data)


def _part(values: object) -> Any:
    if isinstance(values, (torch.Tensor, np.ndarray)):
        if values.ndim == 0:
            raise SafeDDPError("gather() joins along the first axis, which a scalar lacks. Write gather([value]).")
        return compact(to_tensor(values))
    if isinstance(values, (list, tuple, range)):
        return compact(list(values))
    raise SafeDDPError(f"gather() takes a list, array or tensor, not a {type(values).__name__}. Write gather([value]).")


def _kind(part: Any) -> Any:
    """Return what must be equal for two parts to be joined."""
    if isinstance(part, list):
        return list
    text = isinstance(part, np.ndarray) and part.dtype.kind in "SU"  # the width is only that of the longest string
    return type(part), part.dtype.kind if text else part.dtype, tuple(part.shape[1:])


def _describe(part: Any) -> str:
    if isinstance(part, list):
        return f"a list of {len(part)}"
    return f"{'array' if isinstance(part, np.ndarray) else 'tensor'} {part.dtype}{list(part.shape)}".replace(
        "torch.", ""
    )


def join(parts: Sequence[Any], what: str = "gather()") -> Any:
    """Join one part per rank. An empty part fits anything, as a rank with no cases cannot know the others' shape."""
    filled = [part for part in parts if len(part)]
    if not filled:
        return max(parts, key=lambda part: getattr(part, "ndim", 0))
    if len({_kind(part) for part in filled}) > 1:
        raise SafeDDPError(
            f"{what} cannot join the ranks' values.\n{by_rank(enumerate(map(_describe, parts)))}\n"
            "They may differ only along the first axis. For cases of different shapes, gather a list of them."
        )
    if isinstance(filled[0], list):
        return [item for part in filled for item in part]
    return np.concatenate(filled) if isinstance(filled[0], np.ndarray) else torch.cat(filled)


def gather(values: object) -> Any:
    """Collective. Join each rank's list, array or tensor along the first axis, in rank order, on every rank.

    A tensor comes back plain, detached and on the device that it was on. Tensors inside a list come back on the CPU.

    Args:
        values: This rank's part. The parts may differ in length, and may be empty.

    Example:
        scores = safeddp.gather(own_scores)
        print(sum(scores) / len(scores))
    """
    joined = join(collectives.exchange(lambda: _part(values), "gather()"))
    if isinstance(joined, torch.Tensor):
        return joined.to(values.device) if isinstance(values, torch.Tensor) else joined
    return to_device(joined, torch.device("cpu")) if isinstance(joined, list) else joined
