"""Moving a model's inputs to its device, with no wait for the work that the GPU has queued."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from safeddp.model.plain import finish_writes, follow_writes
from safeddp.patching.dynamo import runs_eagerly
from safeddp.utils.tree import map_tensors


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _is_ordinary(tensor: Tensor) -> bool:
    """Tensors that wrap others, as under vmap, lack `record_stream`."""
    return not (torch._C._functorch.is_functorch_wrapped_tensor(tensor) or hasattr(tensor, "__tensor_flatten__"))


@runs_eagerly(callees_too=True)
def _finish(copied: torch.cuda.Event | None, write: Callable[..., None] | None) -> None:
    finish_writes(write)
    if copied is not None and not copied.query():
        copied.synchronize()


def start_moving(data: Any, device: torch.device) -> tuple[Any, Callable[[], None]]:
    """Return `data`, which is `(args, kwargs)`, on `device`, and a function to call after `forward`.

    A blocking copy would wait for all earlier kernels. These run on a stream of their own, so they are normally done
    long before `forward` has queued its own.
    """
    pinned, elsewhere = [], []

    def move(value: Any) -> Any:
        if isinstance(value, Tensor) and value.device == device:
            return value
        elsewhere.append(value)
        if isinstance(value, PackedSequence):  # whose batch sizes must stay on the CPU
            return value.to(device)  # type: ignore[arg-type]
        if (value.device.type, device.type, value.layout) != ("cpu", "cuda", torch.strided) or not _is_ordinary(value):
            return value.to(device)
        compute, stream = torch.cuda.current_stream(device), _copy_stream(device)
        with torch.cuda.stream(stream):
            moved: Tensor = value.to(device, non_blocking=True)
        compute.wait_stream(stream)
        moved.record_stream(compute)
        if value.is_pinned():  # other memory has been read when the call returns
            pinned.append(value)
        return moved

    result = map_tensors(move, data, whole=(PackedSequence,))
    copied = _copy_stream(device).record_event() if pinned else None
    return result, partial(_finish, copied, follow_writes(data, result) if elsewhere else None)
