"""A prepared model's own methods and attributes, and gradients that go around DDP."""

import contextlib
import copy
import inspect
import pickle
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from monai.data import MetaTensor
from monai.networks import nets
from monai.visualize import GradCAM
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import safeddp
from tests.helpers import caught_warnings, failure, run_python, write_script

pytestmark = pytest.mark.internals


class Autoencoder(nn.Module):
    scale = 1.0

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh())
        self.decoder = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 4))

    def encode(self, x):
        """Return the code."""
        self.seen = type(x)
        return self.encoder(x) * self.scale

    def decode(self, code, *, recompute=False):
        return checkpoint(self.decoder, code, use_reentrant=True) if recompute else self.decoder(code)

    def forward(self, x, no_head=False):
        return self.encode(x) if no_head else self.decode(self.encode(x))

    def loss(self, x):
        return {"total": error(self(x))}

    def keep_loss(self, x):
        self.kept = error(self(x))

    def fit(self, x):
        error(self(x)).backward()

    def posterior(self, x):
        return torch.distributions.Normal(self(x), 1)

    def as_grid(self, x):
        return self(x).view(-1, 2, 2)

    def annotate(self, batch):
        batch["code"] = self.encode(batch["inputs"][0])
        del batch["scratch"]

    def describe(self):
        return "an autoencoder"


def error(output):
    return (output - 1).square().mean()


def accumulated(model, x):
    with getattr(model, "no_sync", contextlib.nullcontext)():
        error(model.decode(model.encode(x))).backward()
    error(model.decode(model.encode(2 * x))).backward()


def two_backwards(model, x):
    for loss in [model.loss(x)["total"], model.loss(2 * x)["total"]]:
        loss.backward()


def with_penalty(model, x):
    code = torch.ones(1, 3, dtype=x.dtype, requires_grad=True)
    (slope,) = torch.autograd.grad(model.decode(code).sum(), code, create_graph=True)
    (model.loss(x)["total"] + slope.square().sum()).backward()


def with_idle_call(model, x):
    model.decode(torch.ones(1, 3, dtype=x.dtype))
    error(model.encode(x)).backward()


STEPS = {
    "loss": lambda model, x: model.loss(x)["total"].backward(),
    "encode, decode": lambda model, x: error(model.decode(model.encode(x))).backward(),
    "forward, decode": lambda model, x: error(model.decode(model(x, no_head=True))).backward(),
    "encode, a submodule": lambda model, x: error(model.decoder(model.encode(x))).backward(),
    "loss beside forward": lambda model, x: (model.loss(x)["total"] + error(model(x, no_head=True))).backward(),
    "its own backward": lambda model, x: model.fit(x),
    "accumulated": accumulated,
    "two backwards": two_backwards,
    "a weight penalty": lambda model, x: [
        each.backward() for each in (error(model(x)), model.decoder[0].weight.norm())
    ],
    "gradient penalty": with_penalty,
    "a distribution": lambda model, x: model.posterior(x).log_prob(x).mean().backward(),
    "a view changed in place": lambda model, x: error(model.as_grid(x).mul_(2)).backward(),
}
RECOMPUTED = {
    "recomputed head": lambda model, x: error(
        checkpoint(model.decoder, model.encode(x), use_reentrant=True)
    ).backward(),
    "a head on a recomputed method": lambda model, x: error(
        model.decoder(checkpoint(model.encode, x.requires_grad_(), use_reentrant=True))
    ).backward(),
    "recomputed method": lambda model, x: error(model.decode(model.encode(x), recompute=True)).backward(),
    "recomputed forward": lambda model, x: error(checkpoint(model, x.requires_grad_(), use_reentrant=True)).backward(),
}
PARTIAL = {"encode alone": lambda model, x: error(model.encode(x)).backward(), "an idle call": with_idle_call}


