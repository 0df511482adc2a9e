"""Blending windows band by band, on one rank or on all."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from monai.inferers.utils import _pack_struct
from torch import Tensor

from safeddp.distributed import collectives
from safeddp.distributed.on_device import group_for
from safeddp.inference import finishing
from safeddp.inference.bands import Band, Box, Grid, overlap, shape_of, within
from safeddp.inference.finishing import Keys
from safeddp.utils.meta_tensors import as_bytes

NAME = "sliding_window_inference()"
Predictions = Iterator[tuple[int, Keys, list[Tensor]]]  # a window's number, and its outputs
_TRIALS = 2  # of `finish`, on bands that hold more than background


class _Layout(NamedTuple):
    """What a rank with no window, or no band, must be told of the outputs."""

    keys: Keys
    parts: list[tuple[tuple[int, ...], torch.dtype, bool]]  # the axes between batch and space, and whether on the CPU


class Blend:
    def __init__(self, grid: Grid, rank: int, weights: Tensor, kept: Box, images: int, finish: Any) -> None:
        """Sums have the dtype and the device of the `weights`. `kept` is the volume within its padding."""
        self._grid, self._rank, self._weights, self._kept, self._images = grid, rank, weights, kept, images
        self._finish: Callable[[Any], Any] | None = finish
        self._sums: dict[int, list[Tensor]] = {}  # by band, over this rank's part of it
        self._predicted: _Layout | None = None
        self._result: _Layout | None = None
        self._outputs: list[Tensor] = []
        self._trials = _TRIALS

    def _is_kept(self, band: Band) -> bool:
        return min(shape_of(overlap(band.box, self._kept))) > 0

    def _layout(self, keys: Keys, tensors: list[Tensor]) -> _Layout:
        return _Layout(keys, [(tuple(each.shape[1 : -len(self._kept)]), each.dtype, each.is_cpu) for each in tensors])

    def _zeros(self, box: Box) -> list[Tensor]:
        assert self._predicted is not None
        return [self._weights.new_zeros(1, *channels, *shape_of(box)) for channels, *_ in self._predicted.parts]

    def add(self, predictions: Predictions) -> None:
        for window, keys, outputs in predictions:
            self._predicted, box = self._layout(keys, outputs), self._grid.window(window)[1]
            outputs = [each.to(self._weights.device) for each in outputs]
            for number in self._grid.bands_under(window):
                band = self._grid.bands[number]
                self._add_to(number, band.parts[self._rank], box, outputs)
                if window == band.windows[-1] and len(band.parts) == 1:
                    self._complete(number)
            del outputs  # before the predictor makes the next

    def _add_to(self, number: int, part: Box, box: Box, outputs: list[Tensor]) -> None:
        if number not in self._sums:
            self._sums[number] = self._zeros(part)
        common = overlap(box, part)
        source, target = within(common, box), within(common, part)
        for total, output in zip(self._sums[number], outputs, strict=True):
            total[target].addcmul_(output[source], self._weights[source])

    def _complete(self, number: int) -> None:
        band, sums, axes = self._grid.bands[number], self._sums.pop(number), len(self._kept)
        if not self._is_kept(band):
            return
        weight = self._weights.new_zeros(shape_of(band.box))
        for _, box in map(self._grid.window, band.windows):
            common = overlap(box, band.box)
            weight[within(common, band.box)] += self._weights[within(common, box)]
        assert self._predicted is not None
        keys, kept = self._predicted.keys, overlap(band.box, self._kept)
        values = [each.div_(weight)[within(kept, band.box)] for each in sums]
        if self._finish is not None:
            call, axis = (self._finish, keys, values, axes), self._grid.axis - axes
            is_telling = self._trials > 0 and finishing.is_telling(*call, axis)
            is_tried = is_telling or self._result is None
            keys, values = finishing.tried(*call, axis) if is_tried else finishing.finished(*call)
            self._trials -= is_telling
        if self._result is None:
            self._allocate(self._layout(keys, values), [each.device for each in values])
        for target, each in zip(self._places(band), values, strict=True):
            target.copy_(each)

    def _allocate(self, layout: _Layout, devices: list[torch.device]) -> None:
        self._result = layout
        self._outputs = [
            torch.empty(self._images, *channels, *shape_of(self._kept), dtype=dtype, device=device)
            for (channels, dtype, _), device in zip(layout.parts, devices, strict=True)
        ]

    def _places(self, band: Band) -> list[Tensor]:
        index = within(overlap(band.box, self._kept), self._kept)
        return [each[band.image : band.image + 1][index] for each in self._outputs]

    def across_ranks(self, predictions: Predictions, gpu: torch.device) -> None:
        """Collective. A failure on any rank raises on all."""
        shared = [number for number, band in enumerate(self._grid.bands) if len(band.parts) > 1]

        def predict() -> _Layout | None:
            with collectives.forbidden(NAME):
                self.add(predictions)
            return self._predicted

        def complete() -> _Layout | None:
            for number in shared:
                if self._grid.bands[number].owner == self._rank:
                    self._complete(number)
            return self._result

        self._predicted = collectives.exchange(predict, NAME)[0]
        for number in shared:
            self._send_to_owner(number)
        layout = next(filter(None, collectives.exchange(complete, NAME)))
        if self._result is None:
            self._allocate(layout, [torch.device("cpu") if is_cpu else gpu for *_, is_cpu in layout.parts])
        for band in filter(self._is_kept, self._grid.bands):
            for place in self._places(band):
                sent = place.contiguous()
                dist.broadcast(as_bytes(sent), band.owner, group=group_for(sent, NAME))
                if band.owner != self._rank:
                    place.copy_(sent)

    def _send_to_owner(self, number: int) -> None:
        """Not by send and recv, which gloo would count as collectives of some ranks only."""
        assert self._predicted is not None
        band, size, own = self._grid.bands[number], len(self._grid.shares), self._sums.pop(number, None)
        parts = band.parts if band.owner == self._rank else {}
        totals = self._sums[number] = self._zeros(band.box) if parts else []
        for index, (channels, *_) in enumerate(self._predicted.parts):
            sent = own[index].view(-1) if own else self._weights.new_empty(0)
            sizes = [math.prod([*channels, *shape_of(parts[rank])]) if rank in parts else 0 for rank in range(size)]
            received, width = sent.new_empty(sum(sizes)), sent.element_size()
            splits = [each * width for each in sizes], [sent.nbytes * (rank == band.owner) for rank in range(size)]
            dist.all_to_all_single(as_bytes(received), as_bytes(sent), *splits, group=group_for(sent, NAME))
            for rank, part in parts.items():
                totals[index][within(part, band.box)] += received.split(sizes)[rank].view(*channels, *shape_of(part))

    def result(self) -> Any:
        assert self._result is not None
        return _pack_struct(self._outputs, self._result.keys)
