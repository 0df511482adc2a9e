"""Keeping on the CPU whatever a script sends to a GPU, having checked which GPU that is."""

import re
import sys
import threading
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_leaves, tree_map_only

from safeddp.distributed import ranks
from safeddp.patching import protections
from safeddp.patching.patcher import Function, Patcher
from safeddp.session.devices import gpu_named, own_gpu, require_own, require_present
from safeddp.session.platform import Platform
from safeddp.utils.messages import is_framework, warn

CPU = torch.device("cpu")
_NARROW = torch.float16, torch.bfloat16
_WRITES = re.compile(r"[a-z].*_|__setitem__|__i(?!nvert|ndex|nt_|ter).*")
_NO_KERNEL = re.compile(r"(?:not implemented for '|Unsupported dtype )(Half|BFloat16)")


def _is_gpu(device: object) -> bool:
    if isinstance(device, str):
        return device.startswith("cuda")
    return type(device) is int or (isinstance(device, torch.device) and device.type == "cuda")


def _is_in_autocast() -> bool:
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.float32


def _cast(values: Any, dtype: torch.dtype, only: tuple[torch.dtype, ...] = (*_NARROW, torch.float32)) -> Any:
    return tree_map_only(torch.Tensor, lambda each: each.to(dtype) if each.dtype in only else each, values)


def _call(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Where the CPU has no 16-bit kernel, or no autocast for an operator, compute in float32."""
    if name == "binary_cross_entropy" and _is_in_autocast():
        raise RuntimeError("binary_cross_entropy and BCELoss are unsafe to autocast on a GPU. Use BCEWithLogitsLoss.")
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        found, writes = _NO_KERNEL.search(str(error)), _WRITES.fullmatch(name) or "out" in kwargs
        dtypes = {each.dtype for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)}
        is_mixed = _is_in_autocast() and torch.float32 in dtypes and not dtypes.isdisjoint(_NARROW)
        if not (is_mixed or (found and not writes)):
            raise
    if writes:  # on a GPU, what it writes might have been 16-bit too
        return func(args[0], *_cast(args[1:], args[0].dtype), **kwargs)
    result = func(*_cast(args, torch.float32), **_cast(kwargs, torch.float32))
    return _cast(result, _NARROW[found[1] != "Half"]) if found else result


class _OnCPU(TorchFunctionMode):
    """A mode sees every factory, where wrapping `torch.zeros` and the like would break TorchScript."""

    def __init__(self, platform: Platform) -> None:
        super().__init__()
        self._platform = platform

    def place(self, device: object) -> object:
        if not _is_gpu(device):
            return device
        if protections.is_on("own_gpu"):
            require_own(self._platform, device, "puts a tensor on")
        require_present(self._platform, device, "puts a tensor on")
        return CPU

    def __torch_function__(self, func: Any, types: tuple[type, ...], args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if func is torch.device:
            return func("cuda", *args) if args and type(args[0]) is int else func(*args, **kwargs)
        if name == "cuda":
            self.place(args[1] if len(args) > 1 else kwargs.get("device"))
            return args[0]
        if name == "__get__" and func.__self__ is torch.Tensor.is_cuda and not is_framework(sys._getframe(1)):
            return True  # scripts assert it
        if name == "pin_memory":
            return args[0]
        if name == "record_stream":
            return None
        if name in ("to", "_parse_to"):
            position = int(name == "to")
            args = (*args[:position], *map(self.place, args[position : position + 1]), *args[position + 1 :])
        elif name == "type" and len(args) > 1 and isinstance(args[1], str):
            args = (args[0], args[1].replace(".cuda", ""), *args[2:])
        if "device" in kwargs:
            kwargs["device"] = self.place(kwargs["device"])
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return _call(func, name, args, kwargs)


def keep_on_cpu(patch: Patcher, platform: Platform) -> None:
    def with_mode(original: Function, /, *args: object, **kwargs: object) -> object:
        with _OnCPU(platform):
            return original(*args, **kwargs)

    def check_load(device: object) -> None:
        require_present(platform, device, "loads a checkpoint onto")
        if ranks.session() is not None and gpu_named(device) not in (None, own := own_gpu(platform)):
            warn(
                f"Rank {ranks.context().rank} loads a checkpoint onto GPU {gpu_named(device)}, but its own is GPU "
                f"{own}. That takes another rank's memory, and fails in exclusive mode. Use map_location='cpu'."
            )

    def restore(original: Function, /, storage: object, location: object) -> object:
        if not _is_gpu(location):
            return original(storage, location)
        check_load(location)
        return storage

    def storage_to_gpu(
        original: Function, storage: object, /, device: object = None, *_: object, **__: object
    ) -> object:
        check_load(device)
        return storage

    def default_device(original: Function, context: object, /, device: object) -> None:
        original(context, mode.place(device))

    def scaler_init(
        original: Function, scaler: object, /, device: str = "cuda", *args: object, **kwargs: object
    ) -> None:
        original(scaler, "cpu", *args, **kwargs)  # disabled, its state would have no "scale" for scripts to log

    def autocast_init(
        original: Function, autocast: Any, /, device_type: str, dtype: object = None, *args: object, **kwargs: object
    ) -> None:
        # Casting to float32 accepts mixed inputs as a GPU's autocast does, and needs no slow or missing 16-bit kernel.
        original(autocast, "cpu" if _is_gpu(device_type) else device_type, torch.bfloat16, *args, **kwargs)
        autocast.fast_dtype = torch.float32  # which the constructor refuses

    def custom_autocast(original: Function, /, *args: object, **kwargs: object) -> object:
        return original(*args, **{**kwargs, "device_type": "cpu"})

    mode = patch.enter_context(_OnCPU(platform))
    # A mode holds for one thread, and is off inside the call that it is handling, such as backward.
    patch.wrap(threading.Thread, "_bootstrap_inner", with_mode)
    patch.wrap(torch.autograd.graph, "_engine_run_backward", with_mode)
    patch.wrap(torch.serialization, "default_restore_location", restore)
    patch.wrap(torch.UntypedStorage, "cuda", storage_to_gpu)
    patch.wrap(DeviceContext, "__init__", default_device)
    patch.wrap(torch.amp.GradScaler, "__init__", scaler_init)
    patch.wrap(torch.autocast, "__init__", autocast_init)
    patch.wrap(torch.amp, "custom_fwd", custom_autocast)
    patch.wrap(torch.amp, "custom_bwd", custom_autocast)
    # The CPU has none of the other attention kernels that a script may insist on.
    patch.wrap(torch._C, "_set_sdp_use_math", lambda original, enabled: original(True))
