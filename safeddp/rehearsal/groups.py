"""Process groups and DDP on the CPU, whichever protections are switched off."""

import inspect
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safeddp.errors import LaunchError
from safeddp.model.batchnorm import convert_sync_batchnorm
from safeddp.patching import registry
from safeddp.patching.patcher import Function, Patcher
from safeddp.rehearsal import findings
from safeddp.rehearsal.plan import Plan
from safeddp.session.devices import require_present
from safeddp.session.platform import Platform
from safeddp.system.network import LOOPBACK
from safeddp.utils.messages import user_line

_ON_GLOO = {"backend": "gloo", "pg_options": None, "device_id": None}
_STAND_IN = (
    "torch's SyncBatchNorm needs a GPU, so safeddp's layers stand in for it, though that protection is off. A fault of "
    "torch's own layer, as with MetaTensors, does not show."
)
_asked = "nccl"
_asked_for_groups: dict[str, str] = {}  # by the group's name


def backend_asked_for(group: dist.ProcessGroup | None = None) -> str:
    running = dist.get_backend(group)  # which raises if there is no group
    return _asked if group in (None, dist.group.WORLD) else _asked_for_groups.get(group.group_name, running)


def _name_backend(original: Function, /, backend: str | None = None, *args: object, **kwargs: object) -> None:
    """This lies above the protections, which see only the gloo that stands in."""
    global _asked
    if kwargs.get("store") is None:  # else it is safeddp's own call
        _asked = str(backend or _asked).lower()
    try:
        original(backend, *args, **kwargs)
    except LaunchError as error:
        if "nccl" in _asked:
            error.args = (str(error).replace("backend=gloo", f"backend={_asked}"),)
        raise


def on_loopback(init_method: str | None) -> str | None:
    """Return a script's init_method with its host, which may be the real cluster's, replaced by this machine."""
    url = urlparse(init_method or "")
    return url._replace(netloc=f"{LOOPBACK}:{url.port}").geturl() if url.scheme == "tcp" and url.port else init_method


def _new_group(platform: Platform, original: Function, /, *args: object, **kwargs: object) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs).arguments
    require_present(platform, call.get("device_id"), "binds a process group to")
    if isinstance(group := original(**{**call, **_ON_GLOO}), dist.ProcessGroup):
        _asked_for_groups[group.group_name] = str(call.get("backend") or _asked).lower()
    return group


def use_gloo(patch: Patcher, platform: Platform, plan: Plan) -> None:
    """These lie beneath the protections, so they get what those pass on, or the script's own calls with those off."""
    folder, gpus_in_job = plan.folder, plan.gpus * plan.nodes
    spawn_is_off = "mp_spawn" in registry.disabled()

    def init_process_group(original: Function, /, *args: object, **kwargs: object) -> None:
        call = inspect.signature(original).bind(*args, **kwargs).arguments
        require_present(platform, call.get("device_id"), "binds its process group to")
        if call.get("store") is not None or dist.is_initialized():  # safeddp's own call, or one that torch refuses
            original(**{**call, **_ON_GLOO})
            return
        size = call.get("world_size", -1)
        size = size if size > 0 else int(os.environ.get("WORLD_SIZE", 0))
        if size > gpus_in_job and call.get("backend") != "gloo":  # the others would never come
            platform.check_larger_world(size, gpus_in_job)
        if "MASTER_ADDR" in os.environ:
            os.environ["MASTER_ADDR"] = LOOPBACK
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if spawn_is_off:  # no launch has counted these ranks
            Path(folder, findings.BEGUN).touch()
        original(**{**call, **_ON_GLOO, "init_method": on_loopback(call.get("init_method"))})

    def ddp_init(original: Function, /, *args: object, **kwargs: object) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        for device in call.arguments.get("device_ids") or ():
            require_present(platform, device, "builds DistributedDataParallel on")
        stock = [each for each in call.arguments["module"].modules() if type(each) is nn.SyncBatchNorm]
        for layer in stock:
            convert_sync_batchnorm(layer)
        if stock:
            findings.record(folder, "note", user_line(), _STAND_IN)
        call.arguments.update(device_ids=None, output_device=None)
        original(*call.args, **call.kwargs)

    patch.wrap(dist, "init_process_group", init_process_group)
    patch.enter_context(Patcher(sys.maxsize)).wrap(dist, "init_process_group", _name_backend)
    patch.wrap(dist, "new_group", partial(_new_group, platform))
    patch.wrap(DistributedDataParallel, "__init__", ddp_init)
