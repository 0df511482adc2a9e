"""The manual's blocks for the inside of a worker, against plain torch, stock MONAI or scikit-learn."""

import os
import resource
import signal

import lightning
import monai
import pytest
import torch
from monai import transforms as T
from sklearn.metrics import f1_score
from torch import nn
from torch.utils.data import default_collate

import safeddp
from tests.manual.examples import example, follow
from tests.manual.test_recipes import assert_equal, cases, network, scans, segmenter, sgd, train, weights_of


def labelled(count):
    return [{"image": each["image"], "label": each["label"][:1], "index": n} for n, each in enumerate(scans(count))]


def training():
    made = follow(example("training", "Train on all GPUs"), network=segmenter(), dataset=labelled(8), epochs=2)
    again = safeddp.train_loader(labelled(8), batch_size=2, seed=0)
    return weights_of(made.model), [batch["index"].tolist() for _ in range(2) for batch in again]


def test_training_equals_one_plain_process(two_ranks):
    (weights, first), (other_weights, second) = two_ranks(training)
    alone, data = segmenter(), labelled(8)
    optimizer, loss_fn = sgd(alone, 0.01), monai.losses.DiceCELoss(to_onehot_y=True, softmax=True, batch=True)
    for ours, theirs in zip(first, second, strict=True):
        batch = default_collate([data[index] for index in ours + theirs])
        optimizer.zero_grad()
        loss_fn(alone(batch["image"]), batch["label"]).backward()
        optimizer.step()
    assert_equal([weights, other_weights], [dict(alone.state_dict())] * 2)


def agreeing():
    rank, entered = safeddp.context().rank, []
    given = {"loss": torch.tensor([1.0, 4.0, torch.nan][rank]), "cases": [2, 1, 0][rank], "download": entered.append}
    made = follow(example("training", "Agree on a value"), **given)
    return entered, made.mean_loss.item(), made.is_bad


def test_agreeing_on_a_value(three_ranks):
    found = three_ranks(agreeing)
    assert found == [(found[0][0], 2.0, True)] * 3
    assert found[0][0][0].startswith("runs/")


def loading():
    seen = []
    follow(example("data", "Load training data"), dataset=list(range(10)), epochs=2, train_step=seen.append)
    return seen


def test_a_total_batch_is_the_same_on_any_number_of_ranks(two_ranks):
    alone = [sorted(batch.tolist()) for batch in loading()]
    assert [sorted(torch.cat(step).tolist()) for step in zip(*two_ranks(loading), strict=True)] == alone
    assert (len(alone), {index for step in alone[:3] for index in step}) == (6, set(range(10)))


def caching(folder):
    data, transform = [{"image": each["image"]} for each in scans(3)], T.ScaleIntensityd("image")
    made = follow(example("data", "Cache preprocessed cases"), cases=data, transform=transform, folder=folder)
    expected = [transform(case)["image"] for case in data]
    assert_equal([[each[n]["image"] for n in range(3)] for each in (made.in_memory, made.on_disk)], [expected] * 2)


def test_both_caches_give_the_transforms_result(two_ranks, tmp_path):
    two_ranks(caching, tmp_path)
    assert len(list(tmp_path.glob("*/recipe.txt"))) == 1


def sharing():
    report = follow(example("data", "Stop running out of descriptors")).report
    return report.open_files, *resource.getrlimit(resource.RLIMIT_NOFILE)


