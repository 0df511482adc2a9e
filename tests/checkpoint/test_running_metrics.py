import pytest
import torch
from monai.metrics import Cumulative, CumulativeAverage, MSEMetric

import safeddp
from tests.helpers import failure

pytestmark = pytest.mark.internals
VALUES = torch.arange(9.0).reshape(9, 1, 1) ** 2


def feed(values, path, restore):
    state = {"loss": CumulativeAverage(), "error": MSEMetric(), "unused": Cumulative()}
    if restore:
        state["loss"].append(99)
        safeddp.load_checkpoint(path, into=state)
    for value in safeddp.eval_loader(values):
        state["loss"].append(value.sum())
        state["error"](value, 0 * value)
    if not restore:
        return safeddp.save_checkpoint(path, state, collective=True)
    return float(safeddp.aggregate(state["loss"])), safeddp.aggregate(state["error"]).item(), len(state["unused"])


@pytest.mark.parametrize(
    ("before", "after", "done"), [(1, 1, 4), (2, 2, 5), (3, 2, 2), (3, 1, 7), (2, 3, 9), (2, 2, 0)]
)
def test_a_mean_survives_a_resume_on_any_number_of_ranks(on_ranks, tmp_path, before, after, done):
    def run(size, *args):
        return on_ranks(size)(feed, *args) if size > 1 else [feed(*args)]

    run(before, VALUES[:done], tmp_path / "last.pt", False)
    assert "loss" in torch.load(tmp_path / "last.pt", weights_only=True)
    expected = pytest.approx((VALUES.mean().item(), VALUES.square().mean().item(), 0))
    assert run(after, VALUES[done:], tmp_path / "last.pt", True) == [expected] * after


def test_rank_zero_alone_does_not_save_its_part_for_the_whole(two_ranks, tmp_path):
    messages = two_ranks(lambda: failure(safeddp.save_checkpoint, tmp_path / "a.pt", {"loss": CumulativeAverage()}))
    assert "CumulativeAverage, of which rank 0 holds only a part" in messages[0]
    safeddp.save_checkpoint(tmp_path / "b.pt", {"loss": CumulativeAverage()})
    assert "not saved from a Cumulative" in failure(safeddp.load_checkpoint, tmp_path / "b.pt", {"loss": MSEMetric()})
