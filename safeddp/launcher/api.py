"""`launch` and `init`."""

import os
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

from safeddp.distributed.ranks import Context
from safeddp.errors import LaunchError
from safeddp.launcher.launcher import Launcher
from safeddp.launcher.spawn import payload, rank_main
from safeddp.session.options import Options
from safeddp.session.platform import Platform
from safeddp.utils import timing

_SPAWN_DEFAULTS = {"join": True, "daemon": False, "start_method": "spawn"}
given_launcher: Launcher | None = None  # by the `safeddp` command, with its flags and its machine


def default_launcher() -> Launcher:
    return given_launcher or Launcher(Platform())


def launch(
    main_worker: Callable[..., object] | None = None,
    args: Sequence[object] = (),
    nprocs: int | None = None,
    *,
    backend: str | None = None,
    timeout: float | timedelta = timing.TIMEOUT,
    log_dir: str | os.PathLike[str] | None = None,
    disable: Iterable[str] = (),
    warn_after: float | timedelta = timing.WARN_AFTER,
    join_timeout: float | timedelta = timing.JOIN_TIMEOUT,
    lost_after: float | timedelta = timing.LOST_AFTER,
    strict: bool = False,
    profile: bool = False,
    label_output: bool = False,
    show_ranks: int | Iterable[int] | None = None,
    **spawn_options: object,
) -> list[Any]:
    """Run `main_worker(local_rank, *args)` once per rank, with the device bound, the group up and every protection on.

    Where torchrun, srun or mpirun has started one task per rank, the worker runs in this process. With one task per
    node, this process starts that node's ranks.

    Args:
        main_worker: The function that each rank calls, with its local rank first.
        args: Its other arguments, which are pickled.
        nprocs: Ranks on this node. By default one per visible GPU, or one CPU rank without any.
        backend: "nccl" or "gloo". By default NCCL with GPUs. Gloo lets ranks share a GPU.
        timeout: Seconds that a collective may wait.
        log_dir: A folder for one log per rank. The output is still shown.
        disable: Names of protections to switch off.
        warn_after: Seconds that a rank may keep others waiting, or all may stand still, before a notice says so.
        join_timeout: Seconds that the job waits for all of its nodes to arrive, at most `timeout`.
        lost_after: Seconds for which a node may be unreachable before the job ends.
        strict: End the job at the first finding of a check, such as weights that differ between ranks.
        profile: Print where each rank's time went when the job ends. With `log_dir`, also write profile.json.
        label_output: Begin each printed line with its rank.
        show_ranks: Only these ranks' prints, progress bars and log records are shown. Warnings and errors always are.
        spawn_options: `mp.spawn`'s `fn`, and its other keywords at their default values.

    Returns:
        This node's results in rank order, with tensors on the CPU.

    Raises:
        LaunchError: The job cannot start as asked.
        WorkerError: A rank failed. All of the job's processes are gone by then.
        DesyncError: The ranks disagreed about a collective, or one was later than `timeout`.
        SafeDDPError: Under `strict`, a check made a finding.

    Example:
        if __name__ == "__main__":
            results = safeddp.launch(main_worker, args=(config,))
    """
    rank_main.refuse_launch_inside_rank()
    worker: Any = spawn_options.pop("fn", None) if main_worker is None else main_worker
    for name, value in spawn_options.items():
        if name not in _SPAWN_DEFAULTS:
            raise TypeError(f"launch() got an unexpected keyword argument {name!r}")
        if value != _SPAWN_DEFAULTS[name]:
            raise LaunchError(f"launch() supports only {name}={_SPAWN_DEFAULTS[name]!r}, not {value!r}. Leave it out.")
    payload.check_worker(worker, args)
    seconds = {"timeout": timeout, "warn_after": warn_after, "join_timeout": join_timeout, "lost_after": lost_after}
    flags = {"strict": strict, "profile": profile, "label_output": label_output, "show_ranks": show_ranks}
    given = {"backend": backend, "disable": disable, "log_dir": log_dir, **flags, **seconds}
    return default_launcher().launch(worker, tuple(args), nprocs, given)


def init(
    *,
    backend: str | None = None,
    timeout: float | timedelta = timing.TIMEOUT,
    disable: Iterable[str] = (),
    warn_after: float | timedelta = timing.WARN_AFTER,
    join_timeout: float | timedelta = timing.JOIN_TIMEOUT,
    lost_after: float | timedelta = timing.LOST_AFTER,
    strict: bool = False,
    profile: bool = False,
    label_output: bool = False,
    show_ranks: int | Iterable[int] | None = None,
) -> Context:
    """Do `launch`'s set-up in this process, for a script with no worker function that torchrun, srun or mpirun starts.

    It is safe to call twice: a later call returns the context, and can only add `strict`, `profile`, `label_output` or
    `show_ranks`. As a context manager, the first call undoes the set-up on exit.

    Args:
        backend: "nccl" or "gloo". By default NCCL with GPUs.
        timeout: Seconds that a collective may wait.
        disable: Names of protections to switch off.
        warn_after: Seconds that a rank may keep others waiting, or all may stand still, before a notice says so.
        join_timeout: Seconds that the job waits for all of its ranks to arrive, at most `timeout`.
        lost_after: Seconds for which a node may be unreachable before the job ends.
        strict: End the job at the first finding of a check, such as weights that differ between ranks.
        profile: Print where each rank's time went when the job ends.
        label_output: Begin each printed line with its rank.
        show_ranks: Only these ranks' prints, progress bars and log records are shown. Warnings and errors always are.

    Example:
        with safeddp.init() as context:
            train(context.device)
    """
    seconds = {"timeout": timeout, "warn_after": warn_after, "join_timeout": join_timeout, "lost_after": lost_after}
    return default_launcher().init(
        Options.of(backend, disable, None, strict, profile, label_output, show_ranks, **seconds)
    )
