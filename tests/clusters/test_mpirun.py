"""Open MPI 4 and 5 and MPICH, on one node and on two."""

import os
import sys
from pathlib import Path

import pytest

from tests.clusters import machines
from tests.clusters.machines import MPIRUN
from tests.clusters.outcomes import JOB, check_healthy, check_report, logs
from tests.helpers import write_script

pytestmark = pytest.mark.slow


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
    options = ["--mca", "plm_rsh_agent", tmp_path / "enter", "--host", ",".join(machines.ADDRESSES), "-n", 2]
    on_both_nodes(nodes, tmp_path, *MPIRUN, *options, *JOB, "garbage")
    check_report(tmp_path, "garbage", 2, 2, [2])


def from_conda(variable):
    """Return a conda environment that .ci/run makes, since these cannot be installed beside Debian's Open MPI."""
    if variable not in os.environ:
        pytest.skip(f"needs {variable}, the path of a conda environment")
    return Path(os.environ[variable])


def on_both_nodes(nodes, tmp_path, *command):
    ssh = write_script(
        tmp_path, f'#!/bin/sh\n[ "$1" = -x ] && shift\nshift\nexec {" ".join(nodes[1].enter())} sh -c "$*"\n', "enter"
    )
    ssh.chmod(0o700)
    # mpirun shares the first node's network and name, but must see this machine's processes to enter the second.
    outside = [each for each in nodes[0].enter() if each not in ("--pid", "--mount")]
    hosts = ["unshare", "--mount", "sh", "-c", 'mount --bind hosts-node0 /etc/hosts && exec "$@"', "sh"]
    return machines.finish(nodes[0].start(*hosts, *command, enter=outside))


def test_open_mpi_5_finds_the_first_node_by_the_jobs_name(nodes, tmp_path):
    prefix = from_conda("OPEN_MPI_5")
    options = [
        "--prefix",
        prefix,
        "--prtemca",
        "plm_ssh_agent",
        tmp_path / "enter",
        "--host",
        ",".join(machines.ADDRESSES),
    ]
    on_both_nodes(nodes, tmp_path, prefix / "bin/mpirun", *MPIRUN[1:], *options, "-n", 2, *JOB, "healthy", "garbage")
    check_healthy(tmp_path, [[[0, 0, 2, 1]], [[1, 0, 2, 1]]], [True, True])
    check_report(tmp_path, "garbage", 2, 2, [2])


def test_mpich_needs_an_address_and_says_so(nodes, tmp_path):
    options = ["-launcher", "ssh", "-launcher-exec", tmp_path / "enter", "-localhost", machines.ADDRESSES[0], "-n", 2]
    mpiexec = [from_conda("MPICH") / "bin/mpiexec", *options, "-hosts", ",".join(machines.ADDRESSES)]
    on_both_nodes(
        nodes, tmp_path, "env", "MASTER_ADDR=node0", "MASTER_PORT=23456", *mpiexec, *JOB, "healthy", "garbage"
    )
    check_healthy(tmp_path, [[[0, 0, 2, 1]], [[1, 0, 2, 1]]], [True, True])
    check_report(tmp_path, "garbage", 2, 2, [2])
    on_both_nodes(nodes, tmp_path, *mpiexec, *JOB, "raises")
    assert all("without MASTER_ADDR and MASTER_PORT" in each for each in logs(tmp_path, "raises"))


def test_a_default_mpirun_binds_all_ranks_to_one_core_and_earns_a_warning(nodes, tmp_path):
    script = write_script(tmp_path, "import safeddp\nif __name__ == '__main__':\n    safeddp.launch(abs, nprocs=2)")
    bound = nodes[0].run(
        "mpirun", "--allow-run-as-root", "-n", 1, sys.executable, "-c", "import os; print(len(os.sched_getaffinity(0)))"
    )
    if int(bound) > 1:
        pytest.skip("a core has several CPUs here, or mpirun cannot bind")
    assert "may use only 1 of this node's" in nodes[0].run(
        "mpirun", "--allow-run-as-root", "-n", 1, sys.executable, script
    )
