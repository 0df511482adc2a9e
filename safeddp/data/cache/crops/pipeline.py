"""Recognising the crop that a pipeline's random part begins with, and running it with no scan of the volume."""

import numbers
from functools import partial
from typing import Any

import torch
from monai import transforms as T
from monai.transforms import Compose, LazyTrait, RandomizableTrait, Transform
from monai.utils import fall_back_tuple

from safeddp.data.cache.crops import regions
from safeddp.data.cache.crops.patches import cutter_for
from safeddp.data.cache.crops.voxels import Kinds, voxels_of
from safeddp.data.cache.source import copy_with
from safeddp.data.cache.storage import LARGE, Sample
from safeddp.errors import SafeDDPError
from safeddp.utils.meta_tensors import to_tensor

_BY_LABEL = (T.RandCropByPosNegLabeld, T.RandCropByLabelClassesd)
CROPS = (*_BY_LABEL, T.RandSpatialCropd, T.RandSpatialCropSamplesd)
WARPS: dict[type, str] = {
    T.RandAffined: "rand_affine",
    T.Rand2DElasticd: "rand_2d_elastic",
    T.Rand3DElasticd: "rand_3d_elastic",
}
_FOREGROUND, _BACKGROUND, _CLASSES = "safeddp foreground", "safeddp background", "safeddp classes"


def first_random(compose: Compose) -> int | None:
    """Return where `CacheDataset` stops caching."""
    return compose.get_index_of_first(
        lambda each: isinstance(each, RandomizableTrait) or not isinstance(each, Transform)
    )


def _leading_steps(compose: Compose) -> list[Any]:
    """Return the first random transform, after each `Compose` around it.

    A subclass, of a transform or of `Compose`, may do anything, so it takes the ordinary way.
    """
    start = first_random(compose)
    steps = [compose, compose.transforms[start] if start is not None and type(compose) is Compose else None]
    while type(steps[-1]) is Compose and steps[-1].transforms:
        steps.append(steps[-1].transforms[0])
    return steps


def kinds_of(compose: Compose) -> Kinds | None:
    """Return the kinds of voxel among which the first random transform draws, if it is a crop by label."""
    crop: Any = _leading_steps(compose)[-1]
    if type(crop) not in _BY_LABEL:
        return None
    cropper, by_class = crop.cropper, type(crop) is T.RandCropByLabelClassesd
    if type(cropper) not in (T.RandCropByPosNegLabel, T.RandCropByLabelClasses):
        return None
    given = [cropper.indices] if by_class else [cropper.fg_indices, cropper.bg_indices]
    if any(each is not None for each in given) or not isinstance(cropper.image_threshold, numbers.Real):
        return None
    classes = cropper.num_classes if by_class else None
    return Kinds(crop.label_key, crop.image_key, cropper.image_threshold, by_class, classes)  # type: ignore[arg-type]


def cut_keys(compose: Compose) -> tuple[Any, ...]:
    """Return the keys of the volumes from which the first random transform only cuts views, or resamples regions."""
    *_, first = steps = _leading_steps(compose)
    if type(first) in CROPS:
        cropper = first.cropper.cropper if type(first.cropper) is T.RandSpatialCropSamples else first.cropper
        is_known = cutter_for(cropper) is not cropper
    else:
        is_known = type(first) in WARPS and regions.is_on()
    return tuple(first.keys) if is_known and not any(getattr(each, "lazy", False) for each in steps) else ()


