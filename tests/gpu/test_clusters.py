"""NCCL ranks on two nodes, under the real torchrun and SLURM."""

import re
import sys

import pytest

from tests.clusters import machines
from tests.clusters.machines import finish
from tests.clusters.outcomes import JOB, check_healthy, check_report
from tests.clusters.test_nodes import torchrun
from tests.helpers import write_script
from tests.manual.examples import example
from tests.manual.test_scripts import PATH, PLACE, commands, lines_of_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(400)]


@pytest.mark.internals
def test_torchrun_on_two_nodes(one_gpu, tmp_path):
    machines.require()
    copies = {"swapped": [2], "skips_backward": [2], "stalls": [1], "abandons": [2], "killed": [1]}
    with machines.two_nodes(tmp_path) as nodes:  # NCCL takes them for two hosts, so one real GPU serves both
        for process in [torchrun(node, n, "healthy", *copies, env=one_gpu.env) for n, node in enumerate(nodes)]:
            finish(process, limit=280)
    found = check_healthy(tmp_path, [[[0, 0, 2, 1]], [[1, 0, 2, 1]]], [True, True])
    assert [each["backend"] for each in found] == ["nccl"] * 2
    for scenario, expected in copies.items():
        check_report(tmp_path, scenario, 2, 2, expected)


def test_slurm_on_two_nodes(simulated_gpus, tmp_path):
    """SLURM hands out the two GPUs of each node. They are stand-ins in its gres.conf too."""
    machines.require("slurmctld", "slurmd", "srun", "munged")
    ask = "import safeddp; place = safeddp.init(); print(place.rank, place.device)"
    with machines.two_nodes(tmp_path) as nodes:
        env = {**machines.start_slurm(nodes), **simulated_gpus.env}
        nodes[0].run("srun", "-N2", "-n3", "--gpus-per-node=2", *JOB, "healthy", "abandons", env=env)
        each_alone = nodes[0].run("srun", "-N1", "-n2", "--gpus-per-task=1", sys.executable, "-c", ask, env=env)
    found = check_healthy(tmp_path, [[[0, 0, 3, 2]], [[1, 1, 3, 2]], [[2, 0, 3, 1]]], [True] * 3)
    assert [each["device"] for each in found] == ["cuda:0", "cuda:1", "cuda:0"]
    check_report(tmp_path, "abandons", 3, 3, [2])
    assert sorted(re.findall(r"\d cuda:\d", each_alone)) == ["0 cuda:0", "1 cuda:0"]
    assert each_alone.count("each see only their own GPU") == 1


def test_the_manuals_srun_lines(simulated_gpus, tmp_path):
    machines.require("slurmctld", "slurmd", "srun", "munged")
    write_script(tmp_path, PLACE)
    with machines.two_nodes(tmp_path) as nodes:
        env = {**machines.start_slurm(nodes), **simulated_gpus.env, "PATH": PATH}
        for command in commands(example("clusters", "Submit a job", "sh")):
            output = nodes[0].run(*command, env=env)
            assert lines_of_ranks(output) == [f"rank {rank} of 4 on cuda:{rank % 2}" for rank in range(4)]
            assert "SafeDDPWarning" not in output
