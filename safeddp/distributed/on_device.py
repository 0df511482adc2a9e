"""Collectives on tensors that stay on their device and in the graph. None makes the host wait for the GPU.

DDP divides each gradient by the number of ranks. So a rank's part of a gathered value must get the sum of all ranks'
gradients, which is its own times that number wherever the gradient of the result is the same on all ranks.
`with_mean_gradient` makes it so.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from safeddp.distributed import collectives, ranks
from safeddp.errors import SafeDDPError
from safeddp.utils.derivatives import first_derivative_only
from safeddp.utils.messages import by_rank
from safeddp.utils.meta_tensors import as_bytes

_FEW = 4096
_NO_SECOND_DERIVATIVE = (
    "sync_loss() and gather(grad=True) have no second derivative. Compute the term that needs one, such as a gradient "
    "penalty, from this rank's own batch."
)
_Step = Callable[[Tensor], Tensor]


class Layout(NamedTuple):
    """What the other ranks need to know of a tensor, to receive it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: str
    has_graph: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        if tensor.layout != torch.strided or tensor.is_nested:
            raise SafeDDPError("A sparse or nested tensor cannot be concatenated. Make it dense first.")
        has_graph = tensor.requires_grad and torch.is_grad_enabled()
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device.type, has_graph)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)} on {self.device}"


def require_same_layout(layouts: Sequence[Layout], what: str) -> None:
    if len({each.has_graph for each in layouts}) > 1:
        rows = (f"{each}, {'in the graph' if each.has_graph else 'with no graph'}" for each in layouts)
        raise SafeDDPError(
            f"{what} got a value with no graph on some ranks, which the others' backward would wait for.\n"
            f"{by_rank(enumerate(rows))}\nDo not detach it. A rank with no cases should call the model on an empty "
            "batch, or pass output[:0]."
        )
    if len({(each.shape[1:], each.dtype) for each in layouts if each.shape[0]}) > 1 or (
        len({each.device for each in layouts}) > 1
    ):
        raise SafeDDPError(
            f"{what} cannot concatenate the ranks' tensors.\n{by_rank(enumerate(map(str, layouts)))}\n"
            "They may differ only along the first axis."
        )


def group_for(tensor: Tensor, operation: str) -> dist.ProcessGroup | None:
    """Return None for the default group, where the monitor also compares sizes, if it can carry the tensor."""
    collectives.require_allowed(operation)
    return collectives.recorded_as(operation) if tensor.is_cpu and "gloo" not in dist.get_backend() else None


@torch.inference_mode(False)  # gloo writes into the tensors from a thread of its own, which is outside that mode
def all_gather(tensor: Tensor, lengths: Sequence[int], operation: str) -> Tensor:
    """Collective. Return the ranks' tensors, of these lengths, concatenated along the first axis and detached."""
    padded = torch.zeros(max(lengths), *tensor.shape[1:], dtype=tensor.dtype, device=tensor.device)
    padded[: len(tensor)] = tensor.detach()
    rows = padded.new_empty(len(lengths), *padded.shape)
    if padded.numel():
        own, *parts = map(as_bytes, (padded, *rows))  # the backends lack some dtypes
        dist.all_gather(parts, own, group=group_for(tensor, operation))
    if len(set(lengths)) == 1:
        return rows.flatten(0, 1)
    return torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)])


def _all_reduce(tensor: Tensor, operation: str) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    if total.numel():
        dist.all_reduce(total, group=group_for(total, operation))
    return total


class _Collective(torch.autograd.Function):
    """A step whose gradient is `reverse`'s. It `keeps_input` to refuse a second derivative, unless a later one does."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, step: _Step, reverse: _Step, keeps_input: bool) -> Tensor:
        ctx.reverse, ctx.source = reverse, tensor if keeps_input else None
        return step(tensor).detach()  # not a view, which could not be changed in place

    @staticmethod
    @first_derivative_only(_NO_SECOND_DERIVATIVE)
    def backward(ctx: Any, gradient: Tensor, saved: object) -> tuple[Tensor, None, None, None]:
        return ctx.reverse(gradient), None, None, None


def concatenate(tensor: Tensor, layouts: Sequence[Layout], operation: str, used_alike: bool = False) -> Tensor:
    """Collective, and so is its backward, unless all ranks promise that the result is `used_alike`."""
    if len(layouts) == 1:
        return tensor.clone()
    model = max(layouts, key=lambda each: (each.shape[0], len(each.shape)))
    if not len(tensor):  # a rank with no cases cannot know the others' shape
        tensor = tensor.reshape(0, *model.shape[1:]).to(model.dtype)
    lengths, rank = [each.shape[0] for each in layouts], ranks.world()[0]

    def own_part(gradient: Tensor) -> Tensor:
        own = (gradient if used_alike else _all_reduce(gradient, operation)).split(lengths)[rank]
        return own * len(lengths) if used_alike else own

    return _Collective.apply(tensor, lambda own: all_gather(own, lengths, operation), own_part, not used_alike)


def _sum(tensor: Tensor, operation: str) -> Tensor:
    if not tensor.is_cpu or tensor.numel() > _FEW:
        return _all_reduce(tensor, operation)
    # For a few numbers only the round trips count, and gloo's all_gather makes half as many as its all_reduce.
    rows = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(ranks.world()[1])]
    dist.all_gather(rows, tensor.contiguous(), group=group_for(tensor, operation))
    return sum(rows[1:], rows[0])


def add_up(tensor: Tensor, operation: str) -> Tensor:
    """Collective. Return the sum of a few numbers over the ranks, from which all of them must compute the same."""
    size = ranks.world()[1]
    return _Collective.apply(tensor, lambda own: _sum(own, operation), lambda gradient: gradient * size, False)


def with_mean_gradient(tensor: Tensor, operation: str) -> Tensor:
    """For a value that all ranks hold, and that each may multiply by a term of its own. Its backward is collective."""

    def average(gradient: Tensor) -> Tensor:
        wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))  # a sum of loss scales overflows float16
        return (_sum(wide, operation) / ranks.world()[1]).to(gradient.dtype)

    return _Collective.apply(tensor, torch.clone, average, True) if tensor.requires_grad else tensor
