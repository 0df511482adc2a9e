"""Warnings about a script's own sampler."""

import pytest
import torch
from monai.data import DataLoader, ThreadDataLoader
from torch.utils.data import DistributedSampler

import safeddp
from tests.helpers import caught_warnings

pytestmark = pytest.mark.internals
LOADERS = {"torch": torch.utils.data.DataLoader, "thread": ThreadDataLoader}


def sampler_warnings(habit, loader="torch", **options):
    sampler = DistributedSampler(range(8), shuffle=habit != "no shuffle")
    batches = LOADERS[loader](range(8), sampler=sampler, **options)
    with caught_warnings() as caught:
        for epoch in range(3):
            if habit in ("set_epoch", "peek"):
                sampler.set_epoch(epoch)
            if habit == "peek":
                next(iter(batches))
            for _ in batches:
                pass
    return caught


@pytest.mark.parametrize("loader", ["torch", "thread"])
def test_a_forgotten_set_epoch_earns_one_warning_at_the_loop(two_ranks, loader):
    (message,), others = two_ranks(sampler_warnings, "forgotten", loader)
    name, line, text = message.split(":", 2)
    with open(__file__) as source:
        assert (name, source.readlines()[int(line) - 1].strip()) == ("test_sampler_warnings.py", "for _ in batches:")
    assert "set_epoch" in text
    assert others == []


@pytest.mark.parametrize("habit", ["set_epoch", "peek", "no shuffle"])
def test_right_habits_earn_none(two_ranks, habit):
    assert two_ranks(lambda: sampler_warnings(habit, num_workers=2, batch_size=None)) == [[], []]


def padding_warnings(length, loop):
    dataset = list(range(length))
    weight = torch.ones(1, requires_grad=True)
    batches = (
        safeddp.eval_loader(dataset) if loop == "exact" else DataLoader(dataset, sampler=DistributedSampler(dataset))
    )
    with caught_warnings() as caught:
        for epoch in range(2):
            batches.sampler.set_epoch(epoch)
            for batch in batches:
                if loop == "train":
                    (weight * batch).backward()
    return caught


def test_evaluating_through_a_sampler_that_pads_earns_one_warning(three_ranks):
    (message,), *others = three_ranks(padding_warnings, 4, "evaluate")
    assert "pads 4 cases to 6 for 3 ranks, so 2 count twice" in message
    assert "seems to evaluate" in message
    assert "unless the script leaves the padding out itself" in message
    assert others == [[], []]
    for length, loop in ((4, "train"), (4, "exact"), (6, "evaluate")):
        assert three_ranks(padding_warnings, length, loop) == [[], [], []]
