"""Batch normalization with the statistics of all ranks' batches together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


def synced_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    group: Any,
) -> Tensor:
    """Collective. `F.batch_norm` in training mode, as if on the joined batch."""
    accumulate = torch.promote_types(input.dtype, torch.float32)
    rest = (weight, bias, running_mean, running_var, eps, momentum, group)
    if input.device.type == "cpu":
        with torch.autocast("cpu", enabled=False):
            output: Tensor = _OnCPU.apply(input.to(accumulate), *rest)
    else:
        from torch.nn.modules._functions import SyncBatchNorm

        # An empty rank sends zeros in its input's dtype, while under autocast its peers send float32.
        output = SyncBatchNorm.apply(input if input.numel() else input.to(accumulate), *rest, group.size())
    return output.to(input.dtype)


@contextmanager
def overflow_skipped(layer: nn.Module) -> Iterator[None]:
    """Undo an update that makes the running statistics NaN or infinite, which they would stay for good.

    GradScaler skips such a step too. All ranks compute the same statistics, so they decide alike, and on the device.
    """
    names = ("running_mean", "running_var", "num_batches_tracked")
    # Through .data, as torch's kernel does: an earlier pass in eval mode may have saved these for backward.
    buffers = [each.data for name in names if (each := getattr(layer, name, None)) is not None]
    before = [each.clone() for each in buffers]
    yield
    if len(buffers) > 1:
        is_finite = torch.stack(buffers[:2]).isfinite().all()
        for buffer, old in zip(buffers, before, strict=True):
            torch.where(is_finite, buffer, old, out=buffer)


def _joined_moments(input: Tensor, group: Any) -> tuple[int, Tensor, Tensor]:
    """Return the count, mean and biased variance per channel over all ranks, in float64."""
    channels = input.shape[1]
    local = input.new_zeros(1 + 2 * channels, dtype=torch.float64)
    if input.numel():
        local[0] = input.numel() // channels
        local[1:] = torch.cat(torch.batch_norm_update_stats(input, None, None, 0.0))
    rows = local.new_empty(group.size(), len(local))
    dist.all_gather(list(rows), local, group=group)
    counts, means, variances = rows.split([1, channels, channels], dim=1)
    total = int(counts.sum())
    shares = counts / max(total, 1)
    mean = (shares * means).sum(0)
    # Combining variances, not sums of squares, keeps the precision when the mean is large.
    return total, mean, (shares * (variances + (means - mean).square())).sum(0)


def _normalize(
    input: Tensor, scale: Tensor | None, shift: Tensor | None, mean: Tensor, var: Tensor, eps: float
) -> Tensor:
    if not input.numel():
        return torch.empty_like(input)
    return torch.native_batch_norm(input, scale, shift, mean, var, False, 0.0, eps)[0]


class _OnCPU(torch.autograd.Function):
    """What torch's CUDA kernels do, with as many collectives: one forward and one backward."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        eps: float,
        momentum: float,
        group: Any,
    ) -> Tensor:
        total, mean, var = _joined_moments(input, group)
        if total == 1:
            raise ValueError("Expected more than 1 value per channel when training, got 1 on all ranks together")
        if total and running_mean is not None and running_var is not None:
            # Through .data, as torch's kernel does: an earlier pass in eval mode may have saved these for backward.
            running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.data.lerp_((var * (total / (total - 1))).to(running_var.dtype), momentum)
        mean, var = mean.to(input.dtype), var.to(input.dtype)
        scale = torch.ones_like(mean) if weight is None else weight.to(input.dtype)
        ctx.save_for_backward(input, scale, mean, var)
        ctx.total, ctx.eps, ctx.group = total, eps, group
        return _normalize(input, scale, None if bias is None else bias.to(input.dtype), mean, var, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, scale, mean, var = ctx.saved_tensors
        inverse_std = (var + ctx.eps).rsqrt()
        if input.numel():
            _, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
                grad, input, scale, None, None, mean, inverse_std, True, ctx.eps, [False, True, True]
            )
        else:
            grad_weight, grad_bias = torch.zeros_like(mean), torch.zeros_like(mean)
        grad_input = None
        if ctx.needs_input_grad[0]:
            sums = torch.stack([grad_weight, grad_bias])
            dist.all_reduce(sums, group=ctx.group)
            gain = scale * inverse_std
            slope, offset = sums * (-gain / max(ctx.total, 1))
            grad_input = _normalize(input, slope, offset, mean, var, ctx.eps)
            grad_input.addcmul_(grad, gain.view(-1, *[1] * (input.dim() - 2)))
        # The parameters' gradients stay local, since DDP joins those.
        _, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        return grad_input, grad_weight if needs_weight else None, grad_bias if needs_bias else None, *[None] * 5
