"""`launch` and `init`."""

import os
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from safeddp import patches, ranks
from safeddp.errors import LaunchError
from safeddp.launcher import clusters, placement, rank, work
from safeddp.launcher.output import make_log_folder
from safeddp.launcher.session import start_in_this_process
from safeddp.launcher.supervisor import Job
from safeddp.messages import warn
from safeddp.nests import to_device

_SPAWN_DEFAULTS = {"join": True, "daemon": False, "start_method": "spawn"}


def launch(
    main_worker: Callable[..., Any] | None = None,
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    *,
    backend: str | None = None,
    timeout: float | timedelta = 3600,
    log_dir: str | os.PathLike[str] | None = None,
    disable: Iterable[str] = (),
    warn_after: float | timedelta = 120,
    **spawn_options: Any,
) -> list[Any]:
    """Run `main_worker(local_rank, *args)` once per rank, with the device bound, the group up and every protection on.

    Args:
        nprocs: Ranks on this node. By default one per visible GPU, or one CPU rank without any.
        backend: "nccl" or "gloo". By default NCCL with GPUs. Gloo lets ranks share a GPU.
        timeout: Seconds that a collective may wait.
        log_dir: A folder for one log per rank. The output is still shown.
        disable: Names of protections to switch off.
        warn_after: Seconds that a rank may keep others waiting before a notice says so.
        spawn_options: `mp.spawn`'s `fn`, and its other keywords at their default values.

    Returns:
        This node's results in rank order, with tensors on the CPU.

    Raises:
        LaunchError: The job cannot start as asked.
        WorkerError: A rank failed. All of the job's processes are gone by then.
        DesyncError: The ranks disagreed about a collective, or one was later than `timeout`.
    """
    rank.refuse_launch_inside_rank()
    worker = spawn_options.pop("fn", None) if main_worker is None else main_worker
    for name, value in spawn_options.items():
        if name not in _SPAWN_DEFAULTS:
            raise TypeError(f"launch() got an unexpected keyword argument {name!r}")
        if value != _SPAWN_DEFAULTS[name]:
            raise LaunchError(f"launch() supports only {name}={_SPAWN_DEFAULTS[name]!r}, not {value!r}. Leave it out.")
    work.check_worker(worker, args)
    switched_off, limit = patches.disabled(disable), placement.as_timeout(timeout)
    patience = placement.as_timeout(warn_after, "warn_after")
    if clusters.under_torchrun(os.environ) and (ranks.assigned() is None or ranks.world()[1] > 1):
        with init(backend=backend, timeout=limit, disable=switched_off, warn_after=patience) as context:
            return [to_device(worker(context.local_rank, *args), torch.device("cpu"))]

    gpus = torch.cuda.device_count()  # asks NVML, so this process opens no CUDA context
    count = placement.rank_count(nprocs, gpus)
    settings = placement.Settings(placement.choose_backend(backend, gpus, count), limit, patience)
    work.check_main_guard()
    _warn_if_one_of_many_tasks()
    packed = work.pack(worker, tuple(args))
    with Job(make_log_folder(log_dir)) as job:
        job.start(packed, count, settings, {**os.environ, **patches.disabling(switched_off)})
        del packed
        return job.wait()


def _warn_if_one_of_many_tasks() -> None:
    starter = clusters.find_starter(os.environ)
    if starter in (clusters.SRUN, clusters.MPIRUN) and os.environ[starter.world_size] != "1":
        warn(
            f"{starter.name} started {os.environ[starter.world_size]} tasks, and launch() starts a separate job in "
            "each unless the script's own init_process_group joins them. For one rank per task, call safeddp.init()."
        )


def init(
    *,
    backend: str | None = None,
    timeout: float | timedelta = 3600,
    disable: Iterable[str] = (),
    warn_after: float | timedelta = 120,
) -> ranks.Context:
    """Do `launch`'s set-up in this process, for a script that torchrun or srun starts and that has no worker function.

    It is safe to call twice: a later call only returns the context. As a context manager, the first call undoes the
    set-up on exit.
    """
    switched_off, limit = patches.disabled(disable), placement.as_timeout(timeout)
    if ranks.assigned() is not None:
        return ranks.context()
    place, store = _own_place()
    if dist.is_initialized():
        backend = dist.get_backend()
    else:
        backend = placement.choose_backend(backend, torch.cuda.device_count(), place.local_size)
    settings = placement.Settings(backend, limit, placement.as_timeout(warn_after, "warn_after"))
    return start_in_this_process(place, settings, store, switched_off)


def _own_place() -> tuple[placement.Placement, dist.Store | None]:
    """Return this process's numbers, and a store if it has nobody to meet."""
    if dist.is_initialized():
        known = ranks.context()
        return placement.Placement(known.rank, known.world_size, known.local_rank, known.local_rank + 1), None
    starter = clusters.find_starter(os.environ)
    place = placement.Placement() if starter is None else clusters.read_placement(starter, os.environ)
    if starter is None or place.world_size == 1:
        return place, dist.HashStore()
    clusters.require_address(starter, os.environ)
    return place, None
