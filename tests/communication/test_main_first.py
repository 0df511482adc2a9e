import time

import pytest
import torch
import torch.distributed as dist

import safeddp
from tests.helpers import failure

pytestmark = pytest.mark.internals


def take_turns(path, seconds=0.2, **options):
    with safeddp.main_first(**options):
        if not (found := path.exists()):
            time.sleep(seconds)
            path.touch()
    return found


@pytest.mark.parametrize("per_node", [False, True])
def test_rank_zero_goes_first(three_ranks, tmp_path, per_node):
    assert three_ranks(lambda: take_turns(tmp_path / "a", per_node=per_node)) == [False, True, True]
    assert take_turns(tmp_path / "b", 0) is False


def outlast_the_timeout(rank, path):
    with safeddp.main_first():
        time.sleep(3.5)
    return safeddp.reduce(rank, "sum")


@pytest.mark.preloaded
@pytest.mark.slow
def test_neither_turn_is_timed(tmp_path, capfd):
    assert safeddp.launch(outlast_the_timeout, (tmp_path,), 2, timeout=2, warn_after=1, join_timeout=60) == [1, 1]
    assert "waited" not in capfd.readouterr().err


def fail_on(rank):
    with safeddp.main_first():
        if safeddp.context().rank == rank:
            raise OSError("no space")


@pytest.mark.parametrize("rank", [0, 2])
def test_a_failure_raises_on_all(three_ranks, rank):
    messages = three_ranks(failure, fail_on, rank)
    assert messages.pop(rank) == "OSError: no space"
    assert all(f"failed on rank {rank}" in each and "in fail_on" in each and "no space" in each for each in messages)


def inside(call):
    with safeddp.main_first():
        call()


@pytest.mark.parametrize(
    "call",
    [
        dist.barrier,
        lambda: dist.all_reduce(torch.ones(1)),
        lambda: safeddp.gather([1]),
        lambda: safeddp.prepare(torch.nn.Linear(1, 1)),
        lambda: safeddp.SharedCacheDataset([1], None),
        lambda: inside(list),
    ],
)
def test_a_collective_inside_raises_and_the_job_can_go_on(two_ranks, call):
    for message in two_ranks(failure, inside, call):
        assert "is collective, but inside main_first()" in message
        assert "test_main_first.py:" in message
    assert two_ranks(lambda: dist.barrier() or safeddp.reduce(1, "sum")) == [2, 2]


def test_one_process_refuses_it_too():
    assert "Move it out of the block" in failure(inside, lambda: safeddp.reduce(1))


def save_and_load(path):
    with safeddp.main_first():
        safeddp.save_checkpoint(path, {"rank": safeddp.context().rank})
        return safeddp.load_checkpoint(path, collective=False)


def test_a_load_does_not_wait_for_the_save_that_rank_zero_has_made(two_ranks, tmp_path):
    assert two_ranks(save_and_load, tmp_path / "a.pt") == [{"rank": 0}] * 2
