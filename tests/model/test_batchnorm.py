"""Converted batch norm on N ranks against plain batch norm on the joined batch."""

import copy
import pickle
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from monai.data import MetaTensor
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import safeddp
from tests.helpers import caught_warnings, failure

pytestmark = pytest.mark.internals
TORCH_CONVERTER = nn.SyncBatchNorm.convert_sync_batchnorm


class Activated(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.register_buffer("gain", torch.tensor(2.0))

    def forward(self, x):
        return F.relu(super().forward(x), inplace=True) * self.gain


class Functional(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training).sin()


class Frozen(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


class ByHand(nn.BatchNorm2d):
    def forward(self, x):
        return x - x.mean()


def double_output(module, args, output):
    return output * 2


def hooked():
    layer = nn.BatchNorm2d(3)
    layer.register_forward_hook(double_output)
    return layer


def shared():
    layer = nn.BatchNorm2d(3)
    return nn.Sequential(layer, nn.Tanh(), layer)


LAYERS = {
    "1d": (lambda: nn.BatchNorm1d(3), ()),
    "2d": (lambda: nn.BatchNorm2d(3), (4, 5)),
    "3d": (lambda: nn.BatchNorm3d(3, eps=0.1, momentum=0.3), (2, 3, 4)),
    "cumulative": (lambda: nn.BatchNorm1d(3, momentum=None), (4,)),
    "no affine": (lambda: nn.BatchNorm2d(3, affine=False), (2, 2)),
    "no statistics": (lambda: nn.BatchNorm2d(3, track_running_stats=False), (2, 2)),
    "torch's": (lambda: nn.SyncBatchNorm(3), (2, 2)),
    "activated": (lambda: Activated(3), (2, 2)),
    "functional": (lambda: Functional(3), (2, 2)),
    "frozen": (lambda: Frozen(3), (2, 2)),
    "hooked": (hooked, (2, 2)),
    "shared": (shared, (2, 2)),
    "lazy": (nn.LazyBatchNorm2d, (2, 2)),
}


def build(name):
    model = nn.Sequential(LAYERS[name][0](), nn.LeakyReLU(0.5, inplace=True)).double().train()
    for parameter in model.parameters():
        if not nn.parameter.is_lazy(parameter):
            parameter.data.copy_(torch.tensor([0.5, -2.0, 3.0]))
    return model


def batches(name, count):
    generator = torch.Generator().manual_seed(1)
    shape = (2, count, 3, *LAYERS[name][1])
    return torch.randn(shape, generator=generator).double() * 3 + 100, torch.randn(shape, generator=generator).double()


def two_steps(model, inputs, weights, wrap=lambda x: x):
    inputs = inputs.clone().requires_grad_()
    outputs = torch.stack([safeddp.to_tensor(model(wrap(batch))) for batch in inputs])
    (outputs * weights).sum().backward()
    return outputs.detach(), inputs.grad, [each.grad for each in model.parameters()], dict(model.state_dict())


def on_share(name, sizes):
    inputs, weights = (each.split(sizes, dim=1)[dist.get_rank()] for each in batches(name, sum(sizes)))
    return two_steps(safeddp.convert_sync_batchnorm(build(name)), inputs, weights, MetaTensor)


@pytest.mark.parametrize("sizes", [[2, 2, 2], [1, 4, 2], [0, 3, 1], [0, 0, 4]], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_three_ranks_equal_one_process(three_ranks, name, sizes):
    expected = two_steps(build(name), *batches(name, sum(sizes)))
    outputs, input_grads, grads, states = zip(*three_ranks(on_share, name, sizes), strict=True)
    for state in states:
        summed = [sum(each) for each in zip(*grads, strict=True)]
        assert_close((torch.cat(outputs, 1), torch.cat(input_grads, 1), summed, state), expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("name", LAYERS)
def test_with_no_group_it_is_plain_batch_norm(name):
    converted = safeddp.convert_sync_batchnorm(build(name))
    assert_close(two_steps(converted, *batches(name, 4)), two_steps(build(name), *batches(name, 4)), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["activated", "frozen", "hooked", "shared", "lazy"])
def test_torchs_converter_gets_these_wrong(name):
    if name == "lazy":
        with pytest.raises((RuntimeError, ValueError)):
            TORCH_CONVERTER(build(name))(batches(name, 4)[0][0])
    elif name == "shared":
        assert type(TORCH_CONVERTER(build(name))[0][2]) is nn.BatchNorm2d
    else:
        batch = batches(name, 4)[0][0]
        assert not torch.allclose(TORCH_CONVERTER(build(name)).train()(batch), build(name)(batch))


def through_stock_function():
    """Run torch's own autograd Function, as its SyncBatchNorm does, with CPU stand-ins for its three CUDA kernels."""
    from unittest import mock

    from torch.nn.modules._functions import SyncBatchNorm

    moments = torch.zeros(3), torch.ones(3)
    with mock.patch.multiple(
        torch,
        batch_norm_stats=lambda *args: moments,
        batch_norm_gather_stats_with_counts=lambda *args: moments,
        batch_norm_elemt=lambda input, *args: input * 1,
    ):
        batch = MetaTensor(torch.randn(2, 3)) * torch.ones(1, requires_grad=True)
        output = SyncBatchNorm.apply(batch, None, None, None, None, 1e-5, 0.1, dist.group.WORLD, 2)
    return failure(F.relu, output, inplace=True)


def test_stock_sync_batch_norm_crashes_on_a_meta_tensor(two_ranks):
    for message in two_ranks(through_stock_function):
        assert re.search(r"Output 0 of SyncBatchNorm\w* is a view and is being modified inplace", message)


def scripts_own_lines(convert):
    model = build("2d" if convert else "torch's")
    model = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model) if convert else model)
    batch = batches("2d", 4)[0][0].chunk(2)[dist.get_rank()]
    model(MetaTensor(batch)).sum().backward()
    return model.module[0].running_var


@pytest.mark.parametrize("convert", [True, False])
def test_under_launch_torchs_own_converter_and_ddp_work(two_ranks, convert):
    model = build("2d")
    model(batches("2d", 4)[0][0])
    assert_close(two_ranks(scripts_own_lines, convert), [model[0].running_var] * 2)


def test_keys_identities_and_classes_stay_and_repeating_is_harmless():
    model = build("activated")
    keys, parameters, layer = list(model.state_dict()), list(model.parameters()), model[0]
    assert safeddp.convert_sync_batchnorm(model) is model
    converted = type(layer)
    safeddp.convert_sync_batchnorm(model)
    assert type(layer) is converted
    assert model[0] is layer
    assert isinstance(layer, Activated)
    assert list(model.state_dict()) == keys
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))