def train(name, wrap, **options):
    """Return the weights after three steps on this rank's half of each batch, and the warnings."""
    torch.manual_seed(0)
    network, context = Autoencoder().double(), safeddp.context()
    model = wrap(network, **options)
    optimizer = torch.optim.SGD(network.parameters(), 0.1, weight_decay=0.1)
    with caught_warnings() as caught:
        for batch in torch.randn(3, 8, 4, dtype=torch.float64):
            optimizer.zero_grad()
            {**STEPS, **RECOMPUTED, **PARTIAL}[name](model, batch.chunk(context.world_size)[context.rank].clone())
            optimizer.step()
    return dict(network.state_dict()), caught


def assert_as_one_process(two_ranks, name, wrap=safeddp.prepare, **options):
    expected = train(name, lambda model: model)[0]
    for weights, caught in two_ranks(lambda: train(name, wrap, **options)):
        assert_close(weights, expected, atol=1e-9, rtol=0)
        assert caught == two_ranks.findings == []


@pytest.mark.parametrize("name", [*STEPS, *RECOMPUTED])
def test_methods_train_as_in_one_process(two_ranks, name):
    assert_as_one_process(two_ranks, name)


@pytest.mark.parametrize("name", [*STEPS, *PARTIAL])
def test_they_do_with_unused_parameters_allowed(two_ranks, name):
    assert_as_one_process(two_ranks, name, find_unused_parameters=True)


def with_hook(network):
    model = safeddp.prepare(network, gradient_as_bucket_view=True)
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    return model


WRAPS = {
    "static graph": lambda network: safeddp.prepare(network, static_graph=True),
    "communication hook": with_hook,
    "compiled after": lambda network: torch.compile(safeddp.prepare(network), backend="eager"),
    "compiled before": lambda network: safeddp.prepare(torch.compile(network, backend="eager")),
    "prepared again": lambda network: safeddp.prepare(safeddp.unwrap(safeddp.prepare(network))),
}


@pytest.mark.parametrize("wrap", WRAPS)
def test_they_do_with_ddps_other_features(two_ranks, wrap):
    assert_as_one_process(two_ranks, "encode, decode", WRAPS[wrap])


def test_stock_has_no_such_methods(two_ranks):
    assert all("no attribute 'loss'" in each for each in two_ranks(failure, train, "loss", DistributedDataParallel))


def test_parameters_that_a_method_leaves_out_are_named_before_the_step(two_ranks):
    for message in two_ranks(failure, train, "encode alone", safeddp.prepare):
        assert "no gradient in the last step: decoder.0.weight" in message
        assert "find_unused_parameters=True" in message


def mil_gradients(wrap):
    torch.manual_seed(0)
    model = wrap(nets.MILModel(2, "att", pretrained=False, backbone="resnet18").double())
    context = safeddp.context()
    for bags in torch.randn(2, 2, 2, 3, 32, 32, dtype=torch.float64):
        model.zero_grad()
        error(model.calc_head(model(bags.chunk(context.world_size)[context.rank], no_head=True))).backward()
    return [each.grad.flatten()[:8].clone() for each in model.parameters()]


def test_mils_calc_head(two_ranks):
    assert_close(two_ranks(mil_gradients, safeddp.prepare), [mil_gradients(lambda model: model)] * 2, atol=1e-7, rtol=0)


