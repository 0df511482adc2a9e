"""Looking at a few values of tensors without making the host wait for the GPU."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from safeddp.utils.tree import children

SAMPLED = 256  # values of a tensor, or up to twice as many
_LOOKED_AT = 200  # parts of a nest


def is_readable(value: object) -> TypeGuard[Tensor]:
    """Tell whether this is an ordinary tensor of floats. A subclass may be a shard, or hold no values at all."""
    is_plain = type(value) in (Tensor, nn.Parameter) or hasattr(type(value), "copy_meta_from")
    if not (is_plain and isinstance(value, Tensor)):
        return False
    tensor = plain(value)
    is_dense = tensor.layout is torch.strided and not tensor.is_nested and (tensor.is_cpu or tensor.is_cuda)
    return is_dense and (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1


def plain(tensor: Tensor) -> Tensor:
    """Each attribute of a MetaTensor takes microseconds to read."""
    return tensor if type(tensor) in (Tensor, nn.Parameter) else tensor.as_subclass(Tensor)


def sample(tensor: Tensor) -> Tensor:
    """Return evenly spaced values of a readable tensor, as a view where that is possible."""
    values = plain(tensor).detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    spaced = values.reshape(-1)[:: values.numel() // SAMPLED | 1]  # odd, so as to move through a kernel's positions
    return spaced if values.is_contiguous() else spaced.clone()  # which frees the copy that reshape has made


def is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= 4 * SAMPLED


def snapshot(tensor: Tensor) -> Tensor:
    """Return a copy of values of a plain tensor. Right after a step, every operation on one costs many microseconds."""
    return tensor.data.clone() if is_small(tensor) else sample(tensor).clone()


def canary(parameters: Iterable[Tensor]) -> Tensor | None:
    """Choose a trained one that is cheap to watch. An early layer is late in backward, so gets a NaN from anywhere."""
    first = list(itertools.islice((each for each in parameters if each.requires_grad and is_readable(each)), 4))
    return next(filter(is_small, first), first[0] if first else None)


def first_tensors(data: object, limit: int, within_objects: bool = False) -> list[Tensor]:
    """Return the outermost tensors of a nest, in a time that does not depend on its size."""
    found, waiting = [], [data]
    for value in waiting:
        if isinstance(value, Tensor):
            found.append(value)
            if len(found) == limit:
                break
        elif (room := _LOOKED_AT - len(waiting)) > 0:
            inner = value[:room] if isinstance(value, (list, tuple)) else [each for _, each in children(value)[:room]]
            if within_objects and not inner and not callable(value):  # such as the distribution that a VAE returns
                inner = list(getattr(value, "__dict__", {}).values())[:room]
            waiting += inner
    return found


class Reading:
    """The values that some small tensors have now. Those on a GPU arrive later."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        tensors = [each if each.ndim == 1 and not each.is_complex() else sample(each) for each in tensors]
        self._sizes = [each.numel() for each in tensors]
        kinds: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
        for index, each in enumerate(tensors):
            kinds[each.device, each.dtype].append(index)
        self._copies: list[tuple[list[int], Tensor]] = []
        self._events: list[torch.cuda.Event] = []
        for (device, _), indices in kinds.items():
            together = torch.cat([tensors[index] for index in indices])
            self._copies.append((indices, together.to("cpu", non_blocking=True)))
            if device.type == "cuda":
                self._events.append(torch.cuda.current_stream(device).record_event())

    def is_ready(self) -> bool:
        return all(each.query() for each in self._events)

    def values(self) -> list[np.ndarray]:
        """Return them in float64. Unless they are ready, this waits."""
        found = [np.empty(0)] * len(self._sizes)
        for event in self._events:
            if not event.query():
                event.synchronize()
        for indices, copy in self._copies:
            array, start = copy.double().numpy(), 0
            for index in indices:
                found[index], start = array[start : start + self._sizes[index]], start + self._sizes[index]
        return found
