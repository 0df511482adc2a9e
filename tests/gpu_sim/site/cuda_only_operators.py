"""Formulas for the operators that the CPU lacks, or lacks for mixed precision. Their dtypes are the CUDA kernels'."""

import torch


def _widened(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _all_but_channels(input):
    return [0, *range(2, input.dim())]


def _per_channel(values, input):
    return values.view(-1, *[1] * (input.dim() - 2))


def batch_norm_stats(input, eps):
    var, mean = torch.var_mean(_widened(input), _all_but_channels(input), correction=0)
    return mean, (var + eps).rsqrt()


def batch_norm_gather_stats_with_counts(input, means, invstds, running_mean, running_var, momentum, eps, counts):
    """As in the kernel, a first rank with a count of 0, or any with an invstd of 0, gives NaN."""
    mean, squares, total = 0, 0, 0
    for own_mean, invstd, count in zip(means, invstds, counts.to(means.dtype), strict=True):
        share = count / (total + count)
        squares = squares + (invstd.pow(-2) - eps) * count + (own_mean - mean).square() * total * share
        mean, total = mean * (total / (total + count)) + own_mean * share, (total + count).floor()
    if running_mean is not None:
        running_mean.copy_((1 - momentum) * running_mean + momentum * mean)
        running_var.copy_((1 - momentum) * running_var + momentum * squares / (total - 1))
    return mean, (squares / total + eps).rsqrt()


def batch_norm_elemt(input, weight, bias, mean, invstd, eps):
    gain = invstd if weight is None else invstd * weight
    output = (_widened(input) - _per_channel(mean, input)) * _per_channel(gain, input)
    return (output if bias is None else output + _per_channel(bias, input)).to(input.dtype)


def batch_norm_backward_reduce(grad, input, mean, invstd, weight, *wanted):
    sum_dy = _widened(grad).sum(_all_but_channels(input))
    sum_dy_xmu = (_widened(grad) * (input - _per_channel(mean, input))).sum(_all_but_channels(input))
    dtype = (mean if weight is None else weight).dtype
    return sum_dy, sum_dy_xmu, (sum_dy_xmu * invstd).to(dtype), sum_dy.to(dtype, copy=True)


def batch_norm_backward_elemt(grad, input, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    total, gain = counts.sum(), invstd if weight is None else invstd * weight
    projection = (input - _per_channel(mean, input)) * _per_channel(invstd.square() * sum_dy_xmu / total, input)
    return ((grad - _per_channel(sum_dy / total, input) - projection) * _per_channel(gain, input)).to(input.dtype)


def _with_float_output(softmax):
    return lambda input, dim, half_to_float: softmax(input.float() if half_to_float else input, dim, False)


def _with_half_input(backward):
    return lambda grad, output, dim, input_dtype: backward(grad, output, dim, grad.dtype).to(input_dtype)


FORMULAS = {
    "batch_norm_stats": batch_norm_stats,
    "batch_norm_gather_stats_with_counts": batch_norm_gather_stats_with_counts,
    "batch_norm_elemt": batch_norm_elemt,
    "batch_norm_backward_reduce": batch_norm_backward_reduce,
    "batch_norm_backward_elemt": batch_norm_backward_elemt,
    "_softmax": _with_float_output(torch._softmax),
    "_log_softmax": _with_float_output(torch._log_softmax),
    "_softmax_backward_data": _with_half_input(torch._softmax_backward_data),
    "_log_softmax_backward_data": _with_half_input(torch._log_softmax_backward_data),
}