def test_setting_up_sharing(two_ranks):
    assert two_ranks(sharing) == [(resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 3] * 2


def validating():
    made = follow(example("inference", "Validate"), model=safeddp.prepare(segmenter()), val_set=labelled(3), classes=2)
    return made.score.item()


def test_validation_counts_each_case_once(two_ranks):
    pairs = [(each["label"], segmenter().eval()(each["image"][None]).argmax(1)) for each in labelled(3)]
    expected = sum(f1_score(label.flatten(), found.flatten(), average="macro") for label, found in pairs) / 3
    assert two_ranks(validating) == [pytest.approx(expected, abs=1e-6)] * 2


def resuming(last, signal_at=None):
    model, seen = safeddp.prepare(network()), []
    optimizer = sgd(model)

    def train_step(batch):
        train(model, optimizer, [batch])
        seen.append(batch["index"].tolist())
        if (safeddp.context().rank, len(seen)) == (1, signal_at):
            os.kill(os.getpid(), signal.SIGUSR1)

    given = {"model": model, "optimizer": optimizer, "loader": safeddp.train_loader(cases(12), 2, seed=0)}
    try:
        follow(example("checkpoints", "Save and resume"), last=last, epochs=3, train_step=train_step, **given)
    except SystemExit:
        return seen, None
    return seen, weights_of(model)


@pytest.mark.preloaded("monai")
def test_a_run_that_is_stopped_and_resumed_equals_one_that_is_not(tmp_path):
    def run(*args):
        return safeddp.launch(lambda rank: resuming(*args), nprocs=2, timeout=60)[0]

    whole, stopped, rest = run(tmp_path / "whole.pt"), run(tmp_path / "last.pt", 4), run(tmp_path / "last.pt")
    assert (len(stopped[0]), stopped[1], stopped[0] + rest[0]) == (4, None, whole[0])
    assert_equal(rest[1], whole[1], atol=0)


def loading_at_once(best):
    model = nn.Linear(2, 2)
    nn.init.constant_(model.weight, 5 + safeddp.context().rank)
    follow(example("checkpoints", "Load what was just saved"), model=model, best=best)
    return model.weight.unique().tolist()


def test_loading_what_was_just_saved(two_ranks, tmp_path):
    assert two_ranks(loading_at_once, tmp_path / "best.pt") == [[5], [5]]


def test_pretrained_weights_with_another_head(tmp_path):
    old, new = (nn.ModuleDict({"body": nn.Linear(2, 2), "out": nn.Linear(2, classes)}) for classes in (14, 3))
    torch.save({"state_dict": old.state_dict(prefix="module.")}, tmp_path / "old.pt")
    made = follow(example("checkpoints", "Load pretrained weights"), model=new, pretrained=tmp_path / "old.pt")
    assert sorted(made.report.loaded) == ["body.bias", "body.weight"]
    assert_equal(new.body.state_dict(), old.body.state_dict(), atol=0)


def with_lightning(folder):
    from tests import test_lightning

    module, loaders = test_lightning.Classifier(), [test_lightning.cases(count) for count in (8, 13)]
    train_loader, val_loader = (monai.data.DataLoader(each, batch_size=4) for each in loaders)
    before = os.getcwd()
    os.chdir(folder)  # for the Trainer's logs
    try:
        given = {"module": module, "train_loader": train_loader, "val_loader": val_loader}
        trainer = follow(example("training", "Train with Lightning"), **given).trainer
    finally:
        os.chdir(before)
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


def test_lightning_equals_its_one_process(two_ranks, tmp_path):
    from tests.test_lightning import fit

    assert two_ranks(with_lightning, tmp_path) == [pytest.approx(fit("auto", 1)[0])] * 2


def fit_from(data, strategy):
    from tests.test_lightning import QUIET, Classifier

    trainer = lightning.Trainer(strategy=strategy, devices=2, max_epochs=1, limit_val_batches=0, **QUIET)
    trainer.fit(Classifier(), datamodule=data)
    return trainer.global_step


def building_in_setup(folder):
    from safeddp.lightning import SafeDDPStrategy
    from tests.test_lightning import cases

    given = {"download": lambda folder: torch.save(cases(8), folder / "cases.pt"), "transform": T.Identityd("image")}
    given |= {"list_cases": lambda folder: torch.load(folder / "cases.pt"), "folder": folder, "lightning": lightning}
    made = follow(example("troubleshooting", "Lightning has no dataset on the other ranks"), **given)
    return fit_from(made.Data(), SafeDDPStrategy())


def test_a_dataset_that_is_built_in_setup(two_ranks, tmp_path):
    assert two_ranks(building_in_setup, tmp_path) == [2, 2]


class BuiltTooEarly(lightning.LightningDataModule):
    def __init__(self, build):
        super().__init__()
        self.build = build

    def prepare_data(self):
        self.train_ds = self.build(cases(8), T.Identityd("image"))

    def train_dataloader(self):
        return monai.data.DataLoader(self.train_ds)


@pytest.mark.slow
@pytest.mark.preloaded("monai", "lightning")
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (monai.data.CacheDataset, "object has no attribute 'train_ds'"),
        (safeddp.SharedCacheDataset, r"is collective, but inside Lightning's prepare_data.*\n.* in prepare_data "),
    ],
)
def test_a_dataset_that_is_built_in_prepare_data_fails_as_the_page_says(build, message):
    def main_worker(local_rank):
        from safeddp.lightning import SafeDDPStrategy

        fit_from(BuiltTooEarly(build), SafeDDPStrategy())

    with pytest.raises(safeddp.WorkerError, match=message):
        safeddp.launch(main_worker, nprocs=2, timeout=60)
