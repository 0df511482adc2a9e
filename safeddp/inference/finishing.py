"""Applying `finish` to a band, and making sure that it works voxel by voxel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.inferers.utils import _flatten_struct, _pack_struct
from torch import Tensor

from safeddp.errors import SafeDDPError
from safeddp.utils.meta_tensors import as_plain

Keys = list[Any] | None  # of a predictor that returns a dict
_FLIPS = 1e-5  # the share of values that may differ, since rounding can move one over a threshold


def flatten(output: object, spatial: Sequence[int], count: int, source: str) -> tuple[Keys, list[Tensor]]:
    """Take apart a tensor, or a tuple or dict of them. Each must keep the batch and the spatial axes."""
    keys, tensors = _flatten_struct(output)
    for each in tensors:
        shape = list(each.shape) if isinstance(each, Tensor) else []
        if len(shape) <= len(spatial) or [shape[0], *shape[-len(spatial) :]] != [count, *spatial]:
            raise SafeDDPError(
                f"With finish= or across_ranks=, {source} must return tensors of shape [{count}, channels, "
                f"{', '.join(map(str, spatial))}] here, but it gave {shape or f'a {type(each).__name__}'}. For "
                "outputs of another scale, leave both options out."
            )
    return keys, [as_plain(each) for each in tensors]


def finished(finish: Callable[[Any], Any], keys: Keys, band: Sequence[Tensor], axes: int) -> tuple[Keys, list[Tensor]]:
    return flatten(finish(_pack_struct(list(band), keys)), band[0].shape[-axes:], 1, "finish")


def tried(
    finish: Callable[[Any], Any], keys: Keys, band: Sequence[Tensor], axes: int, axis: int
) -> tuple[Keys, list[Tensor]]:
    """Return `finished`, if the band's halves give the same. `axis` is the one that bands cut, counted from the end."""
    if band[0].shape[axis] == 1:
        axis = max(range(-axes, 0), key=lambda each: band[0].shape[each])
    # Copies, since `finish` may work in place.
    halves = zip(*(each.chunk(2, axis) for each in band), strict=True)
    parts = [finished(finish, keys, [each.clone() for each in half], axes)[1] for half in halves]
    found = finished(finish, keys, band, axes)
    for whole, pieces in zip(found[1], zip(*parts, strict=True), strict=True):
        rounding = max(4 * torch.finfo(whole.dtype).eps, 1e-5) if whole.is_floating_point() else 0
        for right, piece in zip(whole.chunk(2, axis), pieces, strict=True):
            is_equal = torch.isclose(right, piece, rounding, rounding, equal_nan=True) if rounding else right == piece
            if (~is_equal).sum() > _FLIPS * right.numel():
                raise SafeDDPError(
                    "finish gave another result on a band's two halves than on the whole band, so it does not work "
                    "voxel by voxel, as argmax(1) or a fixed threshold does. Apply what needs neighbours or the whole "
                    "volume, such as KeepLargestConnectedComponent, to the result."
                )
    return found
