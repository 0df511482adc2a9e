"""`launch` and `init`."""

import os
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from safeddp import ranks
from safeddp.errors import DesyncError, LaunchError, SafeDDPError
from safeddp.launcher import hooks, placement
from safeddp.launcher.cluster import environments, tasks
from safeddp.launcher.placement import Timeouts
from safeddp.launcher.session import devices
from safeddp.launcher.session.session import start_in_this_process
from safeddp.launcher.spawn import payload, rank_main
from safeddp.launcher.spawn.failures import failure_of
from safeddp.launcher.spawn.output import make_log_folder
from safeddp.launcher.spawn.supervisor import Job
from safeddp.monitor.monitor import is_clean
from safeddp.patching import registry
from safeddp.utils.messages import warn
from safeddp.utils.tree import to_device

_SPAWN_DEFAULTS = {"join": True, "daemon": False, "start_method": "spawn"}


def launch(
    main_worker: Callable[..., Any] | None = None,
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    *,
    backend: str | None = None,
    timeout: float | timedelta = placement.TIMEOUT,
    log_dir: str | os.PathLike[str] | None = None,
    disable: Iterable[str] = (),
    warn_after: float | timedelta = placement.WARN_AFTER,
    join_timeout: float | timedelta = placement.JOIN_TIMEOUT,
    lost_after: float | timedelta = placement.LOST_AFTER,
    **spawn_options: Any,
) -> list[Any]:
    """Run `main_worker(local_rank, *args)` once per rank, with the device bound, the group up and every protection on.

    Where torchrun, srun or mpirun has started one task per rank, the worker runs in this process. With one task per
    node, this process starts that node's ranks.

    Args:
        nprocs: Ranks on this node. By default one per visible GPU, or one CPU rank without any.
        backend: "nccl" or "gloo". By default NCCL with GPUs. Gloo lets ranks share a GPU.
        timeout: Seconds that a collective may wait.
        log_dir: A folder for one log per rank. The output is still shown.
        disable: Names of protections to switch off.
        warn_after: Seconds that a rank may keep others waiting before a notice says so.
        join_timeout: Seconds that the job waits for all of its nodes to arrive, at most `timeout`.
        lost_after: Seconds for which a node may be unreachable before the job ends.
        spawn_options: `mp.spawn`'s `fn`, and its other keywords at their default values.

    Returns:
        This node's results in rank order, with tensors on the CPU.

    Raises:
        LaunchError: The job cannot start as asked.
        WorkerError: A rank failed. All of the job's processes are gone by then.
        DesyncError: The ranks disagreed about a collective, or one was later than `timeout`.
    """
    rank_main.refuse_launch_inside_rank()
    worker = spawn_options.pop("fn", None) if main_worker is None else main_worker
    for name, value in spawn_options.items():
        if name not in _SPAWN_DEFAULTS:
            raise TypeError(f"launch() got an unexpected keyword argument {name!r}")
        if value != _SPAWN_DEFAULTS[name]:
            raise LaunchError(f"launch() supports only {name}={_SPAWN_DEFAULTS[name]!r}, not {value!r}. Leave it out.")
    payload.check_worker(worker, args)
    if hooks.before_launch is not None:
        hooks.before_launch()
    seconds = {"timeout": timeout, "warn_after": warn_after, "join_timeout": join_timeout, "lost_after": lost_after}
    options = {"backend": backend, "log_dir": log_dir, **seconds, **hooks.options}
    backend, log_dir = options.pop("backend"), options.pop("log_dir")
    try:
        return _launch(
            worker, tuple(args), nprocs, backend, log_dir, registry.disabled(disable), Timeouts.of(**options)
        )
    except SafeDDPError as error:
        if hooks.on_failure is not None:
            hooks.on_failure(error)
        raise


