"""The launcher's pure functions."""

import pytest

from safeddp import DesyncError, LaunchError
from safeddp.distributed.job_errors import Failure
from safeddp.launcher.spawn.failures import Outcome, describe_death, verdict
from safeddp.session import placement
from safeddp.session.script_calls import Numbers, reconcile, requested
from tests.helpers import failure

LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1"


def test_defaults_follow_the_gpus():
    assert [placement.rank_count(None, gpus) for gpus in (0, 1, 8)] == [1, 1, 8]
    assert [placement.choose_backend(None, gpus, 1) for gpus in (0, 1)] == ["gloo", "nccl"]
    assert placement.choose_backend("GLOO", 1, 4) == "gloo"
    assert [placement.device_index(rank, 2) for rank in range(4)] == [0, 1, 0, 1]
    assert placement.device_index(1, 0) is None


def test_threads_are_divided_unless_the_user_chose():
    assert placement.thread_environment({}, 32, 4) == {"OMP_NUM_THREADS": "8"}
    assert placement.thread_environment({}, 2, 4) == {"OMP_NUM_THREADS": "1"}
    assert placement.thread_environment({"OMP_NUM_THREADS": "3"}, 32, 4) == {}
    assert placement.thread_environment({"MKL_NUM_THREADS": "3"}, 32, 4) == {}


def test_only_cpu_ranks_ask_for_huge_pages_unless_the_user_chose():
    assert placement.memory_environment({}, True, True) == {"THP_MEM_ALLOC_ENABLE": "1"}
    assert placement.memory_environment({"THP_MEM_ALLOC_ENABLE": "0"}, True, True) == {"THP_MEM_ALLOC_ENABLE": "0"}
    assert placement.memory_environment({}, False, True) == placement.memory_environment({}, True, False) == {}


@pytest.mark.parametrize(
    ("call", "on_gpu", "expected"),
    [
        ({}, True, ("nccl", 4, 3)),
        ({"backend": "NCCL", "init_method": "tcp://127.0.0.1:1", "rank": 0, "world_size": 9}, True, ("nccl", 9, 0)),
        ({"backend": "nccl", "init_method": "tcp://127.0.0.1:1?rank=5&world_size=6"}, False, ("gloo", 6, 5)),
        ({"backend": "cpu:gloo,cuda:nccl", "init_method": "file:///x", "rank": -1}, False, ("gloo", 2, 1)),
        ({"backend": "mpi"}, False, ("mpi", 4, 3)),
    ],
)
def test_what_a_call_asks_for(call, on_gpu, expected):
    assert requested(call, {"RANK": "3", "WORLD_SIZE": "4"}, Numbers("nccl", 2, 1), on_gpu) == expected


@pytest.mark.parametrize(
    ("asked", "running", "used", "expected"),
    [
        (("nccl", 2, 1), "nccl", True, "absorb"),
        (("gloo", 2, 1), "nccl", False, "reopen"),
        (("nccl", 4, 3), "nccl", False, "replace"),
        (("gloo", 2, 1), "nccl", True, None),
        (("nccl", 4, 3), "nccl", True, None),
        (("nccl", 2, 1), "gloo", False, None),
        (("nccl", 2, 0), "nccl", False, None),
        (("nccl", 1, 0), "nccl", False, None),
        (("nccl", 4, 4), "nccl", False, None),
        (("mpi", 2, 1), "gloo", False, None),
    ],
)
def test_what_a_call_does_to_the_running_group(asked, running, used, expected):
    asked, running = Numbers(*asked), Numbers(running, 2, 1)
    if expected:
        assert reconcile(asked, running, used) == expected
    else:
        with pytest.raises(LaunchError, match=f"(?s){asked}.*{running}"):
            reconcile(asked, running, used)


def test_a_victim_that_reports_first_is_not_blamed():
    outcomes = [Outcome(0, failure=Failure(1.0, "raised", LOST)), Outcome(1)]
    assert verdict(outcomes, now=1.1) is None
    outcomes[1].failure = Failure(1.2, "was killed")
    assert verdict(outcomes, now=1.2).rank == 1


def test_the_earliest_cause_is_blamed_and_a_users_own_network_error_is_one():
    reset = Failure(1.0, "raised", "ConnectionResetError: Connection reset by peer")
    assert verdict([Outcome(0, failure=Failure(2.0, "raised")), Outcome(1, failure=reset)], now=1.0).rank == 1


def test_a_victim_alone_ends_the_job_after_the_grace():
    victim = Outcome(0, failure=Failure(1.0, "raised", LOST))
    assert verdict([victim, Outcome(1)], now=2).rank == 0
    assert isinstance(verdict([victim, Outcome(1, finished=True)], now=2), DesyncError)


def test_deaths_are_described():
    assert "killed by the out-of-memory killer" in describe_death(-9, True)
    assert "looks like the out-of-memory killer" in describe_death(-9, False)
    assert describe_death(-11, False) == "crashed with SIGSEGV"
    assert describe_death(-15, True) == "was killed by SIGTERM"


@pytest.mark.parametrize(
    ("gpus", "sharing"),
    [
        ([("GPU-XX", 0, "0,1"), ("GPU-XX", 1, "0,1")], None),
        ([("GPU-XX at 1", 0, "0"), ("GPU-XX at 2", 0, "1")], None),
        ([("GPU-XX", 0, "0,1"), ("GPU-XX", 1, "0,1"), ("GPU-XX", 0, "0,1")], "ranks 0, 2"),
        ([("GPU-a", 0, "3"), ("GPU-a", 1, "2,3")], "ranks 0-1"),
    ],
)
def test_gpus_that_report_one_uuid_are_told_apart(gpus, sharing):
    found = failure(placement.require_distinct_gpus, [placement.Gpu("node", *each, 2) for each in gpus])
    assert f"but {sharing} all have" in found if sharing else found == "no error"
