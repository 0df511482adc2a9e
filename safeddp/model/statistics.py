"""Batch normalization with the statistics of all ranks' batches together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from safeddp.compat.torch_names import all_gather_single
from safeddp.utils.derivatives import first_derivative_only


def synced_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float | Tensor,
    eps: float,
    group: dist.ProcessGroup,
) -> Tensor:
    """Collective. `F.batch_norm` in training mode, as if on all ranks' batches together.

    On a GPU the host never waits, where torch's layer does: https://github.com/pytorch/pytorch/issues/78656
    """
    accumulate = torch.promote_types(input.dtype, torch.float32)
    on_cpu = input.device.type == "cpu"
    with torch.autocast(input.device.type, enabled=False):
        values = input.to(accumulate) if on_cpu else _dense(input)
        with torch.no_grad():
            counts, mean, var = _global_moments(values, group)
            if on_cpu and counts.sum() == 1:
                raise ValueError("Expected more than 1 value per channel when training, got 1 on all ranks together")
            if running_mean is not None and running_var is not None:
                _update(running_mean, running_var, counts.sum(), mean, var, momentum)
        weight, bias = (None if each is None else each.to(accumulate).contiguous() for each in (weight, bias))
        function = _OnCPU if on_cpu else _OnGPU
        output: Tensor = function.apply(
            values, weight, bias, counts, mean.to(accumulate), var.to(accumulate), eps, group
        )
    return output.to(input.dtype)


def _dense(tensor: Tensor) -> Tensor:
    """CUDA's kernels take these layouts alone."""
    layouts = (torch.channels_last, torch.channels_last_3d)
    return tensor if any(tensor.is_contiguous(memory_format=each) for each in layouts) else tensor.contiguous()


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


def _global_moments(input: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor, Tensor]:
    """Return each rank's count, and the mean and biased variance per channel over all ranks, in float64."""
    channels = input.shape[1]
    local = input.new_zeros(1 + 2 * channels, dtype=torch.float64)
    if input.numel():
        local[:1].fill_(input.numel() // channels)
        local[1:] = torch.cat(torch.batch_norm_update_stats(input, None, None, 0.0))
    rows = local.new_empty(group.size(), len(local))
    if input.is_cuda and dist.get_backend(group) != "gloo":  # which spares a copy for each rank
        all_gather_single(rows, local, group=group)
    else:
        dist.all_gather(list(rows), local, group=group)
    counts, means, variances = rows.split([1, channels, channels], dim=1)
    shares = counts / counts.sum().clamp(min=1)  # 0 for an empty rank; a mask would make the host wait
    mean = (shares * means).sum(0)
    # Combining variances, not sums of squares, keeps the precision when the mean is large.
    return counts.flatten(), mean, (shares * (variances + (means - mean).square())).sum(0)


def _update(
    running_mean: Tensor, running_var: Tensor, total: Tensor, mean: Tensor, var: Tensor, momentum: float | Tensor
) -> None:
    step = total.sign() * momentum  # none if all ranks are empty
    for running, new in ((running_mean, mean), (running_var, var * (total / (total - 1)))):
        # Through .data, as torch's kernel does: an earlier pass in eval mode may have saved these for backward.
        running.data.copy_(torch.lerp(running.to(new.dtype), new, step))


def _normalize(
    input: Tensor, scale: Tensor | None, shift: Tensor | None, mean: Tensor, var: Tensor, eps: float
) -> Tensor:
    if not input.numel():
        return torch.empty_like(input)
    return torch.native_batch_norm(input, scale, shift, mean, var, False, 0.0, eps)[0]


_first_derivative_only = first_derivative_only(
    "Synchronized batch norm has no second derivative, which a gradient penalty needs. Use instance or group norm in "
    "this network, or pass sync_batchnorm=False."
)


class _OnCPU(torch.autograd.Function):
    """Normalizes by all ranks' moments. Its backward has one collective, and includes their derivatives."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        counts: Tensor,
        mean: Tensor,
        var: Tensor,
        eps: float,
        group: dist.ProcessGroup,
    ) -> Tensor:
        scale = torch.ones_like(mean) if weight is None else weight
        ctx.save_for_backward(input, scale, mean, var)
        ctx.total, ctx.eps, ctx.group = int(counts.sum()), eps, group
        return _normalize(input, scale, bias, mean, var, eps)

    @staticmethod
    @_first_derivative_only
    def backward(ctx: Any, grad: Tensor, saved: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
        input, scale, mean, var = saved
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
        # The parameters' gradients stay local, since DDP averages those.
        _, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        return grad_input, grad_weight if needs_weight else None, grad_bias if needs_bias else None, *[None] * 5


class _OnGPU(torch.autograd.Function):
    """The same, with the CUDA kernels that torch's SyncBatchNorm uses. They read half precision and sum in float32."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        counts: Tensor,
        mean: Tensor,
        var: Tensor,
        eps: float,
        group: dist.ProcessGroup,
    ) -> Tensor:
        inverse_std = (var + eps).rsqrt()
        ctx.save_for_backward(input, weight, mean, inverse_std, counts.to(torch.int32))
        ctx.group = group
        if not input.numel():
            return torch.empty_like(input)
        return torch.batch_norm_elemt(input, weight, bias, mean, inverse_std, eps)

    @staticmethod
    @_first_derivative_only
    def backward(ctx: Any, grad: Tensor, saved: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
        input, weight, mean, inverse_std, counts = saved
        needs_input, needs_weight, needs_bias = needs = ctx.needs_input_grad[:3]
        shared = _dense(grad), input, mean, inverse_std, weight
        if input.numel():
            *own_sums, grad_weight, grad_bias = torch.batch_norm_backward_reduce(*shared, *needs)
        else:  # zeros and not None, for which DDP would find the parameters unused
            *own_sums, grad_weight, grad_bias = (torch.zeros_like(mean) for _ in range(4))
        grad_input = None
        if needs_input:
            sums = torch.stack(own_sums)
            dist.all_reduce(sums, group=ctx.group)
            if input.numel():
                grad_input = torch.batch_norm_backward_elemt(*shared, sums[0], sums[1], counts)
            else:
                grad_input = torch.empty_like(input)
        return grad_input, grad_weight if needs_weight else None, grad_bias if needs_bias else None, *[None] * 5
