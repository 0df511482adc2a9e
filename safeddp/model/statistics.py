"""Batch normalization with the statistics of all ranks' batches together."""

import math
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from safeddp.compat.torch_names import all_gather_single
from safeddp.model.plain import strip, with_metadata
from safeddp.utils.derivatives import first_derivative_only

# An empty rank's count. CUDA's kernel divides by the counts so far, and to drop a rank would make the host wait.
_ALMOST_ZERO = 1e-20
# Each rank's count, all ranks' mean and spread, and the mean and the unbiased variance for the running statistics.
_Moments = tuple[Tensor, Tensor, Tensor, tuple[Tensor, Tensor]]


def synced_batch_norm(
    group: dist.ProcessGroup,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
    tracked: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Collective in `training`. `F.batch_norm`, as if on all ranks' batches together.

    Also return whether the running statistics were updated, which `tracked` counts. On a GPU the host never waits,
    where torch's layer does: https://github.com/pytorch/pytorch/issues/78656
    """
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps), None
    # A MetaTensor would turn the Function's output into a view, which an in-place activation may not change:
    # https://github.com/Project-MONAI/MONAI/issues/5283
    input, sources = (input, []) if type(input) is Tensor else strip(input)
    channels, dtype = input.shape[1], torch.float64 if input.dtype is torch.float64 else torch.float32
    for each in weight, bias, running_mean, running_var:
        if each is not None and each.numel() != channels:  # the kernels would read past its end
            raise RuntimeError(f"This batch-norm layer has {each.numel()} features, but its input has {channels}.")
    if weight is not None:
        weight = _as(dtype, weight).contiguous()
    if bias is not None:
        bias = _as(dtype, bias).contiguous()
    if input.is_cpu:
        values = input.to(dtype)
        counts, mean, spread, moments = _moments_on_cpu(values.detach(), group)
    else:
        values, eps = _dense(input), max(eps, _ALMOST_ZERO)  # with none, the kernels lose a rank of equal values
        counts, mean, spread, moments = _moments_on_gpu(values.detach(), dtype, eps, group)
    # Before the output, at which activation checkpointing may end its second run. Through .data, as torch's kernel
    # does: an earlier pass in eval mode may have saved these for backward.
    is_finite = None
    if running_mean is not None and running_var is not None:
        is_finite = _update(running_mean.data, running_var.data, moments, momentum)
    if tracked is not None:
        tracked.add_(1 if is_finite is None else is_finite)
    output = _as(input.dtype, _Normalize.apply(values, weight, bias, counts, mean, spread, eps, group))
    return with_metadata(output, sources) if sources and not torch.is_grad_enabled() else output, is_finite


def _as(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """Even a `to` that does nothing takes a microsecond, and a step has hundreds."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _dense(tensor: Tensor) -> Tensor:
    """CUDA's kernels take these layouts alone."""
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return tensor
    return tensor if tensor.is_contiguous(memory_format=torch.channels_last_3d) else tensor.contiguous()


def _all_gather(local: Tensor, group: dist.ProcessGroup) -> Tensor:
    rows = local.new_empty(group.size(), local.shape[0])
    if local.is_cuda and group._get_backend_name() != "gloo":  # which spares a copy for each rank
        all_gather_single(rows, local, group=group)
    else:
        dist.all_gather(list(rows), local, group=group)
    return rows


def _moments_on_cpu(input: Tensor, group: dist.ProcessGroup) -> _Moments:
    """The spread is the biased variance."""
    channels = input.shape[1]
    local = input.new_zeros(1 + 2 * channels, dtype=torch.float64)
    if input.numel():
        local[0] = input.numel() // channels
        local[1:] = torch.cat(torch.batch_norm_update_stats(input, None, None, 0.0))
    counts, means, variances = _all_gather(local, group).split([1, channels, channels], dim=1)
    if (total := int(counts.sum())) == 1:
        raise ValueError("Expected more than 1 value per channel when training, got 1 on all ranks together")
    shares = counts / max(total, 1)
    mean = (shares * means).sum(0)
    # Combining variances, not sums of squares, keeps the precision when the mean is large.
    var = (shares * (variances + (means - mean).square())).sum(0)
    unbiased = var * (total / (total - 1) if total else math.nan)
    return counts, mean.to(input.dtype), var.to(input.dtype), (mean, unbiased)


@cache
def _huge(dtype: torch.dtype, device: torch.device) -> Tensor:
    """CUDA's kernel takes only its dtype from its input, and counts in 64 bits only if that is this large."""
    with torch.inference_mode(False):
        return torch.empty(1, dtype=dtype, device=device).expand(2**31)


def _moments_on_gpu(input: Tensor, dtype: torch.dtype, eps: float, group: dist.ProcessGroup) -> _Moments:
    """The spread is the inverse deviation."""
    channels, size = input.shape[1], input.numel()
    if size:
        moments = torch.batch_norm_stats(input, eps)
        local = torch.cat([*moments, moments[0].new_full((1,), size // channels)])
    else:
        local = input.new_ones(2 * channels + 1, dtype=dtype)
        local[-1:].fill_(_ALMOST_ZERO)
        moments = local[:channels], local[channels:-1]
    means, inverse_stds, counts = _all_gather(local, group).split_with_sizes([channels, channels, 1], 1)
    counts = counts.squeeze(1)
    # With a momentum of 1, the kernel overwrites this rank's moments as if they were the running ones.
    mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
        _huge(dtype, input.device), means, inverse_stds, *moments, 1.0, eps, counts
    )
    if not size:
        moments[1].masked_fill_(counts.sum() < 1, math.nan)  # all ranks are empty
    return counts.int(), mean, inverse_std, moments


def _update(running_mean: Tensor, running_var: Tensor, new: tuple[Tensor, Tensor], momentum: float | Tensor) -> Tensor:
    """Skip an update that would make them NaN or infinite for good, and return whether it was made.

    GradScaler skips such a step too. All ranks compute the same statistics, so they decide alike, and on the device.
    A mean that is not finite makes the variance so too.
    """
    is_finite = torch.linalg.vector_norm(new[1], math.inf) <= _largest(running_var.dtype, new[1].dtype)
    weight: Any = momentum.to(new[1].dtype) if isinstance(momentum, Tensor) else momentum
    for running, values in zip((running_mean, running_var), new, strict=True):
        moved = _as(running.dtype, torch.lerp(_as(values.dtype, running), values, weight))
        torch.where(is_finite, moved, running, out=running)
    return is_finite


@cache
def _largest(*dtypes: torch.dtype) -> float:
    return min(torch.finfo(each).max for each in dtypes)


_Gradients = tuple[Tensor | None, Tensor, Tensor]  # of the input, and this rank's of the weight and the bias


def _backward_on_cpu(ctx: Any, grad: Tensor, saved: tuple[Tensor, ...]) -> _Gradients:
    input, weight, mean, var, counts = saved
    scale, inverse_std = torch.ones_like(mean) if weight is None else weight, (var + ctx.eps).rsqrt()
    _, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
        grad, input, scale, None, None, mean, inverse_std, True, ctx.eps, [False, True, True]
    )
    if not ctx.needs_input_grad[0]:
        return None, grad_weight, grad_bias
    dist.all_reduce(sums := torch.stack([grad_weight, grad_bias]), group=ctx.group)
    gain = scale * inverse_std
    slope, offset = sums * (-gain / int(counts.sum()))
    grad_input = torch.native_batch_norm(input, slope, offset, mean, var, False, 0.0, ctx.eps)[0]
    return grad_input.addcmul_(grad, gain.view(-1, *[1] * (input.dim() - 2))), grad_weight, grad_bias


def _backward_on_gpu(ctx: Any, grad: Tensor, saved: tuple[Tensor, ...]) -> _Gradients:
    """With the CUDA kernels that torch's SyncBatchNorm uses. They read half precision and sum in float32."""
    input, weight, mean, inverse_std, counts = saved
    shared = _dense(grad), input, mean, inverse_std, weight
    *own_sums, grad_weight, grad_bias = torch.batch_norm_backward_reduce(*shared, *ctx.needs_input_grad[:3])
    if not ctx.needs_input_grad[0]:
        return None, grad_weight, grad_bias
    dist.all_reduce(sums := torch.stack(own_sums), group=ctx.group)
    sum_dy, sum_dy_xmu = sums.unbind()
    return torch.batch_norm_backward_elemt(*shared, sum_dy, sum_dy_xmu, counts), grad_weight, grad_bias


class _Normalize(torch.autograd.Function):
    """Normalizes by all ranks' moments. Its backward has one collective, and includes their derivatives."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        counts: Tensor,
        mean: Tensor,
        spread: Tensor,
        eps: float,
        group: dist.ProcessGroup,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, mean, spread, counts)
        ctx.eps, ctx.group = eps, group
        if not input.numel():
            return torch.empty_like(input)
        if not input.is_cpu:
            return torch.batch_norm_elemt(input, weight, bias, mean, spread, eps)
        with torch.autocast("cpu", enabled=False):
            return torch.native_batch_norm(input, weight, bias, mean, spread, False, 0.0, eps)[0]

    @staticmethod
    @first_derivative_only(
        "Synchronized batch norm has no second derivative, which a gradient penalty needs. Use instance or group norm "
        "in this network, or pass sync_batchnorm=False."
    )
    def backward(ctx: Any, grad: Tensor, saved: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
        input, _, mean, *_ = saved
        needs = ctx.needs_input_grad[:3]
        if input.numel():  # the parameters' gradients stay local, since DDP averages those
            found = (_backward_on_cpu if input.is_cpu else _backward_on_gpu)(ctx, grad, saved)
        else:  # zeros and not None, for which DDP would find the parameters unused
            found = torch.empty_like(input), torch.zeros_like(mean), torch.zeros_like(mean)
            if needs[0]:
                dist.all_reduce(mean.new_zeros(2, len(mean)), group=ctx.group)
        return *(each if is_needed else None for each, is_needed in zip(found, needs, strict=True)), *[None] * 5
