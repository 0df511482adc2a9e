"""Runs that are stopped and resumed, against one that never was."""

import os
import signal

import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.data import Dataset
from torch import nn
from torch.testing import assert_close

import safeddp

pytestmark = pytest.mark.internals


class Logged(Dataset):
    def __init__(self, log):
        images = np.random.RandomState(0).rand(14, 1, 6, 6).astype("float32")
        steps = [T.RandFlipd("image", 0.5), T.RandGaussianNoised("image", 1), T.RandSpatialCropd("image", 4)]
        super().__init__([{"image": image, "index": index} for index, image in enumerate(images)], steps)
        self.log = log

    def __getitem__(self, index):
        with open(self.log, "a") as file:
            print(index, file=file)
        return super().__getitem__(index)


def train(folder, kill_at=None):
    torch.manual_seed(safeddp.context().rank)
    model = safeddp.prepare(nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.Conv2d(3, 1, 1)))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 12),
        "scaler": torch.GradScaler("cpu", growth_interval=2),
        "loader": safeddp.train_loader(Logged(folder / "loaded"), 2, num_workers=2),
    }
    if (folder / "last.pt").exists():
        safeddp.load_checkpoint(folder / "last.pt", into=state)
    for _ in range(state["loader"].epoch, 3):
        for batch in state["loader"]:
            optimizer.zero_grad()
            state["scaler"].scale(model(batch["image"]).square().mean()).backward()
            if state["scheduler"].last_epoch == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            state["scaler"].step(optimizer)
            state["scaler"].update()
            state["scheduler"].step()
            safeddp.save_checkpoint(folder / "last.pt", state, collective=True)
    return model.state_dict(), state["scaler"].get_scale()


def test_a_run_killed_in_mid_epoch_ends_bit_identical_and_skips_what_was_done(two_ranks, tmp_path):
    for name in ("unbroken", "killed"):
        (tmp_path / name).mkdir()
    unbroken = two_ranks(train, tmp_path / "unbroken")
    with pytest.raises(safeddp.WorkerError, match="SIGKILL"):
        two_ranks(train, tmp_path / "killed", 6)
    (tmp_path / "killed/loaded").unlink()
    assert_close(two_ranks(train, tmp_path / "killed"), unbroken, atol=0, rtol=0)
    assert len((tmp_path / "killed/loaded").read_text().split()) == 14 - 8 + 14


def stop_after_two(path):
    loader, seen = safeddp.train_loader(range(17), 2, seed=0), []
    for batch in loader:
        seen += batch.tolist()
        if len(seen) == 4:
            safeddp.save_checkpoint(path, {"loader": loader}, collective=True)
            return seen


def finish_the_epoch(path):
    loader = safeddp.train_loader(range(17), 2)
    safeddp.load_checkpoint(path, into={"loader": loader})
    return [case for batch in loader for case in batch.tolist()]


def test_on_another_number_of_ranks_the_epoch_still_holds_each_remaining_case(two_ranks, three_ranks, tmp_path):
    done = {case for share in two_ranks(stop_after_two, tmp_path / "last.pt") for case in share}
    for shares in (three_ranks(finish_the_epoch, tmp_path / "last.pt"), [finish_the_epoch(tmp_path / "last.pt")]):
        assert sorted(case for share in shares for case in share) == sorted(set(range(17)) - done)
