"""Reading a process's rank from the environment that torchrun, srun or mpirun gave it."""

from collections.abc import Mapping
from typing import NamedTuple

from safeddp.errors import LaunchError
from safeddp.launcher.placement import RUN_ID_PREFIX, Placement


class Starter(NamedTuple):
    """A program that starts ranks, and the variables in which it numbers them."""

    name: str
    rank: str
    world_size: str
    local_rank: str
    local_size: str | None


TORCHRUN = Starter("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
MPIRUN = Starter("mpirun", *(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))
# The step's task count, since a batch script has SLURM_NTASKS too, and is one process.
SRUN = Starter("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", None)


def find_starter(env: Mapping[str, str]) -> Starter | None:
    if env.get("TORCHELASTIC_RUN_ID", "").startswith(RUN_ID_PREFIX):
        return None  # a program that one of our ranks started, which only inherited the numbers
    for starter in (TORCHRUN, MPIRUN, SRUN):
        if starter.rank in env and starter.world_size in env:
            return starter
    return None


def under_torchrun(env: Mapping[str, str]) -> bool:
    # Some clusters set RANK and WORLD_SIZE to count nodes, for scripts that spawn their own ranks.
    return find_starter(env) is TORCHRUN and TORCHRUN.local_rank in env


def read_placement(starter: Starter, env: Mapping[str, str]) -> Placement:
    def number(name: str | None, default: int = 0) -> int:
        if name is None or name not in env:
            return default
        if not env[name].strip().isdecimal():
            raise LaunchError(f"{name} is {env[name]!r}, which is not a whole number. Correct or unset it.")
        return int(env[name])

    rank, world_size, local_rank = number(starter.rank), number(starter.world_size), number(starter.local_rank)
    local_size = number(starter.local_size, local_rank + 1)
    for index, count, names in ((rank, world_size, starter[1:3]), (local_rank, local_size, starter[3:5])):
        if index >= count:
            raise LaunchError(f"{names[0]} is {index}, but {names[1]} is {count}. Correct or unset them.")
    return Placement(rank, world_size, local_rank, local_size)


def require_address(starter: Starter, env: Mapping[str, str]) -> None:
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not env.get(name)]
    if missing:
        raise LaunchError(
            f"This is task {env[starter.rank]} of {env[starter.world_size]} under {starter.name}, but it cannot find "
            f"the others without {' and '.join(missing)}. Export rank 0's host name and a free port under those names."
        )
