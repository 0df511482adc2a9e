"""`safeddp run`."""

import contextlib
import importlib
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import safeddp
from safeddp.cli.scripts import Script, supply_flags
from safeddp.errors import LaunchError, SafeDDPError
from safeddp.launcher.cluster import environments
from safeddp.patching import registry
from safeddp.patching.import_hooks import after_import
from safeddp.session.options import Options
from safeddp.session.platform import Platform

if TYPE_CHECKING:
    from safeddp.launcher.launcher import Launcher

LOCAL_RANK_FLAGS = ("--local_rank", "--local-rank")
NO_RANKS = (
    "The script started no ranks through mp.spawn or safeddp.launch. If it is written for torchrun, pass --nprocs; "
    "if it has a flag such as --distributed, pass that."
)
SPAWN_IS_OFF = "mp_spawn is switched off, so any ranks that the script spawned ran with no protection."


def why_no_ranks() -> str:
    return SPAWN_IS_OFF if "mp_spawn" in registry.disabled() else NO_RANKS


def _as_rank(local_rank: int, script: Script) -> None:
    if flag := script.flag_read_by_hand(LOCAL_RANK_FLAGS):
        script = script._replace(arguments=[f"{flag}={local_rank}", *script.arguments])
    supply_flags({LOCAL_RANK_FLAGS: local_rank})
    take_over_spawn()
    script.execute()


def take_over_spawn() -> None:
    from safeddp.cli.spawn import replace_spawn
    from safeddp.patching import protections

    protections.apply("mp_spawn", replace_spawn)


class Command:
    """One run of a script. It leaves importing torch to the script, which may first set variables that torch reads."""

    def __init__(self, script: Script, nprocs: int | str | None, flags: Mapping[str, Any], platform: Platform):
        self._script, self._nprocs, self._flags, self._platform = script, nprocs, flags, platform
        self._launcher: Launcher | None = None

    @property
    def job_sizes(self) -> list[int]:
        return self._launcher.job_sizes if self._launcher else []

    def _install_launcher(self) -> "Launcher":
        importlib.import_module("torch")  # first, since a rehearsal acts on that import with modules of ours
        from safeddp.launcher import api, launcher

        self._launcher = api.given_launcher = self._launcher or launcher.Launcher(self._platform, self._flags)
        return self._launcher

    def run(self) -> None:
        if self._nprocs is not None:
            self._install_launcher()
            safeddp.launch(_as_rank, (self._script,), None if self._nprocs == "auto" else int(self._nprocs))
            return
        task = environments.task_on(self._platform)
        if task is None or not task.environment.starts_ranks or environments.counts_nodes(task, os.environ):
            self._run_once()
        else:
            self._run_as_task(task)

    def _run_once(self) -> None:
        def protect(torch: object) -> None:
            self._install_launcher()
            take_over_spawn()
            safeddp.setup_sharing()

        with after_import("torch", protect):
            self._script.execute()

    def _run_as_task(self, task: environments.Task) -> None:
        launcher = self._install_launcher()
        context, has_node = launcher.init_if_rank(task, Options.of(**self._flags))
        if context is None:
            self._run_once()
            return
        with launcher.own_rank if has_node else contextlib.ExitStack() as own_rank:
            own_rank.enter_context(context)
            _as_rank(context.local_rank, self._script)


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


def main(script: Script, nprocs: int | str | None, flags: Mapping[str, object]) -> int:
    command = Command(script, nprocs, flags, Platform())
    try:
        command.run()
    except Exception as error:
        status = show(error)
        if isinstance(error, SafeDDPError):
            return status
    else:
        status = 0
    if not command.job_sizes:
        print(f"safeddp: {why_no_ranks()}", file=sys.stderr)
    return status
