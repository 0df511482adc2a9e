"""`safeddp rehearse` on scripts that cannot run without a GPU."""

import itertools
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safeddp.rehearsal import cuts
from tests.helpers import command, run_python, save_as_if_from_gpu, write_script

SCRIPT = Path(__file__).with_name("gpu_script.py")


def rehearse(folder, *args):
    status, output = command("rehearse", "--gpus", 2, *args, cwd=folder)
    assert "WILL WRITE its own output files" in output.splitlines()[0]
    assert "cannot check GPU memory, mixed precision, NCCL itself" in output.splitlines()[-1]
    assert "Exception ignored" not in output
    return status, output.partition("\nRehearsal: ")[2]


@pytest.mark.internals
def test_a_gpu_script_runs_through_and_its_bad_habits_are_listed(tmp_path):
    assert "this script needs a GPU" in run_python(SCRIPT)[1]
    save_as_if_from_gpu({"other.weight": torch.ones(1)}, tmp_path / "weights.pt", "cuda:0")
    status, summary = rehearse(tmp_path, "--steps", 3, SCRIPT, "--weights", "weights.pt")
    assert summary.startswith("0 fault(s) and 4 warning(s). The script ran to its end."), summary
    assert status == 0
    for line, text in [
        ("model.load_state_dict", "NOTHING WAS LOADED"),
        ("model.load_state_dict", "Rank 1 loads a checkpoint onto GPU 0"),
        ("for batch in loader", r"set_epoch\(\) was not called"),
        ("for batch in DataLoader", "pads 41 cases to 42"),
    ]:
        assert re.search(rf"WARNING  gpu_script.py:\d+ in main_worker +{line}.*\n.*{text}", summary)
    saved = [torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)]
    assert [(each["steps"], len(each["seen"])) for each in saved] == [(3, 6)] * 2
    alone = torch.nn.BatchNorm1d(4, momentum=None)
    for batch in torch.cat([each["seen"] for each in saved], dim=1):
        alone(batch)
    torch.testing.assert_close(saved[0]["model"]["0.running_var"], alone.running_var)


@pytest.mark.parametrize(
    ("options", "fault", "expected"),
    [
        (
            ["--nodes", 2],
            "global rank",
            r"gpu_script.py:\d+ .*batch.cuda.*\n +Rank [23] puts a tensor on GPU [23], but sees only 2",
        ),
        ([], "gpu 0", r"gpu_script.py:\d+ .*batch.cuda.*\n +Rank 1 puts a tensor on GPU 0, but its own is GPU 1"),
        (["--steps", 2], "uneven", r"DesyncError.*\n +rank 0 .*gpu_script.py:\d+ .*\n +rank 1 .*gpu_script.py:\d+"),
    ],
)
def test_a_fault_that_would_end_the_real_job(tmp_path, options, fault, expected):
    status, summary = rehearse(tmp_path, *options, SCRIPT, "--fault", fault)
    assert status == 1
    assert summary.startswith("1 fault(s)")
    assert re.search(expected, summary), summary


def test_a_script_for_torchrun_on_two_nodes_whose_fault_is_swallowed(tmp_path):
    source = """
    import os, sys, torch
    torch.distributed.init_process_group("nccl")
    assert (sys.argv[1], os.environ["WORLD_SIZE"]) == (os.environ["GROUP_RANK"], "2")
    try:
        torch.ones(1).cuda(5)
    except Exception:
        pass
    """
    status, summary = rehearse(tmp_path, "--nodes", 2, "--nprocs", 1, write_script(tmp_path, source), "{node}")
    assert status == 1
    assert "1 fault(s) and 1 warning(s). The script ran to its end.\nFAULT  train.py:6" in summary
    assert "The script ran 2 rank(s) on 4 GPUs" in summary


def test_a_script_that_starts_no_ranks_has_not_been_rehearsed(tmp_path):
    status, summary = rehearse(tmp_path, write_script(tmp_path, ""))
    assert status == 1
    assert "started no ranks" in summary


@given(
    st.lists(st.lists(st.integers(6, 12) | st.integers(100, 103), min_size=1, max_size=4), max_size=3),
    st.integers(1, 2),
)
def test_a_cut_keeps_equal_lengths_equal_and_unequal_ones_unequal(arrivals, steps):
    decided = {}
    for lengths in arrivals:  # ranks that come late cannot change what the others have begun
        before, decided = decided, cuts.cut_lengths(decided, lengths, steps)
        assert decided.items() >= before.items()
    assert len(set(decided.values())) == len(decided)
    assert all(1 <= cut <= min(length, steps + len(decided)) for length, cut in decided.items())


def test_a_cut_pass_ends_with_the_real_last_batch_and_a_stream_stays_whole(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(5))

    with cuts.passes_cut(str(tmp_path), 2):
        loader = torch.utils.data.DataLoader(range(9), 2)
        assert (len(loader), [batch.tolist() for batch in loader]) == (2, [[0, 1], [8]])
        assert len(list(torch.utils.data.DataLoader(Stream()))) == 5
        assert list(torch.utils.data.DataLoader([])) == []
        endless = torch.utils.data.DataLoader(range(9), 2)
        object.__setattr__(endless, "batch_sampler", itertools.repeat([0]))
        assert len(list(itertools.islice(endless, 7))) == 7
    assert len(loader) == 5


def test_loaders_that_ranks_make_at_different_lines_stay_uneven(tmp_path, monkeypatch):
    monkeypatch.setattr(cuts, "PEER_SECONDS", 0)
    monkeypatch.setattr(cuts.ranks, "world", lambda: (0, 2))
    with cuts.passes_cut(str(tmp_path), 3):
        first = torch.utils.data.DataLoader(range(20))
        second = torch.utils.data.DataLoader(range(18))
        assert (len(first), len(second)) == (3, 2)
