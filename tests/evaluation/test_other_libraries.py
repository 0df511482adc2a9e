"""torchmetrics and Ignite, against one process and scikit-learn."""

import ignite.distributed as idist
import ignite.metrics as im
import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from ignite.engine import Events
from monai import engines, handlers
from monai import transforms as T
from monai.data import DataLoader
from sklearn.metrics import accuracy_score, f1_score
from torch import nn
from torch.testing import assert_close

import safeddp
from safeddp.patching import protections
from tests.evaluation.metrics import ListAUROC, auc
from tests.helpers import failure

pytestmark = pytest.mark.internals


def cases(count):
    scores = torch.rand(count, 3, generator=torch.Generator().manual_seed(0)).softmax(1)
    return list(zip(scores, torch.arange(count) % 3, strict=True))


def classes(kind, **options):
    return kind("multiclass", num_classes=3, **options)


METRICS = {
    "lists": ListAUROC,
    "no sync of its own": lambda: ListAUROC(sync_on_compute=False),
    "auroc": lambda: classes(tm.AUROC),
    "collection": lambda: tm.MetricCollection([classes(tm.Accuracy), classes(tm.F1Score), classes(tm.AUROC)]),
    "composed": lambda: classes(tm.Accuracy) + classes(tm.Recall, average="macro"),
    "wrapped": lambda: tm.wrappers.ClasswiseWrapper(classes(tm.Precision, average=None)),
    "pearson": tm.PearsonCorrCoef,
    "ignite accuracy": im.Accuracy,
    "ignite precision": lambda: im.Precision(average="weighted"),
    "ignite f1": lambda: im.Fbeta(1),
    "ignite confusion": lambda: im.ConfusionMatrix(3),
    "ignite epoch": lambda: im.EpochMetric(auc, check_compute_fn=False),
    "ignite loss": lambda: im.Loss(nn.functional.cross_entropy),
    "ignite map": im.MeanAveragePrecision,
    "monai's handler": handlers.ROCAUC,
}


def updated(name, loader):
    metric = METRICS[name]()
    for scores, labels in loader:
        if name == "pearson":
            # Three values per case, since a batch of one value has no variance even in one process.
            metric.update(scores.flatten(), nn.functional.one_hot(labels, 3).flatten().float())
        elif name == "monai's handler":
            metric.update((scores, nn.functional.one_hot(labels, 3)))
        else:
            metric.update((scores, labels)) if isinstance(metric, im.Metric) else metric.update(scores, labels)
    return metric


def aggregated_twice(name, count):
    metric = updated(name, safeddp.eval_loader(cases(count), batch_size=2))
    return safeddp.aggregate(metric), safeddp.aggregate(metric)


@pytest.mark.filterwarnings("ignore:The variance")
@pytest.mark.parametrize(("size", "count"), [(1, 5), (2, 9), (4, 3), (4, 13)])
@pytest.mark.parametrize("name", METRICS)
def test_aggregate_equals_one_process(on_ranks, name, size, count):
    expected = updated(name, DataLoader(cases(count), batch_size=2)).compute()
    results = [aggregated_twice(name, count)] if size == 1 else on_ranks(size)(aggregated_twice, name, count)
    assert_close(results, [(expected, expected)] * size, check_dtype=False, atol=1e-6, rtol=1e-6)


def test_aggregate_equals_scikit_learn(three_ranks):
    scores, labels = map(torch.stack, zip(*cases(11), strict=True))
    expected = {
        "auroc": auc(scores, labels),
        "ignite epoch": auc(scores, labels),
        "ignite accuracy": accuracy_score(labels, scores.argmax(1)),
        "ignite f1": f1_score(labels, scores.argmax(1), average="macro"),
    }
    assert {name: float(three_ranks(aggregated_twice, name, 11)[1][0]) for name in expected} == pytest.approx(expected)


