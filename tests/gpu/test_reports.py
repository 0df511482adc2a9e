"""The five public reports that the project starts from. Each runs as it was written, under stock and under launch."""

import os
import re
import resource

import lightning
import pytest
import torch
import torch.distributed as dist
from monai.data import DataLoader, MetaTensor
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safeddp.lightning import SafeDDPStrategy
from tests.gpu.probes import contexts
from tests.helpers import failure, save_as_if_from_gpu, wait_until
from tests.test_lightning import QUIET, Classifier, cases

pytestmark = [pytest.mark.gpu, pytest.mark.internals]


def under_stock(worker):
    print("outcome", failure(worker, int(os.environ["RANK"])), flush=True)
    os._exit(0)


def stock_outcomes(machine, worker, **options):
    tasks = machine.start_tasks(under_stock, worker, **options)
    wait_until(lambda: "outcome" in tasks[1].log, limit=90)
    return tasks[1].log


def join(gpu):
    torch.cuda.set_device(gpu % torch.cuda.device_count())
    dist.init_process_group("nccl")


def meta_tensor_through_sync_batch_norm(gpu):
    join(gpu)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.ReLU(inplace=True)).cuda()
    model = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model))
    model(MetaTensor(torch.randn(3, 2)).cuda()).sum().backward()
    return model.module[1].num_batches_tracked.item()


def test_a_meta_tensor_crashes_sync_batch_norm(gpus):
    stock = stock_outcomes(gpus, meta_tensor_through_sync_batch_norm)
    assert re.search(r"Output 0 of SyncBatchNorm\w* is a view and is being modified inplace", stock)
    assert gpus.on_ranks(meta_tensor_through_sync_batch_norm) == [1, 1]


def load_weights_saved_from_gpu_zero(gpu):
    join(gpu)
    dist.all_reduce(torch.ones(1).cuda())
    return torch.load("model.pt")["weight"].sum().item(), contexts()


def test_loading_onto_gpu_zero_fails_in_exclusive_mode(simulated_gpus, tmp_path):
    def exclusive(rank):
        return {"SIM_EXCLUSIVE": "1"}

    def holding_its_gpu(gpu):
        load_weights_saved_from_gpu_zero(gpu)
        dist.barrier()

    save_as_if_from_gpu({"weight": torch.ones(2)}, tmp_path / "model.pt", "cuda:0")
    assert simulated_gpus.on_ranks(load_weights_saved_from_gpu_zero, env=exclusive) == [(2, [0]), (2, [1])]
    assert "busy or unavailable" in stock_outcomes(simulated_gpus, holding_its_gpu, env=exclusive)


SCORES, LABELS = torch.tensor([0.1, 0.7, 0.4, 0.3, 0.9, 0.6]), torch.tensor([0, 0, 1, 0, 1, 1])


def ignite_auc_with_no_set_device(gpu):
    from ignite.engine import Engine
    from ignite.metrics import ROC_AUC

    dist.init_process_group("nccl")
    engine = Engine(lambda engine, batch: batch)
    ROC_AUC().attach(engine, "auc")
    return engine.run([(SCORES[gpu::2].to(f"cuda:{gpu}"), LABELS[gpu::2].to(f"cuda:{gpu}"))]).metrics["auc"]


def test_an_ignite_metric_with_no_set_device_is_invalid_usage(two_gpus):
    pytest.importorskip("ignite")
    assert "invalid usage" in stock_outcomes(two_gpus, ignite_auc_with_no_set_device)
    assert two_gpus.on_ranks(ignite_auc_with_no_set_device) == [pytest.approx(roc_auc_score(LABELS, SCORES))] * 2


def trainer_with(strategy):
    return lightning.Trainer(strategy=strategy, devices=2, max_epochs=1, num_sanity_val_steps=0, **QUIET)


class KeepsItsBatches(Classifier):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.seen.add(batch["image"].meta["n"])  # as a kept loss holds its batch's metadata
        return batch


def fit_with_few_descriptors(strategy):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))  # with no sudo to raise it
    trainer = trainer_with(strategy)
    trainer.fit(KeepsItsBatches(), DataLoader(cases(480), batch_size=2, num_workers=1, multiprocessing_context="fork"))
    return trainer.global_step


def test_lightning_runs_out_of_descriptors(two_gpus):
    stock = two_gpus.start_tasks(fit_with_few_descriptors, "ddp")
    wait_until(lambda: re.search("received 0 items of ancdata|Too many open files", stock[0].log + stock[1].log))
    two_gpus.close()
    tasks = two_gpus.start_tasks(fit_with_few_descriptors, "safeddp")
    assert [task.result() for task in tasks] == [120, 120]


class ListStates(Classifier):
    def validation_step(self, batch):
        if self.global_rank == 0:  # the other rank's cases have no label
            self.auroc.update(self.net(batch["image"]).softmax(1).as_subclass(torch.Tensor), batch["label"])

    def on_validation_epoch_end(self):
        print("computing", flush=True)
        print("auroc", self.auroc.compute().item(), flush=True)


def validate(strategy):
    trainer_with(strategy).validate(ListStates(), DataLoader(cases(12), batch_size=6), verbose=False)


def test_a_metric_with_list_states_freezes_at_compute(two_gpus):
    batch = next(iter(DataLoader(cases(12)[::2], batch_size=6)))
    scores = Classifier().eval().net(batch["image"].as_tensor()).softmax(1).detach()
    for task in two_gpus.start_tasks(lambda: validate(SafeDDPStrategy())):
        assert task.status() == 0, task.log
        found = float(re.search("auroc (.*)", task.log)[1])
        assert found == pytest.approx(roc_auc_score(batch["label"], scores, multi_class="ovr"))
        assert not re.search(r"\[W\d|device_id|SafeDDPWarning", task.log), task.log
    stock = two_gpus.start_tasks(validate, "ddp")
    wait_until(lambda: all("computing" in task.log for task in stock))
    with pytest.raises(AssertionError, match="still runs"):
        stock[0].status(limit=4)
    assert not any("auroc " in task.log for task in stock)
