"""Losses that depend on the order of their rows, and second derivatives."""

import collections
import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import safeddp
from safeddp.training.row_order import orders_keeping_ties
from tests.helpers import failure

pytestmark = pytest.mark.internals


def own(tensor):
    return tensor.chunk(safeddp.context().world_size)[safeddp.context().rank]


def gradient_of(make_loss, use, seed=0, rows=8, sync=safeddp.sync_loss):
    torch.manual_seed(seed)
    model, loss = safeddp.prepare(nn.Linear(4, 4).double()), sync(make_loss())
    for x, y in torch.randn(2, 2, rows, 4).double():
        use(loss, model, own(x), own(y)).backward()
    return model.weight.grad, torch.rand(1)


def clip(a, b, labels=None):
    return F.cross_entropy(a @ b.T, torch.arange(len(a)) if labels is None else labels)


def simclr(views):
    return clip(*F.normalize(views).chunk(2))


def with_computed_scale():
    scale = torch.zeros((), requires_grad=True).exp()
    return lambda a, b, labels: clip(a * scale, b, labels)


WRONG = {
    "with a tensor that cannot be deep-copied": (
        with_computed_scale,
        lambda loss, model, x, y: loss(model(x), y, torch.arange(len(x))),
    ),
    "arange labels": (lambda: clip, lambda loss, model, x, y: loss(model(x), y, torch.arange(len(x)))),
    "chunk(2)": (lambda: simclr, lambda loss, model, x, y: loss(model(torch.cat([x, y])))),
    "chunk(2) of features that are nearly equal": (
        lambda: simclr,
        lambda loss, model, x, y: loss(model(torch.cat([x, y]) / 10 + 1)),
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_loss_that_depends_on_the_order_is_refused(two_ranks, name):
    for messages in two_ranks(lambda: [failure(gradient_of, *WRONG[name], seed) for seed in range(10)]):
        assert ["SafeDDPError: sync_loss() cannot gather this loss" in each for each in messages] == [True] * 10


def cox(risk, time, event):
    order = time.argsort(descending=True)
    risk, event = risk[order], event[order]
    return -((risk - risk.logcumsumexp(0)) * event).sum() / event.sum().clamp(min=1)


def with_bank_in_closure():
    bank = collections.deque([torch.ones(1, 4).double()], maxlen=3)

    def loss(a, b):
        value = clip(a, torch.cat([b, *bank]))
        bank.append(b.detach())
        return value

    return loss


BANK = []


def with_global_bank(a, b):
    BANK.append(b.detach())
    return clip(a, torch.cat(BANK[::-1]))


def with_empty_global_bank():
    BANK.clear()
    return with_global_bank


class WithBank(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.ones(3, 4).double())

    def forward(self, a, b):
        value = clip(a, torch.cat([b, self.bank]))
        self.bank = torch.cat([b.detach(), self.bank])[:11]
        return value


def random_negatives(a, b, generator=None):
    return F.triplet_margin_loss(a, b, b[torch.randperm(len(b), generator=generator)], margin=9)


def pair(loss, model, x, y):
    return loss(model(x), y)


RIGHT = {
    "labels that it makes itself": (lambda: clip, pair),
    "a view for each argument": (lambda: clip, lambda loss, model, x, y: loss(*model(torch.cat([x, y])).chunk(2))),
    "cox with ties": (lambda: cox, lambda loss, model, x, y: loss(model(x)[:, 0], y[:, 0].round(), y[:, 1] > -1)),
    "random": (lambda: random_negatives, pair),
    "its own generator": (
        lambda: functools.partial(random_negatives, generator=torch.Generator().manual_seed(1)),
        pair,
    ),
    "a bank in a closure": (with_bank_in_closure, pair),
    "a global bank": (with_empty_global_bank, pair),
    "a bank in a buffer": (WithBank, pair),
    "a bound method": (lambda: WithBank().forward, pair),
}


@pytest.mark.parametrize("rows", [4, 8])
@pytest.mark.parametrize("name", RIGHT)
def test_other_losses_and_the_generators_are_left_as_they_are(two_ranks, name, rows):
    def gradients():
        return [gradient_of(*RIGHT[name], seed, rows) for seed in range(10)]

    assert_close(two_ranks(gradients), [gradients()] * 2, atol=1e-9, rtol=0)


def test_the_refusal_can_be_lifted(two_ranks):
    def run(**options):
        sync = functools.partial(safeddp.sync_loss, **options)
        return gradient_of(lambda: lambda a, b: F.triplet_margin_loss(a, b, b.roll(1, 0), 9), pair, sync=sync)

    assert all("check_order=False" in each for each in two_ranks(failure, run))
    assert_close(two_ranks(lambda: run(check_order=False)), [run()] * 2, atol=1e-9, rtol=0)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9)), min_size=1, max_size=9))
def test_the_trial_keeps_ties_in_their_order(rows):
    keys = list(zip(*rows, strict=True))
    for order in orders_keeping_ties(keys, len(rows)):
        for key in keys:
            assert sorted(order, key=key.__getitem__) == sorted(range(len(rows)), key=key.__getitem__)


def curved(output):
    return output.logsumexp(0).sum() ** 2


def of_zeros(loss):
    return lambda output: loss(output, torch.zeros_like(output))


SECOND = {
    "a gathered loss": (safeddp.sync_loss(curved), nn.Identity),
    "gather": (lambda output: curved(safeddp.gather(output, grad=True)), nn.Identity),
    "a squared sum": (lambda output: of_zeros(safeddp.sync_loss(nn.MSELoss()))(output) ** 2, nn.Identity),
    "batch norm": (lambda output: output.tanh().mean(), lambda: nn.BatchNorm1d(4)),
    "batch norm with no weights": (lambda output: output[:, 0].exp().mean(), lambda: nn.BatchNorm1d(4, affine=False)),
    "a gathered sum": (lambda output: safeddp.gather(output, grad=True).sum(), nn.Tanh),
    "no mean": (of_zeros(safeddp.sync_loss(nn.MSELoss(reduction="sum"))), nn.Tanh),
    "a plain sum": (of_zeros(safeddp.sync_loss(nn.MSELoss())), nn.Tanh),
}


def hessian_times_ones(name, way):
    torch.manual_seed(0)
    loss, layer = SECOND[name]
    model = safeddp.convert_sync_batchnorm(nn.Sequential(nn.Linear(4, 4), layer()).double())
    weight, x = model[0].weight, own(torch.randn(8, 4).double())
    (gradient,) = torch.autograd.grad(loss(model(x)), weight, create_graph=True)
    return gradient.sum().backward() if way == "backward" else torch.autograd.grad(gradient.sum(), weight)


@pytest.mark.parametrize("way", ["backward", "autograd.grad"])
@pytest.mark.parametrize("name", SECOND)
def test_a_second_derivative_raises(two_ranks, name, way):
    assert all("no second derivative" in each for each in two_ranks(failure, hessian_times_ones, name, way))
