"""A load after a save that is not collective, with rank 0 behind the others."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safeddp
from safeddp.checkpoint import pending
from safeddp.distributed import ranks
from safeddp.session.options import Timeouts
from safeddp.utils import timing
from tests.events import marking_a_load
from tests.helpers import caught_warnings, failure, run_python, wait_until, write_script

pytestmark = pytest.mark.internals


def save(path, value):
    safeddp.save_checkpoint(path, {"model": {"weight": torch.full((1, 1), float(value))}})


def by_torch(path):
    return torch.load(path)["model"]["weight"].item()


def by_load_checkpoint(path):
    return safeddp.load_checkpoint(path, collective=False)["model"]["weight"].item()


def by_load_weights(path):
    safeddp.load_weights(model := nn.Linear(1, 1, bias=False), path)
    return model.weight.item()


def begin(path):
    save(path, 1)
    dist.barrier()
    return dist.get_rank()


def late_save(path, load, history):
    rank = begin(path)
    if history == "sends":  # which gloo counts among a rank's collectives
        for _ in range(3 * (rank != 1)):
            dist.send(torch.ones(1), 2) if rank == 0 else dist.recv(torch.ones(1), 0)
    elif history == "training":
        safeddp.prepare(nn.Linear(1, 1))(torch.ones(1, 1)).sum().backward()
    elif history == "an earlier save":
        save(path, 2)
    elif history == "a new group":
        save(path, 2)
        dist.barrier(dist.new_group())
    elif history == "one of rank 0's own" and rank == 0:
        save(path, 2)
    elif history == "another file" and rank == 0:
        save(path.with_name("last.pt"), 2)
    if rank == 0:
        wait_until(lambda: len(list(path.parent.glob("*.loads"))) == 2)
    save(path, 3)
    with marking_a_load(path.with_name(f"{rank}.loads")):
        loaded = load(path.parent / ".." / path.parent.name / path.name)
    dist.barrier()
    return loaded


@pytest.mark.parametrize(
    ("load", "history"),
    [(by_load_weights, "training")]
    + [(by_load_checkpoint, each) for each in ("sends", "an earlier save", "a new group", "another file")]
    + [(by_load_checkpoint, "one of rank 0's own")],
)
def test_a_load_waits_for_rank_0s_save(three_ranks, tmp_path, load, history):
    assert three_ranks(late_save, tmp_path / "best.pt", load, history) == [3, 3, 3]


def save_after_the_others_read(path):
    if begin(path) == 0:
        wait_until(path.with_suffix(".read").exists)
    save(path, 2)
    stock = by_torch(path)
    path.with_suffix(".read").touch()
    return stock, by_load_weights(path)


def test_torchs_own_load_reads_the_previous_file(two_ranks, tmp_path):
    assert two_ranks(save_after_the_others_read, tmp_path / "best.pt") == [(2, 2), (1, 2)]


def no_save(path, case):
    rank = begin(path)
    group = dist.new_group() if case == "other group" else None
    if case == "fails":
        outcome = failure(safeddp.save_checkpoint, path, {"model": len})
        if rank == 0:
            assert "could not be read back" in outcome
            wait_until(path.with_suffix(".read").exists)
    elif rank == 1:
        save(path, 2)
    elif case == "other path":
        save(path.with_name("rank0.pt"), 2)
    group = dist.new_group() if case == "later group" else group
    with caught_warnings() as caught:
        loaded = by_load_weights(path)
    if rank == 1:
        path.with_suffix(".read").touch()
    safeddp.gather([0]) if case == "gather" else dist.barrier(group)
    return loaded, caught


@pytest.mark.parametrize("case", ["barrier", "gather", "other group", "later group", "fails", "other path"])
def test_a_load_does_not_wait_for_a_save_that_rank_0_does_not_make(two_ranks, tmp_path, case):
    assert two_ranks(no_save, tmp_path / "best.pt", case) == [(1, [])] * 2


def rank_0_stands_still(path, has_session):
    if begin(path) == 0:
        return wait_until(path.with_suffix(".read").exists)
    with contextlib.ExitStack() as stack:
        if has_session:
            stack.enter_context(mock.patch.object(ranks.session().group, "timeouts", Timeouts.of(timeout=0.5)))
        else:
            stack.enter_context(mock.patch.object(ranks, "_session", None))
            stack.enter_context(mock.patch.object(pending, "_watched", None))
            stack.enter_context(mock.patch.object(timing, "UNWATCHED_SAVE_WAIT", 0.5))
        save(path, 2)
        with caught_warnings() as caught:
            message = failure(by_load_weights, path)
    path.with_suffix(".read").touch()
    return message, caught


def test_giving_up_is_never_silent(two_ranks, tmp_path):
    message, _ = two_ranks(rank_0_stands_still, tmp_path / "a.pt", True)[1]
    assert "rank 0 has neither finished that save nor gone on to a collective" in message
    message, (warning,) = two_ranks(rank_0_stands_still, tmp_path / "b.pt", False)[1]
    assert message == "no error"
    assert "may load an older file" in warning


def older_copy(path):
    if begin(path) == 0:
        os.utime(path, (0, 0))  # as another node's own disk would show it
    dist.barrier()
    with caught_warnings() as caught:
        by_load_weights(path)
    return caught


def test_a_file_older_than_rank_0s_is_warned_of(two_ranks, tmp_path):
    first, (second,) = two_ranks(older_copy, tmp_path / "best.pt")
    assert first == []
    assert "older than the file that rank 0 saved" in second


@pytest.mark.preloaded
def test_rank_0_may_destroy_the_group_or_return(tmp_path):
    script = """
    import pathlib, torch.distributed as dist, safeddp
    from tests.events import marking_a_load, wait_until

    def worker(rank):
        dist.destroy_process_group()
        wait_until(lambda: rank or pathlib.Path("loads").exists())
        safeddp.save_checkpoint("best.pt", {"epoch": 1})
        with marking_a_load(pathlib.Path("loads")):
            loaded = [safeddp.load_checkpoint("best.pt")["epoch"]]
        if rank == 1:
            safeddp.save_checkpoint("best.pt", {"epoch": 2})
            loaded.append(safeddp.load_checkpoint("best.pt", collective=False)["epoch"])
        return loaded

    if __name__ == "__main__":
        print(safeddp.launch(worker, nprocs=2, timeout=60))
    """
    status, output = run_python(write_script(tmp_path, script), cwd=tmp_path)
    assert (status, output.splitlines()[-1]) == (0, "[[1], [1, 1]]")
