import argparse
import gc
import random
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from torch import nn
from torch.testing import assert_close

import safeddp
from tests.helpers import failure, save_as_if_from_gpu

pytestmark = pytest.mark.internals


class Custom:
    pass


def training_objects():
    model = safeddp.prepare(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])
    return {
        "none": None,
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "loader": safeddp.train_loader([1, 2, 3]),
    }


def step(objects):
    objects["model"](torch.randn(4, 2) + random.random() + np.random.rand()).square().sum().backward()
    objects["optimizer"].step()
    objects["optimizer"].zero_grad()
    objects["scheduler"].step()
    return [each.detach().clone() for each in objects["model"].parameters()]


def round_trip(path):
    torch.manual_seed(safeddp.context().rank)
    objects = training_objects()
    step(objects)
    safeddp.save_checkpoint(path, {**objects, "epoch": 3}, collective=True)
    unbroken = step(objects)
    restored = training_objects()
    content = safeddp.load_checkpoint(path if safeddp.context().is_main else "elsewhere.pt", into=restored)
    return unbroken, step(restored), sorted(content), content["epoch"]


def test_training_goes_on_as_if_unbroken(two_ranks, tmp_path):
    for unbroken, resumed, names, epoch in two_ranks(round_trip, tmp_path / "new/last.pt"):
        assert_close(resumed, unbroken, atol=0, rtol=0)
        assert (names, epoch) == (["epoch", "loader", "model", "none", "optimizer", "scheduler"], 3)
    assert next(iter(torch.load(tmp_path / "new/last.pt", weights_only=True)["model"])) == "0.weight"


def save_own_rank(path):
    safeddp.save_checkpoint(path, {"rank": safeddp.context().rank})
    if safeddp.context().is_main:
        safeddp.save_checkpoint(path.with_suffix(".best"), {"rank": 0})
        return safeddp.load_checkpoint(path, collective=False)


def test_saving_is_right_inside_and_outside_a_rank_check(two_ranks, tmp_path):
    assert two_ranks(save_own_rank, tmp_path / "last.pt") == [{"rank": 0}, None]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["last.best", "last.pt"]


def load_from_gpu_file(path):
    return safeddp.load_checkpoint(path)["weight"], torch.cuda.is_initialized()


def test_a_checkpoint_from_another_gpu_loads_with_none_touched(two_ranks, tmp_path):
    save_as_if_from_gpu({"weight": torch.ones(2)}, tmp_path / "gpu.pt")
    assert "CUDA" in failure(torch.load, tmp_path / "gpu.pt")
    assert_close([load_from_gpu_file(tmp_path / "gpu.pt")], [(torch.ones(2), False)])
    assert_close(two_ranks(load_from_gpu_file, tmp_path / "gpu.pt"), [(torch.ones(2), False)] * 2)


def save_collectively(path):
    safeddp.save_checkpoint(path, {"epoch": 1}, collective=True)


def load_into_own_shape(path):
    safeddp.load_checkpoint(path, into={"model": nn.Linear(1, 1 + safeddp.context().rank)})


def test_a_collective_failure_raises_on_every_rank(two_ranks, tmp_path):
    for message in two_ranks(failure, safeddp.load_checkpoint, tmp_path / "absent.pt"):
        assert message.startswith("CheckpointError")
        assert "absent.pt does not exist" in message
    for message in two_ranks(failure, save_collectively, Path("/dev/null/last.pt")):
        assert "cannot be written" in message
    safeddp.save_checkpoint(tmp_path / "last.pt", {"model": nn.Linear(1, 1)})
    for message in two_ranks(failure, load_into_own_shape, tmp_path / "last.pt"):
        assert "rank 1   'model'" in message


def test_values_become_plain(tmp_path):
    state = {
        "dice": np.float32(0.5),
        "loss": MetaTensor(torch.ones(1)),
        "curve": np.arange(3)[::-1],
        "args": argparse.Namespace(out=Path("runs")),
    }
    safeddp.save_checkpoint(tmp_path / "last.pt", state)
    content = torch.load(tmp_path / "last.pt", weights_only=True)
    assert (content["dice"], content["args"], content["curve"].tolist()) == (0.5, {"out": "runs"}, [2, 1, 0])
    assert type(content["loss"]) is torch.Tensor


def test_a_value_that_could_not_be_read_back_is_refused_and_the_old_file_stays(tmp_path):
    safeddp.save_checkpoint(tmp_path / "last.pt", {"epoch": 1})
    with pytest.raises(safeddp.CheckpointError, match=r"state\['extra'\]\[0\] is a .*Custom"):
        safeddp.save_checkpoint(tmp_path / "last.pt", {"epoch": 2, "extra": [Custom()]})
    assert safeddp.load_checkpoint(tmp_path / "last.pt") == {"epoch": 1}


def test_a_missing_entry_and_a_newer_format_are_named(tmp_path):
    safeddp.save_checkpoint(tmp_path / "last.pt", {"net": {}})
    with pytest.raises(safeddp.CheckpointError, match=r"no entry 'model'. It has: 'net'"):
        safeddp.load_checkpoint(tmp_path / "last.pt", into={"model": nn.Linear(1, 1)})
    torch.save({"__safeddp__": {"version": 99}}, tmp_path / "last.pt")
    with pytest.raises(safeddp.CheckpointError, match="needs a newer safeddp"):
        safeddp.load_checkpoint(tmp_path / "last.pt")


def test_saving_restoring_and_methods_keep_nothing_for_the_garbage_collector(tmp_path):
    class Network(nn.Linear):
        def encode(self, batch):
            return self(batch["image"])

    model, batch = safeddp.prepare(Network(1, 1)), {"image": torch.ones(1)}
    kept = [weakref.ref(each) for each in (model, batch["image"])]
    gc.disable()
    try:
        model.encode(batch)
        safeddp.save_checkpoint(tmp_path / "last.pt", {"model": model}, collective=True)
        kept.append(weakref.ref(safeddp.load_checkpoint(tmp_path / "last.pt", {"model": model})["model"]["weight"]))
        del model, batch
        assert [each() for each in kept] == [None] * 3
    finally:
        gc.enable()
