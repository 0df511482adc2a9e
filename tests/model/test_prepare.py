import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference
from monai.networks import nets
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import safeddp
from tests.helpers import failure

pytestmark = pytest.mark.internals


def mil(mode):
    backbone = None if mode == "att_trans_pyramid" else "resnet18"
    return lambda: nets.MILModel(2, mode, pretrained=False, backbone=backbone, trans_blocks=1), (2, 3, 32, 32)


NETWORKS = {
    **{f"MIL {mode}": mil(mode) for mode in ("mean", "max", "att", "att_trans", "att_trans_pyramid")},
    "SwinUNETR": (lambda: nets.SwinUNETR(1, 2, feature_size=12, spatial_dims=2, use_checkpoint=True), (1, 64, 64)),
    "UNETR": (lambda: nets.UNETR(1, 2, 32, 4, 24, 8, 2, spatial_dims=2), (1, 32, 32)),
    "UNet": (lambda: nets.UNet(3, 1, 2, (2, 4), (2,), norm="batch"), (1, 8, 8, 8)),
    "SegResNet": (lambda: nets.SegResNet(2, 4, norm="batch"), (1, 16, 16)),
    "DynUNet": (lambda: nets.DynUNet(2, 1, 2, [3] * 3, [1, 2, 2], [2, 2], [4] * 3, deep_supervision=True), (1, 16, 16)),
    "DenseNet": (lambda: nets.DenseNet(2, 1, 2, 4, 4, (2, 2)), (1, 32, 32)),
}


def train_network(name, wrap):
    """Return a fingerprint of the gradients of the second of two steps on this rank's part of four cases."""
    torch.manual_seed(0)
    build, shape = NETWORKS[name]
    model = wrap(build().double())
    cases = torch.randn(2, 4, *shape, dtype=torch.float64).chunk(safeddp.context().world_size, dim=1)
    for batch in cases[safeddp.context().rank]:
        model.zero_grad()
        model(MetaTensor(batch) if dist.is_initialized() else batch).square().mean().backward()
    gradients = [each.grad.flatten()[:16] for each in model.parameters() if each.grad is not None]
    return torch.cat(gradients + [each.flatten()[:16].double() for each in model.buffers()])


@pytest.mark.parametrize(  # the pyramid needs ResNet-50, and so 5 GiB
    "name", [pytest.param(each, marks=[pytest.mark.slow] * ("pyramid" in each)) for each in NETWORKS]
)
def test_monais_networks_train_as_in_one_process(two_ranks, name):
    expected = train_network(name, lambda model: model)
    assert_close(two_ranks(train_network, name, safeddp.prepare), [expected] * 2, atol=1e-7, rtol=1e-6)


def test_stock_ddp_cannot_train_unetr(two_ranks):
    for message in two_ranks(failure, train_network, "UNETR", DistributedDataParallel):
        assert "Expected to have finished reduction" in message


class Small(nn.Module):
    def __init__(self, recompute=None, spare=False):
        super().__init__()
        self.spare = nn.Linear(1, 1) if spare else None
        self.first = nn.Conv2d(1, 2, 1)
        self.body = nn.Sequential(nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.Conv2d(2, 2, 1))
        self.recompute = recompute

    def forward(self, x):
        x = self.first(x)
        return self.body(x) if self.recompute is None else checkpoint(self.body, x, use_reentrant=self.recompute)

    def head(self):
        return "head"


def with_unused(options):
    model = safeddp.prepare(Small(spare=True), **options)
    for _ in range(2):
        model(torch.randn(2, 1, 2, 2)).sum().backward()


def test_an_unused_parameter_is_named(two_ranks):
    for message in two_ranks(failure, with_unused, {}):
        assert "no gradient in the last step: spare.weight, spare.bias." in message
        assert "find_unused_parameters=True" in message
    assert two_ranks(failure, with_unused, {"find_unused_parameters": True}) == ["no error"] * 2