def joined_with_buffers():
    model = safeddp.prepare(Autoencoder(), sync_batchnorm=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    error(model.decode(model.encode(torch.randn(4, 4) + dist.get_rank()))).backward()
    statistics = model.encoder[1].running_mean.clone()
    model = safeddp.prepare(safeddp.unwrap(model), sync_batchnorm=False, broadcast_buffers=False)
    with Join([model]):
        for _ in range(2 + 2 * dist.get_rank()):
            error(model.decode(model.encode(torch.randn(4, 4)))).backward()
            optimizer.step()
    return statistics, model.decoder[0].weight.detach()


def test_buffers_are_shared_and_join_works(two_ranks):
    assert_close(*two_ranks(joined_with_buffers), atol=0, rtol=0)


def rank_zero_looks():
    model = safeddp.prepare(nets.DenseNet(2, 1, 2, 4, 4, (2, 2)))
    auto = safeddp.prepare(Autoencoder())
    optimizer = torch.optim.SGD([*model.parameters(), *auto.parameters()], 0.1)
    with caught_warnings() as caught:
        for _ in range(3):  # DDP rebuilds its buckets after the first step, which is a collective
            optimizer.zero_grad()
            model.train()(torch.randn(2, 1, 32, 32)).sum().backward()
            auto.train().loss(torch.randn(4, 4))["total"].backward()
            optimizer.step()
            if dist.get_rank() == 0:
                auto.describe(), auto.decode(torch.ones(1, 3)), auto.eval().encode(torch.ones(1, 4))
                auto.module(torch.ones(1, 4)).sum().backward()
                GradCAM(model.module.eval(), "class_layers.relu")(torch.randn(1, 1, 32, 32))
    return caught, [each.detach() for each in optimizer.param_groups[0]["params"]]


def test_one_rank_may_call_methods_and_grad_cam_alone(two_ranks):
    first, second = two_ranks(rank_zero_looks)
    assert first[0] == second[0] == []
    assert_close(first[1], second[1], atol=0, rtol=0)


def inputs_seen():
    model, x = safeddp.prepare(Autoencoder()), MetaTensor(torch.randn(4, 4))
    model.encode(x)
    seen = [model.seen]
    with torch.no_grad():
        return [*seen, type(model.eval().encode(x)), model.seen]


def test_inputs_are_plain_in_training_and_keep_their_metadata_for_inference(two_ranks):
    assert [inputs_seen(), *two_ranks(inputs_seen)] == [[torch.Tensor, MetaTensor, MetaTensor]] * 3


def twice(model, x):
    loss = error(model(x))
    loss.backward(retain_graph=True)
    loss.backward()


def after_no_sync(model, x):
    with model.no_sync():
        error(model(x)).backward()
    error(model.module(x)).backward()


def after_a_failed_backward(model, x):
    output = model.loss(x)["total"]
    output.grad_fn.register_hook(lambda *grads: 1 / 0)
    assert "ZeroDivisionError" in failure(output.backward)
    error(model.module(x)).backward()


AROUND = {
    "after no_sync": after_no_sync,
    "after a failed backward": after_a_failed_backward,
    "submodules": lambda model, x: error(model.decoder(model.encoder(x))).backward(),
    "module": lambda model, x: error(model.module(x)).backward(),
    "after a joined backward": lambda model, x: [error(each(x)).backward() for each in (model, model.encoder)],
    "a second backward": twice,
    "a loss in an attribute": lambda model, x: (model.keep_loss(x), model.kept.backward()),
}


def first_step(name):
    model = safeddp.prepare(Autoencoder())
    other = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1)
    with caught_warnings() as caught:
        AROUND[name](model, torch.randn(4, 4) + dist.get_rank() * torch.eye(4))
        other.step()
        torch.optim.SGD(model.parameters(), 0.1).step()
    return caught, model.encoder[0].weight.detach()


@pytest.mark.parametrize("name", AROUND)
def test_a_step_on_gradients_that_went_around_ddp_ends_the_job(two_ranks, name):
    (caught, first), (_, second) = two_ranks(first_step, name)
    (finding,) = two_ranks.findings
    assert not torch.equal(first, second)
    assert (caught, finding.name, finding.is_error) == ([], "replica_check", True)
    # One step after no_sync may be the start of local SGD.
    when = "the last optimizer step, 1" if name == "after no_sync" else "optimizer step 1"
    assert re.search(rf"after {when}: encoder.0(?s:.*)went around DDP", finding.text)
    assert finding.line.number == inspect.getsourcelines(first_step)[1] + 6


def with_no_check(name):
    with mock.patch.object(safeddp.distributed.ranks.session().checks.observer, "is_on", False):
        return first_step(name)


def test_where_no_check_runs_it_earns_a_warning_at_once(two_ranks):
    for (message,), _ in two_ranks(with_no_check, "submodules"):
        line = inspect.getsourcelines(first_step)[1] + 6
        assert message.startswith(f"test_methods.py:{line}: This step uses gradients that went around DDP, for encoder")


