"""Applying `finish` to a band, and making sure that it works voxel by voxel."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from monai.inferers.utils import _flatten_struct, _pack_struct
from torch import Tensor

from safeddp.errors import SafeDDPError
from safeddp.utils.meta_tensors import as_plain

Keys = list[Any] | None  # of a predictor that returns a dict
_FLIPS = 1e-5  # the share of values that may differ, since rounding can move one over a threshold
_PIECES = 4
_BATCH = "Its first axis is the batch, and its second the channels, so use x.argmax(1) in place of AsDiscrete."


def flatten(output: object, spatial: Sequence[int], count: int, source: str) -> tuple[Keys, list[Tensor]]:
    """Take apart a tensor, or a tuple or dict of them. Each must keep the batch and the spatial axes."""
    keys, tensors = _flatten_struct(output)
    for each in tensors:
        shape = list(each.shape) if isinstance(each, Tensor) else []
        if len(shape) <= len(spatial) or [shape[0], *shape[-len(spatial) :]] != [count, *spatial]:
            raise SafeDDPError(
                f"With finish= or across_ranks=, {source} must return tensors of shape [{count}, channels, "
                f"{', '.join(map(str, spatial))}] here, but it gave {shape or f'a {type(each).__name__}'}. "
                + (_BATCH if source == "finish" else "For outputs of another scale, leave both options out.")
            )
    return keys, [as_plain(each) for each in tensors]


def finished(finish: Callable[[Any], Any], keys: Keys, band: Sequence[Tensor], axes: int) -> tuple[Keys, list[Tensor]]:
    return flatten(finish(_pack_struct(list(band), keys)), band[0].shape[-axes:], len(band[0]), "finish")


def _pieces(band: Sequence[Tensor], axes: int, axis: int) -> Iterator[tuple[Tensor, ...]]:
    """Bands cut `axis`, counted from the end. Thin pieces keep the copies small."""
    if band[0].shape[axis] == 1:
        axis = max(range(-axes, 0), key=lambda each: band[0].shape[each])
    return zip(*(each.chunk(_PIECES, axis) for each in band), strict=True)


def is_telling(finish: Callable[[Any], Any], keys: Keys, band: Sequence[Tensor], axes: int, axis: int) -> bool:
    """Return whether a band holds more than background, on which any function seems to work voxel by voxel."""
    copies = ([each.clone() for each in piece] for piece in _pieces(band, axes, axis))  # it may work in place
    results = (each.flatten(-axes) for piece in copies for each in finished(finish, keys, piece, axes)[1])
    return any((each != each[..., :1]).any() for each in results)


def _beside_shuffled(piece: Sequence[Tensor], axes: int) -> list[Tensor]:
    """Return batches of two. The shuffle is the same for each piece of one size."""
    rows = [each.flatten(-axes) for each in piece]
    order = torch.randperm(rows[0].shape[-1], generator=torch.Generator().manual_seed(0), device="cpu")
    return [torch.cat([row, row[..., order]]).view(2, *each.shape[1:]) for row, each in zip(rows, piece, strict=True)]


def tried(
    finish: Callable[[Any], Any], keys: Keys, band: Sequence[Tensor], axes: int, axis: int
) -> tuple[Keys, list[Tensor]]:
    """Return `finished`, if the band's pieces give the same, also when they are shuffled."""
    parts = [finished(finish, keys, _beside_shuffled(each, axes), axes)[1] for each in _pieces(band, axes, axis)]
    found = finished(finish, keys, band, axes)
    for part, piece in zip(parts, _pieces(found[1], axes, axis), strict=True):
        for own, right in zip(part, _beside_shuffled(piece, axes), strict=True):
            rounding = max(4 * torch.finfo(right.dtype).eps, 1e-5) if right.is_floating_point() else 0
            is_equal = torch.isclose(right, own, rounding, rounding, equal_nan=True) if rounding else right == own
            if (~is_equal).sum() > _FLIPS * _PIECES * right.numel():
                raise SafeDDPError(
                    "finish gave another result on a band's pieces than on the whole band, so it does not work "
                    "voxel by voxel, as argmax(1) or a fixed threshold does. Apply what needs neighbours or the whole "
                    f"volume, such as KeepLargestConnectedComponent, to the result. {_BATCH}"
                )
    return found