def accumulate(feature):
    torch.manual_seed(0)
    context, dtype = safeddp.context(), torch.float32 if feature == "autocast" else torch.float64
    model = Small(recompute={"checkpoint": False, "reentrant": True}.get(feature)).to(dtype)
    if feature == "compile first" and context.world_size > 1:
        model = torch.compile(model, backend="aot_eager")
    if context.world_size > 1:
        model = safeddp.prepare(model)
        model = torch.compile(model, backend="aot_eager") if feature == "compile" else model
        model = copy.deepcopy(model) if feature == "deepcopy" else model
    for step, batch in enumerate(
        torch.randn(2, 4, 1, 3, 3, dtype=dtype).chunk(context.world_size, dim=1)[context.rank]
    ):
        skip = feature == "no_sync" and step == 0 and context.world_size > 1
        with model.no_sync() if skip else contextlib.nullcontext():
            with torch.autocast("cpu", enabled=feature == "autocast"):
                output = model(MetaTensor(batch))
            output.to(dtype).square().mean().backward()
    return [each.grad for each in model.parameters()], list(model.buffers())


@pytest.mark.parametrize(
    "feature", ["autocast", "checkpoint", "reentrant", "no_sync", "compile", "compile first", "deepcopy"]
)
def test_torchs_features_give_the_one_process_gradients(two_ranks, feature):
    tolerance = 2e-2 if feature == "autocast" else 1e-9
    assert_close(two_ranks(accumulate, feature), [accumulate(feature)] * 2, atol=tolerance, rtol=0)


def uneven_evaluation(options):
    rank = dist.get_rank()
    model = safeddp.prepare(Small(), **options)
    for _ in range(2):
        model(torch.randn(2, 1, 4, 4) + rank).sum().backward()
    model.eval()
    for _ in range(rank):
        model(torch.randn(1, 1, 4, 4))
        with torch.no_grad():
            sliding_window_inference(torch.randn(1, 1, 4, 8 * rank), 4, 1, model)
    return model.body[0].running_mean


@pytest.mark.parametrize(
    ("options", "equal"),
    [
        ({}, True),
        ({"sync_batchnorm": False}, True),
        ({"sync_batchnorm": False, "broadcast_buffers": False}, False),
        ({"sync_batchnorm": False, "forward_sync_buffers": False}, False),
    ],
)
def test_uneven_evaluation_finishes_with_one_model_on_all_ranks(three_ranks, options, equal):
    first, _, last = three_ranks(uneven_evaluation, options)
    assert torch.equal(first, last) == equal


class Rescaled(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("scale", torch.ones(1))

    def forward(self, x):
        self.scale.lerp_(x, 0.5)
        return super().forward(x) / self.scale


def rescaled(wrap):
    model = wrap(Rescaled())
    for _ in range(2):
        model(torch.tensor([1.0 + 8 * dist.get_rank()])).backward()
    return model.module.weight.grad


def test_a_buffer_that_backward_reads_gives_stocks_gradient(two_ranks):
    assert_close(two_ranks(rescaled, safeddp.prepare), two_ranks(rescaled, DistributedDataParallel))


def joined():
    model = safeddp.prepare(Small(), sync_batchnorm=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Join([model]):
        for _ in range(2 + 2 * dist.get_rank()):
            model(torch.randn(2, 1, 2, 2)).square().sum().backward()
            optimizer.step()
    return model.first.weight.detach()


def test_join_works(two_ranks):
    assert torch.equal(*two_ranks(joined))


def interface(frozen):
    torch.manual_seed(safeddp.context().rank)
    model = Small().requires_grad_(not frozen).eval()
    prepared = safeddp.prepare(model)
    with prepared.no_sync():
        pass
    assert prepared.module is model
    assert not prepared.training
    assert (prepared.head(), prepared.body) == ("head", model.body)
    assert list(prepared.state_dict()) == [f"module.{key}" for key in Small().state_dict()]
    assert safeddp.unwrap(torch.compile(prepared, backend="eager")) is safeddp.unwrap(model) is model
    assert "has no attribute 'absent'" in failure(getattr, prepared, "absent")
    assert "wrapped for parallel training already" in failure(safeddp.prepare, prepared)
    assert "find_unused_parameter," in failure(safeddp.prepare, Small(), find_unused_parameter=True)
    return model.first.weight.detach()


@pytest.mark.parametrize("frozen", [False, True])
def test_the_interface_is_the_same_at_every_world_size(two_ranks, frozen):
    assert_close(two_ranks(interface, frozen), [interface(frozen)] * 2)


def test_inputs_follow_the_models_device():
    assert safeddp.prepare(nn.Linear(1, 1)).to("meta")(input=torch.ones(1)).device.type == "meta"
