"""The private names of torch's modules, autograd, DDP, serialization and compiler."""

import inspect
from typing import TYPE_CHECKING

from torch import nn

from safeddp.compat.cpython import REHEARSAL
from safeddp.compat.private import Private

PREPARE = "What prepare() adds to stock DDP, such as joined gradients for the model's own methods,"
INPUT_COPIES = "Moving a model's inputs with no wait for the GPU"
COMPILE_MARKS = "Keeping safeddp's own code out of torch.compile"
NO_KERNELS = "Sparing a rehearsal the building of torch.compile's kernels"
TRACED_GPUS = "Showing virtual GPUs to torch.compile"
FOLLOW_FORWARDS = (
    "same_batch_check",
    "replica_check",
    "finite_check",
    "mode_check",
    "save_check",
    "batch_loss_check",
    "marked_twice_advice",
    "step_timing",
    "stall_notice",
)

# Reached through public names, so that these cannot move.
if TYPE_CHECKING:
    BatchNormBase = nn.modules.batchnorm._BatchNorm
else:
    BatchNormBase = nn.BatchNorm1d.__bases__[0]
MODULE_CALL = nn.Module.__call__.__name__

DDP_OPTIONS = inspect.signature(nn.parallel.DistributedDataParallel.__init__).parameters
BUFFER_OPTIONS = ("forward_sync_buffers", "broadcast_buffers")  # torch 2.14's name for the option, and the older one

loss_class = Private("torch.nn.modules.loss:_Loss", "plain_losses", "batch_loss_check")
forward_hooks = Private("torch.nn:Module._forward_hooks", "plain_losses", "sync_loss")
forward_pre_hooks = Private("torch.nn:Module._forward_pre_hooks", "plain_losses", "sync_loss")
module_content = [
    Private(f"torch.nn:Module.{name}", "sync_loss")
    for name in ("_parameters", "_buffers", "_non_persistent_buffers_set")
]
own_parameters = Private("torch.nn:Module._parameters", PREPARE)
own_buffers = Private("torch.nn:Module._buffers", PREPARE)
save_to_state_dict = Private("torch.nn:Module._save_to_state_dict", "legacy_patch_merging")
check_input_dim = Private("torch.nn:BatchNorm1d._check_input_dim", "sync_batchnorm", "convert_sync_batchnorm")
call_when_cuda_starts = Private("torch.cuda:_lazy_call", "worker_gpu")
is_functorch_tensor = Private("torch:_C._functorch.is_functorch_wrapped_tensor", INPUT_COPIES)
torch_function_is_on = Private("torch:_C._is_torch_function_enabled", "desync_monitor")
without_torch_function = Private("torch:_C.DisableTorchFunction", "desync_monitor")
device_context = Private("torch.utils._device:DeviceContext", REHEARSAL)
parse_to = Private("torch:_C._nn._parse_to", REHEARSAL)

run_backward = Private("torch.autograd.graph:_engine_run_backward", "desync_monitor", REHEARSAL)
queue_callback = Private("torch.autograd:Variable._execution_engine.queue_callback", PREPARE, "step_timing")
current_backward = Private("torch:_C._current_graph_task_id", PREPARE)
backward_reaches = Private("torch:_C._will_engine_execute_node", PREPARE)
view_base = Private("torch:Tensor._base", PREPARE)

_DDP = "torch.nn.parallel:DistributedDataParallel."
pre_forward = Private(f"{_DDP}_pre_forward", PREPARE)
post_forward = Private(f"{_DDP}_post_forward", PREPARE)
join_config = Private(f"{_DDP}_join_config", PREPARE, *FOLLOW_FORWARDS)
broadcast_coalesced = Private(f"{_DDP}_distributed_broadcast_coalesced", PREPARE, "step_timing")
uses_python_reducer = Private(f"{_DDP}_use_python_reducer", PREPARE)
delayed_parameters = Private(f"{_DDP}_delay_all_reduce_params", PREPARE)
reducer_parameters = Private(f"{_DDP}_build_params_for_reducer", PREPARE)
build_reducer = Private(f"{_DDP}_ddp_init_helper", PREPARE)
has_rebuilt_buckets = Private(f"{_DDP}_has_rebuilt_buckets", PREPARE)
comm_hooks = Private(f"{_DDP}_comm_hooks", PREPARE)
register_builtin_hook = Private(f"{_DDP}_register_builtin_comm_hook", PREPARE)
ignored_by_ddp = Private(f"{_DDP}_ddp_params_and_buffers_to_ignore", "model_check")
mark_gradient_ready = Private("torch.distributed:Reducer._autograd_hook", PREPARE)
check_reducer_finished = Private("torch.distributed:Reducer._check_reducer_finalized", PREPARE)
remove_reducer_hooks = Private("torch.distributed:Reducer._remove_autograd_hooks", PREPARE)
rebuild_buckets = Private("torch.distributed:Reducer._rebuild_buckets", PREPARE)

restore_location = Private("torch.serialization:_get_restore_location", "load_location")
unpickler = Private("torch:_weights_only_unpickler.Unpickler", "plain_data")
users_globals = Private("torch:_weights_only_unpickler._get_user_allowed_globals", "plain_data")
read_global = Private("torch:_weights_only_unpickler._read_global_instruction", "plain_data")
rebuild_parameter = Private("torch._utils:_rebuild_parameter_with_state", "plain_data")
rebuild_subclass = Private("torch._tensor:_rebuild_from_type_v2", "plain_data")

_FRAMES = "torch:_C._dynamo.eval_frame."
frame_action = Private(f"{_FRAMES}_FrameAction", COMPILE_MARKS)
frame_strategy = Private(f"{_FRAMES}_FrameExecStrategy", COMPILE_MARKS)
set_frame_strategy = Private(f"{_FRAMES}set_code_exec_strategy", COMPILE_MARKS)
frame_callback = Private(f"{_FRAMES}get_eval_frame_callback", COMPILE_MARKS)
inductor_compile = Private("torch._inductor.compile_fx:compile_fx", NO_KERNELS)
trace_attribute = Private("torch._dynamo.symbolic_convert:InstructionTranslatorBase._load_attr", TRACED_GPUS)
lookup_backend = Private("torch._dynamo:lookup_backend", NO_KERNELS)
dynamo_variables = Private("torch._dynamo:variables", TRACED_GPUS)
