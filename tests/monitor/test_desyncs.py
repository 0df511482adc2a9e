"""Each fault ends a real job with one report. benchmarks/bench_monitor.py measures how soon."""

import re
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import safeddp
from tests.events import until_ahead, until_returned
from tests.helpers import failure, run_python, write_script

pytestmark = pytest.mark.internals


def uneven_batches(rank):
    model = DistributedDataParallel(nn.Linear(3, 2))
    for _ in range(3 + rank):
        model(torch.ones(3)).sum().backward()
    dist.all_reduce(torch.ones(1))


def skipped_backward(rank):
    model = safeddp.prepare(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)))
    for step in range(4):
        loss = model(torch.randn(2, 3)).sum()
        if (rank, step) != (1, 2):
            loss.backward()


def swapped(rank):
    calls = [lambda: dist.all_reduce(torch.ones(3)), lambda: dist.broadcast(torch.ones(3), 0)]
    for call in calls[:: 1 if rank else -1]:
        call()


def garbage(rank):
    value = torch.ones(3, 2, dtype=torch.int32 if rank else torch.float32)
    dist.all_reduce(value)
    return value.flatten()[0].item()


def sizes(rank):
    dist.all_gather([torch.ones(2 + rank)] * 2, torch.ones(2 + rank))


def returns_first(rank):
    if rank:
        until_returned(0)
        dist.barrier()


def returns_last(rank):
    dist.barrier() if rank else until_ahead([1])


def in_a_subgroup(rank):
    group = dist.new_group([1, 2])
    dist.broadcast(torch.ones(1), rank, group=group) if rank else time.sleep(600)


def in_different_groups(rank):
    group = dist.new_group()
    for _ in tqdm(torch.utils.data.DataLoader(range(9), num_workers=1)):  # whose threads start no collective
        dist.all_reduce(torch.ones(1), group=group if rank else None)


def in_a_group_that_one_has_destroyed(rank):
    group = dist.new_group()
    dist.barrier(group)
    if rank == 0:
        dist.barrier(group)
    dist.destroy_process_group(group)
    dist.barrier()


def in_groups_whose_keys_collide(rank):
    dist.new_group([0])  # so that the ranks have different slots left
    for _ in range(61):  # with the default group, the private one and that, the next is the 65th
        group = dist.new_group()
        dist.barrier()  # gloo fails if a peer leaves while this rank is still connecting
        dist.destroy_process_group(group)
    for _ in range(3):
        group = dist.new_group()
    dist.all_reduce(torch.ones(1, dtype=torch.int32 if rank else torch.float32), group=group)


def early_break(rank):
    model = safeddp.prepare(nn.Linear(3, 2))
    for step in range(4):
        model(torch.randn(2, 3)).sum().backward()
        if (rank, step) == (1, 2):
            break
    dist.barrier()


def different_models(rank):
    DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3 + rank)))


def dice_of(cases):
    from monai.metrics import DiceMetric

    dice = DiceMetric()
    for _ in range(cases):
        dice(torch.ones(1, 2, 2, 2), torch.ones(1, 2, 2, 2))
    return dice


def metric_on_one_rank(rank):
    dice = dice_of(1)
    if rank == 0:
        dice.aggregate()
    dist.all_reduce(torch.ones(2))


def empty_rank(rank):
    dice_of(1 - rank).get_buffer()
    safeddp.gather([rank])


def per_batch(rank):
    for _ in safeddp.eval_loader(range(3)):
        safeddp.aggregate(dice_of(1))
    dist.barrier()


