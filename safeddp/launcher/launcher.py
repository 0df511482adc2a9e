"""Deciding whether this process is a rank or starts ranks, and doing so."""

import atexit
import dataclasses
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from safeddp.distributed import ranks
from safeddp.distributed.job_errors import failure_of, is_clean
from safeddp.errors import DesyncError, SafeDDPError
from safeddp.launcher.cluster import environments, tasks
from safeddp.launcher.cluster.environments import TORCHRUN, Task
from safeddp.launcher.spawn.supervisor import Supervisor
from safeddp.patching import registry
from safeddp.session import placement, table
from safeddp.session.options import Options
from safeddp.session.platform import Platform
from safeddp.session.session import Session
from safeddp.system import limits
from safeddp.utils.logging import configure_log, log
from safeddp.utils.messages import warn
from safeddp.utils.tree import to_device

Worker = Callable[..., object]
_FLAGS = ("strict", "profile", "label_output", "log_dir")  # that a command also gives to a script's init()


class Launcher:
    def __init__(self, platform: Platform, flags: Mapping[str, Any] | None = None) -> None:
        configure_log()
        self.platform = platform
        self.flags = flags or {}  # of the `safeddp` command, which overrule the script
        self.own_rank = ExitStack()  # the session of a task that runs as a rank, but may yet start its node's ranks
        self.job_sizes: list[int] = []  # the world size of each job that it has run

    def launch(
        self, worker: Worker, args: tuple[object, ...], nprocs: int | None, given: dict[str, Any]
    ) -> list[object]:
        self.own_rank.close()
        try:
            return self._launch(worker, args, nprocs, Options.of(**{**given, **self.flags}))
        except SafeDDPError as error:
            self.platform.note_error(error)
            raise

    def _launch(self, worker: Worker, args: tuple[object, ...], nprocs: int | None, options: Options) -> list[object]:
        task = self._find_task()
        if task is not None and environments.counts_nodes(task, os.environ):
            # A script that spawns its ranks may set RANK=0 and WORLD_SIZE itself. In a pod, they may count the pods.
            may_have_pods = "KUBERNETES_SERVICE_HOST" in os.environ and os.environ.get("PET_NNODES") != "1"
            may_be_own = task.place.rank == 0 and not may_have_pods
            if task.place.world_size > 1 and not (may_be_own and task.place.world_size == nprocs):
                warn(
                    f"WORLD_SIZE is {task.place.world_size}, but with no LOCAL_RANK this node trains alone, unless the "
                    "script's own init_process_group connects the others. Export LOCAL_RANK=0 to have launch do so."
                )
            task = None
        elif task is not None and ranks.world()[1] > 1:  # the script has called init, or made its own group
            return self._run_here(self.init(options), worker, args)

        gpus = self.platform.gpu_count()
        count = 1 if task is not None and task.place.local_size > 1 else placement.rank_count(nprocs, gpus)
        chosen = self._chosen(options, count)
        plan = tasks.agree(task, count, options.timeouts)
        _warn_of_few_cpus(plan, task)
        if task is not None and len(plan.places) == 1 and task.environment.starts_ranks:
            if task.place.world_size > 1:
                if task.place.rank == 0 and nprocs not in (None, 1, gpus, task.place.local_size):
                    warn(f"nprocs={nprocs} is ignored: {task.environment.name} has started one task for each rank.")
                _warn_of_log_dir(options, task)
                return self._run_here(open_session(plan, chosen), worker, args)
            if task.environment is TORCHRUN and ranks.session() is None:
                _warn_of_log_dir(options, task)
                return self._run_here(self.init(options), worker, args)
        return Supervisor(plan, chosen).run(worker, args, on_start=self.job_sizes.append)

    def _run_here(self, context: ranks.Context, worker: Worker, args: tuple[object, ...]) -> list[object]:
        self.job_sizes.append(context.world_size)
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
            raise failure_of(error).error(context.rank) from error.with_traceback(None)  # its text shows that

    def init(self, options: Options) -> ranks.Context:
        if isinstance(running := ranks.session(), Session):
            running.switch_on(options)
            return ranks.context()
        if dist.is_initialized():
            known = ranks.context()
            place = placement.Placement(known.rank, known.world_size, known.local_rank, known.local_rank + 1)
            return open_session(tasks.TaskPlan([place], place.local_size), self.completed(options, dist.get_backend()))
        chosen = self._chosen(options, 1)  # a bad backend is refused before the rendezvous
        return open_session(tasks.agree(self._find_task(), 1, options.timeouts), chosen)

    def init_if_rank(self, task: Task, options: Options) -> tuple[ranks.Context | None, bool]:
        """Like `init`, unless this task has several GPUs to itself. Also tell whether each node has one task."""
        log.debug("found %s", task)
        is_rank = task.environment is TORCHRUN or task.place.local_size > 1
        count = 1 if is_rank else placement.rank_count(None, self.platform.gpu_count())
        plan = tasks.agree(task, count, options.timeouts)
        if len(plan.places) > 1:
            return None, True
        self.job_sizes.append(plan.places[0].world_size)
        _warn_of_log_dir(options, task)
        _warn_of_few_cpus(plan, task)
        return open_session(plan, self._chosen(options, 1)), plan.is_task_per_node

    def _find_task(self) -> Task | None:
        task = environments.task_on(self.platform)
        log.debug("found %s", task or "no cluster, so the job is on this node alone")
        if task is None and (sign := environments.sign_of_other_tasks(os.environ)):
            warn(
                f"{sign}, so this seems to be one of several tasks, but safeddp cannot find the others. It trains "
                "alone, unless the script's own init_process_group connects them. Start the script with torchrun, or "
                "export RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT in each task."
            )
        return task

    def _chosen(self, options: Options, local_size: int) -> Options:
        return self.completed(options, self.platform.backend(options.backend, local_size))

    def completed(self, options: Options, backend: str) -> Options:
        flags = {name: self.flags.get(name) or getattr(options, name) for name in _FLAGS}
        flags["log_dir"] = flags["log_dir"] and Path(flags["log_dir"]).expanduser().absolute()
        if "show_ranks" in self.flags:
            flags["show_ranks"] = frozenset(self.flags["show_ranks"])
        return dataclasses.replace(options, backend=backend, platform=self.platform, **flags)


