"""The private names of torch's DataLoader, and of the tensors that it carries."""

from safeddp.compat.cpython import REHEARSAL
from safeddp.compat.private import Private
from safeddp.compat.torch_core import FOLLOW_FORWARDS

SAMPLE_SEEDS = "train_loader's seeding of each sample, and so exact resuming,"
SHARED_CACHE = "Sharing one cache between a node's ranks"

_BASE = "torch.utils.data.dataloader:_BaseDataLoaderIter"
_WORKERS = "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter"

_FOLLOW_PASSES = "set_epoch_warning", "padding_warning", "epoch_check", "case_list_check", "same_batch_check"
_FOLLOW_WORKERS = "step_timing", "stall_notice"

iterator = Private(_BASE, "loader_seeds", *_FOLLOW_PASSES, "replica_check", "finite_check", *_FOLLOW_WORKERS)
next_index = Private(f"{_BASE}._next_index", "same_batch_check", "stall_notice")
base_seed = Private(f"{_BASE}._base_seed", "loader_seeds")
dataset = Private(f"{_BASE}._dataset", "batch_transport")
worker_iterator = Private(_WORKERS, "worker_gpu", "loader_seeds", *_FOLLOW_WORKERS)
is_shut_down = Private(f"{_WORKERS}._shutdown", "loader_shutdown")
workers = Private(f"{_WORKERS}._workers", "worker_deaths", "worker_signals", "stall_notice")
try_get_data = Private(f"{_WORKERS}._try_get_data", "worker_deaths")
reset = Private(f"{_WORKERS}._reset", "batch_transport")
next_data = Private(f"{_WORKERS}._next_data", "batch_transport")
get_iterator = Private("torch.utils.data:DataLoader._get_iterator", SAMPLE_SEEDS)
index_sampler = Private("torch.utils.data:DataLoader._index_sampler", SAMPLE_SEEDS, REHEARSAL)
check_workers = Private("torch.utils.data._utils.signal_handling:_error_if_any_worker_fails", "worker_deaths")
collate_functions = Private("torch.utils.data._utils.collate:default_collate_fn_map", "array_collation")
exception_wrapper = Private("torch._utils:ExceptionWrapper", "batch_transport")
new_shared_storage = Private("torch:TypedStorage._new_shared", "batch_transport")
no_storage_warning = Private("torch:TypedStorage._internal", "batch_transport")  # a keyword of the constructor
version = Private("torch:Tensor._version", "batch_transport", "replica_check")
make_subclass = Private("torch:Tensor._make_subclass", "batch_transport", SHARED_CACHE)
as_plain_tensors = Private("torch:_C.DisableTorchFunctionSubclass", "batch_transport", SHARED_CACHE, *FOLLOW_FORWARDS)
