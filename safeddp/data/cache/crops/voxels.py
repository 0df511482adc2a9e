"""Finding a label's k-th voxel of one kind from counts for its blocks, where MONAI lists all voxels for each sample.

MONAI's own functions decide which voxels are of which kind, here for one block at a time.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.transforms.utils import map_binary_to_indices, map_classes_to_indices

from safeddp.utils.meta_tensors import to_tensor

BLOCK = 16384  # voxels at most, so that a count fits in 16 bits
# Not uint8, for which `torch.any` gives no bool, so that MONAI counts the foreground as background too.
_LABEL_TYPES = torch.float32, torch.float64, torch.int16, torch.int32, torch.int64
Array = torch.Tensor | np.ndarray


class Kinds(NamedTuple):
    """The options of a crop that decide its kinds of voxel: foreground and background, or else the classes."""

    label_key: Hashable
    image_key: Hashable
    threshold: float
    by_class: bool
    classes: int | None

    def volumes(self, item: Mapping[Any, Any]) -> list[Any]:
        image = item.get(self.image_key)
        return to_tensor([item.get(self.label_key), *([] if image is None else [image])])

    def indices(self, label: Array, image: Array | None = None) -> Sequence[Array]:
        if self.by_class:
            return map_classes_to_indices(label, self.classes, image, self.threshold)
        return map_binary_to_indices(label, image, self.threshold)


class Blocks:
    """Runs of a volume's voxels in row-major order, each of which is one slice, whatever the strides are."""

    def __init__(self, shape: Sequence[int]) -> None:
        axis = next(each for each in range(len(shape)) if math.prod(shape[each + 1 :]) <= BLOCK)
        self._outer, self._length, self._inner = tuple(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        self._step = BLOCK // self._inner
        self._in_line = math.ceil(self._length / self._step)
        self.count = math.prod(self._outer) * self._in_line

    def start(self, number: Any) -> Any:
        return (number // self._in_line * self._length + number % self._in_line * self._step) * self._inner

    def of(self, volume: Array, number: int) -> Array:
        line, part = divmod(number, self._in_line)
        outer = map(int, np.unravel_index(line, self._outer)) if self._outer else ()
        return volume[(slice(None), *outer, slice(part * self._step, (part + 1) * self._step))]


def count(kinds: Kinds, item: object) -> np.ndarray | None:
    """Return how many voxels of each kind each block has, or None for an item that must take the ordinary way."""
    volumes: list[Any] = kinds.volumes(item) if isinstance(item, dict) else [None]
    if not all(isinstance(each, Array) and each.ndim > 1 and all(each.shape) for each in volumes):
        return None
    if len({tuple(each.shape[1:]) for each in volumes}) > 1:
        return None
    try:
        found = kinds.indices(*volumes)
    except (ValueError, RuntimeError, TypeError):  # the crop will raise the same, in its own place
        return None
    blocks = Blocks(volumes[0].shape[1:])
    starts = blocks.start(np.arange(blocks.count + 1))
    return np.array([np.diff(np.searchsorted(np.asarray(each), starts)) for each in found], np.uint16)


class Voxels:
    """Stands in for the flat indices of one kind. It is no `Sequence`, which MONAI would turn into an array."""

    def __init__(self, counts: np.ndarray, scan: Callable[[int], np.ndarray], most: int | None) -> None:
        """`scan` returns the indices in one block. `most` thins them out, as `max_samples_per_class` does."""
        self._ends, self._scan = counts.cumsum(dtype=np.int64), scan
        self._all = int(self._ends[-1])
        self._length = most if most and self._all > max(most, 1) else self._all

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: int) -> int:
        if self._length < self._all:
            position = int(np.round(np.linspace(0, self._all - 1, self._length))[position])
        block = int(self._ends.searchsorted(position, "right"))
        return int(self._scan(block)[position - self._ends[block]])  # counted from the block's end


def _in_numpy(volumes: list[Array]) -> list[Array]:
    """numpy scans a block faster than torch. It compares with a threshold alike only in these types."""
    label, *image = volumes
    is_alike = label.dtype in _LABEL_TYPES and all(each.dtype in (torch.float32, torch.float64) for each in image)
    return [each.numpy(force=True) for each in volumes] if is_alike else volumes  # type: ignore[union-attr]


def voxels_of(
    kinds: Kinds, item: Mapping[Any, Any], counts: np.ndarray, most: int | None, fetch: Callable[[Array], None]
) -> list[Voxels]:
    """`fetch` hears of each part of a volume before it is read."""
    volumes = kinds.volumes(item)
    if type(kinds.threshold) in (int, float) and all(type(each) is torch.Tensor for each in volumes):
        volumes = _in_numpy(volumes)
    blocks = Blocks(volumes[0].shape[1:])

    def scan(kind: int, number: int) -> np.ndarray:
        parts = [blocks.of(each, number) for each in volumes]
        for part in parts:
            fetch(part)
        return np.asarray(kinds.indices(*parts)[kind]) + blocks.start(number)

    return [Voxels(each, partial(scan, kind), most) for kind, each in enumerate(counts)]
