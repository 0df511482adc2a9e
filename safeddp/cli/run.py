"""`safeddp run`."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from concurrent import futures
from functools import partial
from typing import Any

import safeddp
from safeddp.cli.scripts import Script, supply_flags
from safeddp.errors import LaunchError, SafeDDPError
from safeddp.launcher import hooks
from safeddp.launcher.cluster import environments
from safeddp.patching import registry
from safeddp.patching.import_hooks import after_import

LOCAL_RANK_FLAGS = ("--local_rank", "--local-rank")
NO_RANKS = (
    "The script started no ranks through mp.spawn or safeddp.launch. If it is written for torchrun, pass --nprocs; "
    "if it has a flag such as --distributed, pass that."
)
SPAWN_IS_OFF = "mp_spawn is switched off, so any ranks that the script spawned ran with no protection."


def why_no_ranks() -> str:
    return SPAWN_IS_OFF if "mp_spawn" in registry.disabled() else NO_RANKS


def switch_off(names: list[str]) -> None:
    os.environ.update(registry.disabling(registry.disabled(names)))


def _as_rank(local_rank: int, script: Script) -> None:
    if flag := script.flag_read_by_hand(LOCAL_RANK_FLAGS):
        script = script._replace(arguments=[f"{flag}={local_rank}", *script.arguments])
    supply_flags({LOCAL_RANK_FLAGS: local_rank})
    take_over_spawn()
    script.execute()


class _Running:
    """What `mp.spawn(join=False)` returns, as far as scripts use it."""

    def __init__(self, job: Callable[[], Any]) -> None:
        self._future = futures.ThreadPoolExecutor(1).submit(job)

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        done = bool(futures.wait([self._future], timeout).done)
        if done:
            self._future.result()
        return done


def take_over_spawn() -> None:
    import torch

    from safeddp.patching import patches

    def start_processes(
        original: Callable[..., Any],
        /,
        fn: Callable[..., Any],
        args: Iterable[Any] = (),
        nprocs: int = 1,
        join: bool = True,
        *_: Any,
        **__: Any,
    ) -> _Running | None:
        if hooks.inside_rank:
            raise LaunchError("This script spawns its own ranks. Leave --nprocs out.")
        if nprocs == 0:
            raise LaunchError(
                "The script spawns 0 ranks, so nothing would run. It probably counts the GPUs, and none is visible. To "
                "try it without any, use: safeddp rehearse --gpus 2"
            )
        job = partial(safeddp.launch, fn, tuple(args), nprocs)
        if not join:
            return _Running(job)
        job()
        return None

    patches.apply("mp_spawn", lambda: patches.wrapped(torch.multiprocessing, "start_processes", start_processes))


def _once(script: Script) -> None:
    def protect(torch: Any) -> None:
        take_over_spawn()
        safeddp.setup_sharing()

    # Not before the script imports torch, which reads variables that the script may set first.
    with after_import("torch", protect):
        script.execute()


def _as_task(script: Script, task: environments.Task) -> None:
    from safeddp.launcher.api import init_if_rank

    context, has_node = init_if_rank(task, **hooks.options)
    if context is None:
        _once(script)
        return
    with contextlib.ExitStack() as own_rank:
        own_rank.enter_context(context)
        hooks.before_launch = own_rank.close if has_node else None
        _as_rank(context.local_rank, script)


def start(script: Script, nprocs: int | str | None, options: dict[str, Any]) -> None:
    hooks.options = options
    if nprocs is not None:
        safeddp.launch(_as_rank, (script,), None if nprocs == "auto" else int(nprocs))
        return
    task = environments.find_task(os.environ)
    if task is None or task.environment is environments.REHEARSAL or environments.counts_nodes(task, os.environ):
        _once(script)
    else:
        _as_task(script, task)


def show(error: Exception) -> int:
    """Print an error as Python would, less safeddp's own frames, and return the exit status."""
    frames = error.__traceback__
    while frames is not None and str(frames.tb_frame.f_globals.get("__name__")).startswith(("safeddp.", "runpy")):
        frames = frames.tb_next
    if isinstance(error, SafeDDPError) and (frames is None or not isinstance(error, LaunchError)):
        print(f"safeddp.errors.{type(error).__name__}: {error}", file=sys.stderr)
    else:
        sys.excepthook(type(error), error.with_traceback(frames), frames)
    sys.last_value = error  # as Python sets it, for what runs at exit
    return int(getattr(error, "_status", 1)) if isinstance(error, SafeDDPError) else 1


def main(script: Script, nprocs: int | str | None, options: dict[str, Any]) -> int:
    try:
        start(script, nprocs, options)
    except Exception as error:
        status = show(error)
        if isinstance(error, SafeDDPError):
            return status
    else:
        status = 0
    if not hooks.job_sizes:
        print(f"safeddp: {why_no_ranks()}", file=sys.stderr)
    return status
