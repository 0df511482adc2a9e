"""Deciding where a job's tasks meet. Each computes the same answer from its own variables."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

from safeddp.errors import LaunchError
from safeddp.launcher.cluster import slurm
from safeddp.launcher.cluster.environments import KUBEFLOW, PALS, SRUN, TORCHRUN, Task, without_inherited
from safeddp.session.endpoints import Endpoint, endpoint_for_job, endpoint_from_env, master_port
from safeddp.system.network import LOOPBACK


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
    endpoint = Endpoint(tuple(hosts), master_port(env), is_local=is_local)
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
