"""The protections that a session applies. Those for loaders are in `data.sharing`."""

from functools import partial

from safeddp.checkpoint import unpickler, weights
from safeddp.data.seeding import per_rank
from safeddp.data.workers import failures, signals
from safeddp.diagnostics.checks import advice, data, finite, losses, modes, replicas, samplers, saves
from safeddp.diagnostics.desync import model_check
from safeddp.diagnostics.profiler.step_timing import StepTiming
from safeddp.diagnostics.stalls.stillness import Stillness
from safeddp.distributed.metrics import of_ignite, of_torchmetrics
from safeddp.model import batchnorm, steps
from safeddp.model.losses import strip_loss_inputs
from safeddp.patching.protections import apply
from safeddp.session import devices, nccl, script_calls, visible_gpus
from safeddp.session.session import Session

CHECKS = (
    samplers.RepeatedOrder,
    samplers.Padding,
    samplers.LostEpoch,
    data.CaseLists,
    data.SameBatches,
    replicas.Replicas,
    finite.Finite,
    modes.Modes,
    saves.Saves,
    losses.BatchLosses,
    advice.MarkedTwice,
    advice.ErrorAdvice,
)


def apply_all(session: Session) -> None:
    apply("process_group", partial(script_calls.absorb_group_calls, session=session))
    apply("desync_monitor", session.monitor.install_hooks)
    apply("job_watch", session.monitor.install_exit_hook)
    apply("whole_lines", session.keep_lines_whole)
    apply("debugger", session.job.debugger.install)
    apply("own_gpu", partial(devices.refuse_other_gpus, platform=session.platform))
    apply("collective_gpu", partial(devices.check_collectives, platform=session.platform))
    apply("model_check", model_check.compare_models)
    apply("unjoined_step_warning", steps.check_steps)
    apply("thread_gpu", devices.bind_threads)
    apply("worker_gpu", devices.bind_workers)
    apply("visible_gpus", visible_gpus.check_late_changes)
    apply("barrier_gpu", nccl.bind_barriers)
    apply("nccl_timeout", nccl.exit_on_timeout)
    apply("load_location", devices.load_on_own_device)
    apply("plain_data", unpickler.allow_plain_data)
    apply("empty_load_warning", weights.warn_of_empty_loads)
    apply("sync_batchnorm", batchnorm.replace_torchs_layers)
    apply("plain_losses", strip_loss_inputs)
    apply("loader_shutdown", failures.shut_down_in_background)
    apply("worker_signals", signals.ignore_job_signals)
    apply("loader_seeds", per_rank.seed_each_rank)
    apply("metric_states", of_torchmetrics.sync_in_one_exchange, after="torchmetrics.metric")
    apply("ignite_rank", of_ignite.find_rank_locally, after="ignite.distributed.comp_models.native")
    for listener in (*CHECKS, StepTiming, Stillness):
        apply(listener.name, partial(listener.install, runner=session.checks))