LINE = r"test_desyncs.py:\d+ in "
FAULTS = {
    uneven_batches: [
        rf"rank 0 +all_reduce +float32\[1\] +{LINE}uneven_batches +dist.all_reduce",
        rf"rank 1 +all_reduce +float32\[8\] +{LINE}uneven_batches .*backward\(\)",
        "same number of batches",
    ],
    skipped_backward: [
        r"rank 0 +all_reduce .*loss.backward",
        r"rank 1 +all_gather .*loss = model",
        r"makes some\.\n- No rank may skip backward",
    ],
    swapped: [r"disagree about collective 1\.", r"rank 0 +broadcast", r"rank 1 +all_reduce", "same order"],
    garbage: [r"rank 0 +all_reduce +float32\[3, 2\]", r"ranks 1-2 +all_reduce +int32\[3, 2\]", "same dtype and size"],
    sizes: [r"rank 0 +all_gather +float32\[2\]", r"rank 1 +all_gather +float32\[3\]", "safeddp.gather"],
    returns_first: [r"rank 0 +returned", rf"rank 1 +barrier +{LINE}returns_first"],
    returns_last: [r"rank 0 +returned", rf"rank 1 +barrier +{LINE}returns_last"],
    in_a_subgroup: ["of the group of ranks 1-2", r"rank 2 +broadcast \(root 1\)", "same src"],
    in_different_groups: ["wait for each other in different groups", rf"ranks 0-1 +all_reduce .*{LINE}"],
    in_a_group_that_one_has_destroyed: ["wait for each other in different groups", rf"rank 1 +barrier +{LINE}"],
    in_groups_whose_keys_collide: ["collective 1 of the group of ranks 0-1", r"rank 1 +all_reduce +int32"],
    early_break: [r"rank 0 +all_reduce .*backward", r"rank 1 +barrier", "leave the loop early"],
    different_models: ["models differ", r"rank 0 +1.weight float32\[3, 2\]", r"rank 1 +1.weight float32\[4, 2\]"],
    metric_on_one_rank: [r"rank 0 +all_gather .*dice.aggregate\(\)", r"aggregate\(\) is one: call it on all ranks"],
    empty_rank: [r"rank 0 +all_gather .*get_buffer", r"rank 1 +gather\(\)", "had no cases"],
    per_batch: [r"rank 0 +aggregate\(\)", r"rank 1 +barrier", "move it out of the loop"],
}


def together(rank, fault):
    if fault is garbage and rank == 0:
        until_ahead([1, 2])
    fault(rank)


@pytest.mark.preloaded
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_fault_is_reported(fault):
    with pytest.raises(safeddp.DesyncError) as caught:
        safeddp.launch(together, (fault,), 3 if fault in (garbage, in_a_subgroup) else 2, timeout=60)
    for pattern in FAULTS[fault]:
        assert re.search(pattern, str(caught.value)), str(caught.value)


def stock_outcomes(rank):
    dist.init_process_group("gloo", timeout=timedelta(seconds=3))
    return garbage(rank), failure(swapped, rank)


@pytest.mark.preloaded
def test_stock_gives_garbage_or_waits_for_its_timeout():
    results = safeddp.launch(stock_outcomes, nprocs=2, disable=["desync_monitor"])
    assert all(total != 2 for total, _ in results)
    assert any("Timed out" in outcome for _, outcome in results)


@pytest.mark.preloaded
def test_stock_aborts_on_different_sizes():
    with pytest.raises(safeddp.WorkerError, match=r"SIGABRT|op.nbytes"):
        safeddp.launch(sizes, nprocs=2, disable=["desync_monitor"], timeout=20)


def validate_slowly(seconds):
    time.sleep(seconds)


def late(rank):
    for seconds in (1.5, 1.5, 600):
        if rank == 0:
            validate_slowly(seconds)
        dist.barrier()


@pytest.mark.preloaded
def test_a_late_rank_earns_one_notice_and_the_timeout_the_same_report(capfd):
    with pytest.raises(safeddp.DesyncError) as caught:
        safeddp.launch(late, nprocs=2, warn_after=0.7, timeout=4)
    notices = capfd.readouterr().err.split("safeddp: ")[1:]
    assert len(notices) == 1
    for report, collective in ((notices[0], 1), (str(caught.value), 3)):
        assert re.search(rf"rank 1 waited \d s for rank 0 at collective {collective}\.", report)
        assert re.search(rf"rank 1 +barrier +{LINE}late", report)
        assert re.search(r"The stack of rank 0:(?s:.*)in validate_slowly\n +time.sleep", report)
    assert "timeout of 4 s" in str(caught.value)


def test_under_torchrun_with_init(tmp_path):
    source = """
    import torch, torch.distributed as dist, safeddp
    if safeddp.init().is_main:
        dist.all_reduce(torch.ones(3))
    """
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    status, output = run_python("-m", "torch.distributed.run", *options, write_script(tmp_path, source))
    assert status == 1
    assert output.count("DesyncError: the ranks disagree about collective 1.") == 1
    assert re.search(r"rank 0 +all_reduce +float32\[3\] +train.py:4 in <module>.*\n +rank 1 +returned", output)
