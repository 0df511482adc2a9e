"""Deciding whether this process is a rank or starts ranks, and doing so."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from safeddp import ranks
from safeddp.errors import DesyncError, SafeDDPError
from safeddp.launcher import placement
from safeddp.launcher.cluster import environments, tasks
from safeddp.launcher.cluster.environments import TORCHRUN, Task
from safeddp.launcher.options import Options, Settings
from safeddp.launcher.platform import Platform
from safeddp.launcher.session.session import Session
from safeddp.launcher.spawn.supervisor import Supervisor
from safeddp.monitor.job_errors import failure_of, is_clean
from safeddp.system import limits
from safeddp.utils.logging import configure_log, log
from safeddp.utils.messages import warn
from safeddp.utils.tree import to_device

Worker = Callable[..., object]


class Launcher:
    def __init__(self, platform: Platform) -> None:
        configure_log()
        self.platform = platform
        self.flags: Mapping[str, Any] = {}  # of the `safeddp` command, which overrule the script
        self.job_sizes: list[int] = []  # the world size of each job that it has run

    def launch(
        self, worker: Worker, args: tuple[object, ...], nprocs: int | None, given: dict[str, Any]
    ) -> list[object]:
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
                    "script's own init_process_group joins the others. Export LOCAL_RANK=0 to have launch join them."
                )
            task = None
        elif task is not None and ranks.world()[1] > 1:  # the script has called init, or made its own group
            return self._run_here(self.init(options), worker, args)

        gpus = self.platform.gpu_count()
        count = 1 if task is not None and task.place.local_size > 1 else placement.rank_count(nprocs, gpus)
        settings = self._settings(options, count)
        if task is not None and task.place.world_size > 1:
            plan = tasks.join(task, count, options.timeouts)
            if len(plan.places) == 1 and task.environment.starts_ranks:
                if task.place.rank == 0 and nprocs not in (None, 1, gpus, task.place.local_size):
                    warn(f"nprocs={nprocs} is ignored: {task.environment.name} has started one task for each rank.")
                _warn_of_log_dir(options, task)
                _warn_of_few_cpus(plan, task)
                return self._run_here(Session.in_this_process(plan, settings, options.disabled), worker, args)
        elif count == 1 and task and task.environment is TORCHRUN and ranks.session() is None:
            _warn_of_log_dir(options, task)
            return self._run_here(self.init(options), worker, args)
        else:
            plan = tasks.alone(count)
        _warn_of_few_cpus(plan, task)
        return Supervisor(plan, settings, options).run(worker, args, on_start=self.job_sizes.append)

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
            settings = self.settings(dist.get_backend(), options)
            return Session.in_this_process(tasks.TaskPlan([place], place.local_size), settings, options.disabled)
        settings, task = self._settings(options, 1), self._find_task()
        plan = tasks.join(task, 1, options.timeouts) if task and task.place.world_size > 1 else tasks.alone(1)
        return Session.in_this_process(plan, settings, options.disabled)

    def init_if_rank(self, task: Task, options: Options) -> tuple[ranks.Context | None, bool]:
        """Like `init`, unless this task has several GPUs to itself. Also tell whether each node has one task."""
        log.debug("found %s", task)
        is_rank = task.environment is TORCHRUN or task.place.local_size > 1
        count = 1 if is_rank else placement.rank_count(None, self.platform.gpu_count())
        plan = tasks.join(task, count, options.timeouts) if task.place.world_size > 1 else tasks.alone(count)
        if len(plan.places) > 1:
            return None, True
        self.job_sizes.append(plan.places[0].world_size)
        _warn_of_log_dir(options, task)
        _warn_of_few_cpus(plan, task)
        context = Session.in_this_process(plan, self._settings(options, 1), options.disabled)
        return context, plan.is_task_per_node

    def _find_task(self) -> Task | None:
        task = self.platform.find_task()
        log.debug("found %s", task or "no cluster, so the job is on this node alone")
        if task is None and (sign := environments.unjoined_tasks(os.environ)):
            warn(
                f"{sign}, so this seems to be one of several tasks, but safeddp cannot find the others. It trains "
                "alone, unless the script's own init_process_group joins them. Start the script with torchrun, or "
                "export RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT in each task."
            )
        return task

    def _settings(self, options: Options, local_size: int) -> Settings:
        return self.settings(self.platform.backend(options.backend, local_size), options)

    def settings(self, backend: str, options: Options) -> Settings:
        strict, profile, label_output, log_dir = (
            self.flags.get(name) or getattr(options, name) for name in ("strict", "profile", "label_output", "log_dir")
        )
        folder = None if log_dir is None else Path(log_dir).expanduser().absolute()
        return Settings(backend, options.timeouts, self.platform, strict, profile, label_output, folder)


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
