import pytest
import torch
from monai import metrics
from monai.data import DataLoader
from sklearn.metrics import f1_score, roc_auc_score
from torch.testing import assert_close
from torch.utils.data import DistributedSampler

import safeddp
from tests.helpers import failure


def segmentations(count):
    masks = torch.rand(count, 2, 2, 6, 6, generator=torch.Generator().manual_seed(0)) > 0.5
    return [(prediction.float(), label.float()) for prediction, label in masks]


def scores(count):
    values = torch.rand(count, generator=torch.Generator().manual_seed(1))
    return [(value[None], torch.tensor([float(index % 2)])) for index, value in enumerate(values)]


def call(metric, prediction, label):
    metric(prediction, label)


METRICS = {
    "dice": (lambda: metrics.DiceMetric(get_not_nans=True, reduction="mean_batch"), segmentations, call),
    "per case": (lambda: metrics.DiceMetric(reduction="none"), segmentations, call),
    "iou": (metrics.MeanIoU, segmentations, call),
    "hausdorff": (metrics.HausdorffDistanceMetric, segmentations, call),
    "confusion": (lambda: metrics.ConfusionMatrixMetric(metric_name=["f1 score", "ppv"]), segmentations, call),
    "auc": (metrics.ROCAUCMetric, scores, call),
    "cumulative": (metrics.Cumulative, scores, metrics.Cumulative.extend),
    "average": (metrics.CumulativeAverage, scores, lambda metric, x, y: metric.append(x.mean(), len(x))),
}


def in_one_process(name, count):
    make, data, update = METRICS[name]
    metric = make()
    for batch in DataLoader(data(count)):
        update(metric, *batch)
    return metric.get_buffer() if name == "cumulative" else metric.aggregate()


def on_all_ranks(name, count):
    make, data, update = METRICS[name]
    metric = make()
    for batch in safeddp.eval_loader(data(count), batch_size=2):
        update(metric, *batch)
    return safeddp.aggregate(metric), safeddp.aggregate(metric)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("count", [2, 7])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("name", METRICS)
def test_monais_metrics_equal_one_process(on_ranks, name, size, count):
    results = [on_all_ranks(name, count)] if size == 1 else on_ranks(size)(on_all_ranks, name, count)
    assert_close(results, [(in_one_process(name, count),) * 2] * size)


def test_auc_equals_scikit_learn(three_ranks):
    predictions, labels = (torch.cat(each) for each in zip(*scores(11), strict=True))
    assert three_ranks(on_all_ranks, "auc", 11)[2][0] == pytest.approx(roc_auc_score(labels, predictions))


def mean_dice(stock):
    cases = segmentations(3)
    metric = metrics.DiceMetric()
    loader = (
        DataLoader(cases, sampler=DistributedSampler(cases, shuffle=False)) if stock else safeddp.eval_loader(cases)
    )
    for batch in loader:
        metric(*batch)
    return safeddp.aggregate(metric).item()


def test_three_cases_on_two_ranks_are_each_counted_once(two_ranks):
    pairs = [pair for case in segmentations(3) for pair in zip(*case, strict=True)]
    truth = sum(f1_score(label.flatten(), prediction.flatten()) for prediction, label in pairs) / len(pairs)
    assert two_ranks(mean_dice, True)[0] != pytest.approx(truth)
    assert two_ranks(mean_dice, False) == pytest.approx([truth] * 2)


def test_a_metric_with_no_cases_and_an_unknown_object_are_named(two_ranks):
    for message in two_ranks(failure, safeddp.aggregate, metrics.DiceMetric()):
        assert "no cases in this DiceMetric on any rank" in message
    assert "got a float" in failure(safeddp.aggregate, 0.5)
