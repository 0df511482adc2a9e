"""Reading what torchrun, srun or mpirun tell a process about its job. Nothing here communicates."""

import hashlib
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from safeddp.errors import LaunchError
from safeddp.launcher.placement import RUN_ID_PREFIX, Placement
from safeddp.system.network import LOOPBACK

PORTS = range(20000, 32768)  # below those that Linux hands out by itself
PORTS_TRIED = 8


class ClusterEnvironment(NamedTuple):
    """A program that starts tasks, and the variables in which it numbers them and names their job."""

    name: str
    rank: str
    world_size: str
    local_rank: str
    local_size: str
    job: tuple[str, ...] = ()
    starts_ranks: bool = True  # False where a task always starts its node's ranks, even a single one
    host: str | None = None  # where the tasks meet, if that is fixed


TORCHRUN = ClusterEnvironment("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
MPIRUN = ClusterEnvironment(
    "mpirun",
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"),
)
HYDRA = ClusterEnvironment("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
# The step's task count, since a batch script has SLURM_NTASKS too, and is one process.
SRUN = ClusterEnvironment(
    "srun",
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_LOCALID",
    "SLURM_STEP_TASKS_PER_NODE",
    ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
)
JOB_VARIABLES = {name for each in (TORCHRUN, MPIRUN, HYDRA, SRUN) for name in each[1:5]}
JOB_VARIABLES |= {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"}


@dataclass(frozen=True)
class Endpoint:
    """Where a job's processes look for its store."""

    hosts: tuple[str, ...]
    ports: tuple[int, ...]  # the first task takes the first that is free
    job: str = ""  # tells this job's store from another's on one of those ports
    served: bool = False  # by a process that takes no part in the rendezvous, such as torchrun

    def __str__(self) -> str:
        others = f" or {len(self.ports) - 1} spare ports" if len(self.ports) > 1 else ""
        return " or ".join(f"{host}:{self.ports[0]}" for host in self.hosts) + others


class Task(NamedTuple):
    """One of the processes that the cluster has started. It is a rank, or else starts its node's ranks."""

    environment: ClusterEnvironment
    place: Placement

    def __str__(self) -> str:
        place = self.place
        return (
            f"{self.environment.name}: task {place.rank} of {place.world_size}, one of {place.local_size} on this node"
        )


def _number(env: Mapping[str, str], name: str, default: int = 0) -> int:
    if name not in env:
        return default
    if not env[name].strip().isdecimal():
        raise LaunchError(f"{name} is {env[name]!r}, which is not a whole number. Correct or unset it.")
    return int(env[name])


def _contradiction(env: Mapping[str, str], first: str, second: str) -> LaunchError:
    return LaunchError(f"{first} is {env.get(first)}, but {second} is {env.get(second)}. Correct or unset them.")


def expand_nodes(text: str) -> list[str]:
    """Return the names in a SLURM node list such as `gpu[01-03,7],rack[1-2]n[1-2]`."""

    def numbers(ranges: str) -> list[str]:
        bounds = [(each.split("-")[0], each.split("-")[-1]) for each in ranges.split(",")]
        if any(int(first) > int(last) for first, last in bounds):
            raise ValueError(text)
        return [str(each).zfill(len(first)) for first, last in bounds for each in range(int(first), int(last) + 1)]

    item = r"(?:[\w.-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"
    if not re.fullmatch(rf"{item}(?:,{item})*", text):
        raise ValueError(text)
    names: list[str] = []
    for each in re.findall(item, text):
        parts = [numbers(part) if index % 2 else [part] for index, part in enumerate(re.split(r"[\[\]]", each))]
        names += map("".join, itertools.product(*parts))
    return names


def expand_counts(text: str) -> list[int]:
    """Return each node's count from SLURM's `2(x3),1`."""
    counts = []
    for item in text.split(","):
        found = re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", item)
        if found is None:
            raise ValueError(text)
        counts += [int(found[1])] * int(found[2] or 1)
    return counts


def _nodes(env: Mapping[str, str], name: str) -> list[str]:
    try:
        return expand_nodes(env[name]) if name in env else []
    except ValueError:
        raise LaunchError(f"{name} is {env[name]!r}, which is not a SLURM node list. Correct or unset it.") from None


def _tasks_on_this_node(env: Mapping[str, str]) -> int:
    try:
        counts = expand_counts(env[SRUN.local_size])
    except ValueError:
        text = env[SRUN.local_size]
        raise LaunchError(f"{SRUN.local_size} is {text!r}, which is not like '2(x3),1'. Correct or unset it.") from None
    if sum(counts) != _number(env, SRUN.world_size):
        raise _contradiction(env, SRUN.local_size, SRUN.world_size)
    if len(_nodes(env, "SLURM_STEP_NODELIST")) not in (0, len(counts)):
        raise _contradiction(env, SRUN.local_size, "SLURM_STEP_NODELIST")
    if _number(env, "SLURM_NODEID") >= len(counts):
        raise _contradiction(env, "SLURM_NODEID", SRUN.local_size)
    return counts[_number(env, "SLURM_NODEID")]


def _read_task(environment: ClusterEnvironment, env: Mapping[str, str]) -> Task:
    rank, size, local_rank = (_number(env, name) for name in environment[1:4])
    if environment is SRUN and environment.local_size in env:
        local_size = _tasks_on_this_node(env)
    else:
        local_size = _number(env, environment.local_size, local_rank + 1)
    if rank >= size:
        raise _contradiction(env, environment.rank, environment.world_size)
    if local_rank >= local_size:
        raise _contradiction(env, environment.local_rank, environment.local_size)
    if local_size > size:
        name = environment.local_size if environment.local_size in env else environment.local_rank
        raise _contradiction(env, name, environment.world_size)
    return Task(environment, Placement(rank, size, local_rank, local_size))


def _is_alone_in_slurm(task_pid: str) -> bool:
    """Tell whether this runs in a batch script, or was typed at the prompt of `srun --pty`.

    The variables cannot tell, since a job or step inherits those of the shell that it was started from.
    """
    try:
        task = psutil.Process(int(task_pid))
        if re.search(r"\.(batch|interactive)\]", " ".join(psutil.Process(task.ppid()).cmdline())):  # slurmstepd's title
            return True
        return os.readlink(f"/proc/{task.pid}/fd/0").startswith("/dev/pts/") and os.getpgid(task.pid) != os.getpgrp()
    except (ValueError, OSError, psutil.Error):
        return False


def _started_by(environment: ClusterEnvironment, env: Mapping[str, str]) -> bool:
    if environment is SRUN and env.get(SRUN.rank) == "0" and _is_alone_in_slurm(env.get("SLURM_TASK_PID", "")):
        return False
    if environment is HYDRA and environment.local_rank not in env:
        return False  # srun sets PMI_RANK too
    return environment.rank in env and environment.world_size in env


def find_task(env: Mapping[str, str], others: Sequence[ClusterEnvironment] = ()) -> Task | None:
    """Return this process's place among the tasks of whichever program started it last."""
    if env.get("TORCHELASTIC_RUN_ID", "").startswith(RUN_ID_PREFIX):
        return None  # a program that one of our ranks started, which only inherited the numbers
    outer = next((each for each in (*others, MPIRUN, HYDRA, SRUN) if _started_by(each, env)), None)
    if not _started_by(TORCHRUN, env):
        return outer and _read_task(outer, env)
    if outer is None or "TORCHELASTIC_RUN_ID" in env:
        return _read_task(TORCHRUN, env)
    if _number(env, outer.world_size) != _number(env, TORCHRUN.world_size):  # WORLD_SIZE may count future ranks
        return _read_task(TORCHRUN if TORCHRUN.local_rank in env else outer, env)
    # A job script has copied the scheduler's numbers, perhaps before they were this task's.
    for copy, original in ((TORCHRUN.rank, outer.rank), (TORCHRUN.local_rank, outer.local_rank)):
        if copy in env and original in env and _number(env, copy) != _number(env, original):
            raise _contradiction(env, copy, original)
    return _read_task(outer, env)


def counts_nodes(task: Task, env: Mapping[str, str]) -> bool:
    """Tell whether RANK and WORLD_SIZE are only there for a script that spawns its own ranks, as on some clusters."""
    return task.environment is TORCHRUN and TORCHRUN.local_rank not in env


def _port(env: Mapping[str, str]) -> tuple[int, ...]:
    if not env.get("MASTER_PORT"):
        return ()
    if not 0 < _number(env, "MASTER_PORT") < 65536:
        raise LaunchError(f"MASTER_PORT is {env['MASTER_PORT']}, but a port is from 1 to 65535. Correct or unset it.")
    return (_number(env, "MASTER_PORT"),)


def _hosts(task: Task, env: Mapping[str, str]) -> list[str]:
    all_here = task.place.local_size == task.place.world_size and task.environment.local_size in env
    if task.environment.host or all_here:
        return [task.environment.host or LOOPBACK]
    if env.get("MASTER_ADDR"):
        return [env["MASTER_ADDR"].strip()]
    if task.environment is SRUN:
        return _nodes(env, "SLURM_STEP_NODELIST")[:1]
    mpiruns_own = re.search(r"tcp://([\d.,]+):", env.get("OMPI_MCA_orte_hnp_uri", ""))
    return _nodes(env, "SLURM_JOB_NODELIST")[:1] or (mpiruns_own[1].split(",") if mpiruns_own else [])


def endpoint_of(task: Task, env: Mapping[str, str]) -> Endpoint:
    """Decide where the tasks meet. Each computes the same answer from its own variables."""
    if task.environment is TORCHRUN and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return endpoint_from_env(env)
    hosts, ports, job = _hosts(task, env), _port(env), ""
    if any(name in env for name in task.environment.job):
        digest = hashlib.sha256(repr([env.get(name) for name in task.environment.job]).encode()).digest()
        job = digest[:8].hex()
        # Not MASTER_PORT, which jobs share, and which mpirun passes only to its own node.
        ports = tuple(
            PORTS[int.from_bytes(digest[8 + 3 * i : 11 + 3 * i], "big") % len(PORTS)] for i in range(PORTS_TRIED)
        )
    missing = [name for name, found in (("MASTER_ADDR", hosts), ("MASTER_PORT", ports)) if not found]
    if missing:
        raise LaunchError(
            f"This is task {task.place.rank} of {task.place.world_size} under {task.environment.name}, but it cannot "
            f"find the others without {' and '.join(missing)}. Export the first node's name and a free port as "
            "MASTER_ADDR and MASTER_PORT, to every task (Open MPI: -x MASTER_ADDR)."
        )
    return Endpoint(tuple(hosts), ports, job)


def endpoint_from_env(env: Mapping[str, str]) -> Endpoint:
    """Return the endpoint that `env://` stands for."""
    if not env.get("MASTER_ADDR") or not _port(env):
        raise LaunchError("The ranks cannot find each other without MASTER_ADDR and MASTER_PORT. Export both.")
    served = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Endpoint((env["MASTER_ADDR"].strip(),), _port(env), served=served)
