"""Telling what makes a sample read its whole volume, and how to write the same so that it does not."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.transforms import Compose, LazyTrait, RandomizableTrait
from monai.utils import fall_back_tuple

from safeddp.data.cache.crops.pipeline import CROPS, WARPS, first_random

_WORTH_TELLING = 8 * 2**20  # bytes of a case's volumes
_ROTATING = T.RandAffined, T.RandRotated, T.RandZoomd
_RESAMPLING = (*_ROTATING, *WARPS, T.RandGridDistortiond, T.OneOf, T.SomeOf)
_TURNING = T.RandFlipd, T.RandAxisFlipd, T.RandRotate90d
_PADDING = {"edge": "border", "constant": "zeros", "reflect": "reflection"}


def _flat(transform: object) -> Iterator[Any]:
    if type(transform) is not Compose:
        yield transform
        return
    for each in transform.transforms:
        yield from _flat(each)


def _random_part(compose: Compose) -> list[Any]:
    start = first_random(compose)
    return [] if start is None else [inner for each in compose.transforms[start:] for inner in _flat(each)]


def _overrides(steps: list[Any]) -> dict[Any, dict[str, Any]]:
    """MONAI's lazy resampling ignores the transforms' own modes, and so would interpolate a label."""
    found: dict[Any, dict[str, Any]] = {}
    for step in steps:
        for key, *options in zip(step.keys, step.mode, step.padding_mode, strict=True):
            mode, padding = (getattr(each, "value", each) for each in options)
            mode = mode if isinstance(mode, int) else "nearest" if "nearest" in str(mode) else "bilinear"
            found.setdefault(key, {"mode": mode, "padding_mode": _PADDING.get(padding, padding)})
    return found


def _remedy(before: list[Any], crop: Any) -> str:
    rotating = [each for each in before if type(each) in _ROTATING]
    if rotating and not crop.requires_current_data and all(type(each) in _ROTATING + _TURNING for each in before):
        return (
            "To interpolate once, and only the patch, give lazy=True to the crop and to the random transforms before "
            f"it, and put them directly in the outer Compose(..., lazy=None, overrides={_overrides(rotating)})."
        )
    if not isinstance(before[0], RandomizableTrait):
        return "If it is not random, make it a transform of the outer Compose, as with Lambdad, so that it is cached."
    if any(isinstance(each, _RESAMPLING) for each in before):
        return (
            "Crop first, with a margin that holds the rotated and scaled patch, and then resample that to the patch's "
            "size, as RandAffined(spatial_size=...) does. Without the margin, the patch's borders would be padding."
        )
    return "A flip, or what treats each voxel alike, can go behind the crop."


def _waits(step: Any, lazy: bool | None) -> bool:
    return isinstance(step, LazyTrait) and not step.requires_current_data and bool(step.lazy if lazy is None else lazy)


def obstacle(compose: Compose, first_item: Callable[[], object]) -> str | None:
    """Describe a transform that stands between the cache and a crop of large volumes, and what it costs."""
    steps, lazy = _random_part(compose), compose.lazy
    crop = next((each for each in steps if type(each) in CROPS), None)
    if crop is None or crop is steps[0] or not isinstance(item := first_item(), dict):
        return None
    volumes = [each for each in map(item.get, crop.keys) if isinstance(each, (torch.Tensor, np.ndarray))]
    if (size := sum(each.nbytes for each in volumes)) < _WORTH_TELLING:
        return None
    sampler = getattr(crop.cropper, "cropper", crop.cropper)
    shape, wanted = volumes[0].shape[1:], getattr(sampler, "spatial_size", None) or sampler.roi_size
    sides = list(wanted) if np.ndim(wanted) else [wanted] * len(shape)
    patch = math.prod(
        min(side, whole) if side and side > 0 else whole for side, whole in zip(sides, shape, strict=False)
    )
    ratio = math.prod(shape) / patch / getattr(crop.cropper, "num_samples", 1)
    if ratio < 2:
        return None
    before = steps[: steps.index(crop)]
    # An inner Compose, or a OneOf, resamples when it ends.
    is_flat = all(each in compose.transforms and not isinstance(each, Compose) for each in (*before, crop))
    if is_flat and all(_waits(each, lazy) for each in (*before, crop)):
        return None
    if type(first := steps[0]) in WARPS:
        warped = fall_back_tuple(getattr(first, WARPS[type(first)]).spatial_size, shape)
        if math.prod(shape) > 2 * math.prod(warped):
            return None
    name = getattr(steps[0], "__name__", type(steps[0]).__name__)
    return (
        f"{name} comes before {type(crop).__name__} and is not cached, so a sample may read all of a case: "
        f"{size / 2**20:.0f} MiB, or {ratio:.0f} times its patches. {_remedy(before, crop)}"
    )
