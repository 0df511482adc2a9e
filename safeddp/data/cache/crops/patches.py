"""Cutting a patch from a MetaTensor, with the metadata that MONAI gives it, in a fraction of MONAI's time.

MONAI still chooses the places. Anything unusual is left to it, and so is all if its metadata is not what we expect.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import monai
import numpy as np
import torch
from monai import transforms as T
from monai.data import MetaTensor, affine_to_spacing, get_track_meta
from monai.data.meta_obj import MetaObj
from monai.utils import ImageMetaKey, MetaKeys, TraceKeys, fall_back_tuple

from safeddp.utils.messages import warn

CROPPERS = T.RandCropByPosNegLabel, T.RandCropByLabelClasses, T.RandSpatialCrop
_ATTRIBUTES = {name: type(each) for name, each in vars(MetaObj()).items()}  # that a patch inherits
_AFFINE, _PIXDIM = MetaKeys.AFFINE, "pixdim"
_NO_PIXDIM = np.empty(0)
_SIZE, _LAZY, _EXTRA = TraceKeys.ORIG_SIZE, TraceKeys.LAZY, TraceKeys.EXTRA_INFO


def _plain(volume: Any) -> torch.Tensor | None:
    """Return the voxels of an ordinary MetaTensor."""
    if type(volume) is not MetaTensor or volume.is_batch or volume.pending_operations:
        return None
    if [type(vars(volume).get(name)) for name in _ATTRIBUTES] != list(_ATTRIBUTES.values()):
        return None
    plain, affine = volume.as_tensor(), volume.meta.get(_AFFINE)
    is_usual = (
        type(affine) is torch.Tensor
        and (affine.dtype, affine.shape, affine.is_cpu) == (torch.float64, (plain.ndim, plain.ndim), True)
        and not (plain.requires_grad or affine.requires_grad)
        and plain.ndim in (3, 4)
        and type(volume.meta.get(_PIXDIM, _NO_PIXDIM)) is np.ndarray
        and volume.peek_pending_rank() == plain.ndim - 1
        and plain.to(memory_format=torch.contiguous_format) is plain  # MONAI copies one whose channels come last
    )
    return plain if is_usual else None


@functools.lru_cache(maxsize=256)
def _spacing(corner: bytes) -> Any:
    """It depends on an affine's first three rows and columns, which a volume's patches share."""
    return affine_to_spacing(torch.from_numpy(np.frombuffer(bytearray(corner)).reshape(3, 3))).numpy()


def _record(transform: Any, shape: tuple[int, ...], details: dict[str, Any]) -> dict[str, Any]:
    return {**transform.get_transform_info(), _SIZE: shape, _LAZY: False, _EXTRA: details}


class Cutter(T.Randomizable, T.LazyTrait):
    """Takes the place of a dictionary crop's `cropper`."""

    def __init__(self, cropper: Any, sets_pixdim: bool) -> None:
        self._cropper, self._sets_pixdim = cropper, sets_pixdim

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cropper, name)

    def randomize(self, *args: Any, **kwargs: Any) -> None:
        self._cropper.randomize(*args, **kwargs)

    def __call__(self, volume: Any, randomize: bool, lazy: bool) -> Any:
        cropper, plain = self._cropper, None if randomize or lazy else _plain(volume)
        if plain is not None and cropper.tracing:
            shape = tuple(plain.shape[1:])
            if type(cropper) is not T.RandSpatialCrop:
                size = fall_back_tuple(cropper.spatial_size, shape)
                crops = [T.SpatialCrop(center, size) for center in cropper.centers]
                if all(each.tracing and len(each.slices) == len(shape) for each in crops):
                    return [self._around_center(volume, plain, each, index) for index, each in enumerate(crops)]
            elif cropper.random_center and len(slices := cropper._slices) == len(shape):
                return self._cut(volume, plain, slices, cropper)
        return cropper(volume, randomize=randomize, lazy=lazy)

    def _around_center(self, volume: MetaTensor, plain: torch.Tensor, crop: Any, index: int) -> MetaTensor:
        patch = self._cut(volume, plain, crop.slices, crop)
        patch.meta[ImageMetaKey.PATCH_INDEX], patch.meta["crop_center"] = index, self._cropper.centers[index]
        inner = patch.applied_operations.pop()
        patch.applied_operations.append(_record(self._cropper, inner[_SIZE], inner))
        return patch

    def _cut(self, volume: MetaTensor, plain: torch.Tensor, slices: Sequence[slice], crop: Any) -> MetaTensor:
        shape, shift = tuple(plain.shape[1:]), np.eye(plain.ndim)
        cropped: list[int] = []
        for axis, (part, side) in enumerate(zip(slices, shape, strict=True)):
            start, stop, _ = part.indices(side)
            shift[axis, -1] = part.start
            cropped += start, side - stop
        patch: MetaTensor = torch.Tensor._make_subclass(MetaTensor, plain[(slice(None), *slices)], False)
        patch.is_batch = False  # first, so that the attributes have MONAI's order
        vars(patch).update({name: copy.copy(vars(volume)[name]) for name in _ATTRIBUTES})
        meta = patch.meta
        affine = np.ascontiguousarray(meta[_AFFINE].numpy()) @ shift  # in numpy, as in MONAI: torch rounds differently
        meta[_AFFINE] = torch.from_numpy(affine)
        if self._sets_pixdim and _PIXDIM in meta:
            meta[_PIXDIM][1:4] = _spacing(affine[:3, :3].tobytes())
        patch.applied_operations.append(_record(crop, shape, {"cropped": cropped}))
        return patch


def _trial(cropper: Any, cutter: Any) -> str:
    """Describe the patches of a small volume."""
    voxels, affine = map(torch.from_numpy, (np.arange(60).reshape(1, 3, 4, 5) % 2, np.diag([2.0, 3, 5, 1])))
    volume = MetaTensor(voxels, affine, {_PIXDIM: np.ones(8)}, [{"earlier": 1}])
    cropper.set_random_state(0)
    cropper.randomize(*([(3, 4, 5)] if type(cropper) is T.RandSpatialCrop else [volume]))
    found = cutter(volume, randomize=False, lazy=False)
    patch = found[0] if isinstance(found, list) else found
    for record in patch.applied_operations:
        record.get(_EXTRA, {}).pop(TraceKeys.ID, None)  # of a transform that is made for one call
    return repr([patch.tolist(), patch.stride(), sorted(vars(patch).items())])


@functools.cache
def _sets_pixdim() -> bool | None:
    """Find out how this MONAI treats `pixdim`, which 1.6 sets at each crop. Return None if it differs in more."""
    croppers = T.RandCropByPosNegLabel(2), T.RandCropByLabelClasses(2, num_classes=2), T.RandSpatialCrop(2)
    for answer in True, False:
        if all(_trial(each, each) == _trial(each, Cutter(each, answer)) for each in croppers):
            return answer
    warn(f"MONAI {monai.__version__} records a crop in an unknown way, so SharedCacheDataset's samples are slower.")
    return None


def cutter_for(cropper: Any) -> Any:
    if type(cropper) not in CROPPERS or not get_track_meta():
        return cropper
    sets_pixdim = _sets_pixdim()
    return cropper if sets_pixdim is None else Cutter(cropper, sets_pixdim)
