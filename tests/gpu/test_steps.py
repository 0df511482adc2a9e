"""The helpers of a training step on NCCL ranks."""

import pytest
import torch
from monai.losses import DiceCELoss
from monai.metrics import CumulativeAverage, MSEMetric
from torch.testing import assert_close

import safeddp
from tests.gpu.probes import host_waits
from tests.training import test_accumulate, test_sync_loss

pytestmark = [pytest.mark.gpu, pytest.mark.internals]


def steps(rank):
    for sizes in [1, 2], [3, 0]:
        for name in "dice and CE", "generalized", "weighted CE that ignores", "deep supervision", "own forward":
            found = test_sync_loss.step(name, sizes, safeddp.sync_loss, device="cuda")
            assert found[0].is_cuda
            test_sync_loss.assert_equals_one_process(found, name, sizes)
    weights, joins = test_accumulate.train()
    assert_close(weights, test_accumulate.one_process(), atol=1e-9, rtol=0, check_device=False)
    return joins, "not all-reduced" in test_accumulate.leave_early(safeddp.prepare, "break")


def test_sync_loss_and_accumulate_equal_one_process(gpus):
    assert gpus.on_ranks(steps) == [(6, True)] * 2


def helpers(rank, folder):
    device = safeddp.context().device
    own = torch.full((1 + rank,), 2.0, device=device, requires_grad=True)
    safeddp.gather(own, grad=True).square().sum().backward()
    mean = safeddp.reduce({"a": own.sum() if rank else 1.0, "b": torch.tensor(rank)})
    weighed = safeddp.reduce(own.sum() if rank else None, weight=rank)
    with safeddp.main_first():
        (folder / "made").touch()
    state = {"loss": CumulativeAverage(), "error": MSEMetric()}
    for value in own.detach()[None, :1], 2 * own.detach()[None, :1]:
        state["loss"].append(value.sum())
        state["error"](value, 0 * value)
        safeddp.save_checkpoint(folder / "last.pt", state, collective=True)
        safeddp.load_checkpoint(folder / "last.pt", into=state)
    on_gpu = [own.grad[0], mean["a"], weighed, safeddp.broadcast(own.detach(), 1)[1], safeddp.gather(own.sum())[1]]
    assert [each.device for each in on_gpu] == [device] * 5
    return [float(each) for each in (*on_gpu, mean["b"], *map(safeddp.aggregate, state.values()))]


def test_values_stay_on_each_ranks_gpu(gpus, tmp_path):
    assert gpus.on_ranks(helpers, tmp_path) == [[8, 2.5, 4, 2, 4, 0.5, 3, 10]] * 2


def waits_in_a_step(rank):
    model, loss = safeddp.prepare(torch.nn.Conv2d(1, 3, 1)), DiceCELoss(softmax=True, batch=True)
    images, labels = torch.rand(2, 1, 4, 4).cuda(), torch.rand(2, 3, 4, 4).cuda()
    optimizer, losses = (
        torch.optim.SGD(model.parameters(), 0.1),
        [safeddp.sync_loss(each) for each in (loss, loss.forward)],
    )

    def step():
        for group in safeddp.accumulate([images] * 2, model, 2):
            for batch, synced in zip(group, losses, strict=True):
                with torch.autocast("cuda"):
                    value = synced(model(batch), labels)
                value.backward()
            optimizer.step()
            safeddp.reduce(value)

    for _ in range(13):  # DDP times its first ten steps
        step()
    with host_waits() as found:
        step()
    return found[0]


def test_a_step_never_makes_the_host_wait(gpus):
    assert gpus.on_ranks(waits_in_a_step) == [0, 0]
