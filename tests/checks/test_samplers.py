"""Findings about a script's own sampler."""

import pytest
import torch
from monai.data import DataLoader, ThreadDataLoader
from torch.utils.data import DistributedSampler

import safeddp
from tests.checks.programs import code_at, only

pytestmark = pytest.mark.internals
LOADERS = {"torch": torch.utils.data.DataLoader, "thread": ThreadDataLoader}


def three_passes(habit, loader="torch", **options):
    sampler = DistributedSampler(range(8), shuffle=habit != "no shuffle")
    batches = LOADERS[loader](range(8), sampler=sampler, **options)
    for epoch in range(3):
        if habit in ("set_epoch", "peek"):
            sampler.set_epoch(epoch)
        if habit == "peek":
            next(iter(batches))
        for _ in batches:
            pass


@pytest.mark.parametrize("loader", ["torch", "thread"])
def test_a_forgotten_set_epoch_is_one_finding_at_the_loop(two_ranks, loader):
    two_ranks(three_passes, "forgotten", loader)
    finding = only(two_ranks, "set_epoch_warning")
    assert code_at(finding) == "for _ in batches:"
    assert "set_epoch" in finding.text


@pytest.mark.parametrize("habit", ["set_epoch", "peek", "no shuffle"])
def test_right_habits_earn_none(two_ranks, habit):
    two_ranks(lambda: three_passes(habit, num_workers=2, batch_size=None))
    assert two_ranks.findings == []


def two_passes(length, loop):
    if loop != "train":
        torch.nn.Linear(1, 1).eval()
    dataset = list(range(length))
    weight = torch.ones(1, requires_grad=True)
    batches = (
        safeddp.eval_loader(dataset) if loop == "exact" else DataLoader(dataset, sampler=DistributedSampler(dataset))
    )
    for epoch in range(2):
        batches.sampler.set_epoch(epoch)
        for batch in batches:
            if loop == "train":
                (weight * batch).backward()


def test_evaluating_through_a_sampler_that_pads_is_one_finding(three_ranks):
    three_ranks(two_passes, 4, "evaluate")
    message = only(three_ranks, "padding_warning").text
    assert "pads 4 cases to 6 for 3 ranks, so 2 count twice" in message
    assert "seems to evaluate" in message
    assert "unless the script leaves the padding out itself" in message
    for length, loop in ((4, "train"), (4, "exact"), (6, "evaluate")):
        three_ranks(two_passes, length, loop)
        assert three_ranks.findings == []
