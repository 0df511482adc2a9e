"""Setting one rank up: its device first, then the protections, then the group."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.distributed as dist

from safeddp import ranks
from safeddp.checkpoint.pending import loads_wait_for_saves
from safeddp.checkpoint.unpickler import plain_data_allowed
from safeddp.checkpoint.weights import empty_loads_warn
from safeddp.data import sampler_warnings
from safeddp.data.inversion import copies_may_invert
from safeddp.data.seeding.per_rank import seeds_differ_between_ranks
from safeddp.data.sharing import setup_sharing
from safeddp.data.workers.failures import quick_loader_shutdown
from safeddp.data.workers.signals import workers_outlast_signals
from safeddp.evaluation import of_ignite, of_torchmetrics
from safeddp.launcher import hooks, placement
from safeddp.launcher.cluster.tasks import TaskPlan
from safeddp.launcher.placement import Settings
from safeddp.launcher.session import devices, nccl, script_calls, visible_gpus
from safeddp.launcher.session.group import Group
from safeddp.model.batchnorm import torch_converts_safely
from safeddp.model.losses import losses_see_plain_tensors
from safeddp.model.steps import steps_are_checked
from safeddp.monitor.model_check import models_are_compared
from safeddp.monitor.monitor import is_clean
from safeddp.patching import patches, registry
from safeddp.system import limits


def _protect(group: Group) -> None:
    patches.apply("process_group", lambda: script_calls.absorbed_by(group))
    patches.apply("desync_monitor", group.monitor.enabled)
    patches.apply("job_watch", group.monitor.job_watched)
    patches.apply("model_check", models_are_compared)
    patches.apply("unjoined_step_warning", steps_are_checked)
    patches.apply("own_gpu", devices.only_own_gpu)
    patches.apply("collective_gpu", devices.collectives_on_own_gpu)
    patches.apply("thread_gpu", devices.threads_on_own_gpu)
    patches.apply("worker_gpu", devices.workers_on_own_gpu)
    patches.apply("visible_gpus", visible_gpus.late_choices_are_named)
    patches.apply("barrier_gpu", nccl.barriers_on_own_gpu)
    patches.apply("nccl_timeout", nccl.timeouts_end_the_rank)
    patches.apply("load_location", devices.loads_on_own_device)
    patches.apply("plain_data", plain_data_allowed)
    patches.apply("empty_load_warning", empty_loads_warn)
    patches.apply("sync_batchnorm", torch_converts_safely)
    patches.apply("plain_losses", losses_see_plain_tensors)
    patches.apply("loader_shutdown", quick_loader_shutdown)
    patches.apply("worker_signals", workers_outlast_signals)
    patches.apply("loader_seeds", seeds_differ_between_ranks)
    patches.apply("set_epoch_warning", sampler_warnings.set_epoch_reminder)
    patches.apply("padding_warning", sampler_warnings.padding_reminder)
    patches.apply_on_import("metric_states", "torchmetrics.metric", of_torchmetrics.states_are_joined_at_once)
    patches.apply_on_import("ignite_rank", "ignite.distributed.comp_models.native", of_ignite.finds_its_rank_alone)
    inverts = partial(copies_may_invert, was_spawned=hooks.inside_rank)
    patches.apply_on_import("inverse_by_name", "monai.transforms.inverse", inverts)
    setup_sharing()


def _collectives_started(group: Group) -> dict[str, int]:
    """Return the monitor's count for each group that it watches, by the group's name."""
    with group.monitor._lock:
        taps = list(group.monitor._taps.values())
        for tap in taps:
            tap.catch_up()
        return {tap.group.group_name: tap.stream.count for tap in taps}


@contextmanager
def session(group: Group, device: torch.device | None = None) -> Iterator[ranks.Context]:
    """Make this process the rank that `group` describes. A group that is up already is adopted, and left up.

    `device` is for a framework that has chosen and bound one itself. As in Lightning, NCCL then starts at once.
    """
    place = group.place
    context = ranks.Context(place.rank, place.local_rank, place.world_size, device or devices.bind(place.local_rank))
    adopted, excepthook = dist.is_initialized(), sys.excepthook
    ranks.assign(context)
    failed = False
    try:
        with patches.restoring():
            _protect(group)
            if adopted:
                group.watch()
            else:
                group.open(**({"device_id": device} if device and "nccl" in group.backend else {}))
            try:
                with loads_wait_for_saves(lambda: group.timeout.total_seconds(), lambda: _collectives_started(group)):
                    try:
                        yield context
                    except SystemExit as error:
                        if is_clean(error) and not adopted:
                            group.monitor.await_collectives()
                        raise
                    if not adopted:
                        group.monitor.await_collectives()
            except BaseException as error:
                failed = not is_clean(error)
                if failed:
                    group.look_for_cause(error)
                    group.monitor.announce(group.as_error(error))
                raise
            finally:
                group.monitor.stop(finished=not (adopted or failed))
    finally:
        if not adopted:
            group.close(failed)
            sys.excepthook = excepthook  # init_process_group wraps it
        ranks.assign(None)


def start_in_this_process(
    part: TaskPlan,
    settings: Settings,
    disabled: frozenset[str],
    store: dist.Store | None = None,
    device: torch.device | None = None,
) -> ranks.Context:
    """Begin a session that lasts until the end of a `with` block on the result, or else of the process."""
    (place,) = part.places
    group = Group(place, settings, part.endpoint or store)
    given = placement.rank_environment(place)
    if part.endpoint is not None:
        given.update(MASTER_ADDR=part.endpoint.hosts[0], MASTER_PORT=str(part.endpoint.ports[0]))
    with ExitStack() as stack:
        # What is set stands, but for the numbers that change where another node's task runs several ranks.
        changed = ("RANK", "WORLD_SIZE") if part.endpoint else ()
        given = {name: value for name, value in given.items() if name not in os.environ or name in changed}
        stack.enter_context(patches.environment({**given, **registry.disabling(disabled)}))
        _divide_threads(stack, part.cpu_sharers)
        context = stack.enter_context(session(group, device))
        stack.callback(atexit.unregister, _leave)
        undo = stack.pop_all()
    ranks.undo_with(context, undo.__exit__)
    atexit.register(_leave, undo, os.getpid())
    return context


def _leave(undo: ExitStack, pid: int) -> None:
    if os.getpid() == pid:
        error = getattr(sys, "last_value", None)  # the one that ended the script
        undo.__exit__(error and type(error), error, None)


def _divide_threads(stack: ExitStack, sharers: int) -> None:
    threads = torch.get_num_threads()
    chosen = placement.thread_environment(os.environ, limits.usable_cpus(), sharers)
    if chosen and int(chosen["OMP_NUM_THREADS"]) < threads:
        torch.set_num_threads(int(chosen["OMP_NUM_THREADS"]))
        stack.callback(torch.set_num_threads, threads)
