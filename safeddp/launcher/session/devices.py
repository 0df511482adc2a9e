"""Binding a rank to its GPU, and the protections that keep it there."""

import inspect
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import dataloader

from safeddp import ranks
from safeddp.data.workers.hooks import LoaderView, WorkerInit
from safeddp.errors import SafeDDPError
from safeddp.launcher import hooks
from safeddp.launcher.placement import device_index
from safeddp.patching import patches
from safeddp.utils.messages import user_line


def bind(local_rank: int) -> torch.device:
    index = device_index(local_rank, torch.cuda.device_count())
    if index is None:
        return torch.device("cpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def gpu_named(device: Any) -> int | None:
    """Return the index of the GPU that an argument names, if it names one."""
    if isinstance(device, torch.Tensor):
        device = device.device
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        return device.index if device.type == "cuda" else None
    return device if isinstance(device, int) and device >= 0 else None


def gpu_count() -> int:
    return hooks.virtual_gpus or torch.cuda.device_count()  # asks NVML, which opens no CUDA context


def own_gpu() -> int:
    """A CPU rank is held to the GPU that it would have, so that a fault shows before the cluster."""
    place = ranks.context()
    if place.device.type == "cuda":
        return place.device.index
    return place.local_rank % hooks.virtual_gpus if hooks.virtual_gpus else place.local_rank


def _refuse(fault: str, remedy: str) -> NoReturn:
    if hooks.on_wrong_gpu is not None:
        hooks.on_wrong_gpu(user_line(), f"{fault} {remedy}")
    raise SafeDDPError(f"{fault}\n  {user_line()}\n{remedy}")


def require_present(device: Any, doing: str) -> None:
    """Raise if `device` names a GPU that this process cannot see."""
    index, count = gpu_named(device), gpu_count()
    if index is not None and 0 < count <= index:
        _refuse(
            f"Rank {ranks.context().rank} {doing} GPU {index}, but sees only {count} on its node, counted from 0.",
            "A rank in the whole job is no device index. Use safeddp.context().device.",
        )


def require_own(device: Any, doing: str = "selects") -> None:
    """Raise if `device` names a GPU that is not this rank's."""
    index, place = gpu_named(device), ranks.assigned()
    if index is None or (place is not None and index == own_gpu()):
        return
    require_present(device, doing)
    if place is not None:
        has = f"its own is GPU {own_gpu()}" if gpu_count() else f"it is local rank {own_gpu()}, running on the CPU"
        _refuse(
            f"Rank {place.rank} {doing} GPU {index}, but {has}.",
            "Use safeddp.context().device in place of a fixed or computed index. If a rank is meant to use several "
            "GPUs, pass disable=['own_gpu', 'collective_gpu'].",
        )


@contextmanager
def only_own_gpu() -> Iterator[None]:
    def set_device(original: Any, /, device: Any) -> None:
        require_own(device)
        own = ranks.context().device
        if own.type == "cuda":
            original(own.index)

    def module_cuda(original: Any, self: nn.Module, /, device: Any = None) -> Any:
        require_own(device, "moves a model to")
        return original(self, device)

    def module_to(original: Any, self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        require_own(args[0] if args else kwargs.get("device"), "moves a model to")
        return original(self, *args, **kwargs)

    def ddp_init(
        original: Any, self: Any, /, module: nn.Module, device_ids: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        for device in (*(device_ids or ()), *{parameter.device for parameter in module.parameters()}):
            require_own(device, "builds DistributedDataParallel on")
        original(self, module, device_ids, *args, **kwargs)

    with (
        patches.wrapped(torch.cuda, "set_device", set_device),
        patches.wrapped(torch.accelerator, "set_device_index", set_device),
        patches.wrapped(nn.Module, "cuda", module_cuda),
        patches.wrapped(nn.Module, "to", module_to),
        patches.wrapped(DistributedDataParallel, "__init__", ddp_init),
    ):
        yield


def collectives_on_own_gpu() -> AbstractContextManager[None]:
    def check(original: Any, /, param: Any, param_name: str) -> None:
        original(param, param_name)
        if param.is_cuda:
            require_own(param.device, "starts a collective on")

    return patches.wrapped(distributed_c10d, "_check_single_tensor", check)


def threads_on_own_gpu() -> AbstractContextManager[None]:
    device, pid = ranks.context().device, os.getpid()

    def bootstrap(original: Any, thread: threading.Thread, /) -> None:
        try:
            if device.type == "cuda" and os.getpid() == pid:  # a forked loader worker must not touch CUDA
                torch.cuda.set_device(device)
        finally:  # Thread.start() waits for this call, and would hang without it
            original(thread)

    return patches.wrapped(threading.Thread, "_bootstrap_inner", bootstrap)


def _bind_worker(index: int) -> None:
    """Bind when the worker first uses CUDA, so that the others open no context."""
    torch.cuda._lazy_call(lambda: torch.cuda.set_device(index))


def workers_on_own_gpu() -> AbstractContextManager[None]:
    device = ranks.context().device

    def start_workers(original: Any, iterator: Any, /, loader: Any) -> None:
        method = (loader.multiprocessing_context or torch.multiprocessing).get_start_method()
        if device.type == "cuda" and method in ("spawn", "forkserver"):  # a forked worker cannot use CUDA at all
            loader = LoaderView(loader, worker_init_fn=WorkerInit(partial(_bind_worker, device.index), loader))
        original(iterator, loader)

    inspect.getattr_static(torch.cuda, "_lazy_call")  # switch off now if it has moved
    return patches.wrapped(dataloader._MultiProcessingDataLoaderIter, "__init__", start_workers)


def loads_on_own_device() -> AbstractContextManager[None]:
    # Below torch.load itself, so that it also holds for `from torch import load` and for pickled CUDA tensors.
    def restorer(original: Any, /, map_location: Any) -> Any:
        restore = original(map_location)
        if map_location is not None:
            return restore
        own = str(ranks.context().device)
        return lambda storage, location: restore(storage, own if location.startswith("cuda") else location)

    return patches.wrapped(torch.serialization, "_get_restore_location", restorer)
