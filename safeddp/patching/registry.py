"""The registry of protections: all that safeddp changes in other libraries, and which entries are switched off."""

import difflib
import enum
import os
from collections.abc import Iterable
from typing import NamedTuple

from safeddp.errors import LaunchError

DISABLE = "SAFEDDP_DISABLE"


class Scope(enum.Enum):
    """Who applies a protection."""

    SESSION = "a session, which passes itself to the installer"
    RANK = "a session"
    CHECK = "a session, whose `Checks` the installer is given"
    LOADERS = "setup_sharing, which a session calls"
    ON_DEMAND = "the feature that needs it"


class Entry(NamedTuple):
    target: str
    reason: str
    installer: str  # by name, so that reading the registry imports neither torch nor the layers above
    scope: Scope = Scope.RANK
    after_import: str | None = None  # an optional or slow module, which is left for the script to import


# Where entries wrap the same function, the later one's handler is called first, around the earlier one's.
TABLE = {
    "process_group": Entry(
        "`init_process_group`, `destroy_process_group`",
        "A script's own call joins the running group, which torch would refuse, and leaving it hides no exception.",
        "launcher.session.script_calls:absorb_group_calls",
        Scope.SESSION,
    ),
    "desync_monitor": Entry(
        "every process group's collectives, `new_group`, `split_group`, `destroy_process_group`",
        "Ranks that disagree end the job with a report, and a late rank or a stalled collective earns a notice.",
        "launcher.session.session:monitor_collectives",
        Scope.SESSION,
    ),
    "job_watch": Entry(
        "`os._exit`, and SIGABRT in gloo ranks that span nodes",
        "Under torchrun, SLURM and MPI and across nodes, ranks hear of a desync, a failure or a loss elsewhere.",
        "launcher.session.session:watch_job",
        Scope.SESSION,
    ),
    "whole_lines": Entry(
        "`sys.stdout`, `sys.stderr`",
        "Two ranks' lines never join, and with `label_output` each shows its rank.",
        "launcher.session.session:keep_lines_whole",
        Scope.SESSION,
    ),
    "debugger": Entry(
        "pdb's prompt, and so `breakpoint()`",
        "One rank at a time gets the terminal, and the others wait with no alarm.",
        "launcher.session.session:attend_debugger",
        Scope.SESSION,
    ),
    "model_check": Entry(
        "the constructor of DDP",
        "Models that differ between ranks are reported by parameter.",
        "monitor.model_check:compare_models",
    ),
    "unjoined_step_warning": Entry(
        "every optimizer's `step`",
        "A step on a prepared model's gradients that went around DDP warns, or tells `replica_check`. "
        "One on a group that `accumulate` has not joined is an error.",
        "model.steps:check_steps",
    ),
    "own_gpu": Entry(
        "`cuda.set_device`, `accelerator.set_device_index`, `Module.cuda`, `Module.to`, DDP's `device_ids`",
        "Choosing another rank's GPU is an error at that line.",
        "launcher.session.devices:refuse_other_gpus",
        Scope.SESSION,
    ),
    "collective_gpu": Entry(
        "the argument check of `torch.distributed`'s collectives",
        "Sending a tensor that is on another rank's GPU is an error at that line.",
        "launcher.session.devices:check_collectives",
        Scope.SESSION,
    ),
    "thread_gpu": Entry(
        "`threading.Thread`",
        "A new thread starts on the rank's GPU, where CUDA would give it GPU 0.",
        "launcher.session.devices:bind_threads",
    ),
    "worker_gpu": Entry(
        "a DataLoader's spawned workers",
        "One that uses CUDA starts on the rank's GPU.",
        "launcher.session.devices:bind_workers",
    ),
    "visible_gpus": Entry(
        "changes to `CUDA_VISIBLE_DEVICES` in a rank, before the script uses CUDA",
        "One that would have given the rank another GPU is an error at that line.",
        "launcher.session.visible_gpus:check_late_changes",
    ),
    "barrier_gpu": Entry(
        "`torch.distributed.barrier`, under NCCL",
        "It runs on the rank's GPU, where torch would guess one from the global rank.",
        "launcher.session.nccl:bind_barriers",
    ),
    "nccl_timeout": Entry(
        "new groups under `TORCH_NCCL_ASYNC_ERROR_HANDLING=1`, which torchrun sets",
        "A timeout ends the rank without first letting it run on with wrong data.",
        "launcher.session.nccl:exit_on_timeout",
    ),
    "load_location": Entry(
        "`torch.load` with no `map_location`",
        "Tensors saved from any GPU load on the rank's own device.",
        "launcher.session.devices:load_on_own_device",
    ),
    "plain_data": Entry(
        "the classes that `torch.load` allows with `weights_only`",
        "numpy values, `argparse.Namespace`, paths and MetaTensors load, with no code run.",
        "checkpoint.unpickler:allow_plain_data",
    ),
    "empty_load_warning": Entry(
        "`Module.load_state_dict`",
        "A call with `strict=False` that matches no key earns a warning.",
        "checkpoint.weights:warn_of_empty_loads",
    ),
    "sync_batchnorm": Entry(
        "`SyncBatchNorm.convert_sync_batchnorm`, and `SyncBatchNorm` layers given to DDP",
        "They become safeddp's layers, which take MetaTensors and run on CPU too.",
        "model.batchnorm:replace_torchs_layers",
    ),
    "plain_losses": Entry(
        "calls of MONAI's and torch's own loss classes",
        "They compute on plain tensors, which is faster, and the result gets the metadata back.",
        "model.losses:strip_loss_inputs",
    ),
    "loader_shutdown": Entry(
        "the clean-up of an abandoned DataLoader iterator",
        "It no longer holds an exception back for 5 s per busy worker.",
        "data.workers.failures:shut_down_in_background",
    ),
    "worker_signals": Entry(
        "SIGTERM, SIGUSR1 and SIGUSR2 in a DataLoader's workers and their fork server",
        "The workers live until their rank ends them, so that it can save first.",
        "data.workers.signals:ignore_job_signals",
    ),
    "loader_seeds": Entry(
        "the start of each pass over a DataLoader",
        "MONAI's random transforms draw differently for each rank, worker and epoch.",
        "data.seeding.per_rank:seed_each_rank",
    ),
    "set_epoch_warning": Entry(
        "passes, `DistributedSampler.set_epoch`",
        "A shuffling sampler that repeats its order is a finding.",
        "checks.samplers:RepeatedOrder.install",
        Scope.CHECK,
    ),
    "padding_warning": Entry(
        "passes, backwards",
        "Evaluating through a sampler that pads is a finding.",
        "checks.samplers:Padding.install",
        Scope.CHECK,
    ),
    "epoch_check": Entry(
        "passes, backwards",
        "A pass that only reads a `train_loader`, and uses up an epoch, is a finding.",
        "checks.samplers:LostEpoch.install",
        Scope.CHECK,
    ),
    "case_list_check": Entry(
        "passes",
        "Ranks that divide different lists of cases are a finding.",
        "checks.data:CaseLists.install",
        Scope.CHECK,
    ),
    "same_batch_check": Entry(
        "passes, forwards, backwards",
        "Ranks that train on the same batches are a finding.",
        "checks.data:SameBatches.install",
        Scope.CHECK,
    ),
    "replica_check": Entry(
        "passes, forwards, backwards, steps, `Module.load_state_dict`, `ModelAverager`, new parameters",
        "Weights that differ between ranks are a finding, with their cause.",
        "checks.replicas:Replicas.install",
        Scope.CHECK,
    ),
    "finite_check": Entry(
        "passes, forwards, backwards, steps, a hook on one parameter of each DDP",
        "Weights that turn NaN or infinite are a finding, and do not replace a finite checkpoint.",
        "checks.finite:Finite.install",
        Scope.CHECK,
    ),
    "mode_check": Entry(
        "forwards, backwards",
        "A rank that trains in eval mode while others do not is a finding.",
        "checks.modes:Modes.install",
        Scope.CHECK,
    ),
    "save_check": Entry(
        "forwards, backwards, steps, `torch.save`",
        "Saves that collide, that are never written or that drop gradients are findings.",
        "checks.saves:Saves.install",
        Scope.CHECK,
    ),
    "batch_loss_check": Entry(
        "forwards, backwards, calls of MONAI's losses",
        "A loss over the whole batch with no `sync_loss` is a finding.",
        "checks.losses:BatchLosses.install",
        Scope.CHECK,
    ),
    "marked_twice_advice": Entry(
        "backwards",
        "DDP's error about marking a variable ready only once gets its remedy.",
        "checks.advice:MarkedTwice.install",
        Scope.CHECK,
    ),
    "step_timing": Entry(
        "passes, forwards, backwards, collectives, `Module.eval`, `torch.save`; under `profile`, datasets' items",
        "It gives the profile, and one notice if a long job loses a quarter of its time to one cause.",
        "checks.speed.step_timing:StepTiming.install",
        Scope.CHECK,
    ),
    "stall_notice": Entry(
        "passes, forwards, backwards, `torch.save`, SIGURG in a DataLoader's workers",
        "When no rank makes progress, a notice shows where each stands.",
        "checks.stalls.notice:StallNotice.install",
        Scope.CHECK,
    ),
    "metric_states": Entry(
        "torchmetrics' `Metric.sync`",
        "`compute()` is right with unequal and empty list states.",
        "evaluation.of_torchmetrics:sync_in_one_exchange",
        Scope.RANK,
        "torchmetrics.metric",
    ),
    "ignite_rank": Entry(
        "Ignite's first look at the process group",
        "It is no longer a collective, so one rank may make it alone.",
        "evaluation.of_ignite:find_rank_locally",
        Scope.RANK,
        "ignite.distributed.comp_models.native",
    ),
    "descriptor_limit": Entry(
        "the soft limit on open files",
        "It is raised to the hard limit, which needs no sudo.",
        "data.sharing:raise_descriptor_limit",
        Scope.LOADERS,
    ),
    "batch_transport": Entry(
        "the way a DataLoader's workers send batches, and spawned ones receive the dataset",
        "It needs no descriptor per tensor and no `/dev/shm`.",
        "data.transport.hooks:send_through_memfds",
        Scope.LOADERS,
    ),
    "array_collation": Entry(
        "`default_collate`, for small numpy arrays",
        "MONAI's metadata is collated faster, with the same result.",
        "data.transport.collation:collate_small_arrays",
        Scope.LOADERS,
    ),
    "worker_deaths": Entry(
        "torch's errors about a dead loader worker",
        "They come at once, give the status, and say when it looks like the out-of-memory killer.",
        "data.workers.failures:explain_worker_deaths",
        Scope.LOADERS,
    ),
    "thread_loader_errors": Entry(
        "MONAI's `ThreadBuffer`, and so `ThreadDataLoader`",
        "An error reaches the loop, where it used to end the epoch early.",
        "data.thread_buffer:raise_thread_errors",
        Scope.LOADERS,
        "monai.data.thread_buffer",
    ),
    "thread_buffer_position": Entry(
        "MONAI's `ThreadBuffer` around a `train_loader`",
        "A batch counts as done when the loop gets it, not when it is prefetched.",
        "data.thread_buffer:keep_loader_position",
        Scope.LOADERS,
        "monai.data.thread_buffer",
    ),
    "inverse_by_name": Entry(
        "MONAI's check that a transform inverts its own record",
        "As under `mp.spawn`, a copy in a loader worker or in the caller may have made it.",
        "data.inversion:match_copies_by_name",
        Scope.LOADERS,
        "monai.transforms.inverse",
    ),
    "training_count": Entry(
        "backwards, steps and DDP's forward, from the first `train_loader()`",
        "Once training has gone on, a `train_loader`'s next pass has a new order and new augmentation.",
        "model.progress:count_training",
        Scope.ON_DEMAND,
    ),
    "stop_signals": Entry(
        "SIGTERM, SIGUSR1 and SIGUSR2 in a rank, from its first `should_stop()`",
        "They make `should_stop()` true, and no longer end the process.",
        "launcher.session.stopping:catch_stop_signals",
        Scope.ON_DEMAND,
    ),
    "caller_logging": Entry(
        "`logging`, in the ranks that `launch` starts",
        "Their records reach the handlers that the caller has configured.",
        "launcher.output.records:carry_over",
        Scope.ON_DEMAND,
    ),
    "mp_spawn": Entry(
        "`mp.spawn` and `mp.start_processes`, under the `safeddp` command alone",
        "They become `launch`.",
        "cli.spawn:replace_spawn",
        Scope.ON_DEMAND,
    ),
}


def disabled(names: Iterable[str] | str = ()) -> frozenset[str]:
    """Return `names` together with those in SAFEDDP_DISABLE, having checked that the table has them."""
    given = names if isinstance(names, str) else ",".join(map(str, names))
    found = set()
    for source, text in (("disable", given), (DISABLE, os.environ.get(DISABLE, ""))):
        for name in text.replace(",", " ").split():
            if name not in TABLE:
                guess = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, TABLE, 1))
                raise LaunchError(f"{source} names {name!r}, which is unknown.{guess} Choose from: {', '.join(TABLE)}.")
            found.add(name)
    return frozenset(found)


def disabling(names: Iterable[str]) -> dict[str, str]:
    """Return the environment that switches `names` off, in child processes too."""
    return {DISABLE: ",".join(sorted(names))} if names else {}
