"""`epochs` and `batches_done`: passes that do not train leave the position alone."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import ThreadBuffer
from monai.utils import first

import safeddp
from tests.helpers import backward, caught_warnings, failure

PEEKS = [lambda loader: None, lambda loader: next(iter(loader), None), first]


def make(state=None, **options):
    loader = safeddp.train_loader(range(8), 2, seed=1, **options)
    if state is not None:
        loader.load_state_dict(state)
    return loader


def old_loop():
    loader = make()
    return [(epoch, index, batch.tolist()) for epoch in range(3) for index, batch in enumerate(loader)]


def run(loader, peek, stop_after=None):
    seen, epochs = [], loader.epochs(3)
    assert len(list(loader)) == 4
    for epoch in epochs:
        if loader.batches_done < 4:  # a pass that was saved in its last step has nothing to peek at
            peek(loader)
        for index, batch in enumerate(loader, loader.batches_done):
            seen.append((epoch, index, batch.tolist()))
            peek(loader)
            backward()
            assert loader.batches_done == index + 1
            if len(seen) == stop_after:
                assert len(list(loader)) == 4
                return seen, loader.state_dict()
        assert sorted(case for batch in loader for case in batch) == list(range(8))
        assert (loader.epoch, loader.state_dict()["epoch"], loader.state_dict()["done"]) == (epoch, epoch + 1, 0)
    list(loader)
    return seen, loader.state_dict()


@given(st.integers(1, 12), st.sampled_from(PEEKS))
def test_extra_passes_and_a_resume_anywhere_give_the_old_loops_steps(stop_after, peek):
    loader = make()
    list(loader)  # as to count classes
    before, state = run(loader, peek, stop_after)
    after, end = run(make(state), peek)
    assert before + after == old_loop()
    assert [end[key] for key in ("seed", "epoch", "done", "length")] == [1, 3, 0, 8]


@pytest.mark.internals
def test_a_pass_inside_the_training_pass_leaves_persistent_workers_alone():
    loader, seen = make(num_workers=1, persistent_workers=True), []
    for _ in loader.epochs(1):
        for batch in loader:
            seen.append(batch.tolist())
            if len(seen) == 1:
                first(loader)
    assert seen == [batch for _, _, batch in old_loop()[:4]]


def test_a_pass_between_restore_and_epochs_changes_nothing_and_says_that_it_was_short():
    loader = make({"seed": 1, "epoch": 1, "done": 2, "length": 8})
    assert len(list(loader)) == 3
    with caught_warnings() as warnings:
        assert run(loader, PEEKS[0])[0] == old_loop()[5:]
    assert ["took only the rest of epoch 1" in each for each in warnings] == [True]


def test_short_epochs_need_no_set_epoch():
    loader = make()
    with caught_warnings() as warnings:
        seen = [batch.tolist() for _ in loader.epochs(3) for _, batch in zip(range(2), loader, strict=False)]
    assert (seen, warnings) == ([batch for _, index, batch in old_loop() if index < 2], [])


def test_a_later_call_goes_on_and_set_epoch_starts_over():
    loader = make()
    with caught_warnings() as warnings:
        assert [list(loader.epochs(n)) for n in (2, 3, 3)] == [[0, 1], [2], []]
    assert ["yields nothing" in each for each in warnings] == [True]
    loader.sampler.set_epoch(0)
    assert list(loader.epochs(2)) == [0, 1]
    loader = make()
    loader.sampler.set_epoch(5)
    assert list(loader.epochs(7)) == [5, 6]
    assert "got 2.5" in failure(loader.epochs, 2.5)


def test_a_rollback_inside_the_loop():
    loader, seen, states = make(), [], []
    for epoch in loader.epochs(3):
        seen += [(epoch, index, batch.tolist()) for index, batch in enumerate(loader)]
        states.append(loader.state_dict())
        if len(states) == 2:
            loader.load_state_dict(states[0])
    assert seen == old_loop()[:8] + old_loop()[4:]


def through_a_buffer():
    loader = make()
    return [(epoch, loader.batches_done) for epoch in loader.epochs(2) for _ in ThreadBuffer(loader)]


def test_batches_done_is_this_ranks_and_not_a_prefetchers(two_ranks):
    assert two_ranks(through_a_buffer) == [[(0, 1), (0, 2), (1, 1), (1, 2)]] * 2


def test_set_epoch_between_iter_and_the_first_batch_takes_effect():
    loader = make()
    batches = iter(loader)
    loader.sampler.set_epoch(2)
    assert [batch.tolist() for batch in batches] == [batch for _, _, batch in old_loop()[8:]]
    assert loader.epoch == 3


def zipped(states=None):
    """Return the steps, and after each step and each epoch the loaders' states and the number of steps so far."""
    loaders, seen, saves = [make(), safeddp.train_loader(range(8), 2, seed=2)], [], []
    for loader, state in zip(loaders, states or (), strict=False):
        loader.load_state_dict(state)
    for _ in loaders[0].epochs(3):
        for batches in zip(*loaders, strict=False):
            seen.append([each.tolist() for each in batches])
            backward()
            saves.append(([each.state_dict() for each in loaders], len(seen)))
        saves.append(([each.state_dict() for each in loaders], len(seen)))
    return seen, saves


def test_zipped_loaders_resume_from_anywhere():
    with caught_warnings() as warnings:
        seen, saves = zipped()
        for states, steps in saves:
            assert zipped(states)[0] == seen[steps:]
    assert (len(seen), warnings) == (12, [])


@pytest.mark.parametrize(("seeds", "count"), [((None, None), 1), ((1, 1), 0), ((None, 1), 0)])
def test_zipped_loaders_that_pair_their_cases_by_chance_are_named(seeds, count):
    loaders = [safeddp.train_loader(range(8), seed=seed) for seed in seeds]
    with caught_warnings() as warnings:
        assert [len(list(zip(*loaders, strict=False))) for _ in range(2)] == [8, 8]
    assert ["pair the same cases" in each for each in warnings] == [True] * count


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("follows_advice", [False, True])
def test_a_save_after_a_pass_that_was_left_is_named(steps, follows_advice):
    loader, epochs = make(), []
    with caught_warnings() as warnings:
        for epoch in loader.epochs(2):
            assert len([backward() for _ in itertools.islice(loader, steps)]) == steps
            if follows_advice:
                loader.sampler.set_epoch(epoch + 1)
            epochs.append((epoch, next(make(loader.state_dict()).epochs(9))))
    assert epochs == ([(0, 1), (1, 2)] if follows_advice else [(0, 0), (1, 1)])
    assert {"set_epoch(epoch + 1)" in each for each in warnings} == (set() if follows_advice else {True})


@pytest.mark.internals
def test_a_compiled_loop():
    def loop(loader):
        seen = []
        for batch in loader:
            seen.append(batch * 2)
        return torch.stack(seen)

    assert torch.equal(torch.compile(loop, backend="eager")(make()), loop(make()))
