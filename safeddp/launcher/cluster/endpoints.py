"""Deciding where a job's tasks meet. Each computes the same answer from its own variables."""

import contextlib
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safeddp.errors import LaunchError
from safeddp.launcher.cluster import slurm
from safeddp.launcher.cluster.environments import KUBEFLOW, PALS, SRUN, TORCHRUN, Task, number, without_inherited
from safeddp.system.network import LOOPBACK

PORTS = range(20000, 32768)  # below those that Linux hands out by itself
PORTS_TRIED = 8


@dataclass(frozen=True)
class Endpoint:
    """Where a job's processes look for its store."""

    hosts: tuple[str, ...]
    ports: tuple[int, ...]  # the first task takes the first that is free
    job: str = ""  # tells this job's store from another's on one of those ports
    served: bool = False  # by a process that takes no part in the rendezvous, such as torchrun
    is_local: bool = False  # all are known to be on this node, so the store need listen on loopback alone

    def __str__(self) -> str:
        others = f" or {len(self.ports) - 1} spare ports" if len(self.ports) > 1 else ""
        return " or ".join(f"{host}:{self.ports[0]}" for host in self.hosts) + others


def endpoint_for_job(hosts: list[str], job: object, is_local: bool) -> Endpoint:
    """Derive the ports from what names the job, so that jobs which share a node stay apart."""
    digest = hashlib.sha256(repr(job).encode()).digest()
    ports = (PORTS[int.from_bytes(digest[8 + 3 * i : 11 + 3 * i], "big") % len(PORTS)] for i in range(PORTS_TRIED))
    return Endpoint(tuple(hosts), tuple(ports), digest[:8].hex(), is_local=is_local)


def _port(env: Mapping[str, str]) -> tuple[int, ...]:
    if not env.get("MASTER_PORT"):
        return ()
    if not 0 < number(env, "MASTER_PORT") < 65536:
        raise LaunchError(f"MASTER_PORT is {env['MASTER_PORT']}, but a port is from 1 to 65535. Correct or unset it.")
    return (number(env, "MASTER_PORT"),)


def _hosts(task: Task, env: Mapping[str, str]) -> list[str]:
    """Return where task 0 may be."""
    if env.get("MASTER_ADDR"):
        return [env["MASTER_ADDR"].strip()]
    if task.environment is SRUN:
        # The list is sorted by name, and in these steps task 0 may be on any of its nodes.
        is_anywhere = "SLURM_HET_SIZE" in env or env.get("SLURM_DISTRIBUTION", "").startswith("arbitrary")
        return slurm.nodes_in(env, "SLURM_STEP_NODELIST")[: None if is_anywhere else 1]
    if task.environment is PALS:
        with contextlib.suppress(KeyError, OSError):
            return Path(env["PBS_NODEFILE"]).read_text().split()[:1]
    # mpirun's own node: Open MPI 4 gives its addresses, and Open MPI 5 has its name in the job's.
    mpiruns_own = re.search(r"tcp://([\d.,]+):", env.get("OMPI_MCA_orte_hnp_uri", ""))
    mpiruns_own = mpiruns_own or re.fullmatch(
        r"(?:prterun|mpirun|mpiexec|prte)-(.+)-\d+@\d+", env.get("PMIX_NAMESPACE", "")
    )
    return slurm.nodes_in(env, "SLURM_JOB_NODELIST")[:1] or (mpiruns_own[1].split(",") if mpiruns_own else [])


def endpoint_of(task: Task, env: Mapping[str, str]) -> Endpoint:
    env, environment = without_inherited(env), task.environment
    if environment is TORCHRUN and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return endpoint_from_env(env)
    if environment is KUBEFLOW:  # its Trainer sets only the variables that torchrun reads
        env = {**{name: env.get(f"PET_{name}", "") for name in ("MASTER_ADDR", "MASTER_PORT")}, **env}
    all_here = task.place.local_size == task.place.world_size and environment.local_size in env
    is_local = environment.is_on_one_machine or all_here
    hosts = [LOOPBACK] if is_local else _hosts(task, env)
    endpoint = Endpoint(tuple(hosts), _port(env), is_local=is_local)
    if any(name in env for name in environment.job):
        # Not MASTER_PORT, which jobs share, and which mpirun passes only to its own node.
        endpoint = endpoint_for_job(hosts, [env.get(name) for name in environment.job], is_local)
    missing = [name for name, found in (("MASTER_ADDR", hosts), ("MASTER_PORT", endpoint.ports)) if not found]
    if missing:
        raise LaunchError(
            f"This is task {task.place.rank} of {task.place.world_size} under {task.environment.name}, but it cannot "
            f"find the others without {' and '.join(missing)}. Export the first node's name and a free port as "
            "MASTER_ADDR and MASTER_PORT, to every task (Open MPI: -x MASTER_ADDR)."
        )
    return endpoint


def endpoint_from_env(env: Mapping[str, str]) -> Endpoint:
    """Return the endpoint that `env://` stands for."""
    if not env.get("MASTER_ADDR") or not _port(env):
        raise LaunchError("The ranks cannot find each other without MASTER_ADDR and MASTER_PORT. Export both.")
    served = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Endpoint((env["MASTER_ADDR"].strip(),), _port(env), served=served)