def _launch(
    worker: Any,
    args: tuple[Any, ...],
    nprocs: int | None,
    backend: str | None,
    log_dir: str | os.PathLike[str] | None,
    switched_off: frozenset[str],
    timeouts: Timeouts,
) -> list[Any]:
    task = environments.find_task(os.environ)
    if task is not None and environments.counts_nodes(task, os.environ):
        if task.place.world_size not in (1, nprocs):
            warn(
                f"WORLD_SIZE is {task.place.world_size}, but with no LOCAL_RANK this node trains alone, unless the "
                "script's own init_process_group joins the others. Export LOCAL_RANK=0 to have launch join them."
            )
        task = None
    elif task is not None and ranks.world()[1] > 1:  # the script has called init, or made its own group
        return _run_here(_init(backend, timeouts, switched_off), worker, args)

    gpus = devices.gpu_count()
    shares_node = task is not None and task.place.local_size > 1
    count = 1 if shares_node else placement.rank_count(nprocs, gpus)
    settings = _settings(backend, count, timeouts)
    if task is not None and task.place.world_size > 1:
        part = tasks.join(task, count, timeouts)
        if len(part.places) == 1 and task.environment is not environments.REHEARSAL:
            if task.place.rank == 0 and nprocs not in (None, 1, gpus, task.place.local_size):
                warn(f"nprocs={nprocs} is ignored: {task.environment.name} has started one task for each rank.")
            _warn_of_unused(log_dir, task)
            return _run_here(start_in_this_process(part, settings, switched_off), worker, args)
    elif count == 1 and task and task.environment is environments.TORCHRUN and ranks.assigned() is None:
        _warn_of_unused(log_dir, task)
        return _run_here(_init(backend, timeouts, switched_off), worker, args)
    else:
        part = tasks.alone(count)

    with tasks.giving_up_on_error(part):
        payload.check_main_guard()
        packed = payload.pack(worker, args)
        log_folder = make_log_folder(log_dir)
    hooks.job_sizes.append(part.places[0].world_size)
    with Job(log_folder) as job:
        job.start(packed, part, settings, {**os.environ, **registry.disabling(switched_off)})
        del packed
        return job.wait()


def _warn_of_unused(log_dir: Any, task: environments.Task) -> None:
    if log_dir is not None and task.place.rank == 0:
        starter = task.environment.name
        warn(f"log_dir is ignored: {starter} has started the ranks, so use its own option for their output.")


def _settings(backend: str | None, count: int, timeouts: Timeouts) -> placement.Settings:
    chosen = placement.choose_backend(backend, devices.gpu_count(), count, "NCCL_HOSTID" in os.environ)
    return placement.Settings("gloo" if hooks.virtual_gpus else chosen, timeouts)


def _run_here(context: ranks.Context, worker: Any, args: Sequence[Any]) -> list[Any]:
    hooks.job_sizes.append(context.world_size)
    try:
        with context:
            return [to_device(worker(context.local_rank, *args), torch.device("cpu"))]
    except DesyncError:
        raise
    except BaseException as error:
        if is_clean(error):
            return [None]
        if not isinstance(error, Exception):
            raise
        raise failure_of(error).error(context.rank) from None


def init(
    *,
    backend: str | None = None,
    timeout: float | timedelta = placement.TIMEOUT,
    disable: Iterable[str] = (),
    warn_after: float | timedelta = placement.WARN_AFTER,
    join_timeout: float | timedelta = placement.JOIN_TIMEOUT,
    lost_after: float | timedelta = placement.LOST_AFTER,
) -> ranks.Context:
    """Do `launch`'s set-up in this process, for a script with no worker function that torchrun, srun or mpirun starts.

    It is safe to call twice: a later call only returns the context. As a context manager, the first call undoes the
    set-up on exit.
    """
    timeouts = Timeouts.of(timeout=timeout, warn_after=warn_after, join_timeout=join_timeout, lost_after=lost_after)
    return _init(backend, timeouts, registry.disabled(disable))


def _init(backend: str | None, timeouts: Timeouts, switched_off: frozenset[str]) -> ranks.Context:
    if ranks.assigned() is not None:
        return ranks.context()
    if dist.is_initialized():
        known = ranks.context()
        place = placement.Placement(known.rank, known.world_size, known.local_rank, known.local_rank + 1)
        settings = placement.Settings(dist.get_backend(), timeouts)
        return start_in_this_process(tasks.TaskPlan([place], place.local_size), settings, switched_off)
    settings = _settings(backend, 1, timeouts)
    task = environments.find_task(os.environ)
    if task is None or task.place.world_size == 1:
        return start_in_this_process(tasks.alone(1), settings, switched_off, dist.HashStore())
    return start_in_this_process(tasks.join(task, 1, timeouts), settings, switched_off)


def init_if_rank(
    task: environments.Task, backend: str | None = None, log_dir: Any = None, **seconds: Any
) -> tuple[ranks.Context | None, bool]:
    """For `safeddp run`: `init`, unless this task has several GPUs to itself. Also tell if each node has one task."""
    timeouts = Timeouts.of(**seconds)
    is_rank = task.environment is environments.TORCHRUN or task.place.local_size > 1
    count = 1 if is_rank else placement.rank_count(None, devices.gpu_count())
    part = tasks.join(task, count, timeouts) if task.place.world_size > 1 else tasks.alone(count)
    if len(part.places) > 1:
        return None, True
    hooks.job_sizes.append(part.places[0].world_size)
    _warn_of_unused(log_dir, task)
    store = None if part.endpoint else dist.HashStore()
    context = start_in_this_process(part, _settings(backend, 1, timeouts), registry.disabled(), store)
    return context, part.endpoint is None or part.places[0].node is not None
