"""On NCCL ranks the checks find what they do on the CPU, with no collective and no wait of the host."""

import re
import time

import pytest
import torch
from monai.data import MetaTensor
from monai.losses import DiceLoss
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import safeddp
from safeddp.distributed import ranks
from safeddp.session import table
from tests.checks.programs import Net, batch, sgd, train
from tests.gpu.probes import host_waits, keep_gpu_busy

pytestmark = [pytest.mark.gpu, pytest.mark.internals]
CHECKS = [each.name for each in (*table.CHECKS, table.StepTiming, table.Stillness)]


def waits_and_collectives(rank):
    cases = [MetaTensor(each, meta={"filename_or_obj": "case.nii"}) for each in torch.randn(440, 1, 4).mul(0).add(1)]
    model, loss = safeddp.prepare(nn.Sequential(nn.BatchNorm1d(1), nn.Linear(4, 4))), DiceLoss(sigmoid=True)
    optimizer, scaler = sgd(model, fused=True), torch.amp.GradScaler()
    waits = []
    for image in safeddp.train_loader(cases, 2, pin_memory=True):
        with host_waits() as found:
            optimizer.zero_grad()
            output = model(image)
            scaler.scale(loss(output, torch.ones_like(output))).backward()
            scaler.step(optimizer)
            scaler.update()
        waits += found
    return waits, sorted(ranks.session().collective_counts().values()), ranks.session().checks.observer.backwards


def test_they_add_no_wait_and_no_collective(gpus):
    checked, unchecked = (gpus.on_ranks(waits_and_collectives, disable=each) for each in ([], CHECKS))
    for (waits, counts, seen), (stock_waits, stock_counts, unseen) in zip(checked, unchecked, strict=True):
        assert (waits, counts, seen, unseen) == (stock_waits, stock_counts, 110, 0)
        assert sum(waits[12:99]) == 0  # DDP times its first steps, and every 100th


class Slow:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        time.sleep(0.1)
        return torch.ones(4)


def has_a_slow_gpu(rank):
    """The host queues the slow kernel and goes on, so its wait for the next batch costs rank 1 nothing."""
    model, total = safeddp.prepare(Net()), torch.ones(1, device="cuda")
    torch.empty(rank * 2**27, dtype=torch.uint8, device="cuda")
    for image in safeddp.train_loader(Slow()):
        torch.distributed.all_reduce(total)  # the simulator has one stream, so DDP's own wait would pass for compute
        model(image).sum().backward()
        keep_gpu_busy(0.4 * rank)


def test_the_profile_shows_the_gpus_time_and_not_the_hosts(gpus):
    tasks = gpus.start_ranks(has_a_slow_gpu, profile=True)
    assert [each.status() for each in tasks] == [0, 0]
    data, compute = re.search(r"rank 1 +[d#.]+ +(\d+)% +(\d+)%", tasks[0].log).groups()
    assert (int(data) < 10, int(compute) > 70) == (True, True), tasks[0].log
    assert re.search("for rank 1 on .*, whose compute is slow", tasks[0].log), tasks[0].log
    assert re.search(r"peak GPU memory\n  rank 0 .*% +0.0 GiB\n  rank 1 .*% +0.1 GiB", tasks[0].log), tasks[0].log


def faults(rank):
    spoilt, apart = (DistributedDataParallel(Net().cuda()) for _ in range(2))
    train(apart.module, sgd(apart), [batch(step, "cuda") for step in range(3)])
    train(spoilt, sgd(spoilt), [batch(step, "cuda") / ((step, rank) != (20, 1)) for step in range(23)])


def test_faults_are_found(gpus):
    tasks = gpus.start_ranks(faults)
    assert [each.status() for each in tasks] == [0, 0]
    assert "SafeDDPWarning" not in tasks[1].log
    assert re.search(r"\[replica_check\] .* after optimizer step 1:.*\n.*\n.*went around DDP", tasks[0].log), tasks[
        0
    ].log
    assert re.search(r"at optimizer step 21. It began on rank 1.\n.*its input was not finite", tasks[0].log)
