"""Decisions about a job, as pure functions: how many ranks, which backend, which GPU, which environment."""

import math
import numbers
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from safeddp.errors import LaunchError
from safeddp.utils.messages import by_rank, name_ranks

RUN_ID_PREFIX = "safeddp-"


@dataclass(frozen=True)
class Placement:
    """One rank's numbers."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    node: tuple[int, int] | None = None  # its index and their number, where nodes may differ in size


def rank_count(nprocs: object, gpus: int) -> int:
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


def ranks_of_task(task: Placement, requests: Sequence[int | None]) -> list[Placement]:
    """Return the ranks that a task runs. `requests` holds each task's count, or None for one that shares its node."""
    counts = [request for request in requests if request is not None]
    if len(counts) < len(requests):
        return [task]
    first, own = sum(counts[: task.rank]), counts[task.rank]
    return [Placement(first + index, sum(counts), index, own, (task.rank, len(counts))) for index in range(own)]


def choose_backend(asked: str | None, gpus: int, local_size: int, has_host_id: bool = False) -> str:
    """Ranks with an NCCL_HOSTID may share a GPU if theirs differ, which only they can tell."""
    backend = ("nccl" if gpus else "gloo") if asked is None else str(asked).lower()
    if backend not in ("nccl", "gloo"):
        raise LaunchError(f"backend must be 'nccl', 'gloo' or None, but it is {asked!r}.")
    if backend == "nccl" and local_size > gpus and not (gpus and has_host_id):
        remedy = "Lower nprocs, or pass backend='gloo' to share GPUs." if gpus else "Leave backend out to run on CPU."
        raise LaunchError(f"NCCL needs one GPU per rank, but there are {local_size} ranks and {gpus} GPUs. {remedy}")
    return backend


def device_index(local_rank: int, gpus: int) -> int | None:
    """Return the GPU that this rank uses, or None for the CPU. A task that sees only its own GPU gets index 0."""
    return local_rank % gpus if gpus else None


class Gpu(NamedTuple):
    """One NCCL rank's GPU."""

    host: str
    identity: str  # its UUID and, since ROCm may give all the same one, its place on the bus
    device: int  # its index among those that the rank sees
    visible: str | None  # CUDA_VISIBLE_DEVICES
    visible_count: int  # how many GPUs the rank sees


def require_distinct_gpus(gpus: Sequence[Gpu]) -> None:
    """Refuse NCCL ranks that share a GPU."""
    users, indices = defaultdict(list), defaultdict(set)
    for gpu in gpus:
        indices[gpu.host, gpu.identity, gpu.visible].add(gpu.device)
    for rank, gpu in enumerate(gpus):
        # Two indices into one list are two GPUs, whatever they call themselves.
        is_vague = len(indices[gpu.host, gpu.identity, gpu.visible]) > 1
        users[gpu.host, gpu.identity, (gpu.visible, gpu.device) if is_vague else None].append(rank)
    for (host, identity, _), sharing in users.items():
        if len(sharing) > 1:
            raise LaunchError(
                f"NCCL needs one GPU per rank, but {name_ranks(sharing)} all have {identity} on {host}.\n"
                f"{by_rank((rank, f'CUDA_VISIBLE_DEVICES={gpus[rank].visible}') for rank in sharing)}\n"
                "Ask for as many GPUs as tasks on each node (--gpus-per-node), start fewer tasks, or pass "
                "backend='gloo' to share."
            )


def hidden_peers(gpus: Sequence[Gpu]) -> str | None:
    """Return a warning if several ranks of one host each see a single GPU."""
    for host, count in Counter(each.host for each in gpus if each.visible_count == 1).items():
        if count > 1:
            alone = [rank for rank, each in enumerate(gpus) if (each.host, each.visible_count) == (host, 1)]
            return (
                f"On {host}, {name_ranks(alone)} each see only their own GPU, as with --gpus-per-task=1 or --gpu-bind. "
                "On many clusters NCCL then fails to connect them, or is slow. If it does, ask for --gpus-per-node "
                "instead, with no binding: each rank takes its own GPU."
            )
    return None


def few_cpus(usable: int, on_node: int, ranks: int, on_gpu: bool) -> str | None:
    """Return a warning if ranks are confined to too few of their node's CPUs. A GPU's needs a second, to load data."""
    if usable >= min(on_node, ranks * (2 if on_gpu else 1)):
        return None
    return (
        f"{ranks} rank(s) and their loader workers may use only {usable} of this node's {on_node} CPUs, so training "
        "will be slow. Ask the scheduler for more (srun --cpus-per-task), or give mpirun --bind-to none."
    )


def thread_environment(env: Mapping[str, str], cpus: int, local_size: int) -> dict[str, str]:
    """Divide the CPUs among a node's ranks, unless the user chose."""
    if env.get("OMP_NUM_THREADS") or env.get("MKL_NUM_THREADS"):
        return {}
    return {"OMP_NUM_THREADS": str(max(1, cpus // local_size))}


def memory_environment(env: Mapping[str, str], on_cpu: bool, huge_pages_on_request: bool) -> dict[str, str]:
    """On the CPU each large activation is mapped anew at each step, and its page faults can be a third of that."""
    return {"THP_MEM_ALLOC_ENABLE": env.get("THP_MEM_ALLOC_ENABLE", "1")} if on_cpu and huge_pages_on_request else {}


def rank_environment(place: Placement) -> dict[str, str]:
    """Return a rank's numbers under torchrun's names."""
    node, nodes = place.node or (place.rank // place.local_size, math.ceil(place.world_size / place.local_size))
    values = {
        "RANK": place.rank,
        "WORLD_SIZE": place.world_size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_size,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": nodes,
        "ROLE_RANK": place.rank,
        "ROLE_WORLD_SIZE": place.world_size,
    }
    return {name: str(value) for name, value in values.items()}


def job_environment(env: Mapping[str, str], run_id: str, address: tuple[str, int]) -> dict[str, str]:
    """Return the rest of what torchrun sets."""
    # A script that spans nodes by itself reaches them through the user's own MASTER_ADDR and MASTER_PORT.
    defaults = {"MASTER_ADDR": address[0], "MASTER_PORT": str(address[1]), "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3"}
    return {
        **{name: env.get(name, value) for name, value in defaults.items()},
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": RUN_ID_PREFIX + run_id,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }
