"""The right answer is the stock loss on the joined batch, in one process."""

import copy
import inspect
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from monai import losses as L
from monai.data import MetaTensor
from torch import nn
from torch.testing import assert_close

import safeddp
from safeddp.training.loss_sums import has_sums
from tests.helpers import failure

pytestmark = pytest.mark.internals
WEIGHT = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)
CLASSES = {"to_onehot_y": True, "softmax": True}
BATCH = {**CLASSES, "batch": True}
SIZES = [[3], [2, 2], [0, 3], [1, 3, 2], [2, 0, 0, 3]]


class OwnForward(L.DiceLoss):
    def forward(self, input, target):
        return super().forward(input, target).sqrt()


class OwnInit(L.DiceLoss):
    def __init__(self):
        super().__init__(**BATCH)


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = safeddp.sync_loss(L.DiceLoss(**BATCH))

    def forward(self, outputs, *, target, power):
        return self.inner(outputs["logits"], target) ** power


def hooked():
    loss = L.DiceLoss(**BATCH)
    loss.register_forward_hook(lambda module, args, value: value**2)
    return loss


def labels(y, t):
    return y, t


def indices(y, t):
    return y, t[:, 0].long()


def channels(y, t):
    return y, F.one_hot(t[:, 0].long(), 3).movedim(-1, 1).to(y.dtype)


def soft(y, t):
    return y, channels(y, t)[1] * 0.7 + 0.1


def binary(y, t):
    return y[:, :1] + y[:, 1:].sum(1, keepdim=True) / 9, (t > 0).to(y.dtype)


def ignored(y, t):
    return y, t.masked_fill(t == 2, 255)


def levels(y, t):
    return [y, F.avg_pool2d(y, 2)], t


def views(y, t):
    return y.flatten(1)[:, ::7], y.flatten(1)[:, 1::7].tanh()


# Each has the loss, and what makes its arguments from logits and a label map.
SUMMED = {
    "dice": (lambda: L.DiceLoss(**BATCH), labels),
    "dice by case": (lambda: L.DiceLoss(**CLASSES), labels),
    "dice by case, summed": (lambda: L.DiceLoss(**CLASSES, reduction="sum"), labels),
    "dice of BraTS": (lambda: L.DiceLoss(smooth_nr=0, squared_pred=True, sigmoid=True, batch=True), channels),
    "jaccard": (lambda: L.DiceLoss(False, **BATCH, jaccard=True, weight=WEIGHT[1:], reduction="sum"), labels),
    "dice of soft labels": (lambda: L.DiceLoss(other_act=torch.tanh, soft_label=True, batch=True, weight=2.0), soft),
    "subclass with options": (OwnInit, labels),
    "generalized": (lambda: L.GeneralizedDiceLoss(**BATCH), labels),
    "generalized, a class absent": (lambda: L.GeneralizedDiceLoss(**BATCH, w_type="simple"), lambda y, t: (y, t % 2)),
    "generalized by case": (lambda: L.GeneralizedDiceLoss(**CLASSES), labels),
    "tversky": (lambda: L.TverskyLoss(False, **BATCH, alpha=0.3, beta=0.7), labels),
    "tversky by case": (lambda: L.TverskyLoss(**CLASSES, alpha=0.3), labels),
    "dice and CE": (lambda: L.DiceCELoss(False, **BATCH, weight=WEIGHT, lambda_ce=0.4, label_smoothing=0.1), labels),
    "dice and CE of channels": (lambda: L.DiceCELoss(softmax=True, batch=True, weight=WEIGHT), channels),
    "dice and BCE": (lambda: L.DiceCELoss(sigmoid=True, batch=True, lambda_dice=2), binary),
    "dice and CE, summed": (lambda: L.DiceCELoss(**CLASSES, reduction="sum"), labels),
    "weighted CE": (lambda: nn.CrossEntropyLoss(WEIGHT), indices),
    "ignore_index": (lambda: nn.CrossEntropyLoss(ignore_index=255), lambda y, t: indices(*ignored(y, t))),
    "weighted CE that ignores": (lambda: nn.CrossEntropyLoss(WEIGHT, ignore_index=1, label_smoothing=0.2), indices),
    "CE of probabilities": (lambda: nn.CrossEntropyLoss(WEIGHT), soft),
    "NLL": (lambda: nn.NLLLoss(WEIGHT), indices),
    "MSE": (nn.MSELoss, soft),
}
IN_FLOAT32 = {  # which MONAI computes these in, whatever it is given
    "dice and focal": (lambda: L.DiceFocalLoss(**BATCH, lambda_focal=3, weight=WEIGHT.float()), labels),
    "generalized and focal": (lambda: L.GeneralizedDiceFocalLoss(**BATCH, lambda_gdl=0.5), labels),
    "focal, summed": (lambda: L.FocalLoss(to_onehot_y=True, reduction="sum"), labels),
    "deep supervision": (lambda: L.DeepSupervisionLoss(L.DiceCELoss(**BATCH)), levels),
    "deep supervision of one": (lambda: L.DeepSupervisionLoss(L.TverskyLoss(**BATCH)), labels),
}
if "ignore_index" in inspect.signature(L.DiceLoss).parameters:
    SUMMED["dice that ignores"] = (lambda: L.DiceLoss(False, **BATCH, ignore_index=255), ignored)
    SUMMED["tversky that ignores"] = (lambda: L.TverskyLoss(**BATCH, ignore_index=1), labels)
    IN_FLOAT32["focal that ignores"] = (lambda: L.FocalLoss(to_onehot_y=True, ignore_index=255), ignored)