@pytest.mark.preloaded("monai")
def test_the_caller_gets_that_error_unless_the_check_is_off(tmp_path):
    source = """
    import safeddp
    from tests.helpers import failure
    from tests.model.test_methods import first_step

    def worker(rank):
        return first_step("submodules")[0]

    if __name__ == "__main__":
        print(failure(safeddp.launch, worker, nprocs=2))
        print(safeddp.launch(worker, nprocs=2, disable=["replica_check"])[0])
    """
    status, output = run_python(write_script(tmp_path, source))
    assert status == 0, output
    assert re.search(r"SafeDDPError: the ranks' weights differ(?s:.*)disable=(?s:.*)This step uses gradients", output)


class Stashing(nn.Linear):
    def forward(self, x):
        self.stash = super().forward(x).sum()


def healthy_steps():
    model = safeddp.prepare(Stashing(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with caught_warnings() as caught:
        for manner in (contextlib.nullcontext, model.no_sync) * 2:  # the second is local SGD
            with manner():
                model(torch.ones(2))
                model.stash.backward()
            optimizer.step()
    return caught


def test_joined_or_deliberately_local_steps_earn_none(two_ranks):
    assert two_ranks(healthy_steps) == [[], []]


def attributes():
    network = Autoencoder().eval()
    model, x = safeddp.prepare(network), torch.ones(1, 4)
    before = model(x, no_head=True)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        each.scale *= 0.5
        assert_close(each(x, no_head=True), before / 2)
    model.temperature, model.decoder = 2, nn.Identity()
    assert (network.temperature, type(network.decoder)) == (2, nn.Identity)
    del model.temperature
    assert not hasattr(network, "temperature")
    assert model.encode == model.encode
    assert (str(inspect.signature(model.encode)), model.encode.__doc__) == ("(x)", "Return the code.")
    model.require_backward_grad_sync, network.dim = False, 3
    return hasattr(network, "require_backward_grad_sync"), failure(setattr, model, "dim", 2)


def test_attributes_are_set_on_the_model_and_ddps_own_are_not(two_ranks):
    assert attributes()[1] == "no error"
    for leaked, clash in two_ranks(attributes):
        assert not leaked
        assert "write model.module.dim" in clash


def replacements():
    model, image = safeddp.prepare(Autoencoder()), MetaTensor(torch.randn(4, 4))
    batch, encode = {"inputs": [image], "scratch": 0}, model.encode
    model.annotate(batch)
    found = [sorted(batch), batch["inputs"][0] is image, model.seen]
    model.encode = lambda x: 2 * encode(x)
    assert_close(model.encode(image), 2 * batch["code"])
    with caught_warnings() as caught:
        model.head = model.decoder
        model.head = nn.Linear(1, 1)
    return found, caught


def test_a_method_may_write_to_its_batch_and_be_wrapped_and_a_new_layer_is_named(two_ranks):
    assert replacements() == ([["code", "inputs"], True, torch.Tensor], [])
    for found, (message,) in two_ranks(replacements):
        assert found == [["code", "inputs"], True, torch.Tensor]
        assert "DDP does not know the new parameters in 'head'" in message


def unfrozen(way):
    network = Autoencoder().requires_grad_(False)
    model, x = safeddp.prepare(network, sync_batchnorm=False), torch.randn(4, 4) + safeddp.context().rank
    model(x)
    network.decoder.requires_grad_(True)
    if way == "as advised":
        model = safeddp.prepare(safeddp.unwrap(model))
    run = {"method": lambda x: model.loss(x)["total"], "module": model.module}.get(way, model.train(way != "eval"))
    error(run(x)).backward()
    torch.optim.SGD(network.decoder.parameters(), 0.1).step()
    return network.decoder[0].weight.detach()


@pytest.mark.parametrize("way", ["forward", "eval", "method", "module"])
def test_a_model_that_was_wholly_frozen_is_not_trained_apart(two_ranks, way):
    assert failure(unfrozen, way) == "no error"
    for message in two_ranks(failure, unfrozen, way):
        assert "decoder.0.weight" in message
        assert "wholly frozen at prepare()" in message
        assert "safeddp.prepare(safeddp.unwrap(model))" in message
    assert torch.equal(*two_ranks(unfrozen, "as advised"))
