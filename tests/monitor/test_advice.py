"""Each piece of advice in a desync report, followed to the letter, gives one process's result."""

import re

import pytest
import torch
import torch.distributed as dist
from monai.metrics import MSEMetric
from torch import nn
from torch.testing import assert_close

import safeddp
from safeddp.diagnostics.desync import reports
from safeddp.diagnostics.desync.reports import Call

pytestmark = pytest.mark.internals
BACKWARD = Call("all_reduce", "float32", "a", "backward")
FORWARD = Call("all_gather", "float64", "b", "_wrapped_call_impl")
CASES = torch.arange(48.0, dtype=torch.float64).reshape(16, 3).sin()

LOOP = """
for step, batch in enumerate(safeddp.train_loader(cases, 4 // safeddp.context().world_size, shuffle=False)):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    stop = bool((batch == last).all(1).any())
    {advice}
    loss.backward()
    optimizer.step()
"""


def train(advice, cases, norm):
    torch.manual_seed(0)
    model = safeddp.prepare(nn.Sequential(nn.Linear(3, 2), norm(2)).double())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    names = {"safeddp": safeddp, "model": model, "optimizer": optimizer, "cases": cases, "last": CASES[9]}
    exec(LOOP.format(advice=advice), names)
    return dict(model.state_dict())


def code_in(advice):
    return re.search("`(.*)`", advice)[1]


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_dropping_a_nan_batch(two_ranks, norm):
    spoiled = CASES.clone()
    spoiled[5, 0] = torch.nan  # on rank 1
    expected = train("pass", torch.cat([CASES[:4], CASES[8:]]), norm)
    assert reports.SKIPPED in reports.likely_fix([BACKWARD, FORWARD])
    assert_close(two_ranks(train, code_in(reports.SKIPPED), spoiled, norm), [expected] * 2, atol=1e-9, rtol=0)
    by_zero = two_ranks(train, "loss = loss * bool(loss.isfinite())", spoiled, norm)
    assert all(weights["module.0.weight"].isnan().any() for weights in by_zero)


def test_leaving_the_loop_early(two_ranks):
    assert reports.BREAK in reports.likely_fix([BACKWARD, reports.RETURNED])
    assert reports.BREAK not in reports.likely_fix([BACKWARD, FORWARD])
    expected = train("if step == 2: break", CASES, nn.BatchNorm1d)
    assert_close(two_ranks(train, code_in(reports.BREAK), CASES, nn.BatchNorm1d), [expected] * 2, atol=1e-9, rtol=0)


def test_uneven_shares_through_train_loader(two_ranks):
    assert reports.UNEVEN in reports.likely_fix([BACKWARD, Call("barrier")])
    assert_close(*two_ranks(train, "pass", CASES[:13], nn.BatchNorm1d), atol=0, rtol=0)


def on_rank_zero_alone():
    torch.manual_seed(0)
    model = safeddp.prepare(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).double())
    with torch.no_grad():
        outputs = [safeddp.unwrap(model).eval()(CASES)] if safeddp.context().is_main else []
    return safeddp.gather(outputs)


def test_running_the_model_on_one_rank(two_ranks):
    assert reports.ALONE in reports.likely_fix([FORWARD, Call("barrier")])
    assert_close(two_ranks(on_rank_zero_alone), [on_rank_zero_alone()] * 2)


def mended_collectives():
    rank, value = dist.get_rank(), torch.tensor([dist.get_rank() + 5])
    dist.broadcast(value, src=1)
    metric = MSEMetric()
    for case in safeddp.eval_loader(CASES[:1]):  # rank 1 has none
        metric(case, 0 * case)
    return value.item(), safeddp.gather(torch.ones(2 + rank)).tolist(), safeddp.aggregate(metric).item()


def test_one_source_gather_for_any_lengths_and_aggregate_after_the_loop(two_ranks):
    assert "same src" in reports.likely_fix([Call("broadcast", root=0), Call("broadcast", root=1)])
    assert "safeddp.gather" in reports.likely_fix([Call("all_gather", size=2), Call("all_gather", size=3)])
    assert "safeddp.aggregate" in reports.likely_fix([Call("all_gather", through="aggregate"), reports.RETURNED])
    assert two_ranks(mended_collectives) == [(6, [1] * 5, pytest.approx(CASES[0].square().mean().item()))] * 2


def prepared_by_rank_zero(folder):
    with safeddp.main_first():
        if not (folder / "made").exists():
            (folder / "made").write_text(str(dist.get_rank()))
    names = {"safeddp": safeddp, "value": dist.get_rank() == 0}
    exec(code_in(reports.DECIDE), names)
    if names["value"]:
        dist.all_reduce(torch.ones(1))
    return (folder / "made").read_text(), names["value"]


def test_going_first_and_deciding_together(two_ranks, tmp_path):
    assert reports.FIRST in reports.likely_fix([Call("barrier"), reports.RETURNED])
    assert reports.DECIDE in reports.likely_fix([Call("all_reduce"), reports.RETURNED])
    assert two_ranks(prepared_by_rank_zero, tmp_path) == [("0", True)] * 2
