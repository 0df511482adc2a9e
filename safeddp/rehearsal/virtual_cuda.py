"""`torch.cuda` and `torch.accelerator` as a script sees them in a rehearsal.

MONAI sees the same. torch keeps seeing the truth, since pinned memory and the optimizers would break.
"""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import torch

from safeddp.patching.patcher import Function, Patcher
from safeddp.rehearsal import groups
from safeddp.session.devices import gpu_named, own_gpu, require_present
from safeddp.session.platform import Platform
from safeddp.utils.messages import is_framework_code

NAME, MEMORY = "Virtual GPU", 80 * 2**30
_DTYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
_NO_EFFECT = ["init", "synchronize", "empty_cache", "ipc_collect", "set_stream", "set_rng_state", "set_rng_state_all"]
_NO_EFFECT += ["reset_peak_memory_stats", "reset_max_memory_allocated", "set_per_process_memory_fraction"]
_MARKS = "range_push", "range_pop", "range_start", "range_end", "mark"
_AMOUNTS = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved", "utilization")

# Not on an object: torch.compile traces these functions, and can follow their globals but not a closure's objects.
_platform = Platform()
_selected: int | None = None


def _nothing(*args: object, **kwargs: object) -> None:
    pass


@contextlib.contextmanager
def _range(*args: object, **kwargs: object) -> Iterator[None]:
    yield


class Stream(contextlib.nullcontext[None]):
    """CPU work is done when its call returns, so there is never anything to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    synchronize = wait_stream = wait_event = _nothing

    def record_event(self, event: "Event | None" = None) -> "Event":
        return event or Event()


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    synchronize = wait = _nothing

    def record(self, stream: object = None) -> None:
        self._when = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "Event") -> float:
        return (end._when - self._when) * 1000


class VirtualGPU:
    name, total_memory, major, minor, multi_processor_count = NAME, MEMORY, 8, 0, 108
    is_integrated = is_multi_gpu_board = 0


def sees_gpus(namespace: Mapping[str, Any], code: CodeType) -> bool:
    module = namespace.get("__name__", "")
    return module.partition(".")[0] == "monai" or not is_framework_code(module, code.co_filename)


def _show_to_scripts(patch: Patcher, module: ModuleType, virtual: Mapping[str, object]) -> None:
    real: Any = type(module)

    def find(self: ModuleType, name: str) -> object:
        is_virtual = name in virtual and sees_gpus(sys._getframe(1).f_globals, sys._getframe(1).f_code)
        return virtual[name] if is_virtual else real.__getattribute__(self, name)

    module.__class__ = type(real.__name__, (real,), {"__getattribute__": find})
    patch.callback(setattr, module, "__class__", real)


def _about_a_gpu(answer: object) -> Callable[..., object]:
    def ask(device: object = None) -> object:
        require_present(_platform, device, "asks about")
        return answer

    return ask


def _select(device: object) -> contextlib.AbstractContextManager[None]:
    require_present(_platform, device, "selects")
    return contextlib.nullcontext()


def _set_device(original: Function, /, device: object) -> None:
    """The protection `own_gpu` lies above this. Without it, a rank may select any GPU of its node."""
    global _selected
    require_present(_platform, device, "selects")
    if gpu_named(device) is not None:
        _selected = gpu_named(device)


def _current_device() -> int:
    return own_gpu(_platform) if _selected is None else _selected


def _common() -> dict[str, object]:
    return {
        **dict.fromkeys(_NO_EFFECT, _nothing),
        **dict.fromkeys(_AMOUNTS, _about_a_gpu(0)),
        "is_available": lambda: True,
        "device_count": lambda: _platform.gpu_count(),
        "current_stream": Stream,
        "memory_stats": _about_a_gpu(Counter()),
    }


def _cuda() -> dict[str, object]:
    return {
        **_common(),
        **{f"{name}Tensor": getattr(torch, f"{name}Tensor") for name in _DTYPES},
        **dict.fromkeys(("Stream", "stream", "default_stream"), Stream),
        "Event": Event,
        "nvtx": SimpleNamespace(**dict.fromkeys(_MARKS, _nothing), range=_range),
        "default_generators": tuple(torch.Generator() for _ in range(_platform.gpu_count())),
        "current_device": _current_device,
        "device": _select,
        "get_device_name": _about_a_gpu(NAME),
        "get_device_properties": _about_a_gpu(VirtualGPU()),
        "get_device_capability": _about_a_gpu((VirtualGPU.major, VirtualGPU.minor)),
        "mem_get_info": _about_a_gpu((MEMORY, MEMORY)),
        "memory_summary": lambda *args, **kwargs: NAME,
        "get_rng_state": _about_a_gpu(torch.zeros(16, dtype=torch.uint8)),
        "is_bf16_supported": lambda *args, **kwargs: True,
    }


def _accelerator() -> dict[str, object]:
    return {
        **_common(),
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "current_device_index": _current_device,
        "device_index": _select,
    }


def install(patch: Patcher, platform: Platform) -> dict[ModuleType, dict[str, object]]:
    """Return the attributes that now differ for the script."""
    global _platform
    _platform = platform
    virtual: dict[ModuleType, dict[str, object]] = {
        torch.cuda: _cuda(),
        torch.accelerator: _accelerator(),
        torch.distributed: {"is_nccl_available": lambda: True, "get_backend": groups.backend_asked_for},
    }
    # For every caller, since Ignite also selects a GPU on the script's behalf.
    patch.wrap(torch.cuda, "set_device", _set_device)
    patch.wrap(torch.accelerator, "set_device_index", _set_device)
    for module, attributes in virtual.items():
        _show_to_scripts(patch, module, attributes)
    return virtual
