"""Reading what torchrun, a scheduler or MPI tells a process about its job. Nothing here communicates."""

import contextlib
import json
import multiprocessing
import os
import stat
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from safeddp.errors import LaunchError
from safeddp.launcher.cluster import slurm
from safeddp.session.endpoints import number
from safeddp.session.placement import RUN_ID_PREFIX, Placement, rank_environment
from safeddp.session.platform import Platform


class ClusterEnvironment(NamedTuple):
    """A program that starts tasks, and the variables in which it numbers them and names their job."""

    name: str
    rank: str
    world_size: str
    local_rank: str
    local_size: str
    job: tuple[str, ...] = ()
    starts_ranks: bool = True  # False where a task always starts its node's ranks, even a single one
    is_on_one_machine: bool = False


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
# HPE's mpiexec. SLURM sets the same variables on those machines, so srun's come first.
PALS = ClusterEnvironment("PALS", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE", ("PALS_APID",))
# Each pod is a task. RANK counts pods there too, while WORLD_SIZE may count processes.
KUBEFLOW = ClusterEnvironment("Kubeflow", "PET_NODE_RANK", "PET_NNODES", "", "")
_SCHEDULERS = (MPIRUN, HYDRA, SRUN, PALS, KUBEFLOW)  # the innermost first
_OTHER_SIZES = (
    "PMI_SIZE",
    "PET_NNODES",
    "PALS_LOCAL_SIZE",
    "JSM_NAMESPACE_SIZE",
    "FLUX_JOB_SIZE",
    "MV2_COMM_WORLD_SIZE",
)

_ORIGIN = "SAFEDDP_ORIGIN"
_ADDRESS = ("MASTER_ADDR", "MASTER_PORT")
_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_OF_A_RANK = {*rank_environment(Placement()), "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE", _ORIGIN}
JOB_VARIABLES = {
    *_OF_A_RANK,
    *_ADDRESS,
    *_OTHER_SIZES,
    "PALS_RANKID",
    *(name for each in _SCHEDULERS for name in each[1:5]),
}


class Task(NamedTuple):
    """One of the processes that the cluster has started. It is a rank, or else starts its node's ranks."""

    environment: ClusterEnvironment
    place: Placement

    def __str__(self) -> str:
        place = self.place
        return (
            f"{self.environment.name}: task {place.rank} of {place.world_size}, one of {place.local_size} on this node"
        )


def _contradiction(env: Mapping[str, str], first: str, second: str) -> LaunchError:
    return LaunchError(f"{first} is {env.get(first)}, but {second} is {env.get(second)}. Correct or unset them.")


def _tasks_on_this_node(env: Mapping[str, str]) -> int:
    try:
        counts = slurm.expand_counts(env[SRUN.local_size])
    except ValueError:
        text = env[SRUN.local_size]
        raise LaunchError(f"{SRUN.local_size} is {text!r}, which is not like '2(x3),1'. Correct or unset it.") from None
    if sum(counts) != number(env, SRUN.world_size):
        raise _contradiction(env, SRUN.local_size, SRUN.world_size)
    nodes, name = slurm.nodes_in(env, "SLURM_STEP_NODELIST"), env.get("SLURMD_NODENAME", "")
    if len(nodes) not in (0, len(counts)):
        raise _contradiction(env, SRUN.local_size, "SLURM_STEP_NODELIST")
    if number(env, "SLURM_NODEID") >= len(counts):
        raise _contradiction(env, "SLURM_NODEID", SRUN.local_size)
    # In a heterogeneous step the counts are in the list's order, and SLURM_NODEID is in the components'.
    return counts[nodes.index(name) if name in nodes else number(env, "SLURM_NODEID")]


def _read_task(environment: ClusterEnvironment, env: Mapping[str, str]) -> Task:
    rank, size, local_rank = (number(env, name) for name in environment[1:4])
    if environment is SRUN and environment.local_size in env:
        local_size = _tasks_on_this_node(env)
    else:
        local_size = number(env, environment.local_size, local_rank + 1)
    if rank >= size:
        raise _contradiction(env, environment.rank, environment.world_size)
    if local_rank >= local_size:
        raise _contradiction(env, environment.local_rank, environment.local_size)
    if local_size > size:
        name = environment.local_size if environment.local_size in env else environment.local_rank
        raise _contradiction(env, name, environment.world_size)
    return Task(environment, Placement(rank, size, local_rank, local_size))


def _started_by(environment: ClusterEnvironment, env: Mapping[str, str]) -> bool:
    if environment is SRUN and env.get(SRUN.rank) == "0" and slurm.is_alone(env.get("SLURM_TASK_PID", "")):
        return False
    if environment in (HYDRA, PALS) and environment.local_rank not in env:
        return False  # others set PMI_RANK too
    if environment is PALS and SRUN.world_size in env:
        return False  # the prompt of srun
    if environment is KUBEFLOW:
        pods, pod = env.get(KUBEFLOW.world_size, ""), env.get(KUBEFLOW.rank)
        is_scripts_rank = env.get("RANK", pod) != pod or multiprocessing.parent_process() is not None
        if pods == "1" or ":" in pods or is_scripts_rank:  # only torchrun can run an elastic job's "2:4"
            return False
    return environment.rank in env and environment.world_size in env


def origin_of_rank(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variable by which the programs that a rank starts can tell what they have only inherited from it."""
    record: dict[str, object] = {name: env.get(name) for name in (*_ADDRESS, *_INTERFACES)}
    record["torchrun"] = [env.get("TORCHELASTIC_RUN_ID"), env.get("TORCHELASTIC_ERROR_FILE")]  # the id may be "none"
    record["others"] = [env.get(name) for name in (*_OTHER_SIZES, "PALS_APID", "FLUX_JOB_ID", "LSB_JOBID")]
    for each in _SCHEDULERS:
        record[each.name] = zlib.crc32(
            repr([env.get(name) for name in (each.rank, each.world_size, *each.job)]).encode()
        )
    return {_ORIGIN: json.dumps(record)}


def _unchanged(env: Mapping[str, str]) -> set[str] | None:
    """Return the parts of the origin that are as they were in the rank, or None if no rank has started this."""
    if _ORIGIN not in env:
        return None
    then, now = json.loads(env[_ORIGIN]), json.loads(origin_of_rank(env)[_ORIGIN])
    return {name for name in now if then.get(name) == now[name]}


def _has_pmi_socket(env: Mapping[str, str]) -> bool:
    """MPICH names no job, so its variables may look inherited when they are new. Its socket is never inherited."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        return stat.S_ISSOCK(os.fstat(int(env["PMI_FD"])).st_mode)
    return False


def without_inherited(env: Mapping[str, str]) -> Mapping[str, str]:
    """Leave out an earlier job's variables, where one of its ranks has started this job, as with sbatch or srun."""
    if (same := _unchanged(env)) is None:
        return env
    new = [each for each in _SCHEDULERS if each.name not in same and each.rank in env]
    if not new:  # it is the rank's helper
        return env
    stale = {name for name in _INTERFACES if name not in same and env.get(name) == "lo"}  # ours, for a job on one node
    if "torchrun" in same:  # or else a new torchrun has set its own
        new += [HYDRA] * (HYDRA.local_rank in env and _has_pmi_socket(env))
        needs_address = any(not each.job and each.local_rank in env for each in new)
        stale |= _OF_A_RANK | (set() if needs_address else same.intersection(_ADDRESS))
        stale |= {name for each in _SCHEDULERS if each not in new for name in (*each[1:5], *each.job)}
        stale -= {name for each in new for name in (*each[1:5], *each.job)}
    return {name: value for name, value in env.items() if name not in stale}


def find_task(env: Mapping[str, str], others: Sequence[ClusterEnvironment] = ()) -> Task | None:
    """Return this process's place among the tasks of whichever program started it last."""
    env = without_inherited(env)
    if env.get("TORCHELASTIC_RUN_ID", "").startswith(RUN_ID_PREFIX):
        return None  # a program that one of our ranks started, which only inherited the numbers
    outer = next((each for each in (*others, *_SCHEDULERS) if _started_by(each, env)), None)
    if not _started_by(TORCHRUN, env):
        return outer and _read_task(outer, env)
    if outer is None or "TORCHELASTIC_RUN_ID" in env:
        return _read_task(TORCHRUN, env)
    if number(env, outer.world_size) != number(env, TORCHRUN.world_size):  # WORLD_SIZE may count future ranks
        return _read_task(TORCHRUN if TORCHRUN.local_rank in env else outer, env)
    # A job script has copied the scheduler's numbers, perhaps before they were this task's.
    for copy, original in ((TORCHRUN.rank, outer.rank), (TORCHRUN.local_rank, outer.local_rank)):
        if copy in env and original in env and number(env, copy) != number(env, original):
            raise _contradiction(env, copy, original)
    return _read_task(outer, env)


def counts_nodes(task: Task, env: Mapping[str, str]) -> bool:
    """Tell whether RANK and WORLD_SIZE are only there for a script that spawns its own ranks, as on some clusters."""
    return task.environment is TORCHRUN and TORCHRUN.local_rank not in env


def sign_of_other_tasks(env: Mapping[str, str]) -> str | None:
    """For a process with no task: return the variable, with its value, by which it seems to be one of several."""
    if "others" in (_unchanged(env) or ()) or SRUN.world_size in env:
        return None  # a rank's helper, or the prompt of srun
    signs = {**dict.fromkeys(_OTHER_SIZES, ("", "0", "1", "1:1")), "PALS_RANKID": ("", "0")}
    return next((f"{name} is {env[name]}" for name, alone in signs.items() if env.get(name, "") not in alone), None)


def task_on(platform: Platform) -> Task | None:
    if platform.cluster is not None:
        return find_task(os.environ, [platform.cluster])
    for name in os.environ.keys() - without_inherited(os.environ).keys():
        del os.environ[name]  # an earlier job's, which would mislead the script too
    return find_task(os.environ)
