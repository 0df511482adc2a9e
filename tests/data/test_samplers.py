"""`train_loader` with the script's own sampler."""

import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.data import Dataset, DistributedWeightedRandomSampler
from monai.transforms import RandShiftIntensity
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, WeightedRandomSampler

import safeddp
from tests.helpers import caught_warnings, failure

CASES = Dataset([torch.full((1,), float(index)) for index in range(6)], RandShiftIntensity(0.4, prob=1))


class Balanced:
    """With no __len__, and with every kind of generator."""

    def __init__(self):
        self.own = np.random.default_rng(), np.random.RandomState(), random.Random()

    def __iter__(self):
        for _ in range(2):
            yield from (self.own[0].integers(6), self.own[1].randint(6), self.own[2].randrange(6))
            yield from (np.random.randint(6), random.randrange(6), torch.randint(6, ()))


class Buckets:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ([random.randrange(6) for _ in range(1 + index % 3)] for index in range(12 + 12 * self.epoch))


def weighted(draws=12):
    generator = torch.Generator().manual_seed(safeddp.context().rank)
    return WeightedRandomSampler([9, 1, 1, 1, 0, 1], draws, generator=generator)


OPTIONS = {
    "weighted": lambda: {"sampler": weighted()},
    "fixed": lambda: {"sampler": RandomSampler(CASES, num_samples=24)},
    "balanced": lambda: {"sampler": Balanced()},
    "batches": lambda: {"batch_sampler": BatchSampler(weighted(24), 2, False)},
    "buckets": lambda: {"batch_sampler": Buckets()},
}


def epochs_of(kind, state=None, stop_after=None, **options):
    loader, seen = safeddp.train_loader(CASES, seed=3, **OPTIONS[kind](), **options), []
    if state:
        loader.load_state_dict(state)
    for _ in loader.epochs(2):
        for batch in loader:
            seen.append(batch.flatten().tolist())
            if len(seen) == stop_after:
                return seen, loader.state_dict()
    return seen, None


def dealt(results):
    return [batch for turn in zip(*(seen for seen, _ in results), strict=True) for batch in turn]


@pytest.mark.parametrize("kind", OPTIONS)
def test_draws_and_augmentations_are_one_processs(on_ranks, kind):
    expected, _ = epochs_of(kind)
    for size in (2, 3, 4):
        assert dealt(on_ranks(size)(epochs_of, kind)) == expected
    values = list(itertools.chain(*expected))
    assert len(set(values)) == len(values), "a case that is drawn again is augmented anew"
    assert np.round(values[:12]).tolist() != np.round(values[-12:]).tolist()


@pytest.mark.internals
def test_workers_give_the_same():
    assert epochs_of("weighted", num_workers=1, persistent_workers=True) == epochs_of("weighted")


@settings(max_examples=15)
@given(st.sampled_from(list(OPTIONS)), st.sampled_from([3, 6, 9]))
def test_a_resume_is_exact_on_other_ranks(on_ranks, kind, stop_after):
    before = on_ranks(2)(epochs_of, kind, None, stop_after)
    assert dealt(before) + dealt(on_ranks(3)(epochs_of, kind, before[0][1])) == epochs_of(kind)[0]


def test_the_draws_follow_the_weights_also_when_they_change():
    sampler = weighted(2600)
    loader = safeddp.train_loader(range(6), 2600, sampler=sampler, seed=0)
    assert next(iter(loader)).bincount().tolist() == pytest.approx([1800, 200, 200, 200, 0, 200], rel=0.2)
    sampler.weights = torch.eye(6)[4]
    assert next(iter(loader)).unique().tolist() == [4]


def test_no_generator_is_disturbed():
    def next_numbers(between):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        own = torch.Generator().manual_seed(0)
        between(own)
        return torch.rand(1), np.random.rand(), random.random(), torch.rand(1, generator=own)

    def load(own):
        for sampler in Balanced(), RandomSampler(CASES, generator=own):
            list(safeddp.train_loader(CASES, sampler=sampler))

    assert next_numbers(load) == next_numbers(id)


def uneven():
    with caught_warnings() as warnings:
        loaders = [
            safeddp.train_loader(range(6), 2, sampler=[5, 4, 3, 2, 1, 0, 5]),
            safeddp.train_loader(range(6), batch_sampler=[[0, 1, 2], [3], [4, 5]]),
        ]
        return [[batch.tolist() for batch in loader] for loader in loaders], list(map(len, loaders)), warnings


def test_ranks_get_as_many_batches_and_whole_ones(two_ranks):
    assert two_ranks(uneven) == [
        ([[[5, 3], [1, 5]], [[0, 1, 2], [4, 5]]], [2, 2], []),
        ([[[4, 2], [0, 5]], [[3], [0, 1, 2]]], [2, 2], []),
    ]


class InPlace(list):
    def __iter__(self):
        random.shuffle(self)
        return super().__iter__()


class Endless:
    def __iter__(self):
        return itertools.repeat([0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda: {"sampler": DistributedSampler(CASES)}, "distributed already"),
        (lambda: {"sampler": DistributedWeightedRandomSampler(CASES, [1] * 6)}, "distributed already"),
        (lambda: {"batch_sampler": BatchSampler(DistributedSampler(CASES), 2, False)}, "distributed already"),
        (lambda: {"sampler": iter(range(6))}, "does not repeat"),
        (lambda: {"sampler": InPlace([*range(6)] * 3)}, "does not repeat"),
        (lambda: {"sampler": [safeddp.context().rank]}, "draws differently on the ranks"),
        (lambda: {"sampler": [0, 6]}, "the index 6, but the dataset has 6"),
        (lambda: {"batch_sampler": [[0], [-1]]}, "the index -1"),
        (lambda: {"sampler": [0.5]}, "not an index"),
        (lambda: {"sampler": [True]}, "not an index"),
        (lambda: {"sampler": [[0, 1]]}, "not an index"),
        (lambda: {"batch_sampler": [0]}, "not a list of indices"),
        (lambda: {"batch_sampler": [[]]}, "not a list of indices"),
        (lambda: {"sampler": []}, "drew nothing"),
        (lambda: {"sampler": RandomSampler}, "Pass an instance"),
        (lambda: {"batch_sampler": Endless()}, "had not ended"),
        (lambda: {"sampler": [0], "shuffle": True}, "no shuffle beside"),
        (lambda: {"batch_sampler": [[0]], "batch_size": 2}, "no batch_size beside"),
        (lambda: {"batch_sampler": [[0]], "sampler": [0]}, "no sampler beside"),
        (lambda: {"sampler": [0] if safeddp.context().rank else None}, "same options"),
    ],
)
def test_a_bad_sampler_is_named_on_every_rank(two_ranks, options, cause):
    for message in two_ranks(lambda: failure(safeddp.train_loader, CASES, **options())):
        assert message.startswith("SafeDDPError")
        assert cause in message


class Curriculum:
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(range(4 if self.passes <= 3 else 8))


def test_a_sampler_that_counts_its_passes_is_named():
    with caught_warnings() as warnings:
        safeddp.train_loader(range(8), sampler=Curriculum())
    assert ["changes its passes" in each for each in warnings] == [True]
