"""Two nodes that share only a network link and a folder."""

import re
import sys

import pytest

from tests.clusters import machines
from tests.clusters.machines import finish
from tests.clusters.outcomes import JOB, REPORTS, check_healthy, check_report, check_success, logs, statuses
from tests.helpers import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
FAULTS = [name for name in REPORTS if name not in ("stalls", "skips_backward")]  # those two need NCCL
HARMLESS = ["outlives_rank_zero", "leaves_abruptly"]


def torchrun(node, index, *args, env=None):
    options = ["--nnodes=2", f"--node-rank={index}", "--master-addr=node0", "--master-port=29500"]
    return node.start(sys.executable, "-m", "torch.distributed.run", *options, JOB[1], *args, env=env)


def one_task_each(nodes, *args):
    env = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
    return [node.start(*JOB, *args, env={**env, "RANK": str(index)}) for index, node in enumerate(nodes)]


@pytest.fixture(scope="module")
def under_torchrun(tmp_path_factory):
    machines.require()
    folder = tmp_path_factory.mktemp("torchrun")
    scenarios = [
        "healthy",
        "goes_first_on_each_node",
        "infers",
        "drifts",
        "straggles",
        "stands_still",
        *HARMLESS,
        *FAULTS,
    ]
    with machines.two_nodes(folder) as nodes:
        for process in [torchrun(node, index, *scenarios) for index, node in enumerate(nodes)]:
            finish(process, limit=280)
    return folder


@pytest.mark.internals
def test_a_rank_that_holds_the_gil_is_not_lost_and_all_stop_together(under_torchrun):
    check_healthy(under_torchrun, [[[0, 0, 2, 1]], [[1, 0, 2, 1]]], [True, True])


@pytest.mark.internals
@pytest.mark.parametrize("scenario", HARMLESS)
def test_a_rank_that_ends_early_with_nothing_owed_raises_no_alarm(under_torchrun, scenario):
    check_success(under_torchrun, scenario, 2)


@pytest.mark.internals
def test_main_first_lets_rank_zero_or_each_nodes_first_rank_go_first(under_torchrun):
    check_success(under_torchrun, "goes_first_on_each_node", 2)


@pytest.mark.internals
def test_cases_and_windows_are_divided_across_nodes(under_torchrun):
    check_success(under_torchrun, "infers", 2)


@pytest.mark.internals
def test_weights_are_compared_across_nodes(under_torchrun):
    first, second = logs(under_torchrun, "drifts")
    assert (statuses(under_torchrun, "drifts"), "differ" in second) == ([0, 0], False)
    assert re.search(r"differ after the last optimizer step, 3.*\n +rank 0 +lr 0.1\n +rank 1 +lr 1.1", first), first


@pytest.mark.internals
@pytest.mark.parametrize(
    ("scenario", "words"),
    [("straggles", "for rank 1 on node1, whose compute is slow"), ("stands_still", "ranks 0-1 made no progress")],
)
def test_a_slow_or_stuck_job_is_told_once_across_nodes(under_torchrun, scenario, words):
    found = logs(under_torchrun, scenario)
    assert (statuses(under_torchrun, scenario), [each.count(words) for each in found]) == ([0, 0], [1, 0]), found


@pytest.mark.internals
@pytest.mark.parametrize("scenario", FAULTS)
def test_a_fault_is_reported_across_nodes(under_torchrun, scenario):
    check_report(under_torchrun, scenario, 2, 2, {"returns": [1, 2], "killed": [1], "late": [1]}.get(scenario, [2]))


def test_a_script_that_spans_nodes_by_its_own_flags(nodes, tmp_path):
    scenarios = ["healthy", "swapped", "killed"]
    for process in [node.start(*JOB, "--nprocs=1", "--own-flags", i, *scenarios) for i, node in enumerate(nodes)]:
        finish(process)
    check_healthy(tmp_path, [[[0, 0, 2, 1]], [[1, 0, 2, 1]]], [False, False])
    for scenario in scenarios[1:]:
        check_report(tmp_path, scenario, 2, 2, [2])
    assert "Rank 1 was killed by SIGKILL" in logs(tmp_path, "killed")[0]  # as its own node's launcher saw it


def test_a_cut_link_ends_both_sides_and_names_the_lost_ranks(nodes, tmp_path):
    processes = one_task_each(nodes, "--nprocs=2", "trains")
    wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 4, limit=120)
    nodes[1].run("ip", "link", "set", "eth0", "down")
    for process in processes:
        finish(process, limit=60)
    assert statuses(tmp_path, "trains") == [1, 1]
    for log, lost in zip(logs(tmp_path, "trains"), ["ranks 2-3 on node1", "ranks 0-1 on node0"], strict=True):
        assert re.search(rf"WorkerError: The job lost {lost}.*the network is cut", log), log


@pytest.mark.parametrize("dying", [0, 1])
def test_a_node_that_dies_is_named_by_the_other(nodes, tmp_path, dying):
    processes = one_task_each(nodes, "trains")
    wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2, limit=120)
    nodes[dying].kill()
    finish(processes[1 - dying], limit=60)
    assert statuses(tmp_path, "trains") == [1]
    assert f"WorkerError: The job lost rank {dying} on node{dying}" in logs(tmp_path, "trains")[1 - dying]
