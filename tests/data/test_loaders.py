import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import DataLoader
from torch.utils.data import DistributedSampler
from tqdm import tqdm

import safeddp
from safeddp.data.loaders.position import Plan
from safeddp.data.loaders.samplers import TrainSampler, eval_share
from tests.helpers import backward, failure

sizes = {"length": st.integers(1, 40), "world_size": st.integers(1, 9)}


def cases(loader):
    return [case for batch in loader for case in batch.tolist()]


@given(length=st.integers(0, 40), world_size=sizes["world_size"])
def test_eval_shares_hold_each_case_once_in_order(length, world_size):
    shares = [eval_share(length, rank, world_size) for rank in range(world_size)]
    assert [case for share in shares for case in share] == list(range(length))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@given(**sizes, seed=st.integers(0, 2**40), epoch=st.integers(0, 5))
def test_train_shares_are_those_of_torchs_sampler(length, world_size, seed, epoch):
    for rank in range(world_size):
        ours = TrainSampler(range(length), rank, world_size, True, seed)
        stock = DistributedSampler(range(length), world_size, rank, seed=seed)
        ours.set_epoch(epoch)
        stock.set_epoch(epoch)
        assert (list(ours), len(ours)) == (list(stock), len(stock))


@given(**sizes, data=st.data())
def test_the_rest_of_an_epoch_holds_each_remaining_case(length, world_size, data):
    samplers = [TrainSampler(range(length), rank, world_size, True, 0) for rank in range(world_size)]
    done = data.draw(st.integers(0, length))
    for sampler in samplers:
        sampler.restore({"seed": 0, "epoch": 0, "done": done})
    shares = [list(sampler) for sampler in samplers]
    assert len(set(map(len, shares))) == 1
    assert set(samplers[0].order(Plan(0, 0))[done:]) <= {case for share in shares for case in share}
    assert len(shares[0]) * world_size < length - done + world_size


def epochs(length):
    torch.manual_seed(safeddp.context().rank)  # rank 0's seed must win
    loader = safeddp.train_loader(list(range(length)), batch_size=2)
    if safeddp.context().is_main:
        next(iter(loader))
    return [cases(loader) for _ in range(2)], loader.epoch


@pytest.mark.parametrize("length", [1, 2, 10, 12])
def test_ranks_get_even_shares_of_a_new_order_each_epoch_despite_a_peek(three_ranks, length):
    for rank, (passes, epoch) in enumerate(three_ranks(epochs, length)):
        stock = DistributedSampler(range(length), 3, rank, seed=0)
        assert passes[0] == list(stock)
        stock.set_epoch(1)
        assert (passes[1], epoch) == (list(stock), 2)


def test_set_epoch_overrides_the_count():
    loader = safeddp.train_loader(list(range(20)), seed=3)
    assert isinstance(loader, DataLoader)
    assert isinstance(loader.sampler, DistributedSampler)
    first, second = cases(loader), cases(loader)
    loader.sampler.set_epoch(0)
    assert cases(loader) == first != second


def test_a_counted_loop_finishes_its_pass_and_a_short_one_does_not():
    loader = safeddp.train_loader(list(range(6)), seed=3)
    for count in (6, 3, 0):
        iterator = iter(loader)
        for _ in range(count):
            next(iterator)
    assert loader.epoch == 1


@pytest.mark.parametrize("batches", [0, 1, 3, 4])
def test_a_restored_loader_goes_on_where_it_was(batches):
    loader = safeddp.train_loader(list(range(7)), 2, seed=1)
    cases(loader)
    iterator = iter(loader)
    for _ in range(batches):
        next(iterator)
    restored = safeddp.train_loader(list(range(7)), 2, seed=2)
    restored.load_state_dict(loader.state_dict())
    assert restored.epoch == 1
    assert [cases(restored), cases(restored)] == [cases(iterator), cases(loader)]


def test_a_peek_is_not_saved_as_progress_but_a_loops_first_batch_is():
    loader = safeddp.train_loader(list(range(6)))
    next(loader.epochs(1))
    next(iter(loader)), next(iter(tqdm(loader, disable=True)))
    assert loader.state_dict()["done"] == 0
    for _ in enumerate(loader):
        backward()
        break
    assert loader.state_dict()["done"] == 1


def test_loaders_leave_the_global_generator_alone():
    torch.rand(1)
    before = torch.get_rng_state()
    cases(safeddp.train_loader([1, 2])), cases(safeddp.eval_loader([1, 2]))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: safeddp.train_loader([]), "empty dataset"),
        (lambda: safeddp.train_loader(iter([1])), "__len__ and __getitem__"),
        (lambda: safeddp.eval_loader(torch.utils.data.ChainDataset([])), "__len__ and __getitem__"),
        (lambda: safeddp.eval_loader([1], sampler=[0]), "takes no sampler"),
        (lambda: safeddp.train_loader([1], 2, drop_last=True), "has no batch"),
        (lambda: safeddp.eval_loader([1], drop_last=True), "takes no drop_last"),
        (
            lambda: safeddp.train_loader([1]).load_state_dict({"seed": 0, "epoch": 0, "done": 1, "length": 5}),
            "over 5 cases",
        ),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(safeddp.SafeDDPError, match=message):
        make()


def partitioned():
    return failure(safeddp.train_loader, list(range(3 + safeddp.context().rank)))


def test_datasets_that_differ_between_ranks_raise_on_all(two_ranks):
    for message in two_ranks(partitioned):
        assert "rank 0   3 cases" in message
        assert "rank 1   4 cases" in message


@pytest.mark.parametrize("make", [safeddp.train_loader, safeddp.eval_loader])
def test_a_loader_from_before_the_group_is_refused(two_ranks, make):
    for message in two_ranks(failure, list, make([1, 2]).sampler):
        assert "made before the process group" in message