def extended_afterwards(name):
    metric = updated(name, safeddp.eval_loader(cases(9)[:4]))
    safeddp.aggregate(metric)
    for batch in safeddp.eval_loader(cases(9)[4:]):
        metric.update(batch) if isinstance(metric, im.Metric) else metric.update(*batch)
    return float(safeddp.aggregate(metric)), failure(safeddp.aggregate, METRICS[name]())


@pytest.mark.parametrize("name", ["lists", "ignite accuracy", "ignite epoch"])
def test_a_metric_stays_usable_and_an_empty_one_is_named(two_ranks, name):
    for value, message in two_ranks(extended_afterwards, name):
        assert value == pytest.approx(float(updated(name, DataLoader(cases(9))).compute()))
        assert "found no cases" in message


def own_compute(name, count):
    return updated(name, safeddp.eval_loader(cases(count), batch_size=2)).compute()


@pytest.mark.parametrize(("size", "count"), [(2, 9), (4, 3)])
@pytest.mark.parametrize("name", ["lists", "collection"])
def test_under_launch_a_metrics_own_compute_is_right(on_ranks, name, size, count):
    expected = updated(name, DataLoader(cases(count), batch_size=2)).compute()
    assert_close(on_ranks(size)(own_compute, name, count), [expected] * size)


def stock_compute():
    protections.undo("metric_states")
    metric = updated("lists", safeddp.eval_loader(cases(9), batch_size=2))
    metric.compute()
    safeddp.gather([])


def test_stock_compute_desyncs_on_unequal_lists(two_ranks):
    with pytest.raises(safeddp.DesyncError, match=r"metric.compute\(\)"):
        two_ranks(stock_compute)


def idist_on_one_rank():
    idist.utils._set_model(idist.utils._SerialModel())  # as before its first call
    return (idist.get_rank(), idist.get_local_rank(), idist.get_nproc_per_node()) if dist.get_rank() else None


def test_ignites_first_call_may_be_on_one_rank(two_ranks):
    assert two_ranks(idist_on_one_rank, limit=30) == [None, (1, 1, 2)]


def with_engines(folder, wrap):
    torch.manual_seed(0)
    masks = torch.rand(11, 1, 4, 4) > 0.5
    data = [{"image": mask + torch.randn(1, 4, 4).double(), "label": mask.double()} for mask in masks]
    model = wrap(nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.Conv2d(2, 1, 1)).double())

    def first_voxels(output):
        return [[each[key].flatten()[:1] for each in output] for key in ("score", "label")]

    evaluator = engines.SupervisedEvaluator(
        "cpu",
        safeddp.eval_loader(data[4:]),
        model,
        postprocessing=T.Compose([T.CopyItemsd("pred", names="score"), T.AsDiscreted("pred", threshold=0.4)]),
        key_val_metric={"dice": handlers.MeanDice(output_transform=handlers.from_engine(["pred", "label"]))},
        additional_metrics={"auc": handlers.ROCAUC(output_transform=first_voxels)},
        val_handlers=[handlers.StatsHandler(output_transform=lambda _: None)],
    )
    trainer = engines.SupervisedTrainer(
        "cpu",
        3,
        safeddp.train_loader(data[:4], 2 // safeddp.context().world_size, seed=1),
        model,
        torch.optim.SGD(model.parameters(), 0.1),
        nn.MSELoss(),
        train_handlers=[
            handlers.StatsHandler(output_transform=handlers.from_engine(["loss"], first=True)),
            handlers.CheckpointSaver(str(folder), {"net": model}, save_final=True, final_filename="last.pt"),
        ],
    )
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run())
    trainer.run()
    return evaluator.state.metrics


def test_monais_engines_give_the_one_process_values(two_ranks, tmp_path):
    expected = with_engines(tmp_path / "alone", lambda model: model)
    assert 0 < expected["dice"] < 1
    assert two_ranks(with_engines, tmp_path / "ranks", safeddp.prepare) == [pytest.approx(expected)] * 2
    assert_close(torch.load(tmp_path / "ranks/last.pt"), torch.load(tmp_path / "alone/last.pt"))
