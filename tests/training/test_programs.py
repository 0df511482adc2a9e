"""Small programs, put together at random from common idioms: 2 and 3 ranks equal one process in float64.

The one process uses nothing of safeddp's but the loader, whose orders `tests/data` checks.
"""

import contextlib
import io
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.losses import ContrastiveLoss, DiceLoss
from torch import nn
from torch.testing import assert_close

import safeddp
from tests.helpers import caught_warnings
from tests.pool import forget_training

pytestmark = pytest.mark.internals
STEPS = 7


class Cases:
    def __len__(self):
        return 18

    def __getitem__(self, index):
        case = torch.randn(4, dtype=torch.float64, generator=torch.Generator().manual_seed(index))
        return case * (1 + index / 6) + random.random()


class Network(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.encoder, self.head = nn.Sequential(nn.Linear(4, 4), norm(4), nn.Tanh()), nn.Linear(4, 4)

    def forward(self, x):
        return self.head(self.encoder(x))

    def reconstruct(self, x):
        return self(x)


def dice(sync, y, x):
    return sync(DiceLoss(sigmoid=True, batch=True))(y[:, None], (x[:, None] > 0.5).double())


def contrast(sync, y, x):
    return sync(ContrastiveLoss())(y, x)


LOSSES = {
    "mean": lambda sync, y, x: F.mse_loss(y, x),
    "dice plus mean": lambda sync, y, x: dice(sync, y, x) + F.l1_loss(y, x),
    "recon + contrastive * recon": lambda sync, y, x: (recon := F.l1_loss(y, x)) + contrast(sync, y, x) * recon,
    "mean over dice": lambda sync, y, x: F.mse_loss(y, x) / (1 + dice(sync, y, x)),
    "a product of synced": lambda sync, y, x: dice(sync, y, x) * sync(nn.MSELoss())(y, x).log1p(),
    "dice weighed by the labels": lambda sync, y, x: dice(sync, y, x) * x.square().mean(),
}


def loss_in(call):
    return lambda model, loss, x: loss(call(model, x), x).backward()


def micro_batches(model, loss, x):
    with getattr(model, "no_sync", contextlib.nullcontext)():
        loss(model(x), x).backward()
    loss(model(-x), x).backward()


def with_weight_penalty(model, loss, x):
    loss(model(x), x).backward()
    model.head.weight.square().sum().backward()


def averaging_kept_gradients(model, loss, x):
    loss(model(x), x).backward()
    kept = [each.grad for each in model.parameters()]
    model.zero_grad()
    loss(model(-x), x).backward()
    for parameter, gradient in zip(model.parameters(), kept, strict=True):
        if gradient is not None:
            parameter.grad = (parameter.grad + gradient) / 2


BACKWARDS = {
    "one": loss_in(lambda model, x: model(x)),
    "a method": loss_in(lambda model, x: model.reconstruct(x)),
    "two forwards": loss_in(lambda model, x: model(x) - model(x / 2)),
    "two backwards": lambda model, loss, x: [loss(model(each), x).backward() for each in (x, -x)],
    "micro-batches": micro_batches,
    "a weight penalty": with_weight_penalty,
    "kept gradients": averaging_kept_gradients,
}
EDITS = {
    "none": lambda parameter: None,
    "grad.data =": lambda parameter: setattr(parameter.grad, "data", parameter.grad.data.clamp(-0.05, 0.05)),
    "grad =": lambda parameter: setattr(parameter, "grad", parameter.grad.tanh()),
    "in place": lambda parameter: parameter.grad.mul_(0.5),
    "clipped": lambda parameter: nn.utils.clip_grad_norm_(parameter, 0.1),
}
ZEROING = {
    "to None": lambda parameter: setattr(parameter, "grad", None),
    "in place": lambda parameter: parameter.grad.zero_(),
    "as in torch 1": lambda parameter: parameter.grad.detach_().zero_(),
}


def cycle(loader):
    while True:
        yield from loader


def short_passes(loader):
    while True:
        yield from itertools.islice(loader, 2 - loader.batches_done)


LOOPS = {
    "epochs": lambda loader: (batch for _ in loader.epochs(9) for batch in loader),
    "a cycle": cycle,
    "next(iter(loader))": lambda loader: (next(iter(loader)) for _ in itertools.count()),
    "short passes": short_passes,
}
PROGRAMS = st.fixed_dictionaries(
    {
        "has_norm": st.booleans(),
        "loss": st.sampled_from(list(LOSSES)),
        "backward": st.sampled_from(list(BACKWARDS)),
        "edit": st.sampled_from(list(EDITS)),
        "zeroing": st.sampled_from(list(ZEROING)),
        "loop": st.sampled_from(list(LOOPS)),
        "unfreeze_at": st.integers(0, 4),
    }
)


def train(program, start=0, stop=STEPS, saved=None):
    forget_training()
    torch.manual_seed(0)
    size = safeddp.context().world_size
    network = Network(nn.BatchNorm1d if program["has_norm"] else nn.Identity).double()
    network.encoder.requires_grad_(start >= program["unfreeze_at"])
    model, sync = (safeddp.prepare(network), safeddp.sync_loss) if size > 1 else (network, lambda loss: loss)
    optimizer = torch.optim.SGD(network.parameters(), 0.05, momentum=0.5)
    state = {"network": network, "optimizer": optimizer, "loader": safeddp.train_loader(Cases(), 6 // size)}
    for name, content in torch.load(io.BytesIO(saved)).items() if saved else ():
        state[name].load_state_dict(content)
    batches = LOOPS[program["loop"]](state["loader"])
    for step in range(start, stop):
        network.encoder.requires_grad_(step >= program["unfreeze_at"])
        BACKWARDS[program["backward"]](model, lambda y, x: LOSSES[program["loss"]](sync, y, x), next(batches))
        with_gradient = [each for each in network.parameters() if each.grad is not None]
        list(map(EDITS[program["edit"]], with_gradient))
        optimizer.step()
        list(map(ZEROING[program["zeroing"]], with_gradient))
    torch.save({name: each.state_dict() for name, each in state.items()}, file := io.BytesIO())
    return dict(network.state_dict()), file.getvalue()


def stopped_and_resumed(program, stop):
    with caught_warnings() as caught:
        return train(program, stop, saved=train(program, stop=stop)[1])[0], caught


@pytest.mark.parametrize("size", [2, 3])
@settings(max_examples=50)
@given(PROGRAMS, st.integers(1, STEPS))
def test_ranks_that_stop_and_resume_equal_one_process(on_ranks, size, program, stop):
    expected = train(program)[0]
    for weights, caught in on_ranks(size)(stopped_and_resumed, program, stop):
        assert_close(weights, expected, atol=1e-9, rtol=0)
        assert caught == on_ranks(size).findings == []
