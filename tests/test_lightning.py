"""SafeDDPStrategy, both under Lightning's own launcher and inside launch."""

import json
import pickle
import re

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, ModelCheckpoint
from monai.data import DataLoader, Dataset, MetaTensor, list_data_collate
from monai.transforms import RandGaussianNoised
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.testing import assert_close
from torch.utils.data import BatchSampler, Subset, WeightedRandomSampler

import safeddp
from safeddp.lightning import SafeDDPStrategy
from tests.checks.timed import SlowToSave, pause, profiled
from tests.evaluation.metrics import ListAUROC
from tests.helpers import caught_warnings, failure, run_python, write_script
from tests.pool import forget_training

pytestmark = pytest.mark.internals
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def cases(count):
    images = torch.randn(count, 4, generator=torch.Generator().manual_seed(count)).double()
    return [{"image": MetaTensor(image, meta={"n": index}), "label": index % 3} for index, image in enumerate(images)]


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.ReLU(inplace=True), nn.Linear(5, 3)).double()
        self.auroc, self.seen = ListAUROC(), set()
        self.net[0].register_forward_pre_hook(lambda layer, args: self.seen.add(type(args[0]).__name__))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch["image"]), batch["label"])

    def validation_step(self, batch):
        scores = self.net(batch["image"]).softmax(1)
        self.auroc.update(scores.as_tensor(), batch["label"])
        self.log("auroc", self.auroc, batch_size=len(scores))
        self.log("mean index", scores.meta["n"].double().mean(), batch_size=len(scores), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(strategy, devices, make_loader=DataLoader, **options):
    model = Classifier()
    options = {"accelerator": "cpu", "devices": devices, "max_epochs": 2, "num_sanity_val_steps": 0, **QUIET, **options}
    trainer = lightning.Trainer(strategy=strategy, **options)
    trainer.fit(
        model, DataLoader(cases(8), batch_size=8 // devices // trainer.num_nodes), make_loader(cases(13), batch_size=2)
    )
    during = {name: value.item() for name, value in trainer.callback_metrics.items()}
    (after,) = trainer.validate(model, make_loader(cases(13), batch_size=3), verbose=False)
    weights = torch.cat([each.flatten() for each in model.state_dict().values()]).tolist()
    return during, after, weights, sorted(model.seen), model, trainer


@pytest.fixture(scope="module")
def alone():
    *_, weights, seen, model, _ = fit("auto", 1)
    batch = next(iter(DataLoader(cases(13), batch_size=13)))
    scores = model.eval().net(batch["image"].as_tensor()).softmax(1).detach()
    assert seen == ["MetaTensor"]
    return {"auroc": roc_auc_score(batch["label"], scores, multi_class="ovr"), "mean index": 6}, weights


def assert_as_alone(result, alone):
    during, after, weights, seen = result
    assert during == after == pytest.approx(alone[0])
    assert_close(weights, alone[1])
    assert seen == ["Tensor"]


def inside_launch(make_loader):
    *result, model, trainer = fit(SafeDDPStrategy(), 2, make_loader)
    return result, failure(trainer.validate, model, DataLoader(cases(1)))


@pytest.mark.parametrize("make_loader", [DataLoader, safeddp.eval_loader])
def test_inside_launch(two_ranks, alone, make_loader):
    for result, too_few in two_ranks(inside_launch, make_loader):
        assert_as_alone(result, alone)
        assert "1 case(s) for 2 ranks" in too_few


@pytest.mark.slow
def test_by_name_under_lightnings_launcher_with_a_desync_at_the_end(tmp_path, alone):
    source = """
    import json, psutil, torch, safeddp
    from tests.test_lightning import fit

    *result, model, trainer = fit("safeddp", 2, safeddp.eval_loader)
    listening = sorted({each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"})
    if trainer.is_global_zero:
        print("RESULT", json.dumps([result, listening]))
        model.auroc.update(torch.eye(3), torch.arange(3))
        model.auroc.compute()
    trainer.strategy.barrier()
    """
    status, output = run_python(write_script(tmp_path, source), cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert "RESULT" in output, output
    result, listening = json.loads(re.search("RESULT (.*)", output)[1])
    assert_as_alone(result, alone)
    assert listening == ["127.0.0.1"]
    assert status != 0
    assert re.search(r"DesyncError.*\n +rank 0 +ListAUROC.compute\(\) +train.py:10 .*\n +rank 1 +barrier", output), (
        output
    )


class SlowValidation(Classifier):
    def validation_step(self, batch):
        pause((0.25, 0))
        super().validation_step(batch)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["slow"] = SlowToSave(0.2)


def fit_slowly(folder):
    options = {**QUIET, "enable_checkpointing": True, "default_root_dir": folder, "max_epochs": 2}
    trainer = lightning.Trainer(strategy=SafeDDPStrategy(), accelerator="cpu", devices=2, **options)
    trainer.fit(SlowValidation(), DataLoader(cases(8)), DataLoader(cases(12), batch_size=2))


def test_the_profile_tells_lightnings_loops_apart(two_ranks, tmp_path):
    text, data = two_ranks(profiled, fit_slowly, tmp_path)[0]
    first = data["ranks"][0]
    assert (data["verdicts"][0]["cause"], first["steps"], first["saves"]) == ("uneven validation", 7, 2), text
    assert (first["seconds"]["validation"] >= 1.5, first["seconds"]["saving"] >= 0.4) == (True, True), text


class Weighted(Classifier):
    def __init__(self, wrap):
        super().__init__()
        self.loss, self.batches = wrap(nn.CrossEntropyLoss(torch.tensor([0.2, 1, 3]).double())), []

    def training_step(self, batch):
        self.batches.append(batch["image"].meta["n"].tolist())
        return self.loss(self.net(batch["image"]), batch["label"])


def fit_on_draws(kind):
    data, model = cases(9), Weighted(safeddp.sync_loss)
    sampler = WeightedRandomSampler(range(1, 10), 12)
    options = {"batch_size": 2, "sampler": sampler} if kind == "sampler" else {kind: BatchSampler(sampler, 2, False)}
    trainer = lightning.Trainer(strategy=SafeDDPStrategy(), accelerator="cpu", devices=2, max_epochs=2, **QUIET)
    trainer.fit(model, safeddp.train_loader(data, seed=3, **options))
    return model.batches, model.state_dict()


@pytest.mark.parametrize("kind", ["sampler", "batch_sampler"])
def test_a_sampler_and_a_synced_loss_equal_one_process(two_ranks, kind):
    (first, weights), (second, _) = two_ranks(fit_on_draws, kind)
    assert len(first) == 6 and first[:3] != first[3:] and first != second
    model = Weighted(lambda loss: loss)
    optimizer = model.configure_optimizers()
    for own, other in zip(first, second, strict=True):
        optimizer.zero_grad()
        model.training_step(list_data_collate([cases(9)[index] for index in own + other])).backward()
        optimizer.step()
    assert_close(weights, model.state_dict(), atol=1e-9, rtol=0)


def fit_on(loader, val_loader):
    model = Validated(lambda loss: loss)
    trainer = lightning.Trainer(strategy=SafeDDPStrategy(), accelerator="cpu", devices=2, max_epochs=1, **QUIET)
    trainer.fit(model, loader, val_loader)
    return model.batches, list(val_loader.sampler)


def test_loaders_that_were_made_before_the_group_keep_their_total_and_their_costs(two_ranks):
    def make():
        loader = safeddp.train_loader(cases(10), total_batch_size=4, cost=range(10), seed=3, generator=None)
        return loader, safeddp.eval_loader(cases(4), cost=[9, 1, 1, 1], generator=None)

    (first, first_share), (second, second_share) = two_ranks(fit_on, *make())
    steps = [sorted(own + other) for own, other in zip(first, second, strict=True)]
    assert steps == [sorted(batch["image"].meta["n"].tolist()) for batch in make()[0]]
    assert (first_share, second_share) == ([0], [1, 2, 3])


class Finetuned(Classifier):
    def __init__(self, is_manual):
        super().__init__()
        self.backbone, self.automatic_optimization = nn.Linear(4, 4).double(), not is_manual

    def training_step(self, batch):
        loss = super().training_step({**batch, "image": self.backbone(batch["image"])})
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 0.1)


def finetune(make_strategy, devices, is_manual):
    model, callbacks = Finetuned(is_manual), [BackboneFinetuning(2, backbone_initial_ratio_lr=1)]
    options = {"accelerator": "cpu", "devices": devices, "max_epochs": 4, "callbacks": callbacks, **QUIET}
    with caught_warnings() as caught:
        trainer = lightning.Trainer(strategy=make_strategy(), **options)
        trainer.fit(model, DataLoader(cases(8), batch_size=8 // devices))
    return model.state_dict(), caught


@pytest.mark.parametrize("is_manual", [False, True])
def test_a_backbone_is_joined_once_it_is_unfrozen(two_ranks, is_manual):
    expected = finetune(lambda: "auto", 1, is_manual)[0]
    for weights, caught in two_ranks(finetune, SafeDDPStrategy, 2, is_manual):
        assert_close(weights, expected, atol=1e-9, rtol=0)
        assert caught == two_ranks.findings == []


def test_stock_lets_an_unfrozen_backbone_drift(two_ranks):
    (first, _), (second, _) = two_ranks(finetune, lambda: "ddp", 2, False)
    assert (first["backbone.weight"] - second["backbone.weight"]).abs().max() > 1e-3
    assert ["backbone.weight" in each.text and "After unfreezing" in each.text for each in two_ranks.findings] == [True]


class Drifting(Classifier):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1 + self.global_rank)


@pytest.mark.preloaded("monai")
def test_the_strategy_can_be_strict(tmp_path):
    source = """
    from tests.test_lightning import *

    trainer = lightning.Trainer(strategy=SafeDDPStrategy(strict=True), accelerator="cpu", devices=2, **QUIET)
    trainer.fit(Drifting(), DataLoader(cases(8), batch_size=2))
    """
    status, output = run_python(write_script(tmp_path, source), cwd=tmp_path)
    assert status != 0
    assert re.search(r"SafeDDPError: the ranks' weights differ after optimizer step 1(?s:.*)learning rates", output), (
        output
    )


def warnings_for(options):
    with caught_warnings() as caught:
        fit(SafeDDPStrategy(**options), 2)
    return caught


def test_options_that_launch_has_settled_already_are_named(two_ranks):
    options = {"timeout": 7, "warn_after": 5, "disable": ["own_gpu"], "join_timeout": 9, "lost_after": 3}
    messages, others = two_ranks(warnings_for, options)
    assert "timeout, warn_after, join_timeout, lost_after, disable cannot take effect" in messages[0]
    assert others == []
    assert two_ranks(warnings_for, {"timeout": 100, "process_group_backend": "gloo"}) == [[], []]  # the pool's own


class Validated(Weighted):
    def validation_step(self, batch):
        pass


def fit_and_resume(folder, workers):
    def run(start=None, callbacks=()):
        model, options = Validated(lambda loss: loss), {**QUIET, "enable_checkpointing": bool(callbacks)}
        trainer = lightning.Trainer(
            strategy=SafeDDPStrategy(), accelerator="cpu", devices=2, max_epochs=3, callbacks=[*callbacks], **options
        )
        loader = safeddp.train_loader(cases(12), 2, seed=3, num_workers=workers, persistent_workers=workers > 0)
        trainer.fit(model, loader, safeddp.eval_loader(cases(2)), ckpt_path=start)
        return model.batches

    when = {"step": {"every_n_train_steps": 1}, "end": {"save_on_train_epoch_end": True}, "validated": {}}
    for name, options in when.items():
        whole = run(callbacks=[ModelCheckpoint(folder / name, "{step}", save_top_k=-1, **options)])
    files = [("step", 2), ("step", 3), ("end", 3), ("end", 6), ("validated", 3)]
    return {(name, step): (run(folder / name / f"step={step}.ckpt"), whole[step:]) for name, step in files}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_resumed_fit_goes_on_with_the_same_batches(two_ranks, tmp_path, workers):
    for results in two_ranks(fit_and_resume, tmp_path, workers):
        for file, (resumed, uninterrupted) in results.items():
            assert resumed == uninterrupted, file


class Noisy(Validated):
    def __init__(self, kind):
        super().__init__(lambda loss: loss)
        self.kind = kind

    def train_dataloader(self):
        noisy = Dataset(cases(12), RandGaussianNoised("image", prob=1, dtype=None))
        loader = safeddp.train_loader(noisy, 2)
        return [loader, safeddp.train_loader(Subset(noisy, range(8)), 2, seed=1)] if self.kind == "two" else loader

    def training_step(self, batch):
        batches = batch if self.kind == "two" else [batch]
        self.batches += [each["image"].flatten().tolist() for each in batches]
        return self.net(torch.cat([each["image"] for each in batches]).double()).square().mean()


LOOPS = {"two": {}, "short": {"limit_train_batches": 2}, "reloaded": {"reload_dataloaders_every_n_epochs": 1}}


def loop_and_resume(folder, kind):
    def run(start=None, callbacks=()):
        forget_training()
        model, options = Noisy(kind), {**QUIET, **LOOPS[kind], "enable_checkpointing": bool(callbacks)}
        trainer = lightning.Trainer(
            strategy=SafeDDPStrategy(), accelerator="cpu", devices=2, max_epochs=3, callbacks=[*callbacks], **options
        )
        trainer.fit(model, val_dataloaders=safeddp.eval_loader(cases(2)), ckpt_path=start)
        return model.batches

    when = {"step": {"every_n_train_steps": 1}, "end": {"save_on_train_epoch_end": True}, "validated": {}}
    for name, options in when.items():
        whole = run(callbacks=[ModelCheckpoint(folder / name, "{step}", save_top_k=-1, **options)])
    length = 2 if kind == "short" else 3
    files = [("step", length + 1), ("step", 2 * length), ("end", length), ("validated", length)]
    each_step = len(whole) // (3 * length)
    return whole, {(name, at): (run(folder / name / f"step={at}.ckpt"), whole[at * each_step :]) for name, at in files}


@pytest.mark.parametrize("kind", LOOPS)
def test_other_loops_repeat_no_batch_and_resume_exactly(two_ranks, tmp_path, kind):
    for whole, results in two_ranks(loop_and_resume, tmp_path, kind):
        assert len(set(map(tuple, whole))) == len(whole)
        for file, (resumed, uninterrupted) in results.items():
            assert resumed == uninterrupted, file


class GathersEarly(Classifier):
    def __init__(self, per_node):
        super().__init__()
        self.prepare_data_per_node, self.gathered = per_node, []

    def prepare_data(self):
        try:
            self.gathered.append(safeddp.gather([self.global_rank]))
        except safeddp.SafeDDPError as error:
            self.gathered.append(str(error).partition(" each rank")[0])

    def setup(self, stage):
        self.prepare_data()  # here every rank calls it


def gathering_in_prepare_data(per_node):
    model = GathersEarly(per_node)
    trainer = lightning.Trainer(strategy=SafeDDPStrategy(), accelerator="cpu", devices=2, **QUIET)
    for _ in range(2):
        trainer.validate(model, DataLoader(cases(12), batch_size=6), verbose=False)
    return model.gathered


@pytest.mark.parametrize("per_node", [True, False])
def test_a_collective_is_refused_only_where_one_rank_runs_prepare_data(two_ranks, per_node):
    refusal = "gather() is collective, but inside Lightning's prepare_data()"
    assert two_ranks(gathering_in_prepare_data, per_node) == [[refusal, [0, 1]] * 2, [[0, 1]] * 2]


class PicklesItself(lightning.LightningDataModule):
    size = 0

    def prepare_data(self):
        self.size = len(pickle.dumps(self))  # as pool.map(self.convert, files) does

    def val_dataloader(self):
        return DataLoader(cases(12), batch_size=6)


def pickling_in_prepare_data():
    model, data = Classifier(), PicklesItself()
    model.net[0]._forward_pre_hooks.clear()  # a lambda
    trainer = lightning.Trainer(strategy=SafeDDPStrategy(), accelerator="cpu", devices=2, **QUIET)
    trainer.validate(model, data, verbose=False)
    return data.size > 0


def test_prepare_data_can_pickle_its_module(two_ranks):
    assert two_ranks(pickling_in_prepare_data) == [True, False]