def copies_mean(name):
    model = safeddp.convert_sync_batchnorm(build(name))
    nn.SyncBatchNorm.convert_sync_batchnorm(model)
    means = []
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), torch.compile(model, backend="eager")):
        each(torch.full((2, 3, 2, 2), 20.0 * dist.get_rank(), dtype=torch.float64))
        means.append(next(buffer for buffer in each.buffers())[0].item())
    return means


@pytest.mark.parametrize("name", ["2d", "activated", "torch's"])
def test_copies_and_compiled_models_still_synchronize(two_ranks, name):
    assert two_ranks(copies_mean, name) == [pytest.approx([1.0] * 3)] * 2


def in_subgroups():
    rank = dist.get_rank()
    groups = dist.new_group([0, 1]), dist.new_group([2])
    layer = copy.deepcopy(safeddp.convert_sync_batchnorm(nn.BatchNorm1d(1, momentum=1.0), groups[rank // 2]))
    layer(torch.full((2, 1), float(rank)))
    return layer.running_mean.item(), failure(pickle.loads(pickle.dumps(layer)), torch.ones(2, 1))


def test_a_process_group_is_honoured_and_never_silently_lost(three_ranks):
    means, messages = zip(*three_ranks(in_subgroups), strict=True)
    assert means == (0.5, 0.5, 2.0)
    assert "synchronized over ranks 0-1 and then pickled" in messages[0]


def odd_cases():
    rank = dist.get_rank()
    layer = safeddp.convert_sync_batchnorm(nn.BatchNorm2d(3))
    batch = batches("2d", 4)[0][0][: 4 * rank].sub(100).bfloat16().contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu"):
        output = layer(batch)
    output.sum().backward()
    single = failure(layer, torch.ones(rank, 3, 1, 1))
    with caught_warnings() as caught:
        safeddp.convert_sync_batchnorm(ByHand(3))(batch)
    with torch.no_grad():
        image = layer(MetaTensor(torch.ones(2, 3, 2, 2), meta={"name": "scan"}))
    return output, single, caught, image.meta["name"]


def test_half_precision_a_single_value_and_a_layer_that_cannot_be_synchronized(two_ranks):
    results = two_ranks(odd_cases)
    assert_close(results[1][0], nn.BatchNorm2d(3)(batches("2d", 4)[0][0].sub(100).bfloat16()))
    for output, single, caught, name in results:
        assert output.dtype == torch.bfloat16
        assert "more than 1 value per channel" in single
        assert "ByHand.forward calls neither" in caught[0]
        assert name == "scan"


class NormThenTanh(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh()


def statistics_after(steps, kind, momentum):
    """Step 1 overflows on the last rank."""
    layer, context = kind(2, momentum=momentum).double(), safeddp.context()
    layer = safeddp.convert_sync_batchnorm(layer) if context.world_size > 1 else layer
    for step in steps:
        batch = torch.randn(4, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
        batch[-1, 0] = torch.inf if step == 1 else 0
        layer(batch.chunk(context.world_size)[context.rank])
    return dict(layer.named_buffers())


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, NormThenTanh])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_an_overflow_on_one_rank_leaves_the_running_statistics_as_without_that_step(two_ranks, kind, momentum):
    assert statistics_after([0, 1, 2], kind, momentum)["running_var"].isnan().any()
    expected = statistics_after([0, 2], kind, momentum)
    assert_close(two_ranks(statistics_after, [0, 1, 2], kind, momentum), [expected] * 2, atol=1e-9, rtol=0)


def compiled_operations(options):
    from monai.networks.nets import UNet

    from safeddp.model import batchnorm

    def count(graph, inputs):
        operations.extend(node for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    operations = []
    torch.compiler.reset()
    batchnorm._warn_of_graph_breaks.cache_clear()
    model = torch.compile(safeddp.prepare(UNet(2, 1, 1, (2, 4), (2,), norm="batch"), **options), backend=count)
    with caught_warnings() as caught:
        for _ in range(2):
            model(torch.randn(2, 1, 8, 8)).sum().backward()
    return len(operations), caught


def test_compiling_synchronized_layers_earns_one_warning_whose_advice_works(two_ranks):
    few, (message,) = two_ranks(compiled_operations, {})[0]
    assert "leaves most of this network uncompiled" in message
    assert "sync_batchnorm=False" in message
    many, caught = two_ranks(compiled_operations, {"sync_batchnorm": False})[0]
    assert (many > 2 * few, caught) == (True, [])


def second_derivatives():
    def penalty(*last):
        layers = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.BatchNorm1d(3), *last).to(safeddp.context().device)
        batch = torch.randn(4, 3).to(safeddp.context().device).requires_grad_()
        output = safeddp.convert_sync_batchnorm(layers)(batch)
        return torch.autograd.grad(output[0].sum(), batch, create_graph=True)[0].square().sum(), layers[0].weight

    return [
        failure(penalty()[0].backward),
        failure(penalty(nn.Tanh())[0].backward),
        failure(torch.autograd.grad, *penalty(nn.Tanh())),
    ]


def test_a_second_derivative_is_an_error_and_never_a_wrong_number(two_ranks):
    for messages in two_ranks(second_derivatives):
        assert ["no second derivative" in each for each in messages] == [True] * 3


def other_channels():
    layers = [nn.BatchNorm1d(4), nn.BatchNorm1d(4, track_running_stats=False), nn.BatchNorm1d(4, affine=False)]
    return [failure(safeddp.convert_sync_batchnorm(each), torch.rand(3, size)) for each in layers for size in (1, 8)]


def test_an_input_with_other_channels_is_refused(two_ranks):
    assert ["has 4 features, but its input has" in each for each in two_ranks(other_channels)[0]] == [True] * 6


def checkpointed():
    layer, context = safeddp.convert_sync_batchnorm(nn.BatchNorm1d(3).double()), safeddp.context()
    batch = batches("1d", 4)[0][0].chunk(context.world_size)[context.rank].requires_grad_()
    checkpoint(layer, batch, use_reentrant=False).sum().backward()
    return dict(layer.named_buffers())


def test_activation_checkpointing_updates_the_statistics_as_in_one_process(two_ranks):
    assert_close(two_ranks(checkpointed), [checkpointed()] * 2)
