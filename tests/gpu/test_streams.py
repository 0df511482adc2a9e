"""torch's stream sanitizer follows events and streams on the host, so it sees races on simulated GPUs too."""

import pytest
import torch
from monai.losses import DiceCELoss
from torch import nn

import safeddp
from tests.helpers import failure

pytestmark = [pytest.mark.gpu, pytest.mark.internals]


def train():
    torch.manual_seed(0)
    model = safeddp.prepare(nn.Sequential(nn.Conv2d(1, 3, 1), nn.BatchNorm2d(3), nn.ReLU(inplace=True)))
    optimizer, loss = torch.optim.AdamW(model.parameters()), safeddp.sync_loss(DiceCELoss(softmax=True, batch=True))
    state = {"model": model, "optimizer": optimizer}
    loader = safeddp.train_loader([(torch.rand(1, 4, 4), torch.rand(3, 4, 4)) for _ in range(16)], pin_memory=True)
    for group in safeddp.accumulate(loader, model, 2):
        optimizer.zero_grad()
        for images, labels in group:
            (value := loss(model(images), labels.cuda(non_blocking=True))).backward()
        optimizer.step()
        safeddp.reduce(value)
    safeddp.save_checkpoint("last.pt", state, collective=True)
    safeddp.load_checkpoint("last.pt", into=state)
    with torch.no_grad():
        safeddp.gather(model.eval()(torch.rand(2, 1, 4, 4)))


def sanitized(rank, has_race):
    from torch.cuda._sanitizer import cuda_sanitizer

    if has_race:
        torch.cuda.Stream.wait_stream = lambda *_: None  # so the model reads its input while that is being copied
    cuda_sanitizer.enable()
    try:
        return failure(train)
    finally:
        cuda_sanitizer.disable()


def test_the_sanitizer_finds_no_race_in_training(gpus):
    tasks = gpus.start_ranks(sanitized, False)
    assert [(task.result(), "data race" in task.log) for task in tasks] == [("no error", False)] * 2, tasks[0].log


def test_the_sanitizer_finds_a_planted_race(gpus):
    for task in gpus.start_ranks(sanitized, True):
        assert (task.result().partition(":")[0], "data race" in task.log) == ("CUDASanitizerErrors", True)
