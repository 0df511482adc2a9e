"""Reading a cluster's variables, and dividing ranks and GPUs."""

import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeddp import LaunchError
from safeddp.launcher.cluster import endpoints, environments, slurm
from safeddp.session import placement
from safeddp.session.placement import Placement

STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "6",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "3",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
    "SLURM_STEP_NODELIST": "gpu[08-10],big",
}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "a"}
MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in zip(["RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"], "3412", strict=True)
}
NODE_LISTS = {
    "a": ["a"],
    "gpu[08-10,3],big-1.x": ["gpu08", "gpu09", "gpu10", "gpu3", "big-1.x"],
    "n[9-10]": ["n9", "n10"],
    "r[1-2]n[01-02]": ["r1n01", "r1n02", "r2n01", "r2n02"],
}


@pytest.mark.parametrize("text", NODE_LISTS)
def test_node_lists(text, tmp_path):
    assert slurm.expand_nodes(text) == NODE_LISTS[text]
    if shutil.which("scontrol"):
        (tmp_path / "conf").write_text("ClusterName=a\nSlurmctldHost=localhost\n")
        command = [shutil.which("scontrol"), "show", "hostnames", text]
        slurms = subprocess.run(command, env={"SLURM_CONF": tmp_path / "conf"}, capture_output=True, text=True)
        assert slurms.stdout.split() == NODE_LISTS[text]


@pytest.mark.parametrize(
    ("env", "environment", "place"),
    [
        (STEP, "srun", Placement(6, 7, 0, 1)),
        ({**STEP, "SLURM_PROCID": "3", "SLURM_NODEID": "1", "SLURM_LOCALID": "1"}, "srun", Placement(3, 7, 1, 2)),
        ({**STEP, "RANK": "6", "WORLD_SIZE": "7"}, "srun", Placement(6, 7, 0, 1)),
        ({**STEP, "PMI_RANK": "6", "PMI_SIZE": "7"}, "srun", Placement(6, 7, 0, 1)),
        ({**STEP, "RANK": "6", "WORLD_SIZE": "28", "SLURM_PTY_PORT": "1"}, "srun", Placement(6, 7, 0, 1)),
        ({**STEP, **TORCHRUN}, "torchrun", Placement(5, 8, 1, 4)),
        ({**STEP, **MPI}, "mpirun", Placement(3, 4, 1, 2)),
    ],
)
def test_the_innermost_scheduler_gives_the_place(env, environment, place):
    task = environments.find_task(env)
    assert (task.environment.name, task.place) == (environment, place)


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_JOB_NUM_NODES": "2"},
        {**STEP, **TORCHRUN, "TORCHELASTIC_RUN_ID": "safeddp-1"},
    ],
    ids=["plain", "sbatch", "child of a rank"],
)
def test_who_waits_for_nobody(env):
    assert environments.find_task(env) is None


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({**TORCHRUN, "RANK": "x"}, "RANK is 'x', which is not a whole number"),
        ({**TORCHRUN, "RANK": "8"}, "RANK is 8, but WORLD_SIZE is 8"),
        ({**TORCHRUN, "LOCAL_RANK": "4"}, "LOCAL_RANK is 4, but LOCAL_WORLD_SIZE is 4"),
        ({**TORCHRUN, "LOCAL_WORLD_SIZE": "9"}, "LOCAL_WORLD_SIZE is 9, but WORLD_SIZE is 8"),
        (TORCHRUN, "without MASTER_ADDR and MASTER_PORT"),
        ({**STEP, "RANK": "0", "WORLD_SIZE": "7"}, "RANK is 0, but SLURM_PROCID is 6"),
        ({**STEP, "SLURM_STEP_NODELIST": "gpu[1-"}, r"SLURM_STEP_NODELIST is 'gpu\[1-'"),
        ({**STEP, "SLURM_STEP_NODELIST": "gpu[4-1]"}, r"SLURM_STEP_NODELIST is 'gpu\[4-1\]'"),
        ({**STEP, "SLURM_STEP_NODELIST": "a"}, r"is 2\(x3\),1, but SLURM_STEP_NODELIST is a"),
        ({**STEP, "SLURM_STEP_TASKS_PER_NODE": "2x3"}, "SLURM_STEP_TASKS_PER_NODE is '2x3'"),
        ({**STEP, "SLURM_STEP_NUM_TASKS": "8"}, "but SLURM_STEP_NUM_TASKS is 8"),
        ({**STEP, "MASTER_PORT": "70000"}, "MASTER_PORT is 70000"),
        ({**STEP, "MASTER_PORT": "auto"}, "MASTER_PORT is 'auto'"),
    ],
)
def test_a_bad_environment_is_named_with_its_values(env, message):
    with pytest.raises(LaunchError, match=message):
        endpoints.endpoint_of(environments.find_task(env), env)


def test_each_step_and_restart_has_its_own_endpoint():
    def endpoint(**changes):
        return endpoints.endpoint_of(environments.find_task(STEP), {**STEP, **changes})

    assert endpoint().hosts == ("gpu08",)
    assert endpoint(SLURM_PROCID="0") == endpoint()
    others = [endpoint(), endpoint(SLURM_JOB_ID="8"), endpoint(SLURM_STEP_ID="1"), endpoint(SLURM_RESTART_COUNT="1")]
    assert len({each.job for each in others}) == len({each.ports[0] for each in others}) == 4
    chosen = endpoint(MASTER_ADDR="head", MASTER_PORT="1234")
    assert (chosen.hosts, chosen.ports) == (("head",), endpoint().ports)


@given(st.lists(st.integers(1, 8), min_size=1, max_size=6))
def test_the_nodes_ranks_number_the_job_once(counts):
    tasks = [Placement(index, len(counts)) for index in range(len(counts))]
    places = [place for task in tasks for place in placement.ranks_of_task(task, counts)]
    assert [(each.rank, each.world_size) for each in places] == [(rank, sum(counts)) for rank in range(sum(counts))]
    assert [each.local_rank for each in places] == [index for count in counts for index in range(count)]
    assert [placement.ranks_of_task(task, [*counts[1:], None]) for task in tasks] == [[task] for task in tasks]
