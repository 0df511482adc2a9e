"""Schedulers that one machine cannot run, by the variables that their sources set. No job may split in silence."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from unittest import mock

import psutil
import pytest

import safeddp
from safeddp.launcher.cluster import endpoints, environments, slurm
from safeddp.session import placement, rendezvous
from safeddp.session.placement import Placement
from safeddp.system import limits, network
from tests.clusters.test_environment import MPI, STEP, TORCHRUN
from tests.clusters.test_rendezvous import free_port
from tests.helpers import ROOT, caught_warnings, python, write_script

PALS = {"PMI_RANK": "5", "PMI_SIZE": "8", "PMI_LOCAL_RANK": "1", "PMI_LOCAL_SIZE": "4", "PALS_APID": "a1"}
POD = {"PET_NODE_RANK": "1", "PET_NNODES": "2", "RANK": "1", "MASTER_ADDR": "job-master-0", "MASTER_PORT": "23456"}
NEXT_STEP = {
    "SLURM_JOB_ID": "8",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "1",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    "SLURM_STEP_NODELIST": "next[2-3]",
}


def found(env):
    task = environments.find_task(env)
    return task.environment.name, task.place, endpoints.endpoint_of(task, env).hosts


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({**POD, "WORLD_SIZE": "2"}, ("Kubeflow", Placement(1, 2), ("job-master-0",))),
        ({**POD, "WORLD_SIZE": "16"}, ("Kubeflow", Placement(1, 2), ("job-master-0",))),
        (
            {"PET_NODE_RANK": "1", "PET_NNODES": "2", "PET_MASTER_ADDR": "node-0-0", "PET_MASTER_PORT": "29500"},
            ("Kubeflow", Placement(1, 2), ("node-0-0",)),
        ),
        ({**POD, **TORCHRUN}, ("torchrun", Placement(5, 8, 1, 4), ("job-master-0",))),
        ({**PALS, "MASTER_ADDR": "head"}, ("PALS", Placement(5, 8, 1, 4), ("head",))),
        ({**PALS, **STEP}, ("srun", Placement(6, 7, 0, 1), ("gpu08",))),
        ({**MPI, "PMIX_NAMESPACE": "prterun-gpu-a-01-25911@1"}, ("mpirun", Placement(3, 4, 1, 2), ("gpu-a-01",))),
    ],
)
def test_the_place_and_the_host(env, expected):
    assert found(env) == expected


def test_pals_meets_on_the_first_node_of_pbs(tmp_path):
    (tmp_path / "nodes").write_text("x3001.hsn\nx3002.hsn\n")
    assert found({**PALS, "PBS_NODEFILE": str(tmp_path / "nodes")})[2] == ("x3001.hsn",)
    with pytest.raises(safeddp.LaunchError, match=r"under PALS, but it cannot find the others without MASTER_ADDR\."):
        found({**PALS, "PBS_NODEFILE": str(tmp_path / "on another node")})


def environment_of_a_rank(first):
    env = {**first, **placement.job_environment(first, "abc", ("old0", 20001))}
    return {**env, **environments.origin_of_rank(env), **placement.rank_environment(Placement(0, 8, 0, 4))}


@pytest.mark.parametrize("first", [{}, STEP, {**STEP, **MPI}, {**POD, "WORLD_SIZE": "2"}])
def test_a_job_that_a_rank_submits_forgets_what_it_inherited(first):
    rank = environment_of_a_rank(first)
    assert (environments.find_task(rank), environments.sign_of_other_tasks(rank)) == (None, None)  # the rank's helper
    assert found({**rank, **NEXT_STEP}) == ("srun", Placement(1, 2), ("next2",))
    assert found({**rank, **NEXT_STEP, "MASTER_ADDR": "chosen"})[2] == ("chosen",)
    interfaces = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "ib0"}  # safeddp's, and the new job's own
    assert interfaces.keys() & environments.without_inherited({**rank, **NEXT_STEP, **interfaces}) == {
        "NCCL_SOCKET_IFNAME"
    }
    assert found({**rank, **NEXT_STEP, **TORCHRUN})[:2] == ("torchrun", Placement(5, 8, 1, 4))


def test_a_new_torchrun_is_told_from_an_earlier_one_with_the_same_run_id():
    first = {**STEP, **TORCHRUN, "TORCHELASTIC_ERROR_FILE": "/tmp/a/error.json", "MASTER_ADDR": "a", "MASTER_PORT": "1"}
    second = {
        **first,
        **environments.origin_of_rank(first),
        **NEXT_STEP,
        "TORCHELASTIC_ERROR_FILE": "/tmp/b/error.json",
    }
    assert found(second) == ("torchrun", Placement(5, 8, 1, 4), ("a",))


def test_mpichs_task_0_is_not_taken_for_the_rank_that_submitted_its_job():
    with socket.socket() as proxy:
        first = {"PMI_RANK": "0", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0", "PMI_FD": str(proxy.fileno())}
        first.update(MASTER_ADDR="head", MASTER_PORT="1", SLURM_JOB_ID="1", SLURM_PROCID="0")
        assert found({**first, **environments.origin_of_rank(first), "SLURM_JOB_ID": "2"}) == (
            "mpiexec",
            Placement(0, 2),
            ("head",),
        )


def test_a_submitted_job_that_cannot_be_joined_is_still_noticed():
    flux = {"FLUX_JOB_SIZE": "4", "FLUX_JOB_ID": "a"}
    rank = environment_of_a_rank(flux)
    assert [environments.sign_of_other_tasks({**rank, "FLUX_JOB_ID": each}) for each in "ab"] == [
        None,
        "FLUX_JOB_SIZE is 4",
    ]


@pytest.mark.parametrize(("pods", "rank"), [("1", "0"), ("1", "1"), ("2", "1")])
def test_ranks_that_a_script_numbers_itself_inside_a_pod_keep_their_numbers(pods, rank):
    task = environments.find_task({"PET_NNODES": pods, "PET_NODE_RANK": "0", "RANK": rank, "WORLD_SIZE": "4"})
    assert (task.place.rank, task.place.world_size) == (int(rank), 4)


@pytest.mark.parametrize(("title", "expected"), [("slurmstepd: [7.0]", "False"), ("slurmstepd: [7.batch]", "True")])
def test_a_step_that_runs_the_batch_script_again_is_no_batch_script(tmp_path, title, expected):
    ask = f"import sys, {slurm.__name__} as slurm; print(slurm.is_alone(sys.argv[1]))"
    script = write_script(tmp_path, f'{sys.executable} -c "{ask}" $$; :', "slurm_script")
    stepd = [title, "-c", f"sh {script}; :"]
    assert (
        subprocess.check_output(stepd, executable="sh", cwd=ROOT, stdin=subprocess.DEVNULL, text=True).strip()
        == expected
    )


def test_a_prompt_is_known_even_where_no_command_line_can_be_read():
    controller, terminal = os.openpty()
    with open(controller), open(terminal), python("-c", "input()", stdin=terminal) as shell:
        hidden = mock.patch.object(psutil.Process, "cmdline", side_effect=psutil.AccessDenied)
        with hidden:
            assert slurm.is_alone(str(shell.pid))


@pytest.mark.parametrize(
    ("env", "sign"),
    [
        ({"PET_NNODES": "2:4", "PET_RDZV_BACKEND": "c10d"}, "PET_NNODES is 2:4"),
        ({"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "12", "PMIX_RANK": "0"}, "PALS_LOCAL_SIZE is 12"),
        ({"PALS_RANKID": "3", "PALS_LOCAL_SIZE": "1"}, "PALS_RANKID is 3"),
        ({"PMI_RANK": "0", "PMI_SIZE": "4"}, "PMI_SIZE is 4"),
        ({"FLUX_TASK_RANK": "0", "FLUX_JOB_SIZE": "2"}, "FLUX_JOB_SIZE is 2"),
        ({"PET_NNODES": "1", "PET_NODE_RANK": "0", "FLUX_JOB_SIZE": "1"}, None),
    ],
)
def test_tasks_that_cannot_be_joined_earn_a_warning(env, sign):
    with mock.patch.dict(os.environ, env), caught_warnings() as caught, safeddp.init():
        pass
    assert [f"{sign}, so this seems to be one of several tasks" in each for each in caught] == [True] * bool(sign)


@contextlib.contextmanager
def starting_no_ranks():
    with mock.patch("safeddp.launcher.launcher.Supervisor"), caught_warnings() as caught:
        yield caught


@pytest.mark.parametrize(
    ("env", "warns"),
    [({"RANK": "1"}, True), ({"RANK": "0", "KUBERNETES_SERVICE_HOST": "10.0.0.1"}, True), ({"RANK": "0"}, False)],
)
def test_an_older_operators_pods_are_not_taken_for_the_scripts_own_ranks(env, warns, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with mock.patch.dict(os.environ, {"WORLD_SIZE": "2", **env}), starting_no_ranks() as caught:
        safeddp.launch(abs, nprocs=2)
    assert ["this node trains alone" in each for each in caught] == [True] * warns


@pytest.mark.parametrize(("usable", "warns"), [(1, True), (4, False)])
def test_ranks_that_mpirun_has_bound_to_one_core_earn_a_warning(monkeypatch, usable, warns):
    monkeypatch.setattr(limits, "usable_cpus", lambda: usable)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    alone = dict(zip(MPI, "0101", strict=True))
    with mock.patch.dict(os.environ, alone), starting_no_ranks() as caught:
        safeddp.launch(abs, nprocs=4)
    assert ["only 1 of this node's 64 CPUs" in each and "--bind-to none" in each for each in caught] == [True] * warns


def test_a_gpu_rank_needs_two_cpus_and_a_small_machine_earns_no_warning():
    assert "2 of this node's 64" in placement.few_cpus(2, 64, 2, on_gpu=True)
    assert [placement.few_cpus(*each) for each in ((4, 64, 2, True), (2, 64, 2, False), (2, 2, 8, True))] == [None] * 3


@pytest.mark.parametrize(("known_local", "answer"), [({}, "open"), ({"LOCAL_WORLD_SIZE": "2"}, "refused")])
def test_the_store_keeps_to_loopback_only_if_all_tasks_are_known_to_be_here(known_local, answer):
    env = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "localhost", **known_local}
    env["MASTER_PORT"] = str(free_port())
    store, _ = rendezvous._serve(endpoints.endpoint_of(environments.find_task(env), env))
    assert list(network.probe([("127.0.0.2", store.port)]).values()) == [answer]  # which stands for the pod's address


def numbers(local_rank):
    return safeddp.gather([[int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "GROUP_RANK")]])


@pytest.mark.preloaded
def test_two_pods_of_a_pytorch_job_train_together():
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"PET_NNODES": "2", "WORLD_SIZE": "2", "MASTER_PORT": str(free.getsockname()[1])}
    with contextlib.ExitStack() as stack:
        pods = [
            stack.enter_context(
                python("-m", __name__, env={**job, "RANK": at, "PET_NODE_RANK": at, "MASTER_ADDR": host})
            )
            for at, host in (("0", "localhost"), ("1", "127.0.0.2"))
        ]
        outputs = [each.communicate(timeout=150)[0] for each in pods]
    assert [each.returncode for each in pods] == [0, 0], outputs
    assert [json.loads(each.splitlines()[-1]) for each in outputs] == [[[0, 0, 0], [1, 1, 0], [2, 0, 1]]] * 2


if __name__ == "__main__":
    print(json.dumps(safeddp.launch(numbers, nprocs=2 - int(os.environ["RANK"]))[0]))
