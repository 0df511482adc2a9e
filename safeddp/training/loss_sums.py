"""Known losses as sums over the batch, and the formula that turns the whole batch's sums into the loss."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Sums(NamedTuple):
    values: list[Tensor]  # this rank's; their shapes do not depend on how many cases it has
    finish: Callable[..., Tensor]  # takes all ranks' totals, in the same order


def _count(number: int, beside: Tensor) -> Tensor:
    return torch.full((), number, dtype=torch.int64, device=beside.device)


def _widened(tensor: Tensor) -> Tensor:
    """A sum overflows in float16 where a mean does not."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _weighted(*parts: tuple[float | Tensor, Sums]) -> Sums:
    def finish(*totals: Tensor) -> Any:
        remaining = iter(totals)
        return sum(weight * part.finish(*itertools.islice(remaining, len(part.values))) for weight, part in parts)

    return Sums([value for _, part in parts for value in part.values], finish)


def _separable(loss: Any, input: Tensor, target: Tensor, count: Tensor) -> Sums:
    """For a loss that is a plain sum of terms, or their mean, of which this rank has `count`."""
    value = _widened(loss(input, target))
    value = value if input.numel() else value.nan_to_num()  # the mean of nothing
    if loss.reduction == "sum":
        return Sums([value], lambda total: total)
    least = torch.finfo(torch.float32).eps if count.is_floating_point() else 0  # as MONAI, where all is ignored
    return Sums([value * count, count], lambda total, terms: total / terms.clamp(min=least))


def _elementwise(loss: Any, input: Tensor, target: Tensor) -> Sums:
    return _separable(loss, input, target, _count(input.numel(), input))


