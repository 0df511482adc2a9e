"""The private names of torch.distributed, and what differs there between torch's versions."""

import torch
import torch.distributed as dist

from safeddp.compat.private import Private
from safeddp.compat.torch_loaders import SHARED_CACHE

SAVE_WAIT = "Making a rank's load wait for rank 0's save"
MAIN_FIRST = "main_first"
FSDP1_CHECK = "Refusing to save an FSDP1 optimizer"

HAS_HOOKS = hasattr(dist.ProcessGroup, "register_pre_hook")  # from torch 2.14
_HAS_NCCL = dist.is_nccl_available()
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch 2.14 renamed it

_C10D, _NATIVE = "torch.distributed.distributed_c10d:", "torch:_C._distributed_c10d."
_GROUP, _BOTH = "torch.distributed:ProcessGroup.", ("process_group", "desync_monitor")

check_tensor = Private(f"{_C10D}_check_single_tensor", "collective_gpu")
make_group = Private(f"{_C10D}_new_process_group_helper", "nccl_timeout", "desync_monitor")
default_store = Private(f"{_C10D}_get_default_store", "process_group", "job_watch", SAVE_WAIT, MAIN_FIRST, SHARED_CACHE)
world = Private(f"{_C10D}_world", SAVE_WAIT)
_set_timeout = Private(f"{_C10D}_set_pg_timeout", "process_group", when=not hasattr(dist, "set_timeout"))
set_timeout = getattr(dist, "set_timeout", _set_timeout)
sequence_number = Private(f"{_GROUP}_get_sequence_number_for_group", *_BOTH, SAVE_WAIT)
backend_for = Private(f"{_GROUP}_get_backend", *_BOTH)
device_types = Private(f"{_GROUP}_device_types", *_BOTH)
backend_timeout = Private(f"{_NATIVE}Backend.Options._timeout", "desync_monitor")
hook_operations = Private(f"{_NATIVE}HookOpName", "desync_monitor", when=HAS_HOOKS)
dump_gloo_trace = Private(f"{_NATIVE}_dump_fr_trace", "desync_monitor")
dump_nccl_trace = Private(f"{_NATIVE}_dump_nccl_trace", *_BOTH, when=_HAS_NCCL)
nccl_group_start = Private(f"{_NATIVE}ProcessGroupNCCL._group_start", "process_group", when=_HAS_NCCL)
nccl_group_end = Private(f"{_NATIVE}ProcessGroupNCCL._group_end", "process_group", when=_HAS_NCCL)
verify_shapes = Private("torch.distributed.utils:_verify_param_shape_across_processes", "desync_monitor")
sync_parameters = Private("torch.distributed.utils:_sync_params_and_buffers", "desync_monitor")
consolidated_state = Private("torch.distributed.optim:ZeroRedundancyOptimizer._all_state_dicts", "saving ZeRO")
is_flat_parameter = Private("torch.distributed.fsdp:FlatParameter._is_flat_param", FSDP1_CHECK)
flattened_marker = Private("torch.distributed.fsdp._common_utils:FSDP_FLATTENED", FSDP1_CHECK)


def nccl_backend(group: dist.ProcessGroup) -> "dist.ProcessGroupNCCL | None":
    """Return the group's NCCL backend, if it has one."""
    gpu = torch.device("cuda")
    backend = backend_for(group, gpu) if _HAS_NCCL and gpu in device_types.of(group) else None
    return backend if backend is not None and isinstance(backend, dist.ProcessGroupNCCL) else None
