"""What only a GPU can show. One is enough: NCCL runs with one rank, and two gloo ranks share it."""

import copy
import threading

import pytest
import torch
import torch.distributed as dist
from monai.data import MetaTensor
from monai.metrics import DiceMetric
from monai.utils import get_dist_device
from torch import nn
from torch.testing import assert_close

import safeddp
from tests.helpers import ROOT, failure, run_python, save_as_if_from_gpu, write_script

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def one_gpu(request, monkeypatch):
    for name, value in request.config.gpu_environment.items():
        monkeypatch.setenv(name, value)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 3, 1), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.Conv2d(3, 2, 1))


def with_nccl(local_rank, path):
    dist.init_process_group("nccl", "tcp://127.0.0.1:23456", world_size=1, rank=0)
    model = safeddp.prepare(network())
    model(MetaTensor(torch.randn(2, 1, 4, 4))).sum().backward()
    dice = DiceMetric()
    dice(torch.ones(1, 1, 2, 2).cuda(), torch.ones(1, 1, 2, 2).cuda())
    in_thread = []
    thread = threading.Thread(target=lambda: in_thread.append(torch.ones(1, device="cuda").device))
    thread.start()
    thread.join()
    return {
        "devices": {safeddp.context().device, get_dist_device(), torch.load(path)["weight"].device, *in_thread},
        "checkpoint": str(safeddp.load_checkpoint(path)["weight"].device),
        "backend": dist.get_backend(),
        "dice": safeddp.aggregate(dice).item(),
        "gradient": [model.module[0].weight.grad],
        "other": failure(torch.cuda.set_device, 1),
    }


def test_one_nccl_rank(tmp_path):
    save_as_if_from_gpu({"weight": torch.ones(1)}, tmp_path / "model.pt")
    (found,) = safeddp.launch(with_nccl, args=(tmp_path / "model.pt",))
    assert not torch.cuda.is_initialized()
    assert found["devices"] == {torch.device("cuda:0")}
    assert (found["backend"], found["checkpoint"], found["dice"]) == ("nccl", "cpu", 1)
    assert found["gradient"][0].device.type == "cpu"
    assert "selects GPU 1" in found["other"]
    with pytest.raises(safeddp.LaunchError, match="2 ranks and 1 GPUs"):
        safeddp.launch(print, nprocs=2)


def sharing_a_gpu(local_rank):
    for sizes, half in [([2, 2], False), ([1, 4], False), ([0, 3], False), ([0, 3], True)]:
        dtype = torch.float32 if half else torch.float64
        alone = network().to("cuda", dtype)
        model = safeddp.prepare(copy.deepcopy(alone))
        batch = torch.randn(sum(sizes), 1, 4, 4, dtype=dtype)
        with torch.autocast("cuda", enabled=half):
            expected, output = alone(batch.cuda()), model(MetaTensor(batch.split(sizes)[local_rank]))
        expected.square().sum().backward()
        (output.square().sum() * 2).backward()  # DDP averages
        assert_close(
            (safeddp.gather(output), [each.grad for each in model.parameters()], list(model.buffers())),
            (expected, [each.grad for each in alone.parameters()], list(alone.buffers())),
            atol=5e-2 if half else 1e-9,
            rtol=5e-2 if half else 0,
        )
    return safeddp.context().device


def pinned(local_rank):
    samples = [
        {"image": MetaTensor(torch.full((1, 40, 40, 40), float(index)), meta={"n": index})} for index in range(12)
    ]
    batches = list(safeddp.eval_loader(samples, 2, num_workers=2, pin_memory=True))
    return [
        (each["image"].is_pinned(), each["image"].cuda().max().item(), each["image"].meta["n"][1]) for each in batches
    ]


def test_pin_memory():
    assert safeddp.launch(pinned) == [[(True, index, index) for index in range(1, 12, 2)]]


def test_batch_norm_on_two_ranks_that_share_a_gpu():
    assert safeddp.launch(sharing_a_gpu, nprocs=2, backend="gloo", timeout=60) == [torch.device("cuda:0")] * 2


def test_launch_after_the_caller_has_used_cuda():
    code = "import torch, safeddp; x = torch.ones(2).cuda(); print(safeddp.launch(lambda rank: (x + 1).sum().item()))"
    assert run_python("-c", code)[1].endswith("[4.0]\n")


def test_two_nccl_tasks_on_one_gpu_are_refused(tmp_path):
    script = write_script(tmp_path, "import safeddp; safeddp.init()")
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    assert "ranks 0-1 all have GPU-" in run_python("-m", "torch.distributed.run", *options, script)[1]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ["swinunetr", "mil", "lightning_segmentation"])
def test_a_tutorial_runs(name, tmp_path):
    status, output = run_python(ROOT / f"tutorials/{name}.py", "--epochs", 1, "--out", tmp_path, limit=500)
    assert status == 0, output
