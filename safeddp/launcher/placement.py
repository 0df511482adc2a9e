"""Decisions about a job, as pure functions: how many ranks, which backend, which GPU, which environment."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from safeddp.errors import LaunchError

RUN_ID_PREFIX = "safeddp-"


@dataclass(frozen=True)
class Placement:
    """One rank's numbers."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1


@dataclass(frozen=True)
class Settings:
    """What all ranks of a job are asked."""

    backend: str
    timeout: timedelta
    warn_after: timedelta


def rank_count(nprocs: Any, gpus: int) -> int:
    if nprocs is None:
        return max(gpus, 1)
    if isinstance(nprocs, bool) or not isinstance(nprocs, numbers.Integral):
        raise LaunchError(f"nprocs must be a whole number, or None for one rank per GPU, but it is {nprocs!r}.")
    if nprocs < 1:
        raise LaunchError(
            f"nprocs is {nprocs}, so nothing would run ({gpus} GPUs are visible). Leave nprocs out to get one rank per "
            "GPU, or one CPU rank without any; or pass 1 or more."
        )
    return int(nprocs)


def choose_backend(asked: str | None, gpus: int, local_size: int) -> str:
    backend = ("nccl" if gpus else "gloo") if asked is None else str(asked).lower()
    if backend not in ("nccl", "gloo"):
        raise LaunchError(f"backend must be 'nccl', 'gloo' or None, but it is {asked!r}.")
    if backend == "nccl" and local_size > gpus:
        remedy = "Lower nprocs, or pass backend='gloo' to share GPUs." if gpus else "Leave backend out to run on CPU."
        raise LaunchError(f"NCCL needs one GPU per rank, but there are {local_size} ranks and {gpus} GPUs. {remedy}")
    return backend


def device_index(local_rank: int, gpus: int) -> int | None:
    """Return the GPU that this rank uses, or None for the CPU. Only gloo ranks may outnumber the GPUs."""
    return local_rank % gpus if gpus else None


def as_timeout(timeout: Any, name: str = "timeout") -> timedelta:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, numbers.Real) or not 0 < float(seconds) < math.inf:
        raise LaunchError(f"{name} must be a positive number of seconds, but it is {timeout!r}.")
    return timedelta(seconds=float(seconds))


def thread_environment(env: Mapping[str, str], cpus: int, local_size: int) -> dict[str, str]:
    """Divide the CPUs among a node's ranks, unless the user chose."""
    if env.get("OMP_NUM_THREADS") or env.get("MKL_NUM_THREADS"):
        return {}
    return {"OMP_NUM_THREADS": str(max(1, cpus // local_size))}


def rank_environment(place: Placement) -> dict[str, str]:
    """Return a rank's numbers under torchrun's names."""
    values = {
        "RANK": place.rank,
        "WORLD_SIZE": place.world_size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_size,
        "GROUP_RANK": place.rank // place.local_size,
        "GROUP_WORLD_SIZE": math.ceil(place.world_size / place.local_size),
        "ROLE_RANK": place.rank,
        "ROLE_WORLD_SIZE": place.world_size,
    }
    return {name: str(value) for name, value in values.items()}


def job_environment(env: Mapping[str, str], run_id: str, port: int) -> dict[str, str]:
    """Return the rest of what torchrun sets."""
    # A script that spans nodes by itself reaches them through the user's own MASTER_ADDR and MASTER_PORT.
    defaults = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    return {
        **{name: env.get(name, value) for name, value in defaults.items()},
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": RUN_ID_PREFIX + run_id,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }
