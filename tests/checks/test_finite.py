"""Weights that turn NaN or infinite are traced to their rank, step and cases, and spoil no good checkpoint."""

import itertools

import pytest
import torch
from monai.data import DataLoader, MetaTensor
from torch import nn

import safeddp
from tests.checks.programs import WRAPS, Net, batch, code_at, loss_of, only, rank, sgd, train
from tests.helpers import caught_warnings

pytestmark = pytest.mark.internals


def scans(bad):
    images = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
    images[bad, 2] = torch.nan
    return [MetaTensor(each, meta={"filename_or_obj": f"case{index}.nii"}) for index, each in enumerate(images)]


def with_a_bad_case(wrap):
    model = wrap(Net())
    train(model, sgd(model), safeddp.train_loader(scans(bad=37), 2, shuffle=False))


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_bad_case_is_named_with_its_rank_and_step(three_ranks, wrap):
    three_ranks(with_a_bad_case, WRAPS[wrap])
    finding = only(three_ranks, "finite_check")
    assert "encoder.weight turned NaN or infinite at optimizer step 7. It began on rank 1." in finding.text
    assert "its input was not finite, in the cases case37.nii, case40.nii" in finding.text
    assert code_at(finding) == "optimizer.step()"


def test_a_loop_that_takes_a_batch_ahead_still_gets_its_bad_case_named(two_ranks):
    def run():
        model, cases = (
            safeddp.prepare(Net()),
            [{"name": each.meta["filename_or_obj"], "x": each.as_tensor()} for each in scans(21)],
        )
        pairs = itertools.pairwise(safeddp.train_loader(cases, 2, shuffle=False))
        train(model, sgd(model), (now["x"] for now, _ in pairs))

    two_ranks(run)
    assert "case21.nii" in only(two_ranks, "finite_check").text


SPOILERS = {
    "its loss was not finite": lambda loss: loss / 0,
    "its gradient was not finite": lambda loss: (loss * 0).sqrt(),
}


@pytest.mark.parametrize(("wrap", "size"), [("prepare", 3), ("stock", 3), ("stock", 1)])
@pytest.mark.parametrize("words", SPOILERS)
def test_a_loss_is_told_from_a_gradient_also_in_a_micro_batch(two_ranks, words, wrap, size):
    def run():
        model = WRAPS[wrap](Net())
        optimizer = sgd(model)
        for group in safeddp.accumulate(list(range(24)), model, steps=size):
            for index in group:
                loss = loss_of(model, batch(index))
                (SPOILERS[words](loss) if (index, rank()) == (13, 1) else loss).backward()
            optimizer.step()
            optimizer.zero_grad()

    two_ranks(run)
    text = only(two_ranks, "finite_check").text
    assert f"at optimizer step {13 // size + 1}. It began on rank 1." in text
    assert words in text


def test_a_step_that_overflows_on_finite_gradients(two_ranks):
    def run():
        model = safeddp.prepare(Net())
        train(model, torch.optim.SGD(model.parameters(), torch.inf), 2)

    two_ranks(run)
    text = only(two_ranks, "finite_check").text
    assert "at optimizer step 1. It began on ranks 0-1.\n  ranks 0-1   its result was not finite\nNo loss" in text


def test_a_running_statistic_that_the_scaler_does_not_protect(two_ranks):
    def run():
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(4), Net()))
        optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
        for x in DataLoader(scans(bad=8)[rank() :: 2], batch_size=2):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, x)).backward()
            scaler.step(optimizer)
            scaler.update()
        return all(each.isfinite().all() for each in model.parameters())

    assert two_ranks(run) == [True, True]
    text = only(two_ranks, "finite_check").text
    assert "running statistic 0.running_var turned NaN or infinite at optimizer step 3. It began on rank 0." in text
    assert "case8.nii" in text


def test_a_rank_with_a_model_of_its_own_is_named_alone(two_ranks):
    def run():
        model = Net()
        train(model, sgd(model), [batch(0), batch(1) / (rank() == 0), batch(2)])

    two_ranks(run)
    assert (
        "Linear.weight turned NaN or infinite at optimizer step 2. It began on rank 1."
        in only(two_ranks, "finite_check").text
    )


def save_thrice(path, collective=False):
    model = Net()
    safeddp.save_checkpoint(path, {"model": model, "epoch": 0}, collective=collective)
    model.head.weight.data[0, 1] = torch.inf
    safeddp.save_checkpoint(path, {"model": model, "epoch": 1}, collective=collective)
    model.encoder.weight.data[:] = torch.nan
    model.head.weight.data[:] = torch.nan
    safeddp.save_checkpoint(path, {"model": model, "epoch": 2}, collective=collective)
    safeddp.save_checkpoint(path, {"model": model, "epoch": 3}, collective=collective)


def epochs_in(folder):
    return {each.name: safeddp.load_checkpoint(each)["epoch"] for each in folder.iterdir()}


@pytest.mark.parametrize("collective", [False, True])
def test_a_finite_checkpoint_is_kept_beside_a_spoilt_one(two_ranks, tmp_path, collective):
    two_ranks(save_thrice, tmp_path / "last.pt", collective)
    assert epochs_in(tmp_path) == {"last.pt": 3, "last.finite.pt": 0}
    assert f"kept as {tmp_path / 'last.finite.pt'}" in only(two_ranks, "finite_check").text


def test_so_it_is_in_a_plain_process_and_an_earlier_one_stays(tmp_path):
    safeddp.save_checkpoint(tmp_path / "last.finite.pt", {"epoch": -1})
    with caught_warnings() as caught:
        save_thrice(tmp_path / "last.pt")
    assert epochs_in(tmp_path) == {"last.pt": 3, "last.finite.pt": -1, "last.finite-2.pt": 0}
    assert ["model.head.weight" in each for each in caught] == [True]


def test_a_mask_or_a_metric_may_be_infinite(tmp_path):
    model = Net()
    model.register_buffer("mask", torch.full((2,), -torch.inf))
    with caught_warnings() as caught:
        for epoch, score in enumerate([1.0, torch.nan]):
            state = {"model": model, "epoch": epoch, "dice": torch.tensor([score]), "best": torch.inf}
            safeddp.save_checkpoint(tmp_path / "last.pt", state)
    assert (epochs_in(tmp_path), caught) == ({"last.pt": 1}, [])
