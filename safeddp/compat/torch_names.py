"""Names of torch's that differ between its versions, or that several modules need."""

import inspect

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

DDP_OPTIONS = inspect.signature(DistributedDataParallel.__init__).parameters
BUFFER_OPTIONS = ("forward_sync_buffers", "broadcast_buffers")  # torch 2.14's name for the option, and the older one
HAS_HOOKS = hasattr(dist.ProcessGroup, "register_pre_hook")  # from torch 2.14
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch 2.14 renamed it
set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout


def nccl_backend(group: dist.ProcessGroup) -> "dist.ProcessGroupNCCL | None":
    """Return the group's NCCL backend, if it has one."""
    gpu = torch.device("cuda")
    backend = group._get_backend(gpu) if dist.is_nccl_available() and gpu in group._device_types else None
    return backend if backend is not None and isinstance(backend, dist.ProcessGroupNCCL) else None