def _cross_entropy(loss: Any, input: Tensor, target: Tensor) -> Sums:
    input, weight = _widened(input), None if loss.weight is None else _widened(loss.weight)
    options = {"weight": weight, "ignore_index": loss.ignore_index, "reduction": "sum"}
    if isinstance(loss, nn.NLLLoss):
        value = F.nll_loss(input, target, **options)
    else:
        value = F.cross_entropy(input, target, label_smoothing=loss.label_smoothing, **options)
    if loss.reduction == "sum":
        return Sums([value], lambda total: total)
    if target.shape == input.shape:  # for probabilities, torch's mean ignores the class weights
        return Sums([value, _count(input.numel() // input.shape[min(input.ndim - 1, 1)], input)], torch.div)
    kept = target != loss.ignore_index
    return Sums([value, (kept if weight is None else weight[target.long() * kept] * kept).sum()], torch.div)


def _kept_voxels(loss: Any, target: Tensor) -> Tensor | None:
    if getattr(loss, "ignore_index", None) is None:  # an option from MONAI 1.6
        return None
    return sys.modules["monai.metrics.utils"].create_ignore_mask(target, loss.ignore_index)


def _focal(loss: Any, input: Tensor, target: Tensor) -> Sums:
    kept = _kept_voxels(loss, target)
    return _separable(loss, input, target, _count(input.numel(), input) if kept is None else kept.sum().float())


def _one_hot(loss: Any, target: Tensor, classes: int) -> Tensor:
    from monai.networks import one_hot

    if not loss.to_onehot_y or classes == 1:
        return target
    if getattr(loss, "ignore_index", None) not in (None, *range(classes)):
        target = target * (target != loss.ignore_index)
    return one_hot(target, classes)


def _overlaps(loss: Any, input: Tensor, target: Tensor, order: int = 1, decoupled: bool = True) -> list[Tensor]:
    """Return each class's true positives, false positives, false negatives and volume, over this rank's batch."""
    from monai.losses.utils import compute_tp_fp_fn

    classes, kept = input.shape[1], _kept_voxels(loss, target)
    prediction = input.sigmoid() if loss.sigmoid else input.softmax(1) if loss.softmax and classes > 1 else input
    prediction = prediction if loss.other_act is None else loss.other_act(prediction)
    first = int(classes > 1 and not loss.include_background)
    prediction, truth = _widened(prediction[:, first:]), _one_hot(loss, target, classes)[:, first:]
    if prediction.shape != truth.shape:
        raise ValueError(f"The target has the shape {list(truth.shape)}, but the prediction {list(prediction.shape)}.")
    truth = _widened(truth) if truth.is_floating_point() else truth
    if kept is not None:
        prediction, truth = prediction * kept, truth * kept
    axes = [0, *range(2, input.ndim)]
    return [*compute_tp_fp_fn(prediction, truth, axes, order, loss.soft_label, decoupled), truth.sum(axes)]


def _reduced(loss: Any, by_class: Tensor) -> Tensor:
    return by_class.sum() if loss.reduction == "sum" else by_class.mean()


def _dice(loss: Any, input: Tensor, target: Tensor) -> Sums:
    hits, extra, missed, _ = _overlaps(loss, input, target, order=2 if loss.squared_pred else 1)
    weight = loss.class_weight if len(hits) > 1 else None
    if weight is not None and (weight.shape not in ((), hits.shape) or weight.min() < 0):
        raise ValueError(f"The loss needs {len(hits)} class weights of 0 or more, but has {weight.tolist()}.")

    def finish(hits: Tensor, errors: Tensor) -> Tensor:
        score = (2 * hits + loss.smooth_nr) / (2 * hits + (2 if loss.jaccard else 1) * errors + loss.smooth_dr)
        return _reduced(loss, 1 - score if weight is None else (1 - score) * weight.to(score))

    return Sums([hits, extra + missed], finish)


def _generalized_dice(loss: Any, input: Tensor, target: Tensor) -> Sums:

    def finish(hits: Tensor, extra: Tensor, missed: Tensor, volume: Tensor) -> Tensor:
        weight = loss.w_func(volume.float())
        is_absent = weight.isinf()  # such a class weighs as much as the rarest that is there
        weight = torch.where(is_absent, weight.masked_fill(is_absent, 0).max(), weight)
        overlap, errors = 2 * (weight * hits).sum(), (weight * (extra + missed)).sum()
        return 1 - (overlap + loss.smooth_nr) / (overlap + errors + loss.smooth_dr)

    return Sums(_overlaps(loss, input, target), finish)


def _tversky(loss: Any, input: Tensor, target: Tensor) -> Sums:
    hits, extra, missed, _ = _overlaps(loss, input, target, decoupled=False)
    return Sums(
        [hits, loss.alpha * extra + loss.beta * missed],
        lambda hits, errors: _reduced(loss, 1 - (hits + loss.smooth_nr) / (hits + errors + loss.smooth_dr)),
    )


def _dice_ce(loss: Any, input: Tensor, target: Tensor) -> Sums:
    dice, classes = sums_of(loss.dice, input, target), input.shape[1]
    if target.shape[1] == 1 < classes:
        labels = target[:, 0].long()
    else:
        labels = target if target.is_floating_point() else target.to(input.dtype)
    entropy = sums_of(loss.cross_entropy if classes > 1 else loss.binary_cross_entropy, input, labels)
    return _weighted((loss.lambda_dice, dice), (loss.lambda_ce, entropy))


def _dice_focal(loss: Any, input: Tensor, target: Tensor) -> Sums:
    target = _one_hot(loss, target, input.shape[1])
    dice, focal = sums_of(loss.dice, input, target), sums_of(loss.focal, input, target)
    return _weighted((loss.lambda_dice, dice), (loss.lambda_focal, focal))


def _generalized_dice_focal(loss: Any, input: Tensor, target: Tensor) -> Sums:
    dice, focal = sums_of(loss.generalized_dice, input, target), sums_of(loss.focal, input, target)
    return _weighted((loss.lambda_gdl, dice), (loss.lambda_focal, focal))


def _deep_supervision(loss: Any, input: Tensor | Sequence[Tensor], target: Tensor) -> Sums:
    if isinstance(input, Tensor):
        return sums_of(loss.loss, input.float(), target)

    def level(output: Tensor) -> Sums:
        size = output.shape[2:]
        resized = target if size == target.shape[2:] else F.interpolate(target, size, mode=loss.interp_mode)
        return sums_of(loss.loss, output.float(), resized)

    return _weighted(*zip(loss.get_weights(len(input)), map(level, input), strict=True))


_SHARED = "include_background to_onehot_y sigmoid softmax other_act smooth_nr smooth_dr batch soft_label reduction"
_TORCH, _MONAI = "torch.nn.modules.loss", "monai.losses"
# For each class: its rule, and the options that the rule knows. A later version's option would be missed in silence.
_RULES: dict[str, tuple[Callable[..., Sums], str]] = {
    f"{_TORCH}.CrossEntropyLoss": (_cross_entropy, "weight ignore_index reduction label_smoothing"),
    f"{_TORCH}.NLLLoss": (_cross_entropy, "weight ignore_index reduction"),
    f"{_TORCH}.BCEWithLogitsLoss": (_elementwise, "weight pos_weight reduction"),
    f"{_TORCH}.BCELoss": (_elementwise, "weight reduction"),
    f"{_TORCH}.MSELoss": (_elementwise, "reduction"),
    f"{_TORCH}.L1Loss": (_elementwise, "reduction"),
    f"{_TORCH}.SmoothL1Loss": (_elementwise, "beta reduction"),
    f"{_TORCH}.HuberLoss": (_elementwise, "delta reduction"),
    f"{_MONAI}.focal_loss.FocalLoss": (_focal, f"{_SHARED} gamma alpha weight use_softmax ignore_index"),
    f"{_MONAI}.dice.DiceLoss": (_dice, f"{_SHARED} squared_pred jaccard ignore_index"),
    f"{_MONAI}.dice.GeneralizedDiceLoss": (_generalized_dice, f"{_SHARED} w_type"),
    f"{_MONAI}.tversky.TverskyLoss": (_tversky, f"{_SHARED} alpha beta ignore_index"),
    f"{_MONAI}.dice.DiceCELoss": (_dice_ce, "lambda_dice lambda_ce reduction"),
    f"{_MONAI}.dice.DiceFocalLoss": (_dice_focal, "lambda_dice lambda_focal to_onehot_y reduction"),
    f"{_MONAI}.dice.GeneralizedDiceFocalLoss": (_generalized_dice_focal, "lambda_gdl lambda_focal reduction"),
    f"{_MONAI}.ds_loss.DeepSupervisionLoss": (_deep_supervision, "loss weight_mode weights"),
}


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@functools.lru_cache(maxsize=256)
def _known_class(kind: type) -> type | None:
    """Return the known class that computes this one's loss: itself, or its base if it only has another `__init__`."""
    for each in kind.__mro__:
        if _name(each) in _RULES:
            return each
        if any(name != "__init__" and inspect.isroutine(value) for name, value in vars(each).items()):
            break
    return None


@functools.lru_cache(maxsize=256)
def _unknown_options(kind: type) -> set[str]:
    return inspect.signature(kind).parameters.keys() - _RULES[_name(kind)][1].split()


def has_sums(loss: object) -> bool:
    """Tell whether `sums_of` is exact for this loss. It depends on no batch, so all ranks decide alike."""
    kind: type = type(loss)
    if not isinstance(loss, nn.Module) or (known := _known_class(kind)) is None:
        return False
    options = vars(loss)
    has_hook = loss._forward_hooks or loss._forward_pre_hooks
    is_changed = has_hook or any(callable(each) and name != "other_act" for name, each in options.items())
    has_new_option = any(options.get(name) is not None for name in _unknown_options(known))
    if is_changed or has_new_option or options.get("reduction") not in ("mean", "sum"):
        return False
    return all(has_sums(part) for name, part in loss.named_children() if name != "other_act")


def sums_of(loss: nn.Module, /, input: Any, target: Tensor) -> Sums:
    kind: type = type(loss)
    known = _known_class(kind)
    assert known is not None
    rule = _RULES[_name(known)][0]
    if rule in (_dice, _generalized_dice, _tversky) and not loss.batch:  # each case then has a score of its own
        return _separable(loss, input, target, _count(len(input), input))
    return rule(loss, input, target)
