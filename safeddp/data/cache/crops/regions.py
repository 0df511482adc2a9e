"""Resampling a patch from its region. MONAI first turns the whole volume into float64, or flips or pads all of it.

MONAI gets a stand-in of the volume's shape, whose pages cost nothing, since nothing touches them. When it calls
`grid_sample`, the grid tells which region is needed. So the result is MONAI's own, bit for bit.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from monai import transforms as T
from monai.data import MetaTensor, get_track_meta, to_affine_nd
from monai.transforms.lazy import functional as lazy_functional
from monai.transforms.lazy.utils import requires_interp
from monai.utils import LazyAttr, convert_to_numpy, convert_to_tensor, get_equivalent_dtype
from torch import Tensor
from torch.overrides import TorchFunctionMode

from safeddp.patching import protections
from safeddp.patching.patcher import Function, Patcher
from safeddp.utils.meta_tensors import as_plain

NAME = "region_resampling"
_MARGIN = 3  # voxels: bicubic interpolation reaches two, and `align_corners` moves a point by half of one


class _Sample(NamedTuple):
    fetch: Callable[[Any], None]
    grids: dict[str, Tensor]  # the last one, since an image and its label need the same


_sample: ContextVar[_Sample | None] = ContextVar(NAME, default=None)


def _span(low: float, high: float, side: int) -> slice:
    """Return the voxels of one axis that a grid's points may read, with their mirror images at a border."""
    if not (low > -3 and high < 3):  # more than one reflection, or NaN
        return slice(0, side)
    first, last = (min(low, 2 - high) + 1) * side / 2, (max(high, -2 - low) + 1) * side / 2
    return slice(max(math.floor(first) - _MARGIN, 0), min(math.ceil(last) + _MARGIN, side))


def _region(grid: Tensor, shape: Sequence[int]) -> list[slice]:
    # One axis first, which torch does many times as fast.
    lows, highs = (most(most(grid, 1).flatten(0, -2), 0).tolist()[::-1] for most in (torch.amin, torch.amax))
    return list(map(_span, lows, highs, shape))


def _with_only(part: Tensor, region: Sequence[slice], like: Tensor) -> Tensor:
    """Return a volume that has the strides of `part`, so that this lies in one piece. The rest is never read."""
    strides = [math.prod(part.shape[axis + 1 :]) for axis in range(part.ndim)]
    length = sum(side * stride for side, stride in zip(like.shape, strides, strict=True))
    memory = torch.from_numpy(np.empty(length, like.numpy().dtype))  # numpy asks for huge pages
    volume = memory.as_strided(like.shape, strides)
    volume[(slice(None), *region)] = part
    return volume


class _Filling(TorchFunctionMode):
    def __init__(self, volume: Tensor, stand_in: Tensor, sample: _Sample) -> None:
        super().__init__()
        self._volume, self._stand_in, (self._fetch, self._grids) = volume, stand_in, sample
        self.is_done = False

    def _resample(self, grid: Tensor, options: dict[str, Any]) -> Tensor:
        shape = self._volume.shape[1:]
        region = _region(grid, shape)
        self._fetch(part := self._volume[(slice(None), *region)])
        if len(shape) == 3 and all(
            each.start > 0 and each.stop < side for each, side in zip(region, shape, strict=True)
        ):
            options = {**options, "padding_mode": "zeros"}  # no point needs any, and this is the quickest
        self.is_done = True
        return F.grid_sample(_with_only(part, region, self._stand_in)[None], grid, **options)

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function is F.grid_sample and len(args) == 2:
            source, grid = map(as_plain, args)
            if (source.data_ptr(), source.shape[1:]) == (self._stand_in.data_ptr(), self._stand_in.shape):
                return self._resample(grid, kwargs or {})
        if function is F.affine_grid and args:
            if (key := repr([args[0].tolist(), args[0].dtype, *args[1:], kwargs])) not in self._grids:
                self._grids.clear()
                self._grids[key] = function(*args, **kwargs or {})
            return self._grids[key]
        return function(*args, **kwargs or {})


