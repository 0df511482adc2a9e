"""Recognising the crop that a pipeline's random part begins with, and running it with no scan of the volume."""

import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from monai import transforms as T
from monai.transforms import Compose, LazyTrait, RandomizableTrait, Transform

from safeddp.data.cache.crops.patches import cutter_for
from safeddp.data.cache.crops.voxels import Kinds, voxels_of
from safeddp.errors import SafeDDPError
from safeddp.utils.meta_tensors import to_tensor

_BY_LABEL = (T.RandCropByPosNegLabeld, T.RandCropByLabelClassesd)
_CROPS = (*_BY_LABEL, T.RandSpatialCropd, T.RandSpatialCropSamplesd)
_WORTH_TELLING = 8 * 2**20  # bytes of a case's volumes
_FOREGROUND, _BACKGROUND, _CLASSES = "safeddp foreground", "safeddp background", "safeddp classes"
Copied = TypeVar("Copied")


class Sample(NamedTuple):
    """A cached item, with the counts of its voxels. `fetch` hears of each part of a volume before it is read."""

    item: Any
    counts: np.ndarray | None
    fetch: Callable[[Any], None]
    unread: tuple[Any, ...] = ()  # the keys of the volumes that have only what was fetched


def first_random(compose: Compose) -> int | None:
    """Return where `CacheDataset` stops caching."""
    return compose.get_index_of_first(
        lambda each: isinstance(each, RandomizableTrait) or not isinstance(each, Transform)
    )


def _flat(transform: object) -> Iterator[Any]:
    if type(transform) is not Compose:
        yield transform
        return
    for each in transform.transforms:
        yield from _flat(each)


def _random_part(compose: Compose) -> list[Any]:
    start = first_random(compose)
    return [] if start is None else [inner for each in compose.transforms[start:] for inner in _flat(each)]


def leading_crop(compose: Compose) -> Any:
    """A subclass, of the crop or of `Compose`, may do anything, so it takes the ordinary way."""
    start = first_random(compose)
    first: Any = compose.transforms[start] if start is not None and type(compose) is Compose else None
    while type(first) is Compose and first.transforms:
        first = first.transforms[0]
    return first if type(first) in _CROPS else None


def kinds_of(crop: Any) -> Kinds | None:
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
    """Return the keys of the volumes from which the leading crop only cuts views."""
    steps: list[Any] = [compose, compose.transforms[first_random(compose) or 0]]
    while type(steps[-1]) is Compose:
        steps.append(steps[-1].transforms[0])
    cropper = steps[-1].cropper
    cropper = cropper.cropper if type(cropper) is T.RandSpatialCropSamples else cropper
    is_known = cutter_for(cropper) is not cropper and not any(each.lazy for each in steps)
    return tuple(steps[-1].keys) if is_known else ()


def _copy_with(original: Copied, **changes: object) -> Copied:
    """The copy shares the original's parts, whose generators draw, and whose ids go into `applied_operations`."""
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **changes)
    return copy


class _Crop(LazyTrait):
    """Takes the crop's place for one item."""

    def __init__(self, crop: Any, sample: Sample) -> None:
        self._crop, self._counts, self._fetch, self._unread = crop, sample.counts, sample.fetch, sample.unread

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
        crop, kinds = self._crop, kinds_of(self._crop)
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
        return _copy_with(crop, **keys), {**item, **given}

    def __call__(self, item: dict[Any, Any], lazy: bool | None = None) -> Any:
        crop, given = self._with_voxels(item)
        scanned = (crop.label_key, crop.image_key) if type(crop) in _BY_LABEL and crop is self._crop else ()
        unread = [key for key in self._unread if key not in scanned and _gives_views(item[key])]
        for key in set(self._unread) - set(unread):
            self._fetch(item[key])
        if (cutter := cutter_for(crop.cropper)) is not crop.cropper:
            crop = _copy_with(crop, cropper=cutter)
        result = crop(given, lazy=lazy)
        if not (self.lazy if lazy is None else lazy):  # or else each patch is still the whole volume
            for patch in result if isinstance(result, list) else [result]:
                for key in crop.keys:
                    self._fetch(patch.get(key))
                if any(_memory_of(patch[key]) != _memory_of(item[key]) for key in unread):
                    raise SafeDDPError("This MONAI copies its patches, so cache_dir must be on a local disk.")
        return result


def _memory_of(volume: torch.Tensor) -> int:
    return int(to_tensor(volume).untyped_storage().data_ptr())


def _gives_views(volume: torch.Tensor) -> bool:
    """MONAI copies a volume whose channels come last."""
    plain = volume.detach().as_subclass(torch.Tensor)
    return plain.to(memory_format=torch.contiguous_format) is plain and not getattr(volume, "pending_operations", None)


def _replacing(compose: Compose, position: int, crop: _Crop) -> Compose:
    steps: list[Any] = list(compose.transforms)
    steps[position] = _replacing(steps[position], 0, crop) if type(steps[position]) is Compose else crop
    return _copy_with(compose, transforms=tuple(steps))


def run(compose: Compose, sample: Sample) -> Any:
    """Apply the random part of a pipeline that has a `leading_crop`. The counts are those of its `kinds_of`."""
    start = first_random(compose)
    if start is not None and isinstance(sample.item, dict):
        compose = _replacing(compose, start, _Crop(leading_crop(compose), sample))
    return compose(sample.item, start=start)


def obstacle(compose: Compose, first_item: Callable[[], object]) -> str | None:
    """Describe a transform that stands between the cache and a crop of large volumes, and what it costs."""
    steps = _random_part(compose)
    crop = next((each for each in steps if type(each) in _CROPS), None)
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
    name = getattr(steps[0], "__name__", type(steps[0]).__name__)
    remedy = (
        "move it behind the crop"
        if isinstance(steps[0], RandomizableTrait)
        else ("make it a MONAI transform of the outer Compose, as with Lambdad, so that it is cached")
    )
    return (
        f"{name} comes before {type(crop).__name__} and is not cached, so a sample may read all of a case: "
        f"{size / 2**20:.0f} MiB, or {ratio:.0f} times its patches. If its meaning allows, {remedy}."
    )
