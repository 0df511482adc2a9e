"""Cutting MONAI's grid of windows into bands, and dividing the windows among ranks. Pure functions of plain data.

The windows are ordered by image and along one axis. A band is a stretch of that axis which one run of them covers.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from monai.data.utils import dense_patch_slices
from monai.inferers.utils import _get_scan_interval

from safeddp.data.loaders.samplers import eval_share

Box = tuple[slice, ...]  # over the spatial axes


def shape_of(box: Box) -> list[int]:
    return [each.stop - each.start for each in box]


def overlap(one: Box, other: Box) -> Box:
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))


def within(inner: Box, outer: Box) -> tuple[Any, ...]:
    """Return the index of `inner` in a tensor that holds `outer`."""
    return ..., *(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))


class Band(NamedTuple):
    image: int
    box: Box
    windows: range  # that cover it
    parts: dict[int, Box]  # by rank, what its windows touch of it
    owner: int  # the rank that finishes it


class Grid:
    def __init__(
        self, images: int, size: Sequence[int], roi: Sequence[int], overlaps: Sequence[float], world_size: int
    ) -> None:
        self.axis = axis = max(range(len(size)), key=lambda each: size[each] / roi[each])  # for the smallest bands
        interval = _get_scan_interval(size, roi, len(size), overlaps)
        found = (
            tuple(slice(int(each.start), int(each.stop)) for each in box)
            for box in dense_patch_slices(size, roi, interval)
        )
        self._boxes = sorted(found, key=lambda box: box[axis].start)
        self.shares = [eval_share(images * len(self._boxes), rank, world_size) for rank in range(world_size)]
        starts, stops = [box[axis].start for box in self._boxes], [box[axis].stop for box in self._boxes]
        ends = sorted({*starts, *stops})
        thickest = max(roi[axis] // 4, 8)  # which bounds the copies that `finish` makes
        cuts = [*(cut for low, high in itertools.pairwise(ends) for cut in range(low, high, thickest)), ends[-1]]
        self.bands = []
        for image, (start, stop) in itertools.product(range(images), itertools.pairwise(cuts)):
            box = tuple(slice(start, stop) if each == axis else slice(0, size[each]) for each in range(len(size)))
            windows = range(*(image * len(starts) + bisect.bisect_right(each, start) for each in (stops, starts)))
            shares = (range(max(windows.start, own.start), min(windows.stop, own.stop)) for own in self.shares)
            runs = {rank: run for rank, run in enumerate(shares) if run}
            parts = {rank: overlap(self._bounds(run), box) for rank, run in runs.items()}
            self.bands.append(Band(image, box, windows, parts, max(runs, key=lambda rank: len(runs[rank]))))

    def window(self, number: int) -> tuple[int, Box]:
        """Return its image and its box."""
        return number // len(self._boxes), self._boxes[number % len(self._boxes)]

    def _bounds(self, windows: range) -> Box:
        axes = zip(*(self.window(number)[1] for number in windows), strict=True)
        return tuple(slice(min(each.start for each in axis), max(each.stop for each in axis)) for axis in axes)

    def bands_under(self, window: int) -> range:
        first = bisect.bisect_right(self.bands, window, key=lambda band: band.windows.stop)
        return range(first, bisect.bisect_right(self.bands, window, key=lambda band: band.windows.start))