def _is_worth(volume: Any, size: Any) -> bool:
    if not (isinstance(volume, Tensor) and size is not None):
        return False
    plain = as_plain(volume)
    is_usual = plain.is_cpu and not plain.requires_grad and plain.ndim - 1 == len(size) in (2, 3)
    return is_usual and math.prod(plain.shape[1:]) > 2 * math.prod(map(int, size))


def _from_region(
    resample: Callable[[Any], Any], volume: Any, size: Any, mode: object, dtype: Any, sample: _Sample
) -> Any:
    """A spline, which is what a number as `mode` means, is fitted to the whole volume."""
    if _is_worth(volume, size) and not isinstance(mode, int):
        dtype = get_equivalent_dtype(dtype or volume.dtype, Tensor)
        if dtype in (torch.float32, torch.float64):
            stand_in = torch.from_numpy(np.zeros(volume.shape, get_equivalent_dtype(dtype, np.ndarray)))
            given = MetaTensor(stand_in).copy_meta_from(volume) if isinstance(volume, MetaTensor) else stand_in
            with _Filling(as_plain(volume), stand_in, sample) as filling:
                result = resample(given)
            if filling.is_done:
                return result
    sample.fetch(volume)
    return resample(volume)


def _eager(
    original: Function, resampler: Any, /, img: Any, grid: Any = None, mode: Any = None, *args: Any, **kwargs: Any
) -> Any:
    def resample(volume: Any) -> Any:
        return original(resampler, volume, grid, mode, *args, **kwargs)

    if (sample := _sample.get()) is None or grid is None:
        return resample(img)
    volume = convert_to_tensor(img, track_meta=get_track_meta()) if isinstance(img, np.ndarray) else img
    mode_used, dtype = resampler.mode if mode is None else mode, kwargs.get("dtype") or resampler.dtype
    return _from_region(resample, volume, grid.shape[1:], mode_used, dtype, sample)


def _cut_first(resample: Callable[..., Any], volume: MetaTensor, matrix: Any, size: Any) -> Any:
    """For flips and turns by 90 degrees. An axis that needs padding stays whole, since that may wrap around."""
    exact, shift = convert_to_numpy(matrix, wrap_sequence=True).round(), np.zeros(matrix.shape)
    first = exact[:-1, -1]
    ends = np.sort([first, first + exact[:-1, :-1] @ (np.array(size) - 1)], axis=0).astype(int).T.tolist()
    region = [
        slice(low, high + 1) if low >= 0 and high < side else slice(0, side)
        for (low, high), side in zip(ends, volume.shape[1:], strict=True)
    ]
    shift[:-1, -1] = [each.start for each in region]
    affine = to_affine_nd(len(size), volume.affine)
    result = resample(volume[(slice(None), *region)], exact - shift)
    result.affine = affine @ torch.as_tensor(matrix).to(affine)
    return result


def _lazy(original: Function, /, data: Any, matrix: Any, kwargs: Any = None) -> Any:
    sample, options = _sample.get(), kwargs or {}
    size, mode = options.get(LazyAttr.SHAPE), options.get(LazyAttr.INTERP_MODE)
    if sample is None or type(data) is not MetaTensor or not _is_worth(data, size) or len(matrix) != data.ndim:
        return original(data, matrix, kwargs)
    resample = partial(original, matrix=matrix, kwargs=kwargs)
    axes = requires_interp(matrix)
    if axes is None or options.get(LazyAttr.ALIGN_CORNERS) or options.get(LazyAttr.RESAMPLE_MODE, "auto") != "auto":
        return _from_region(resample, data, size, mode, options.get(LazyAttr.DTYPE), sample)
    if len(axes) == data.ndim and get_track_meta():
        return _cut_first(partial(original, kwargs=kwargs), data, matrix, size)
    return resample(data)


def _install(patch: Patcher) -> None:
    patch.wrap(T.Resample, "__call__", _eager)
    patch.wrap(lazy_functional, "resample", _lazy)


def is_on() -> bool:
    protections.apply(NAME, _install)
    return protections.is_on(NAME)


@contextlib.contextmanager
def resampling(fetch: Callable[[Any], None]) -> Iterator[None]:
    """Only inside, and only in this thread. `fetch` hears of each part of a volume before it is read."""
    token = _sample.set(_Sample(fetch, {}) if is_on() else None)
    try:
        yield
    finally:
        _sample.reset(token)
