"""Once training has gone on, no loop gets a batch again, on any number of ranks, and each loop resumes exactly."""

import contextlib
import copy
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.utils import first
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import WeightedRandomSampler
from tqdm import tqdm

import safeddp
from tests.helpers import backward, caught_warnings
from tests.pool import forget_training

TOTAL_BATCH = 6


class Noisy:
    """A sample is its index plus its augmentation, so no two are equal by chance."""

    def __init__(self, length=30):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.tensor([index + random.random()], dtype=torch.float64)


def make(length=30, **options):
    return safeddp.train_loader(Noisy(length), TOTAL_BATCH // safeddp.context().world_size, **options)


# Each loop yields its batches, and None where a script would save between two passes. `at` holds its own counters.


def counted(at, name, stop):
    while at.setdefault(name, 0) < stop:
        yield at[name]
    at[name] = 0


def steps(at, stop):
    for _ in counted(at, "step", stop):
        at["step"] += 1
        yield


def rounds(at, stop):
    for _ in counted(at, "round", stop):
        yield True
        at["round"] += 1
        yield False


def in_rounds(at, stop, one_pass):
    for is_pass in rounds(at, stop):
        yield from one_pass() if is_pass else [None]


def next_iter(loaders, at, wrap=lambda loader: loader):
    for _ in steps(at, 12):
        yield next(iter(wrap(loaders[0])))


def cycle(loader):
    while True:
        yield from loader


def fixed_steps(loaders, at):
    for _ in loaders[0].epochs(2):
        batches = cycle(loaders[0])
        for _ in steps(at, 7):
            yield next(batches)


def one_cycle_for_all_epochs(loaders, at):
    batches = cycle(loaders[0])
    for _ in range(at.get("epoch", 0), 3):
        for _ in steps(at, 4):
            yield next(batches)
        at["epoch"] = at.get("epoch", 0) + 1


def more_passes(loaders, at):
    for _ in loaders[0].epochs(1):
        yield from loaders[0]
    yield from in_rounds(at, 2, lambda: loaders[0])


def new_loaders(loaders, at):
    for is_pass in rounds(at, 3):
        if is_pass:
            yield from loaders[0]
        else:
            loaders[0] = make(**at["options"])
            yield None


def break_before_the_step(loaders, at):
    def one_pass():
        for step, batch in enumerate(loaders[0], loaders[0].batches_done):
            if step == 3:
                break
            yield batch

    return in_rounds(at, 4, one_pass)


def sliced(loaders, at):
    return in_rounds(at, 4, lambda: itertools.islice(loaders[0], 2 - loaders[0].batches_done))


def zipped(loaders, at, order=1):
    return in_rounds(at, 4, lambda: map(torch.cat, zip(*loaders[::order], strict=False)))


def in_turns(loaders, at):
    for index in counted(at, "turn", 4):
        yield from loaders[index % 2]
        at["turn"] += 1
        yield None


def back_to_epoch_zero(loaders, at):
    for index in counted(at, "pass", 4):
        loaders[0].sampler.set_epoch(index % 2)
        yield from loaders[0]
        at["pass"] += 1
        yield None


LOOPS = {
    "next(iter(loader))": next_iter,
    "next(iter(tqdm(loader)))": lambda *args: next_iter(*args, wrap=lambda loader: tqdm(loader, disable=True)),
    "fixed steps per epoch": fixed_steps,
    "one cycle for all epochs": one_cycle_for_all_epochs,
    "more passes after epochs": more_passes,
    "a new loader for each epoch": new_loaders,
    "break": break_before_the_step,
    "islice": sliced,
    "zip, the longer first": zipped,
    "zip, the shorter first": lambda *args: zipped(*args, order=-1),
    "two loaders in turns": in_turns,
    "back to epoch 0": back_to_epoch_zero,
}


def run(name, saved=None, wrap=safeddp.prepare, is_drawn=False, peeks=False):
    """Return this rank's batches, and each checkpoint with the number of steps before it."""
    forget_training()
    torch.manual_seed(0)
    model = wrap(nn.Linear(1, 1).double())
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    sampler = {"sampler": WeightedRandomSampler(range(1, 31), 30)} if is_drawn else {}
    loaders, at, seen, saves = [make(**sampler), make(12, seed=5)], {"options": sampler}, [], []
    if saved is not None:
        states, at = copy.deepcopy(saved)
        for loader, state in zip(loaders, states, strict=True):
            loader.load_state_dict(state)
    for batch in LOOPS[name](loaders, at):
        if batch is not None:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            seen.append(batch.flatten().tolist())
        if peeks and safeddp.context().is_main:
            first(loaders[0]), first(loaders[1])
            safeddp.unwrap(model)(torch.ones(1, dtype=torch.float64)).backward()  # as Grad-CAM does
        saves.append((copy.deepcopy(([each.state_dict() for each in loaders], at)), len(seen)))
    return seen, saves


def together(shares):
    return [sorted(itertools.chain(*batches)) for batches in zip(*shares, strict=True)]


@pytest.mark.parametrize("is_drawn", [False, True])
@pytest.mark.parametrize("name", LOOPS)
def test_no_sample_comes_twice_and_a_resume_anywhere_is_exact(name, is_drawn):
    with caught_warnings() as caught:
        seen, saves = run(name, is_drawn=is_drawn)
    samples = list(itertools.chain(*seen))
    assert (len(set(samples)), caught) == (len(samples), [])
    assert len({frozenset(map(int, each)) for each in seen}) == len(seen) >= 8
    for saved, done in saves:
        assert run(name, saved, is_drawn=is_drawn)[0] == seen[done:], saved


@pytest.mark.parametrize("name", LOOPS)
def test_ranks_get_one_processs_batches_whatever_rank_0_does_alone(two_ranks, three_ranks, name):
    expected = together([run(name)[0]])
    assert together(two_ranks(lambda: run(name, wrap=DistributedDataParallel, peeks=True)[0])) == expected
    assert together(three_ranks(lambda: run(name, peeks=True)[0])) == expected
    assert two_ranks.findings == three_ranks.findings == []


@settings(max_examples=20)
@given(st.sampled_from(list(LOOPS)), st.integers(0, 7))
def test_a_run_resumes_on_another_number_of_ranks(on_ranks, name, stop):
    seen, saves = run(name)
    saved, done = on_ranks(2)(run, name)[0][1][stop]
    assert saved == saves[stop][0]
    assert together(each[0] for each in on_ranks(3)(run, name, saved)) == together([seen[done:]])


def test_a_second_resume_is_exact_too():
    for name in LOOPS:
        seen, saves = run(name)
        saved, done = run(name, saves[2][0])[1][3]
        assert run(name, saved)[0] == seen[saves[2][1] + done :], name


class WithMethod(nn.Linear):
    def encode(self, x):
        return self(x)


def micro_batches(kind):
    """Return the batches of four steps, each of two micro-batches from `next(iter(loader))`."""
    network = WithMethod(1, 1).double()
    model = network if kind == "no DDP" else safeddp.prepare(network)
    optimizer, loader, seen = torch.optim.SGD(model.parameters(), 1e-4), make(), []
    for index in range(8):
        seen.append((batch := next(iter(loader))).flatten().tolist())
        with model.no_sync() if index % 2 == 0 and kind == "no_sync" else contextlib.nullcontext():
            loss = (model.encode if kind == "a method" else model)(batch).mean()
            if kind == "autograd.grad":
                network.weight.grad = safeddp.reduce(torch.autograd.grad(loss, network.weight)[0])
            else:
                loss.backward()
        if index % 2 or kind in ("no DDP", "autograd.grad"):
            optimizer.step()
    return seen


@pytest.mark.parametrize("kind", ["no_sync", "a method", "no DDP", "autograd.grad"])
def test_other_ways_to_train_count_too(two_ranks, kind):
    found = together(two_ranks(micro_batches, kind))
    assert found == together([micro_batches(kind)])
    assert len(set(map(tuple, found))) == 8


def uneven_chunks():
    model, loader, seen = safeddp.prepare(nn.Linear(1, 1).double()), make(), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for _ in range(4):
        seen.append((batch := next(iter(loader))).flatten().tolist())
        with model.no_sync():
            for _ in range(safeddp.context().rank):
                model(batch).mean().backward()
        model(batch).mean().backward()
        optimizer.step()
    return seen


def test_ranks_may_need_different_numbers_of_micro_batches(two_ranks):
    assert together(two_ranks(uneven_chunks)) == together([uneven_chunks()])


@pytest.mark.parametrize("uses_epochs", [False, True])
def test_the_order_does_not_depend_on_how_far_a_thread_reads_ahead(uses_epochs):
    def batches(ahead):
        loader, seen = make(seed=0), []
        if uses_epochs:
            next(loader.epochs(1))
        source = cycle(loader)
        with ThreadPoolExecutor(1) as thread, caught_warnings():
            for index in range(15):
                seen.append(thread.submit(next, source).result().int().flatten().tolist())
                if index >= ahead:
                    backward()
        return seen

    assert batches(0) == batches(3) == batches(7)
    assert len(set(map(tuple, batches(0)))) == 15


def new_loader_for_each_epoch(path, start, numbers_epochs=False):
    forget_training()
    torch.manual_seed(0)
    model, seen = nn.Linear(1, 1).double(), []
    state = {"optimizer": torch.optim.SGD(model.parameters(), 1e-4)}
    if start:
        safeddp.load_checkpoint(path / f"{start}.pt", into=state)
    for epoch in range(start, 3):
        loader = make()
        if numbers_epochs:
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            model(batch).mean().backward()
            state["optimizer"].step()
            seen.append(batch.tolist())
        safeddp.save_checkpoint(path / f"{epoch + 1}.pt", state)
    return seen


def test_new_loaders_resume_with_no_loader_in_the_checkpoint(tmp_path):
    assert new_loader_for_each_epoch(tmp_path, 0)[5:] == new_loader_for_each_epoch(tmp_path, 1)


def test_new_loaders_with_numbered_epochs_have_one_loaders_orders(tmp_path):
    seen, loader = new_loader_for_each_epoch(tmp_path, 0, numbers_epochs=True), make(seed=0)
    assert seen == [batch.tolist() for _ in range(3) for batch in loader]


def test_a_second_stage_with_the_same_epoch_numbers_has_new_batches():
    seen = []
    for _ in range(2):
        loader = make()
        for epoch in (1, 2):
            loader.sampler.set_epoch(epoch)
            seen += [(batch.sum().item(), backward()) for batch in loader]
    assert len(set(seen)) == 20


@pytest.mark.parametrize("stop", [1, 2, 4])
@pytest.mark.parametrize("way", ["epochs", "set_epoch", "loader.epoch", "a finished pass", "should_stop"])
def test_a_pass_that_is_left_to_stop_resumes_where_it_was_left(way, stop, monkeypatch):
    def started():
        loader = make(seed=0)
        ways = {
            "epochs": lambda: next(loader.epochs(1)),
            "set_epoch": lambda: loader.sampler.set_epoch(0),
            "loader.epoch": lambda: range(loader.epoch, 1),
            "a finished pass": lambda: list(loader),
            "should_stop": lambda: None,
        }
        ways[way]()
        return loader

    expected, loader = [each.tolist() for each in started()], started()
    for _ in itertools.islice(loader, stop):
        backward()
    monkeypatch.setattr("safeddp.model.progress.is_stopping", way == "should_stop")
    resumed = make()
    resumed.load_state_dict(loader.state_dict())
    assert [each.tolist() for each in resumed] == expected[stop:]


def test_a_batch_that_was_taken_and_not_trained_on_is_not_lost():
    loader, resumed = make(seed=0), make()
    for step, _ in enumerate(loader):
        if step == 2:
            resumed.load_state_dict(loader.state_dict())
        backward()
    assert [each.tolist() for each in resumed] == [each.tolist() for each in make(seed=0)][2:]


@pytest.mark.parametrize("passes", [1, 3])
def test_epochs_after_a_warm_up_start_from_0_with_new_batches(passes):
    loader = make()
    seen = [(batch.sum().item(), backward()) for _ in range(passes) for batch in loader]
    epochs = []
    for epoch in loader.epochs(3):
        epochs.append(epoch)
        seen += [(batch.sum().item(), backward()) for batch in loader]
    assert (epochs, len(set(seen))) == ([0, 1, 2], 5 * (passes + 3))


def with_peeks(path, peeker, resumes):
    forget_training()
    model, loader, seen = safeddp.prepare(torch.nn.Linear(1, 1).double()), make(12, seed=1), []
    if resumes:
        safeddp.load_checkpoint(path, into={"loader": loader})
    for epoch in loader.epochs(2):
        if safeddp.context().rank in peeker:
            next(iter(loader)), list(loader)
        for index, batch in enumerate(loader):
            model(batch).mean().backward()
            seen += [batch.tolist()] * (resumes or epoch)
            if (epoch, index, resumes) == (0, len(loader) - 1, False):
                safeddp.save_checkpoint(path, {"loader": loader}, collective=True)
    return seen


@pytest.mark.parametrize("peeker", [[0], [1], [0, 1]], ids=str)
def test_peeks_do_not_use_up_the_empty_pass_after_a_save_at_the_last_step(two_ranks, tmp_path, peeker):
    whole, resumed = (two_ranks(with_peeks, tmp_path / "last.pt", peeker, resumes) for resumes in (False, True))
    assert (resumed, len(whole[0])) == (whole, 2)


def test_a_resumed_run_that_leaves_out_those_peeks_is_stopped(tmp_path):
    with_peeks(tmp_path / "last.pt", [0], False)
    with pytest.raises(safeddp.SafeDDPError, match=r"set_epoch\(1\)"):
        with_peeks(tmp_path / "last.pt", [], True)


def after_a_search_for_the_learning_rate(searches):
    model, loader, spare = safeddp.prepare(torch.nn.Linear(1, 1)), make(), torch.nn.Linear(1, 1)
    if searches and safeddp.context().rank == 0:
        spare(torch.ones(1)).backward()
        torch.optim.SGD(spare.parameters(), 1).step()
    return [batch.tolist() for batch in loader], model.module.in_features


def test_a_step_of_another_model_on_rank_0_changes_no_order(two_ranks):
    assert two_ranks(after_a_search_for_the_learning_rate, True) == two_ranks(
        after_a_search_for_the_learning_rate, False
    )
