"""Saves that collide or lose something, a rank in eval mode, and losses over the whole batch."""

import pytest
import torch
import torch.distributed as dist
from monai import losses

import safeddp
from safeddp.diagnostics.checks import saves
from tests.checks.programs import WRAPS, Net, batch, code_at, loss_of, only, rank, sgd, train

pytestmark = pytest.mark.internals


def to_an_open_file(state, path):
    with open(path, "wb") as file:
        torch.save(state, file)


@pytest.mark.parametrize("save", [lambda state, path: torch.save(state, path), to_an_open_file])
def test_ranks_that_write_one_file(three_ranks, tmp_path, save):
    (tmp_path / "link").symlink_to(tmp_path)
    three_ranks(
        lambda: (rank() and save({}, tmp_path / ("link/last.pt" if rank() == 2 else "last.pt")), dist.barrier())
    )
    finding = only(three_ranks, "save_check")
    assert finding.text.startswith("ranks 1-2 write the same file with torch.save")
    assert "torch.save(state" in code_at(finding)


def saves_that_are_fine(folder):
    model = safeddp.prepare(Net())
    train(model, optimizer := sgd(model))
    torch.save({}, folder / f"rank{rank()}.pt")
    for turn in range(2):
        if rank() == turn:
            torch.save({}, folder / "in turns.pt")
        dist.barrier()
    with safeddp.main_first():
        torch.save({}, folder / "first.pt")
    safeddp.save_checkpoint(folder / "last.pt", {"model": model, "optimizer": optimizer})
    for name in ("best.pt", "other.pt")[rank() :]:
        safeddp.save_checkpoint(folder / name, {"model": model})
    loss_of(model, batch(0)).backward()
    safeddp.save_checkpoint(folder / "weights.pt", {"model": model})


def test_saves_that_are_fine(two_ranks, tmp_path):
    two_ranks(saves_that_are_fine, tmp_path)
    assert two_ranks.findings == []


@pytest.mark.parametrize("collective", [False, True])
def test_a_path_for_each_rank(two_ranks, tmp_path, collective):
    two_ranks(lambda: safeddp.save_checkpoint(tmp_path / f"fold{rank()}.pt", {"epoch": 1}, collective=collective))
    assert [each.name for each in tmp_path.iterdir()] == ["fold0.pt"]
    assert f"rank 1   {tmp_path / 'fold1.pt'}" in only(two_ranks, "save_check").text


@pytest.mark.parametrize("is_stock", [False, True])
def test_a_save_between_two_micro_batches(two_ranks, tmp_path, is_stock):
    def run():
        model = safeddp.prepare(Net())
        train(model, optimizer := sgd(model), 3)
        optimizer.zero_grad()
        with model.no_sync():
            loss_of(model, batch(0)).backward()
        if not is_stock:
            safeddp.save_checkpoint(tmp_path / "last.pt", {"model": model, "optimizer": optimizer})
        elif rank() == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")

    two_ranks(run)
    assert f"{tmp_path / 'last.pt'} is saved between two micro-batches" in only(two_ranks, "save_check").text


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_save_inside_a_group_of_accumulate(two_ranks, tmp_path, is_inside):
    def run():
        model = safeddp.prepare(Net())
        optimizer = sgd(model)
        for group in safeddp.accumulate([0, 1], model, steps=2):
            for index in group:
                loss_of(model, batch(index)).backward()
                if is_inside and index == 0:
                    safeddp.save_checkpoint(tmp_path / "last.pt", {"optimizer": optimizer})
            optimizer.step()
        safeddp.save_checkpoint(tmp_path / "last.pt", {"optimizer": optimizer})

    two_ranks(run)
    assert ["between two micro-batches" in each.text for each in two_ranks.findings] == [True] * is_inside


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_rank_that_stays_in_eval_mode(three_ranks, wrap):
    def run():
        model = WRAPS[wrap](Net())
        train(model, optimizer := sgd(model), 9)
        train(model.train(rank() != 0), optimizer, 2)

    three_ranks(run)
    finding = only(three_ranks, "mode_check")
    assert finding.text.startswith("rank 0 trained in eval mode while the others did not, from step 10.")
    assert code_at(finding).endswith(".backward()")


@pytest.mark.parametrize(
    ("loss", "name"),
    [
        (losses.DiceLoss(sigmoid=True, batch=True), "DiceLoss(batch=True)"),
        (losses.DiceCELoss(sigmoid=True, batch=True), "DiceLoss(batch=True)"),
        (losses.TverskyLoss(sigmoid=True, batch=True), "TverskyLoss(batch=True)"),
        (losses.ContrastiveLoss(), "ContrastiveLoss"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_loss_over_the_whole_batch(two_ranks, loss, name):
    def run():
        model, shape = safeddp.prepare(torch.nn.Linear(4, 4)), (4, 4) if name == "ContrastiveLoss" else (4, 1, 4)
        for step in range(3):
            loss(model(batch(step)).view(shape), (batch(step) > 0).float().view(shape)).backward()

    two_ranks(run)
    finding = only(two_ranks, "batch_loss_check")
    assert finding.text.startswith(f"{name} is a loss over the whole batch")
    assert code_at(finding).startswith("loss(model(")


def test_a_folder_with_the_inode_of_an_earlier_one_holds_other_files(tmp_path):
    (tmp_path / "first").mkdir()
    (tmp_path / "link").symlink_to("first")
    first = saves.identity(tmp_path / "first/last.pt")
    assert saves.identity(tmp_path / "link/last.pt") == first
    (tmp_path / "first").rename(tmp_path / "second")
    assert saves.identity(tmp_path / "second/last.pt") != first