GATHERED = {
    "contrastive": (L.ContrastiveLoss, views),
    "barlow twins": (L.BarlowTwinsLoss, views),
    "own forward": (lambda: OwnForward(**BATCH), labels),
    "masked": (lambda: L.MaskedDiceLoss(batch=True), lambda y, t: (*channels(y.sigmoid(), t), t > 0)),
    "no reduction": (lambda: L.DiceLoss(**CLASSES, reduction="none"), labels),
    "function": (lambda: lambda y, t: F.cross_entropy(y, t, WEIGHT.to(y)), indices),
    "hooked": (hooked, labels),
}
CASES = {**SUMMED, **IN_FLOAT32, **GATHERED}


def step(name, sizes, wrap, seed=0, device="cpu"):
    """Return the loss and the gradients. With no `wrap`, of the whole batch, with nothing of safeddp's."""
    torch.manual_seed(seed)
    model, (make, arguments) = nn.Conv2d(1, 3, 3, padding=1).double(), CASES[name]
    x = torch.randn(sum(sizes), 1, 4, 4).double()
    t = (torch.rand_like(x) ** torch.linspace(0.3, 3, len(x)).view(-1, 1, 1, 1) * 3).floor()  # the cases differ much
    loss = make()
    if wrap is not None:
        x, t = (each.split(sizes)[safeddp.context().rank].to(device) for each in (x, t))
        model, loss, t = safeddp.prepare(model), wrap(loss).to(device), MetaTensor(t)
    value = loss(*arguments(model(x), t))
    value.sum().backward()
    return safeddp.to_tensor(value.detach()), [each.grad for each in model.parameters()]


def all_steps(sizes):
    return {name: step(name, sizes, safeddp.sync_loss) for name in CASES}


def assert_equals_one_process(found, name, sizes, seed=0):
    tolerance = 2e-6 if name in IN_FLOAT32 else 1e-9
    expected = step(name, sizes, None, seed)
    assert_close(
        found, expected, atol=tolerance, rtol=tolerance, check_device=False, msg=lambda text: f"{name}: {text}"
    )


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_value_and_gradients_are_one_processs(on_ranks, sizes):
    results = on_ranks(len(sizes))(all_steps, sizes) if len(sizes) > 1 else [all_steps(sizes)]
    for name in CASES:
        assert_equals_one_process(results[0][name], name, sizes)
    assert_close(results, results[:1] * len(sizes), atol=0, rtol=0)


@settings(max_examples=25)
@given(st.sampled_from(list(CASES)), st.lists(st.integers(0, 3), min_size=3, max_size=3), st.integers(0, 99))
def test_any_shares(on_ranks, name, sizes, seed):
    sizes[0] += 3 * (sum(sizes) < 3)
    assert_equals_one_process(on_ranks(3)(step, name, sizes, safeddp.sync_loss, seed)[-1], name, sizes, seed)


@pytest.mark.parametrize("name", ["dice", "weighted CE", "contrastive"])
def test_the_stock_loss_is_far_off(two_ranks, name):
    found, expected = two_ranks(step, name, [2, 2], copy.copy)[0][1][0], step(name, [4], None)[1][0]
    assert (found - expected).norm() > 0.02 * expected.norm()


def traffic(name):
    make, arguments = CASES[name]
    y, t = torch.rand(2, 3, 16, 16, dtype=torch.float64, requires_grad=True), torch.ones(2, 1, 16, 16).double()
    before = sum(safeddp.distributed.ranks.session().collective_counts().values())
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as spy:
        safeddp.sync_loss(make())(*arguments(y, t)).backward()
    return sum(safeddp.distributed.ranks.session().collective_counts().values()) - before, spy.call_args_list[0].args[
        1
    ].numel()


