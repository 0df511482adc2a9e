"""Open MPI, on one node and on two."""

import pytest

from tests.clusters import machines
from tests.clusters.machines import MPIRUN
from tests.clusters.outcomes import JOB, check_healthy, check_report


@pytest.fixture(autouse=True)
def open_mpi():
    machines.require("mpirun")


def test_two_tasks_on_one_node_listen_on_loopback_and_report_once(nodes, tmp_path):
    nodes[0].run(*MPIRUN, "-n", 2, *JOB, "healthy", "swapped", "raises", "killed")
    results = check_healthy(tmp_path, [[[0, 0, 2, 2]], [[1, 1, 2, 2]]], [True, True])
    assert [each["listening"] for each in results] == [["127.0.0.1"]] * 2
    for scenario in ("swapped", "raises", "killed"):
        check_report(tmp_path, scenario, 2, 2, [1])


def test_two_nodes_find_each_other_with_no_address_given(nodes, tmp_path):
    ssh = tmp_path / "enter"
    ssh.write_text(f'#!/bin/sh\nshift\nexec {" ".join(nodes[1].enter())} sh -c "$*"\n')
    ssh.chmod(0o700)
    # mpirun shares the first node's network and name, but must see this machine's processes to enter the second.
    outside = [each for each in nodes[0].enter() if each not in ("--pid", "--mount")]
    options = ["--mca", "plm_rsh_agent", ssh, "--host", ",".join(machines.ADDRESSES), "-n", 2]
    machines.finish(nodes[0].start(*MPIRUN, *options, *JOB, "garbage", enter=outside))
    check_report(tmp_path, "garbage", 2, 2, [2])
