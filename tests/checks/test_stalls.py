"""One job with warn_after=1 goes through stalls, each of which lasts until its notice, and through long work."""

import ctypes
import json
import os
import re
import sys
import time
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from monai import transforms as T
from monai.data import CacheDataset, Dataset, ThreadDataLoader
from torch import nn
from torch.utils.data import DataLoader

import safeddp
from safeddp.diagnostics.desync import reports
from tests.checks.timed import SlowAugment, SlowToSave
from tests.helpers import run_python

pytestmark = pytest.mark.internals
LONG = 2.5
NAMES = [f"case{index}.nii" for index in range(8)]


def until_told(sleep=time.sleep):
    deadline = time.monotonic() + 30
    while not os.path.exists("told") and time.monotonic() < deadline:
        sleep(1)


def read_scan(name):
    if name in ("case4.nii", "case5.nii"):
        until_told(ctypes.PyDLL(None).sleep if torch.utils.data.get_worker_info() else time.sleep)  # with the GIL
    return torch.ones(4)


def deep(depth):
    return T.Compose([deep(depth - 1)], map_items=depth % 2 == 0) if depth else read_scan


def in_workers(rank):
    options = {"num_workers": 3, "multiprocessing_context": "fork", "shuffle": False}
    list(safeddp.train_loader(Dataset(NAMES, read_scan), 1, **options))


def in_the_rank(rank):
    list(DataLoader(Dataset(NAMES, deep(5)), batch_size=2))


def in_a_thread(rank):
    list(ThreadDataLoader(Dataset(NAMES, read_scan), batch_size=2))


def in_one_ranks_workers(rank):
    list(DataLoader(Dataset(NAMES[: 4 + 4 * rank], read_scan), num_workers=1, multiprocessing_context="fork"))
    dist.barrier()


def at_different_lines(rank):
    while rank == 0 and not os.path.exists("told"):
        time.sleep(1)
    until_told()


def polls(rank):
    while not os.path.exists("told"):
        time.sleep(0.5)
        time.sleep(0.5)


def is_late_twice(rank):
    for hangs in False, True:
        if rank and not hangs:
            polls(rank)
            os.remove("told")
        elif rank:
            list(DataLoader(Dataset(NAMES[4:5], read_scan)))
        dist.barrier()


def one_rank_goes_on(rank):
    for _ in DataLoader(range(25)) if rank else [0]:
        time.sleep(0.1 if rank else LONG)


def validates(rank):
    with torch.no_grad():
        for _ in safeddp.eval_loader(range(2)):
            time.sleep(LONG)


def saves(rank):
    torch.save({"model": SlowToSave(LONG)}, f"{rank}.pt")


def fills_caches(rank):
    slow = T.Lambda(lambda case: time.sleep(LONG) or case)
    CacheDataset([1], [slow, SlowAugment(0)], progress=False)
    safeddp.SharedCacheDataset([1, 2], [slow], progress=False)


def computes(rank):
    deadline, layer = time.monotonic() + LONG, nn.Linear(64, 64)
    all(layer(torch.ones(64)) is not None and time.monotonic() < deadline for _ in range(10**9))


def outlives_rank_zero(rank):
    if rank == 1:
        until_told()


STALLS = [in_workers, in_the_rank, in_a_thread, in_one_ranks_workers, at_different_lines, polls, is_late_twice]
LONG_WORK = [one_rank_goes_on, validates, saves, fills_caches, computes]


def job(rank):
    def note(text, **_):
        with open(f"{scenario.__name__}.notices", "a") as file:
            print(json.dumps(text.removeprefix("safeddp: ")), file=file)
        Path("told").touch()

    # Their first use imports modules, at which one rank may truly be a second late.
    list(safeddp.train_loader(safeddp.SharedCacheDataset([1, 2], [T.Identity()], progress=False)))
    dist.barrier()
    reports.print = note
    sys.modules.setdefault("ipykernel", types.ModuleType("ipykernel"))  # a library may import it, outside any notebook
    for scenario in (*STALLS, *LONG_WORK, outlives_rank_zero):
        scenario(rank)
        if scenario is not outlives_rank_zero:
            dist.barrier()
            Path("told").unlink(missing_ok=True)
            dist.barrier()


@pytest.fixture(scope="module")
def notices(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stalls")
    status, output = run_python("-m", __name__, cwd=folder)
    assert (status, "Traceback" in output) == (0, False), output
    return {each.stem: list(map(json.loads, each.read_text().splitlines())) for each in folder.glob("*.notices")}


@pytest.mark.slow
def test_ranks_that_wait_for_workers_show_the_cases_and_the_workers_stacks(notices):
    (text,) = notices["in_workers"]
    assert re.match(r"ranks 0-1 made no progress for \d+ s.\n  ranks 0-1   test_stalls.py:\d+ in in_workers", text)
    for case in (4, 5):
        assert re.search(rf"batch 3 of its loader: case{case}.nii.\n  Its worker 2, process \d+, is at:", text), text
    assert text.count("in read_scan") == text.count("    sleep(1)") == 2


def test_the_loops_own_line_and_the_stuck_one_are_both_shown(notices):
    (text,) = notices["in_the_rank"]
    assert re.search(r"in in_the_rank\n.*in until_told.*batch 3 of its loader: case4.nii, case5.nii", text, re.S), text


def test_a_thread_that_loads_is_followed(notices):
    (text,) = notices["in_a_thread"]
    assert re.search(r"in in_a_thread.*case4.nii, case5.nii.\n  The thread that loads .*in read_scan", text, re.S), text


def test_where_others_wait_in_a_collective_there_is_still_one_notice_with_the_same_details(notices):
    (text,) = notices["in_one_ranks_workers"]
    assert re.match(r"rank 0 waited .* for rank 1.*in in_one_ranks_workers.*case4.nii.*in read_scan", text, re.S), text


def test_each_ranks_line_is_shown(notices):
    (text,) = notices["at_different_lines"]
    assert re.search(r"rank 0 .* in at_different_lines +time.sleep\(1\)\n +rank 1 .* in until_told", text), text


def test_a_loop_that_polls_at_two_lines_is_a_stall(notices):
    (text,) = notices["polls"]
    assert re.match(r"ranks 0-1 made no progress.* in polls", text, re.S), text


def test_a_rank_that_is_late_again_from_another_line_is_reported_again(notices):
    first, second = notices["is_late_twice"]
    assert ("case4.nii" in first, "case4.nii" in second) == (False, True)


def test_a_rank_that_stalls_after_rank_zero_has_left_says_so_itself(notices):
    (text,) = notices["outlives_rank_zero"]
    assert text.startswith("rank 1 made no progress")


@pytest.mark.parametrize("work", LONG_WORK)
def test_long_work_is_no_stall(notices, work):
    assert [each for each in notices.get(work.__name__, []) if "no progress" in each] == []


if __name__ == "__main__":
    safeddp.launch(job, nprocs=2, warn_after=1)