def test_known_losses_exchange_a_few_sums_in_one_collective_and_one_number_in_backward(two_ranks):
    for name in {**SUMMED, **IN_FLOAT32}:
        count, numbers = two_ranks(traffic, name)[0]
        assert (count, numbers <= 16) == (2, True), name


def test_an_option_that_a_later_monai_adds_is_not_missed():
    class Later(L.GeneralizedDiceLoss):
        def __init__(self, margin=None):
            super().__init__()
            self.margin = margin

    Later.__module__, Later.__qualname__ = "monai.losses.dice", "GeneralizedDiceLoss"
    assert (has_sums(Later()), has_sums(Later(margin=2))) == (True, False)


def nested(sizes, wrap):
    torch.manual_seed(0)
    model, x, t = nn.Conv2d(1, 3, 1).double(), torch.randn(3, 1, 4, 4).double(), torch.randint(3, (3, 1, 4, 4))
    x, t = (each.split(sizes)[safeddp.context().rank] for each in (x, t))
    value = wrap(Learned())({"logits": (model := safeddp.prepare(model))(x)}, target=t, power=torch.tensor(2.0))
    value.backward()
    return value.detach(), model.weight.grad


def test_nests_keywords_scalars_and_a_synced_loss_inside(two_ranks):
    assert_close(two_ranks(nested, [1, 2], safeddp.sync_loss), [nested([3], copy.copy)] * 2, atol=1e-9, rtol=0)


def validate():
    loss, y, t = L.DiceLoss(batch=True), torch.rand(1, 2, 4), torch.rand(1, 2, 4)
    with torch.no_grad():
        return [safeddp.sync_loss(loss)(y, t) == loss(y, t) for _ in range(1 + 2 * safeddp.context().rank)]


def test_with_grad_off_it_is_the_loss_itself(two_ranks):
    assert two_ranks(validate) == [[True], [True] * 3]


def refusals():
    rank, loss = safeddp.context().rank, safeddp.sync_loss(lambda *args: 0)
    y = torch.ones(2, 3, requires_grad=True)
    bad = [
        torch.ones(5),
        y.detach().numpy(),
        rank,
        torch.tensor(rank),
        torch.ones(2, 1 + rank),
        y.detach() if rank else y,
    ]
    return [failure(loss, y, each) for each in (*bad, torch.distributions.Normal(y, 1), ["a", "bc"[rank]])]


def test_what_cannot_be_gathered_is_refused_on_every_rank(two_ranks):
    causes = [
        "argument 2 is [5]",
        "ndarray",
        "differs",
        "differs",
        "float32[2, 2]",
        "no graph",
        "Normal",
        "argument 2[1]",
    ]
    for messages in two_ranks(refusals):
        for cause, message in zip(causes, messages, strict=True):
            assert message.startswith("SafeDDPError")
            assert cause in message


def test_it_stands_in_for_the_loss():
    loss = L.DiceCELoss(weight=torch.ones(3))
    synced = safeddp.sync_loss(loss).double().eval()
    synced.lambda_ce = 0.25
    assert (loss.lambda_ce, loss.training, loss.dice.class_weight.dtype) == (0.25, False, torch.float64)
    assert list(synced.state_dict()) == list(loss.state_dict())
    assert safeddp.sync_loss(synced) is synced
    for other in copy.deepcopy(synced), pickle.loads(pickle.dumps(synced)):
        assert (other.float().dice.class_weight.dtype, other.lambda_ce) == (torch.float32, 0.25)
    assert "the class DiceLoss" in failure(safeddp.sync_loss, L.DiceLoss)


class Perceptual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self._scale = torch.nn.BatchNorm1d(2).eval(), 1

    def train(self, mode=True):
        self.training = mode
        return self

    def get_extra_state(self):
        return self._scale

    def set_extra_state(self, state):
        self._scale = state


def test_the_loss_keeps_its_own_train_and_extra_state():
    loss = Perceptual()
    owner = torch.nn.ModuleDict({"loss": safeddp.sync_loss(loss)}).train()
    assert (loss.training, loss.frozen.training) == (True, False)
    owner.loss._scale = 5
    state = owner.state_dict()
    assert (loss._scale, state["loss._extra_state"]) == (5, 5)
    owner.load_state_dict({**state, "loss._extra_state": 7})
    assert loss._scale == 7


def test_an_attribute_of_a_plain_callable_is_set():
    class Scaled:
        alpha = 1

        def __call__(self, value):
            return self.alpha * value

    synced = safeddp.sync_loss(Scaled())
    synced.alpha = 5
    assert synced(2) == 10
