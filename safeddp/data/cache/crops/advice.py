"""Telling what makes a sample read its whole volume, and how to write the same so that it does not."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.transforms import Compose, LazyTrait, RandomizableTrait

from safeddp.data.cache.crops.pipeline import CROPS, WARPS, first_random

_WORTH_TELLING = 8 * 2**20  # bytes of a case's volumes
_RESAMPLING = (*WARPS, T.RandRotated, T.RandZoomd, T.RandGridDistortiond)
_LAZY = "With Compose(..., lazy=True), the same patch is resampled once, from its region alone."


def _flat(transform: object) -> Iterator[Any]:
    if type(transform) is not Compose:
        yield transform
        return
    for each in transform.transforms:
        yield from _flat(each)


def _random_part(compose: Compose) -> list[Any]:
    start = first_random(compose)
    return [] if start is None else [inner for each in compose.transforms[start:] for inner in _flat(each)]


def _remedy(before: list[Any]) -> str:
    if not isinstance(before[0], RandomizableTrait):
        return "If it is not random, make it a transform of the outer Compose, as with Lambdad, so that it is cached."
    if any(isinstance(each, _RESAMPLING) for each in before):
        return (
            "Crop first, with a margin that holds the rotated and scaled patch, and then resample that to the patch's "
            "size, as RandAffined(spatial_size=...) does. Without the margin, the patch's borders would be padding."
        )
    return "A flip, or what treats each voxel alike, can go behind the crop."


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
    before = steps[: steps.index(crop) + 1]
    can_wait = all(isinstance(each, LazyTrait) and not each.requires_current_data for each in before)
    if can_wait and all(each.lazy if lazy is None else lazy for each in before):
        return None
    if type(steps[0]) in WARPS and getattr(steps[0], WARPS[type(steps[0])]).spatial_size is not None:
        return None
    name = getattr(steps[0], "__name__", type(steps[0]).__name__)
    return (
        f"{name} comes before {type(crop).__name__} and is not cached, so a sample may read all of a case: "
        f"{size / 2**20:.0f} MiB, or {ratio:.0f} times its patches. {_LAZY if can_wait else _remedy(before[:-1])}"
    )
