"""Weights that differ between ranks are found soon, with their cause."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import safeddp
from tests.checks.programs import WRAPS, Net, batch, code_at, loss_of, only, rank, sgd, train, weights
from tests.helpers import failure

pytestmark = pytest.mark.internals


def around_ddp(wrap):
    model = wrap(Net())
    train(model.module, sgd(model))
    return weights(model)


def plateau_on_own_loss(wrap):
    model = wrap(Net())
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer := sgd(model), patience=0)
    for losses in [(1.0, 1.0), (0.9, 1.1), (0.8, 1.0)]:
        train(model, optimizer, 1)
        scheduler.step(losses[rank()])
    train(model, optimizer)
    return weights(model)


def loss_scales(wrap):
    model = wrap(Net())
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=2.0 ** (4 + rank()))
    for step in range(4):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch(step))).backward()
        scaler.step(optimizer)
        scaler.update()
    return weights(model)


class Uncertainty(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_variance = nn.Parameter(torch.zeros(1))


def a_losses_own_parameter(wrap, has_own_optimizer=False):
    model, loss = wrap(Net()), Uncertainty()
    optimizers = [sgd(model), sgd(loss)] if has_own_optimizer else [sgd(model, loss)]
    for step in range(4):
        (loss_of(model, batch(step)) / loss.log_variance.exp()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return weights(loss)


def the_same_with_its_own_optimizer(wrap):
    return a_losses_own_parameter(wrap, has_own_optimizer=True)


def loaded_on_rank_zero(wrap, frozen=False):
    network = Net()
    network.encoder.requires_grad_(not frozen)
    model = wrap(network)
    if rank() == 0:
        network.encoder.load_state_dict(Net().encoder.state_dict())
    train(model, sgd(model))
    return weights(model)


def a_frozen_part_loaded_on_rank_zero(wrap):
    return loaded_on_rank_zero(wrap, frozen=True)


def a_step_skipped_on_one_rank(wrap):
    model = wrap(Net())
    optimizer = sgd(model)
    for step in range(4):
        optimizer.zero_grad()
        loss_of(model, batch(step)).backward()
        if (step, rank()) != (1, 1):
            optimizer.step()
    return weights(model)


def a_short_last_group_under_no_sync(wrap):
    model = wrap(Net())
    train(model, optimizer := sgd(model), 1)
    with model.no_sync():
        train(model, optimizer, 1)
    train(model, optimizer, 2)
    return weights(model)


def noise_of_a_ranks_own(wrap):
    model = wrap(Net())
    train(model, optimizer := sgd(model), 1)
    model.module.head.bias.data += 1e-3 * rank()
    train(model, optimizer, 3)
    return weights(model)


def no_ddp(wrap):
    model = Net()
    train(model, sgd(model), safeddp.train_loader(list(torch.randn(32, 4)), 4))
    return weights(model)


def no_ddp_in_a_second_stage(wrap):
    first = wrap(nn.Linear(4, 4))
    train(first, sgd(first))
    return no_ddp(wrap)


def no_sync_on_the_wrong_batch(wrap):
    model = wrap(Net())
    loss_of(model, batch(0)).backward()
    with model.no_sync():
        loss_of(model, batch(1)).backward()
    sgd(model).step()
    return weights(model)


def a_harmless_load_before_rates_part(wrap):
    model = wrap(Net())
    if rank() == 0:
        model.load_state_dict(model.state_dict())
    train(model, torch.optim.SGD(model.parameters(), 0.1 + rank() / 10))
    return weights(model)


def unfrozen(wrap):
    network = Net()
    network.encoder.requires_grad_(False)
    model = wrap(network).requires_grad_(True)
    train(model, sgd(model))
    return weights(model)


def cast_and_back(wrap):
    model = wrap(Net()).double().float()
    train(model, sgd(model))
    return weights(model)


FAULTS = {
    around_ddp: ("encoder.weight", "went around DDP", "not its .module"),
    plateau_on_own_loss: ("encoder.weight", "rank 1   lr 0.0005", "scheduler.step(safeddp.reduce(loss))"),
    loss_scales: ("encoder.weight", "loss scale 32.0", "GradScaler"),
    a_losses_own_parameter: ("Uncertainty.log_variance", "No DDP all-reduces their gradients"),
    the_same_with_its_own_optimizer: ("Uncertainty.log_variance", "No DDP all-reduces their gradients"),
    loaded_on_rank_zero: ("encoder.weight", "in loaded_on_rank_zero", "Load them on all ranks"),
    a_frozen_part_loaded_on_rank_zero: ("encoder.weight", "Load them on all ranks"),
    a_step_skipped_on_one_rank: ("encoder.weight", "different numbers of steps"),
    a_short_last_group_under_no_sync: ("encoder.weight", "went around DDP", "outside no_sync"),
    noise_of_a_ranks_own: ("head.bias", "numbers of steps are equal now"),
    no_ddp: ("Linear.weight", "No DDP all-reduces their gradients"),
    no_ddp_in_a_second_stage: ("Linear.weight", "No DDP all-reduces their gradients"),
    no_sync_on_the_wrong_batch: ("encoder.weight", "went around DDP", "outside no_sync"),
    a_harmless_load_before_rates_part: ("encoder.weight", "lr 0.2", "The learning rates differ"),
}
UNDER_STOCK = {
    unfrozen: ("encoder.weight", "No DDP all-reduces their gradients", "After unfreezing"),
    cast_and_back: ("encoder.weight", "cast or moved"),
}


@pytest.mark.parametrize(
    ("fault", "wrap"),
    [*((each, wrap) for each in FAULTS for wrap in WRAPS), *((each, "stock") for each in UNDER_STOCK)],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_a_fault_at_the_start_is_named_within_four_steps(two_ranks, fault, wrap):
    assert not torch.equal(*two_ranks(fault, WRAPS[wrap]))
    finding, (parameter, *words) = only(two_ranks, "replica_check"), {**FAULTS, **UNDER_STOCK}[fault]
    step, first = re.match(r"the ranks' weights differ after optimizer step (\d+): ([\w.]+\w)", finding.text).groups()
    assert (int(step) <= 4, first) == (True, parameter)
    assert [each for each in words if each not in finding.text] == [], finding.text
    assert re.search(r"\.step\(", code_at(finding))


@pytest.mark.parametrize("fault", UNDER_STOCK)
def test_what_prepare_cures_is_no_finding(two_ranks, fault):
    assert torch.equal(*two_ranks(fault, safeddp.prepare))
    assert two_ranks.findings == []


def part_at(step, steps_after, odd=1, then=lambda model: None):
    model = safeddp.prepare(Net())
    train(model, optimizer := sgd(model), step - 1)
    optimizer.param_groups[0]["lr"] *= 1 + (rank() == odd)
    train(model, optimizer, steps_after)
    then(model)


def test_a_later_fault_is_found_within_a_hundred_steps_and_names_its_rank(three_ranks):
    three_ranks(part_at, 201, 150, 2)
    text = only(three_ranks, "replica_check").text
    assert "after optimizer step 300" in text
    assert re.search(r"ranks 0-1 +lr 0.05\n +rank 2 +lr 0.1\n", text)


def test_a_fault_in_the_last_steps_is_found_at_the_end(two_ranks):
    two_ranks(part_at, 10, 2)
    assert "after the last optimizer step, 11" in only(two_ranks, "replica_check").text


def test_a_collective_save_compares_and_is_still_written(two_ranks, tmp_path):
    def save(model):
        safeddp.save_checkpoint(tmp_path / "last.pt", {"model": model}, collective=True)

    two_ranks(part_at, 10, 2, 1, save)
    assert f"at the save of {tmp_path / 'last.pt'}, after optimizer step 11" in only(two_ranks, "replica_check").text
    assert "model" in safeddp.load_checkpoint(tmp_path / "last.pt")


def test_a_save_compares_a_model_that_was_never_stepped(two_ranks, tmp_path):
    def load_and_save():
        model = safeddp.prepare(Net())
        if rank() == 1:
            model.module.load_state_dict(Net().state_dict())
        safeddp.save_checkpoint(tmp_path / "last.pt", {"model": model}, collective=True)

    two_ranks(load_and_save)
    assert "loaded on only some ranks" in only(two_ranks, "replica_check").text


def test_of_two_models_the_faulty_one_is_named(two_ranks):
    def both():
        good, bad = safeddp.prepare(Net()), safeddp.prepare(nn.Sequential(nn.Linear(4, 1)))
        optimizers = sgd(good), sgd(bad)
        for step in range(4):
            train(good, optimizers[0], [batch(step)])
            train(bad.module, optimizers[1], [batch(step)])

    two_ranks(both)
    assert ": 0.weight" in only(two_ranks, "replica_check").text


class Recomputed(Net):
    is_reentrant = True

    def forward(self, x):
        return checkpoint(self.head, self.encoder(x), use_reentrant=self.is_reentrant)


def recomputed(wrap, is_reentrant):
    network = copy.deepcopy(Recomputed())
    network.is_reentrant = is_reentrant
    model = wrap(network, find_unused_parameters=True)
    return failure(train, model, sgd(model), 2)


@pytest.mark.parametrize("wrap", [safeddp.prepare, DistributedDataParallel])
def test_marking_a_variable_twice_gets_a_remedy_that_works(two_ranks, wrap):
    assert two_ranks(recomputed, wrap, False) == ["no error"] * 2
    for index, message in enumerate(two_ranks(recomputed, wrap, True)):
        assert message.startswith("RuntimeError: Expected to mark a variable ready only once")
        assert re.search(rf"on rank {index}, head\.\w+ got its gradient twice.*use_reentrant=False", message)
    two_ranks.close()  # DDP has left collectives behind
