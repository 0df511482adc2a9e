"""Keeping on the CPU whatever a script sends to a GPU, having checked which GPU that is."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from safeddp import ranks
from safeddp.launcher.session.devices import gpu_named, own_gpu, require_own, require_present
from safeddp.patching import patches
from safeddp.utils.messages import is_framework, warn

CPU = torch.device("cpu")


def _is_gpu(device: Any) -> bool:
    if isinstance(device, str):
        return device.startswith("cuda")
    return type(device) is int or (isinstance(device, torch.device) and device.type == "cuda")


def _placed(device: Any) -> Any:
    if not _is_gpu(device):
        return device
    if "own_gpu" in patches.applied():
        require_own(device, "puts a tensor on")
    require_present(device, "puts a tensor on")
    return CPU


class _OnCPU(TorchFunctionMode):
    """A mode sees every factory, where wrapping `torch.zeros` and the like would break TorchScript."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if func is torch.device:
            return func("cuda", *args) if args and type(args[0]) is int else func(*args, **kwargs)
        if name == "cuda":
            _placed(args[1] if len(args) > 1 else kwargs.get("device"))
            return args[0]
        if name == "__get__" and func.__self__ is torch.Tensor.is_cuda and not is_framework(sys._getframe(1)):
            return True  # scripts assert it
        if name == "pin_memory":
            return args[0]
        if name == "record_stream":
            return None
        if name in ("to", "_parse_to"):
            position = int(name == "to")
            args = (*args[:position], *map(_placed, args[position : position + 1]), *args[position + 1 :])
        elif name == "type" and len(args) > 1 and isinstance(args[1], str):
            args = (args[0], args[1].replace(".cuda", ""), *args[2:])
        if "device" in kwargs:
            kwargs["device"] = _placed(kwargs["device"])
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return func(*args, **kwargs)


def _with_mode(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _OnCPU():
        return original(*args, **kwargs)


def _load_onto(device: Any) -> None:
    require_present(device, "loads a checkpoint onto")
    if ranks.assigned() is not None and gpu_named(device) not in (None, own_gpu()):
        warn(
            f"Rank {ranks.context().rank} loads a checkpoint onto GPU {gpu_named(device)}, but its own is GPU "
            f"{own_gpu()}. That takes another rank's memory, and fails in exclusive mode. Use map_location='cpu'."
        )


def _restore(original: Callable[..., Any], /, storage: Any, location: Any) -> Any:
    if not _is_gpu(location):
        return original(storage, location)
    _load_onto(location)
    return storage


def _storage_to_gpu(
    original: Callable[..., Any], storage: Any, /, device: Any = None, *args: Any, **kwargs: Any
) -> Any:
    _load_onto(device)
    return storage


def _default_device(original: Callable[..., None], context: DeviceContext, /, device: Any) -> None:
    original(context, _placed(device))


def _scaler_init(
    original: Callable[..., None], scaler: torch.amp.GradScaler, /, device: str = "cuda", *args: Any, **kwargs: Any
) -> None:
    original(scaler, "cpu", *args, **kwargs)  # switched off, it would have no "scale" in its state for scripts to log


@contextlib.contextmanager
def kept_on_cpu() -> Iterator[None]:
    with (
        _OnCPU(),
        # A mode holds for one thread, and is off inside the call that it is handling, such as backward.
        patches.wrapped(threading.Thread, "_bootstrap_inner", _with_mode),
        patches.wrapped(torch.autograd.graph, "_engine_run_backward", _with_mode),
        patches.wrapped(torch.serialization, "default_restore_location", _restore),
        patches.wrapped(torch.UntypedStorage, "cuda", _storage_to_gpu),
        patches.wrapped(DeviceContext, "__init__", _default_device),
        patches.wrapped(torch.amp.GradScaler, "__init__", _scaler_init),
    ):
        yield