class _Crop(LazyTrait):
    """Takes the crop's place for one item."""

    def __init__(self, crop: Any, sample: Sample, kinds: Kinds | None) -> None:
        self._crop, self._kinds = crop, kinds
        _, self._counts, self._fetch, self._unread, self._again = sample

    def __repr__(self) -> str:
        return repr(self._crop)

    @property
    def lazy(self) -> Any:
        return self._crop.lazy

    @lazy.setter
    def lazy(self, enabled: bool) -> None:
        self._crop.lazy = enabled

    @property
    def requires_current_data(self) -> Any:
        return self._crop.requires_current_data

    def _with_voxels(self, item: dict[Any, Any]) -> tuple[Any, dict[Any, Any]]:
        crop, kinds = self._crop, self._kinds
        if self._counts is None or kinds is None:
            return crop, item
        keys = (
            {"indices_key": _CLASSES}
            if kinds.by_class
            else {"fg_indices_key": _FOREGROUND, "bg_indices_key": _BACKGROUND}
        )
        if any(getattr(crop, name) in item for name in keys):  # the script has cached indices of its own
            return crop, item
        most = crop.cropper.max_samples_per_class if kinds.by_class else None
        voxels = voxels_of(kinds, item, self._counts, most, self._fetch)
        given = dict(zip(keys.values(), [voxels] if kinds.by_class else voxels, strict=True))
        return copy_with(crop, **keys), {**item, **given}

    def _of_dict(self, item: dict[Any, Any], lazy: bool | None) -> Any:
        crop, given = self._with_voxels(item)
        for key, value in item.items() if self._again else ():  # MONAI copies these for each patch
            if isinstance(value, torch.Tensor) and value.nbytes >= LARGE and key not in crop.keys:
                vars(value)["__deepcopy__"] = partial(_read_again, self._again, key)
        scanned = (crop.label_key, crop.image_key) if type(crop) in _BY_LABEL and crop is self._crop else ()
        unread = [key for key in self._unread if key not in scanned and _gives_views(item[key])]
        for key in set(self._unread) - set(unread):
            self._fetch(item[key])
        try:
            result = copy_with(crop, cropper=cutter_for(crop.cropper))(given, lazy=lazy)
        finally:
            for value in filter(torch.is_tensor, item.values()):
                vars(value).pop("__deepcopy__", None)
        patches = result if isinstance(result, list) else [result]
        if any(_memory_of(patch[key]) != _memory_of(item[key]) for patch in patches for key in unread):
            raise SafeDDPError("This MONAI copies its patches, so cache_dir must be on a local disk.")
        return result

    def __call__(self, item: Any, lazy: bool | None = None) -> Any:
        has_keys = type(self._crop) in CROPS
        result = self._of_dict(item, lazy) if has_keys else self._crop(item, lazy=lazy)
        if not (self.lazy if lazy is None else lazy):  # or else each patch is still the whole volume
            for patch in result if isinstance(result, list) else [result]:
                for volume in map(patch.get, self._crop.keys) if has_keys else [patch]:
                    self._fetch(volume)
        return result


def _read_again(again: Any, key: object, memo: object) -> Any:
    return again()[key]


def _memory_of(volume: torch.Tensor) -> int:
    return int(to_tensor(volume).untyped_storage().data_ptr())


def _gives_views(volume: torch.Tensor) -> bool:
    """MONAI copies a volume whose channels come last."""
    plain = to_tensor(volume)
    return plain.to(memory_format=torch.contiguous_format) is plain and not getattr(volume, "pending_operations", None)


def _replacing(compose: Compose, position: int, crop: _Crop) -> Compose:
    steps: list[Any] = list(compose.transforms)
    steps[position] = _replacing(steps[position], 0, crop) if type(steps[position]) is Compose else crop
    return copy_with(compose, transforms=tuple(steps))


def _read_unless_resampled(warp: Any, sample: Sample) -> None:
    """With a size of its own, which is not the volume's, a warp always calls its resampler."""
    inner, shapes = getattr(warp, WARPS[type(warp)]), {sample.item[key].shape[1:] for key in sample.unread}
    is_resampled = (
        len(shapes) == 1
        and set(warp.keys) == set(sample.unread)
        and type(inner.resampler) is T.Resample
        and fall_back_tuple(inner.spatial_size, shape := shapes.pop()) != tuple(shape)
    )
    for key in sample.unread:
        if not (is_resampled and _gives_views(sample.item[key])):
            sample.fetch(sample.item[key])


def run(compose: Compose, sample: Sample) -> Any:
    """Apply the random part of a pipeline. The counts are those of its `kinds_of`."""
    start, first = first_random(compose), _leading_steps(compose)[-1]
    if start is None:
        return sample.item
    if type(first) in (CROPS if isinstance(sample.item, dict) else (T.RandSpatialCrop, T.RandSpatialCropSamples)):
        compose = _replacing(compose, start, _Crop(first, sample, kinds_of(compose)))
    elif sample.unread:
        _read_unless_resampled(first, sample)
    with regions.resampling(sample.fetch):
        return compose(sample.item, start=start)