def open_session(plan: tasks.TaskPlan, options: Options, device: torch.device | None = None) -> ranks.Context:
    """Make this process a rank, until the end of a `with` block on the result, or else of the process."""
    (place,) = plan.places
    options = dataclasses.replace(options, cpu_sharers=plan.cpu_sharers)
    session = Session(place, options, plan.endpoint or (None if dist.is_initialized() else dist.HashStore()))
    given = placement.rank_environment(place)
    if plan.endpoint is not None:
        given.update(MASTER_ADDR=plan.endpoint.hosts[0], MASTER_PORT=str(plan.endpoint.ports[0]))
    # What is set stands, but for the numbers that change where another node's task runs several ranks.
    changed = ("RANK", "WORLD_SIZE") if plan.endpoint else ()
    given = {name: value for name, value in given.items() if name not in os.environ or name in changed}
    session.undo.set_env({**given, **registry.disabling(options.disabled)})
    session.undo.set_env(environments.origin_of_rank(os.environ))
    session.divide_threads()
    session.open(table.apply_all, device)
    atexit.register(session.close_at_exit)
    session.undo.callback(atexit.unregister, session.close_at_exit)
    return session.context


def _warn_of_log_dir(options: Options, task: Task) -> None:
    if options.log_dir is not None and task.place.rank == 0:
        starter = task.environment.name
        use = "gets only profile.json" if options.profile else "is ignored"
        warn(f"log_dir {use}: {starter} has started the ranks, so use its own option for their output.")


def _warn_of_few_cpus(plan: tasks.TaskPlan, task: Task | None) -> None:
    is_scheduled = task.place.rank == 0 and task.environment.starts_ranks if task else "SLURM_JOB_ID" in os.environ
    on_gpu = torch.cuda.device_count() > 0
    if is_scheduled and (
        text := placement.few_cpus(limits.usable_cpus(), os.cpu_count() or 1, plan.cpu_sharers, on_gpu)
    ):
        warn(text)
