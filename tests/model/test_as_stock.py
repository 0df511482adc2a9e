"""What works under stock DDP works under `prepare`, with the same result."""

import copy
import dataclasses
import io
import pickle

import pytest
import torch
from monai.data import MetaTensor
from monai.networks.nets import UNet
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torchvision.models.feature_extraction import create_feature_extractor

import safeddp
from tests.checks.programs import Net, batch, loss_of, rank

pytestmark = pytest.mark.internals


def assert_as_stock(pool, program, *args):
    assert_close(pool(program, safeddp.prepare, *args), pool(program, DistributedDataParallel, *args))


def kept_gradients(wrap):
    model, kept = wrap(Net()), []
    for step in range(4):
        model.zero_grad()
        loss_of(model, batch(step)).backward()
        kept.append(model.module.head.weight.grad)
    return kept


def test_a_gradient_that_is_kept_is_not_overwritten(two_ranks):
    assert_as_stock(two_ranks, kept_gradients)


class Scaled(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("betas", torch.zeros(1))
        self.register_buffer("scale", None)

    def forward(self, x):
        if self.scale is None:
            self.scale = 1 / x.std()
        return super().forward(x * self.scale + getattr(self.head, "shift", 0))


def late_buffers(wrap, is_set_outside):
    model, outputs = wrap(Scaled()), []
    if is_set_outside:
        model.module.scale = batch(0).std()
    for step in range(4):
        if step == 2:
            model.module.head.register_buffer("shift", batch(step).mean())
        (output := model(batch(step))).sum().backward()
        outputs.append(output.detach())
    return outputs, dict(model.module.named_buffers())


@pytest.mark.parametrize("is_set_outside", [False, True])
def test_a_buffer_that_is_set_or_registered_later_is_shared(two_ranks, is_set_outside):
    assert_as_stock(two_ranks, late_buffers, is_set_outside)


class Centered(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(1))

    def forward(self, given):
        given["output"] = super().forward(given["image"] - self.center)
        return given if given["returns"] else None


def changed_buffers(wrap, returns):
    model, outputs = wrap(Centered()), []
    model.module.center += rank()
    for step in range(3):
        model(given := {"image": batch(step), "returns": returns})
        given["output"].sum().backward()
        model.module.center += batch(step).mean()
        outputs.append(given["output"].detach())
    return outputs


@pytest.mark.parametrize("returns", [False, True])
def test_a_buffer_that_the_script_changes_is_shared_before_the_forward(two_ranks, returns):
    assert_as_stock(two_ranks, changed_buffers, returns)


def test_a_forward_that_returns_its_batch_returns_the_callers():
    given = {"image": MetaTensor(torch.ones(2, 4)), "returns": True}
    assert safeddp.prepare(Centered())(given) is given


def own_cache(wrap):
    model = wrap(Net())
    model.module.register_buffer("cache", torch.ones(1 + rank()))
    for step in range(2):
        loss_of(model, batch(step)).backward()
    return model.module.cache


def test_a_model_that_began_with_no_buffers_shares_none(two_ranks):
    assert_as_stock(two_ranks, own_cache)


class NormThenTanh(nn.BatchNorm2d):
    def forward(self, x):
        return nn.functional.batch_norm(x, self.running_mean, self.running_var, training=self.training).tanh()


def onnx_graph(network, x, **options):
    onnx = pytest.importorskip("onnx")
    if options["dynamo"]:
        graph = torch.onnx.export(network, (x,), verbose=False, **options).model_proto.graph
    else:
        torch.onnx.export(network, (x,), file := io.BytesIO(), **options)
        graph = onnx.load_from_string(file.getvalue()).graph
    return torch.tensor(list(" ".join(each.op_type for each in graph.node).encode()))


EXPORTS = {
    "fx": lambda network, x: torch.fx.symbolic_trace(network).eval()(x),
    "fx of a parent": lambda network, x: torch.fx.symbolic_trace(nn.Sequential(network)).eval()(x),
    "features": lambda network, x: create_feature_extractor(network, ["model.0.conv"]).eval()(x),
    "export": lambda network, x: torch.export.export(network, (x,)).module()(x),
    "strict export": lambda network, x: torch.export.export(network, (x,), strict=True).module()(x),
    "trace": lambda network, x: torch.jit.trace(network, x, check_trace=False)(x),
}
TO_ONNX = {
    "onnx": lambda network, x: onnx_graph(network, x, dynamo=True),
    "onnx by TorchScript": lambda network, x: onnx_graph(network, x, dynamo=False),
}


def exported(wrap, name, is_training):
    model = wrap(UNet(2, 1, 2, (2, 4), (2,), norm="batch"))
    if rank() == 0:  # so nothing may communicate
        return {**EXPORTS, **TO_ONNX}[name](model.module.train(is_training), torch.randn(2, 1, 4, 4))


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("name", [*EXPORTS, *TO_ONNX])
def test_the_unwrapped_model_can_be_traced_and_exported(two_ranks, name, is_training):
    if name in TO_ONNX:
        pytest.importorskip("onnxscript")
    assert_as_stock(two_ranks, exported, name, is_training)


def traced_into(wrap):
    network = wrap(nn.Sequential(nn.Conv2d(1, 1, 1), NormThenTanh(1, affine=False))).module
    return torch.fx.symbolic_trace(network)(torch.randn(2, 1, 2, 2))


def traced_first(wrap):
    model = wrap(torch.fx.symbolic_trace(Net()))
    loss_of(model, batch(0)).backward()
    model.module.recompile()
    copies = model.module, copy.deepcopy(model.module), pickle.loads(pickle.dumps(model.module))
    return [each(batch(1)) for each in copies], model.module.head.weight.grad


@pytest.mark.parametrize("program", [traced_into, traced_first])
def test_other_uses_of_fx(two_ranks, program):
    assert_as_stock(two_ranks, program)


def parametrized(wrap, kind, is_before):
    layer = kind(4, 4) if kind is nn.Linear else kind(4)
    if is_before:
        parametrize.register_parametrization(layer, "weight", nn.Softplus())
    model = wrap(layer)
    if not is_before:
        parametrize.register_parametrization(layer, "weight", nn.Softplus())
    outputs = [model.eval()(batch(0)), copy.deepcopy(layer)(batch(1))]
    parametrize.remove_parametrizations(layer, "weight")
    assert not parametrize.is_parametrized(layer)
    return outputs, layer(batch(2))


@pytest.mark.parametrize("is_before", [False, True])
@pytest.mark.parametrize("kind", [nn.Linear, nn.BatchNorm1d])
def test_parametrizations_come_and_go(two_ranks, kind, is_before):
    assert_as_stock(two_ranks, parametrized, kind, is_before)


def test_a_layer_stays_converted_when_its_parametrization_goes():
    layer = safeddp.prepare(parametrizations.weight_norm(nn.BatchNorm1d(4))).module
    assert type(parametrize.remove_parametrizations(layer, "weight")).__name__ == "SyncBatchNorm1d"


@dataclasses.dataclass
class Extras:
    image: torch.Tensor


class Writing(nn.Linear):
    def forward(self, batch, *, extras):
        batch["pred"] = super().forward(batch["image"])
        batch["views"].append(batch["views"].pop(0))
        extras.seen = True
        del batch["scratch"]


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_what_forward_writes_into_its_batch_reaches_the_caller(device, is_training):
    image, label = MetaTensor(torch.ones(1, 2), meta={"name": "scan"}), torch.ones(1)
    given, extras = {"image": image, "views": [image, label], "scratch": 0}, Extras(image)
    safeddp.prepare(Writing(2, 2)).to(device).train(is_training)(given, extras=extras)
    assert (list(given), extras.seen) == (["image", "views", "pred"], True)
    assert list(map(id, [given["image"], extras.image, *given["views"]])) == list(map(id, [image] * 2 + [label, image]))
    assert getattr(given["pred"], "meta", {}).get("name") == (None if is_training else "scan")
