"""Binding a rank to its GPU, and the protections that keep it there."""

import os
import threading
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from safeddp.data.workers.hooks import LoaderView, WorkerInit
from safeddp.distributed import ranks
from safeddp.errors import SafeDDPError
from safeddp.patching.patcher import Function, Patcher
from safeddp.session.placement import device_index
from safeddp.session.platform import Platform
from safeddp.utils.messages import user_line


def bind(local_rank: int) -> torch.device:
    index = device_index(local_rank, torch.cuda.device_count())
    if index is None:
        return torch.device("cpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def gpu_named(device: object) -> int | None:
    """Return the index of the GPU that an argument names, if it names one."""
    if isinstance(device, torch.Tensor):
        device = device.device
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        return device.index if device.type == "cuda" else None
    return device if isinstance(device, int) and device >= 0 else None


def own_gpu(platform: Platform) -> int:
    """A CPU rank is held to the GPU that it would have, so that a fault shows before the script reaches a cluster."""
    place = ranks.context()
    if place.device.type == "cuda":
        return place.device.index
    return place.local_rank % gpus if (gpus := platform.gpu_count()) else place.local_rank


def _refuse(platform: Platform, fault: str, remedy: str) -> NoReturn:
    platform.note_fault(user_line(), f"{fault} {remedy}", is_error=True)
    raise SafeDDPError(f"{fault}\n  {user_line()}\n{remedy}")


def require_present(platform: Platform, device: object, action: str) -> None:
    """Raise if `device` names a GPU that this process cannot see."""
    index, count = gpu_named(device), platform.gpu_count()
    if index is not None and 0 < count <= index:
        _refuse(
            platform,
            f"Rank {ranks.context().rank} {action} GPU {index}, but sees only {count} on its node, counted from 0.",
            "A rank in the whole job is no device index. Use safeddp.context().device.",
        )


def remedy_for(index: int, place: ranks.Context, local_size: int, gpus: int, visible: str) -> str:
    """One rank cannot tell an offset from a fixed index, so that advice is worded as a guess."""
    remedy, offset = "Use safeddp.context().device in place of a fixed or computed index.", index - place.local_rank
    if index == place.rank or not 0 < offset <= gpus - local_size:
        return remedy
    names = visible.replace(" ", "").split(",")
    chosen = (names if len(names) >= gpus else list(map(str, range(gpus))))[offset : offset + local_size]
    return (
        f"If the script adds {offset} to each rank to choose its GPUs, set CUDA_VISIBLE_DEVICES={','.join(chosen)} "
        f"before the ranks start, which keeps the job on those. {remedy}"
    )


def require_own(platform: Platform, device: object, action: str = "selects") -> None:
    """Raise if `device` names a GPU that is not this rank's."""
    index, session = gpu_named(device), ranks.session()
    if index is None or (session is not None and index == own_gpu(platform)):
        return
    require_present(platform, device, action)
    if session is not None:
        own = own_gpu(platform)
        has = f"its own is GPU {own}" if platform.gpu_count() else f"it is local rank {own}, running on the CPU"
        visible = os.environ.get("CUDA_VISIBLE_DEVICES" if platform.is_real else "SAFEDDP_HIDDEN_GPUS", "")
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        remedy = remedy_for(index, session.context, local_size, platform.gpu_count(), visible)
        _refuse(
            platform,
            f"Rank {session.context.rank} {action} GPU {index}, but {has}.",
            f"{remedy} If a rank is meant to use several GPUs, pass disable=['own_gpu', 'collective_gpu'].",
        )


def refuse_other_gpus(patch: Patcher, platform: Platform) -> None:
    check = partial(require_own, platform)

    def set_device(original: Function, /, device: object) -> None:
        check(device)
        own = ranks.context().device
        if own.type == "cuda":
            original(own.index)

    def module_cuda(original: Function, self: nn.Module, /, device: object = None) -> object:
        check(device, "moves a model to")
        return original(self, device)

    def module_to(original: Function, self: nn.Module, /, *args: object, **kwargs: object) -> object:
        check(args[0] if args else kwargs.get("device"), "moves a model to")
        return original(self, *args, **kwargs)

    def ddp_init(
        original: Function, self: object, /, module: nn.Module, device_ids: Any = None, *args: object, **kwargs: object
    ) -> None:
        for device in (*(device_ids or ()), *{parameter.device for parameter in module.parameters()}):
            check(device, "builds DistributedDataParallel on")
        original(self, module, device_ids, *args, **kwargs)

    patch.wrap(torch.cuda, "set_device", set_device)
    patch.wrap(torch.accelerator, "set_device_index", set_device)
    patch.wrap(nn.Module, "cuda", module_cuda)
    patch.wrap(nn.Module, "to", module_to)
    patch.wrap(DistributedDataParallel, "__init__", ddp_init)


def check_collectives(patch: Patcher, platform: Platform) -> None:
    own = own_gpu(platform)

    def check(original: Function, /, param: torch.Tensor, param_name: str) -> None:
        original(param, param_name)
        if param.is_cuda and param.get_device() != own:
            require_own(platform, param.device, "starts a collective on")

    patch.wrap(dist.distributed_c10d, "_check_single_tensor", check)


def bind_threads(patch: Patcher) -> None:
    """Each thread has a current device of its own: https://github.com/pytorch/pytorch/issues/58626"""
    device, pid = ranks.context().device, os.getpid()

    def bootstrap(original: Function, thread: threading.Thread, /) -> None:
        try:
            if device.type == "cuda" and os.getpid() == pid:  # a forked loader worker must not touch CUDA
                torch.cuda.set_device(device)
        finally:  # Thread.start() waits for this call, and would hang without it
            original(thread)

    patch.wrap(threading.Thread, "_bootstrap_inner", bootstrap)


def _bind_worker(index: int) -> None:
    """Bind when the worker first uses CUDA, so that the others open no context."""
    torch.cuda._lazy_call(lambda: torch.cuda.set_device(index))


def bind_workers(patch: Patcher) -> None:
    device = ranks.context().device

    def start_workers(original: Function, iterator: object, /, loader: Any) -> None:
        method = (loader.multiprocessing_context or torch.multiprocessing).get_start_method()
        if device.type == "cuda" and method in ("spawn", "forkserver"):  # a forked worker cannot use CUDA at all
            loader = LoaderView(loader, worker_init_fn=WorkerInit(partial(_bind_worker, device.index), loader))
        original(iterator, loader)

    patch.wrap(_MultiProcessingDataLoaderIter, "__init__", start_workers)


def load_on_own_device(patch: Patcher) -> None:
    """Otherwise each rank opens the GPU that saved the file: https://github.com/pytorch/pytorch/issues/23138"""

    # Below torch.load itself, so that it also holds for `from torch import load` and for pickled CUDA tensors.
    def restorer(original: Function, /, map_location: object) -> object:
        restore = original(map_location)
        if map_location is not None:
            return restore
        own = str(ranks.context().device)
        return lambda storage, location: restore(storage, own if location.startswith("cuda") else location)

    patch.wrap(torch.serialization, "_get_restore_location", restorer)
