"""Losses under `init`, against the same losses without it."""

import pytest
import torch
from monai import losses
from monai.data import MetaTensor, list_data_collate

import safeddp

pytestmark = pytest.mark.internals


class WeightedBySpacing(losses.DiceLoss):
    def forward(self, input, target):
        return super().forward(input, target) * target.meta["affine"][0, 0, 0]


LOSSES = {
    "DiceCE": lambda: losses.DiceCELoss(to_onehot_y=True, softmax=True),
    "DiceFocal": lambda: losses.DiceFocalLoss(to_onehot_y=True, softmax=True),
    "unreduced": lambda: losses.TverskyLoss(to_onehot_y=True, reduction="none"),
    "a script's own": lambda: WeightedBySpacing(to_onehot_y=True),
    "a script's own inside": lambda: losses.DeepSupervisionLoss(WeightedBySpacing(to_onehot_y=True)),
}


def labels():
    torch.manual_seed(0)
    return list_data_collate([MetaTensor(torch.randint(3, (1, 4, 4)), torch.eye(3) * 2) for _ in range(2)])


def outcome(loss):
    target = labels()
    logits = torch.randn(2, 3, 4, 4, requires_grad=True)
    value = loss(logits, target)
    value.sum().backward()
    return type(value), value.is_batch, value.affine.tolist(), value.tolist(), logits.grad.tolist()


@pytest.mark.parametrize("name", LOSSES)
def test_values_gradients_and_metadata_are_stocks(name):
    expected = outcome(LOSSES[name]())
    with safeddp.init():
        assert outcome(LOSSES[name]()) == expected


def test_no_operation_of_the_loss_goes_through_the_meta_tensor(monkeypatch):
    calls, update = [], MetaTensor.update_meta
    target, loss = labels(), LOSSES["DiceCE"]()
    monkeypatch.setattr(MetaTensor, "update_meta", staticmethod(lambda *args: calls.append(1) or update(*args)))
    loss(torch.ones(2, 3, 4, 4), target)
    stock = len(calls)
    with safeddp.init():
        loss(torch.ones(2, 3, 4, 4), target)
    assert stock > 20
    assert len(calls) - stock < 3


def test_a_step_with_a_loss_still_compiles_whole():
    loss = torch.nn.MSELoss()
    with safeddp.init():
        step = torch.compile(lambda x: loss(x * 2, x), backend="eager", fullgraph=True)
        assert step(torch.ones(2)).item() == 1
