"""A model that is unfrozen, cast or given a new head after `prepare`."""

import contextlib
import copy
import functools
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from monai.networks import nets
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import safeddp
from tests.helpers import caught_warnings, failure

pytestmark = pytest.mark.internals
STEPS = 7
OPTIONS = {
    "default": {},
    "bucket views": {"gradient_as_bucket_view": True},
    "unused allowed": {"find_unused_parameters": True},
    "small buckets": {"bucket_cap_mb": 1e-5},
}
assert_equal = functools.partial(assert_close, atol=1e-9, rtol=0)


class Net(nn.Module):
    """The encoder and the spare layer begin frozen."""

    recomputed = ()

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Tanh()).requires_grad_(False)
        self.neck, self.head = nn.Linear(3, 3), nn.Linear(3, 1)
        self.spare = nn.Linear(1, 1).requires_grad_(False)
        self.double()

    def forward(self, x):
        for name in ("encoder", "neck", "head"):
            layer = getattr(self, name)
            x = checkpoint(layer, x.requires_grad_(), use_reentrant=True) if name in self.recomputed else layer(x)
        return x

    def loss(self, x):
        return error(self(x))

    def fit(self, x):
        self.loss(x).backward()

    def count(self):
        return len(self.state_dict())


def error(output):
    return (output - 1).square().mean()


def alone(network, **options):
    return network


def stock(network, **options):
    return DistributedDataParallel(network, **options)


def plainly(model, x):
    error(model(x)).backward()


def batches(steps=STEPS):
    context, generator = safeddp.context(), torch.Generator().manual_seed(1)
    whole = torch.randn(steps, 12, 2, 2, 2, dtype=torch.float64, generator=generator)
    return [each.clone() for each in whole.chunk(context.world_size, dim=1)[context.rank]]


def train(wrap, change, backward=plainly, **options):
    """Return the weights and the warnings. `change(model, step)` runs between each backward and the next zero_grad."""
    network = Net()
    model = wrap(network, **options)
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.5, weight_decay=0.1)
    with caught_warnings() as caught:
        for step, batch in enumerate(batches()):
            change(model, step)
            optimizer.zero_grad()
            backward(model, batch.to(network.head.weight.dtype))
            optimizer.step()
    return dict(network.state_dict()), caught


def assert_as_one_process(pool, change, backward=plainly, wrap=safeddp.prepare, **options):
    expected = train(alone, change, backward)[0]
    for weights, caught in pool(lambda: train(wrap, change, backward, **options)):
        assert_equal(weights, expected)
        assert caught == pool.findings == []


def is_rank_zero_of_several():
    return dist.is_initialized() and dist.get_rank() == 0


def unfreeze(model, step, at=2):
    if step == at:
        safeddp.unwrap(model).encoder.requires_grad_(True)


def unfreeze_in_stages(model, step):
    layer = safeddp.unwrap(model).encoder[0]
    layer.bias.requires_grad_(step >= 1), layer.weight.requires_grad_(step >= 2)


def unfreeze_a_spare_layer(model, step):
    safeddp.unwrap(model).spare.requires_grad_(step >= 1)
    unfreeze(model, step, at=3)


def take_turns(model, step, others=("head",)):
    network = safeddp.unwrap(model)
    network.encoder.requires_grad_(step % 2 == 1)
    for name in others:
        getattr(network, name).requires_grad_(step % 2 == 0)


def saliency_on_rank_zero(model, step):
    if is_rank_zero_of_several():
        network, x = model.eval().module, torch.ones(1, 2, 2, 2, dtype=torch.float64, requires_grad=True)
        frozen = [each.requires_grad_(True) for each in network.parameters() if not each.requires_grad]
        network(x).sum().backward()
        if step > 1:  # DDP's second forward is a collective
            torch.autograd.grad(model(x).sum(), x)
        for parameter in frozen:
            parameter.requires_grad_(False)
        model.train()
    unfreeze(model, step, at=3)


def there_and_back(network):
    """Through a wider type, which loses nothing."""
    with pytest.warns(UserWarning):  # of complex modules, and of the imaginary part
        network.to(torch.complex128).to(torch.float64)


def round_trip(model, step, at=(3,)):
    if step in at:
        there_and_back(safeddp.unwrap(model))


def round_trips_on_rank_zero(model, step):
    if is_rank_zero_of_several():
        there_and_back(model.module.neck if step == 4 else model)
    unfreeze(model, step)


def rank_zero_uses_it_while_cast(model, step):
    if is_rank_zero_of_several() and step == 3:
        weights = copy.deepcopy(model.state_dict())
        model.float().zero_grad()
        model.count(), model.eval()(torch.ones(1, 2, 2, 2))
        model.double().train().load_state_dict(weights)


def change_the_layout(model, step):
    if step in (3, 5):
        model.to(memory_format=torch.channels_last if step == 3 else torch.contiguous_format)
    unfreeze(model, step, at=0)


CHANGES = {
    "unfrozen": unfreeze,
    "unfrozen before the first step": functools.partial(unfreeze, at=0),
    "unfrozen in stages": unfreeze_in_stages,
    "unfrozen and never used": unfreeze_a_spare_layer,
    "unfrozen in eval mode": lambda model, step: unfreeze(model.eval(), step),
    "taking turns": take_turns,
    "taking turns with all others": functools.partial(take_turns, others=("neck", "head")),
    "saliency on rank 0": saliency_on_rank_zero,
    "a round trip": round_trip,
    "round trips on rank 0": round_trips_on_rank_zero,
    "used while cast": rank_zero_uses_it_while_cast,
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_model_trains_as_in_one_process(two_ranks, name, options):
    assert_as_one_process(two_ranks, CHANGES[name], **OPTIONS[options])


def test_gradients_stay_in_their_buckets_when_the_memory_format_changes(two_ranks):
    assert_as_one_process(two_ranks, change_the_layout, gradient_as_bucket_view=True)


@pytest.mark.parametrize("name", ["taking turns", "round trips on rank 0"])
def test_it_does_on_three_ranks(three_ranks, name):
    assert_as_one_process(three_ranks, CHANGES[name])


@pytest.mark.parametrize(("change", "key"), [(unfreeze, "encoder.0.weight"), (round_trip, "head.weight")])
def test_stock_ddp_drifts_and_only_the_check_says_so(two_ranks, change, key):
    (first, caught), (second, _) = two_ranks(train, stock, change)
    assert (first[key] - second[key]).abs().max() > 1e-3
    assert (caught, [each.name for each in two_ranks.findings]) == ([], ["replica_check"])


def with_no_sync(model, x, between=lambda model: None):
    with getattr(model, "no_sync", contextlib.nullcontext)():
        plainly(model, x)
    between(model)
    plainly(model, 2 * x)


def with_accumulate(model, x):
    for group in safeddp.accumulate([x, 2 * x, 3 * x], model, steps=3):
        for batch in group:
            plainly(model, batch)


def recomputing(*names):
    def backward(model, x):
        model.recomputed = names
        plainly(model, x)

    return backward


def unfreezing_before_backward(model, x):
    loss = error(model(x))
    model.head.requires_grad_(True)
    loss.backward()


BACKWARDS = {
    "no_sync": with_no_sync,
    "accumulate": with_accumulate,
    "a method": lambda model, x: model.loss(x).backward(),
    "a method's own backward": lambda model, x: model.fit(x),
    "two forwards": lambda model, x: (error(model(x)) + error(model(2 * x))).backward(),
    "recomputed encoder": recomputing("encoder"),
    "recomputed rest": recomputing("neck", "head"),
    "unfrozen between forward and backward": unfreezing_before_backward,
}


@pytest.mark.parametrize("name", ["unfrozen", "taking turns", "round trips on rank 0"])
@pytest.mark.parametrize("backward", BACKWARDS)
def test_it_does_with_any_kind_of_step(two_ranks, backward, name):
    assert_as_one_process(two_ranks, CHANGES[name], BACKWARDS[backward])


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("between", [lambda model: model.encoder.requires_grad_(True), there_and_back])
def test_a_change_amid_accumulation_loses_no_gradient(two_ranks, between, options):
    backward = functools.partial(with_no_sync, between=between)
    assert_as_one_process(two_ranks, lambda model, step: None, backward, **OPTIONS[options])


WRAPS = {
    "compiled after": lambda network: torch.compile(safeddp.prepare(network), backend="eager"),
    "compiled before": lambda network: safeddp.prepare(torch.compile(network, backend="eager")),
    "prepared again": lambda network: safeddp.prepare(safeddp.unwrap(safeddp.prepare(network))),
}


@pytest.mark.parametrize("wrap", WRAPS)
def test_it_does_under_other_wrappers(two_ranks, wrap):
    def change(model, step):
        take_turns(model, step), round_trip(model, step)

    assert_as_one_process(two_ranks, change, wrap=WRAPS[wrap])


def test_a_static_graph_survives_round_trips(two_ranks):
    assert_as_one_process(two_ranks, functools.partial(round_trip, at=range(STEPS)), static_graph=True)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("backward", [plainly, BACKWARDS["a method"], with_no_sync])
def test_a_model_that_stays_cast_is_joined(two_ranks, backward, options):
    def cast(model, step):
        model.to(torch.float32 if step in (2, 3) else torch.float64)

    (first, caught), (second, _) = two_ranks(lambda: train(safeddp.prepare, cast, backward, **OPTIONS[options]))
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, train(alone, lambda model, step: None, backward)[0], atol=1e-5, rtol=0)
    assert caught == []


def used_by_rank_zero():
    model, x = safeddp.prepare(Net(), find_unused_parameters=True), batches()[0]
    model.requires_grad_(True)
    model.encoder.register_forward_hook(lambda layer, args, output: output.detach() if dist.get_rank() else output)
    plainly(model, x)
    return model.encoder[0].weight.grad, model.spare.weight.grad


def test_with_unused_parameters_allowed_one_rank_may_be_the_only_user(two_ranks):
    network = Net().requires_grad_(True)
    plainly(network, batches()[0].chunk(2)[0])
    assert_equal(two_ranks(used_by_rank_zero), [(network.encoder[0].weight.grad / 2, None)] * 2)


def with_hook(kind):
    """Return the weights, how many values the hook saw at each step, and the steps that began with a new reducer."""
    sizes, reducers = [], []

    def counting(state, bucket):
        sizes[-1] += bucket.buffer().numel()
        return default_hooks.allreduce_hook(state, bucket)

    def change(model, step):
        if step == 0 and kind == "built in":
            model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        elif step == 0 and kind == "PowerSGD":
            state = powerSGD_hook.PowerSGDState(
                None, start_powerSGD_iter=2, min_compression_rate=0.1, orthogonalization_epsilon=1e-8
            )
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        elif step == 0:
            model.register_comm_hook(None, counting)
        sizes.append(0), reducers.append(model.reducer)
        take_turns(model, step if step > 2 else 0)

    weights = train(safeddp.prepare, change)[0]
    return weights, sizes, [step for step in range(1, STEPS) if reducers[step] is not reducers[step - 1]]


def test_a_communication_hook_survives_and_taking_turns_rebuilds_once(two_ranks):
    for _, sizes, rebuilt in two_ranks(with_hook, "counting"):
        assert (sizes, rebuilt) == ([16] * 4 + [16 + 27] * 3, [4])


@pytest.mark.parametrize("kind", ["built in", "PowerSGD"])
def test_a_compressing_hook_survives(two_ranks, kind):
    (first, *_), (second, *_) = two_ranks(with_hook, kind)
    assert_close(first, second, atol=0, rtol=0)
    exact = train(alone, lambda model, step: take_turns(model, step if step > 2 else 0))[0]
    assert 1e-9 < (first["encoder.0.bias"] - exact["encoder.0.bias"]).abs().max() < 0.1


def unetr_names(options):
    network = nets.UNETR(1, 2, 32, 4, 24, 8, 2, spatial_dims=2)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(network, ["vit.norm.bias"])
    network.vit.requires_grad_(False)
    model = safeddp.prepare(network, **options).requires_grad_(True)
    for _ in range(2):
        error(model(torch.randn(1, 1, 32, 32))).backward()
    for each in (model, copy.deepcopy(model)):
        yield [name for name, _ in network.named_parameters() if name not in each._reduced_names]


@pytest.mark.parametrize("options", ["default", "unused allowed"])
def test_ignored_and_dead_parameters_stay_out(two_ranks, options):
    for names, of_copy in two_ranks(lambda: list(unetr_names(OPTIONS[options]))):
        assert names == of_copy
        assert [name for name in names if "cross_attn" not in name] == ["vit.norm.bias"]
        assert len(names) > 1


def test_freezing_alone_is_an_error_as_in_stock(two_ranks):
    for message in two_ranks(failure, train, safeddp.prepare, lambda model, step: model.head.requires_grad_(step < 2)):
        assert "no gradient in the last step: head.weight, head.bias." in message


def under_join(change):
    model = safeddp.prepare(Net())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with caught_warnings() as caught, Join([model]):
        for step, batch in enumerate(batches(4 + 2 * dist.get_rank())):
            change(model, step)
            optimizer.zero_grad()
            plainly(model, batch)
            optimizer.step()
            if step == 3:
                weights = copy.deepcopy(model.state_dict())
    return weights, caught


def test_a_round_trip_works_under_join(two_ranks):
    (first, caught), (second, _) = two_ranks(under_join, round_trip)
    assert_close(first, second, atol=0, rtol=0)
    assert caught == []


def cast_in_eval_mode(model, step):
    if step == 2:
        model.eval().float()


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (lambda: under_join(unfreeze), "With Join, DDP cannot"),
        (lambda: train(safeddp.prepare, unfreeze, static_graph=True), "With static_graph, DDP cannot"),
        (lambda: train(safeddp.prepare, cast_in_eval_mode), "neck.weight, neck.bias"),
    ],
)
def test_a_change_that_cannot_be_followed_earns_one_warning(two_ranks, run, words):
    for _, (message,) in two_ranks(run):
        assert words in message
        assert "safeddp.prepare(safeddp.unwrap(model))" in message


def in_a_group_of_one():
    group = dist.new_subgroups(1)[0]

    def change(model, step):
        unfreeze(model, step), round_trip(model, step)

    return train(safeddp.prepare, change, process_group=group), train(alone, change)


def test_a_group_of_one_trains_as_with_no_ddp(two_ranks):
    for (weights, caught), (expected, _) in two_ranks(in_a_group_of_one):
        assert_equal(weights, expected)
        assert caught == []


def new_head():
    return nn.Linear(3, 1).double()


REPLACEMENTS = {
    "head.weight": lambda model: setattr(model, "head", new_head()),
    "head.bias": lambda model: setattr(model.module, "head", new_head()),
    "encoder.0.weight": lambda model: model.encoder.__setitem__(0, nn.Conv2d(2, 3, 2).double()),
    "neck.bias": lambda model: setattr(model.neck, "bias", nn.Parameter(torch.zeros(3).double())),
    "neck.weight": lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
}


def replaced(name, then, **options):
    model, x = safeddp.prepare(Net(), **options), batches()[0]
    for _ in range(4):
        plainly(model, x)
    with caught_warnings():
        REPLACEMENTS[name](model)
    if then == "infer":
        error(model.module(x)).backward()
        return model(x).detach(), model.eval()(x).detach()
    model = safeddp.prepare(safeddp.unwrap(model)) if then == "prepare" else model.train(then != "train in eval mode")
    model.zero_grad()
    plainly(model, x)
    torch.optim.SGD(model.parameters(), 0.1).step()
    return model.state_dict()


@pytest.mark.parametrize("options", ["default", "unused allowed"])
@pytest.mark.parametrize("name", REPLACEMENTS)
def test_training_a_replaced_layer_is_an_error_whose_advice_works(two_ranks, name, options):
    for then in ("train", "train in eval mode"):
        for message in two_ranks(functools.partial(failure, replaced, name, then, **OPTIONS[options])):
            assert message.startswith("SafeDDPError")
            assert name in message
            assert "safeddp.prepare(safeddp.unwrap(model))" in message
    assert_close(*two_ranks(functools.partial(replaced, name, "prepare", **OPTIONS[options])), atol=0, rtol=0)
    for in_training_mode, in_eval_mode in two_ranks(functools.partial(replaced, name, "infer", **OPTIONS[options])):
        assert torch.equal(in_training_mode, in_eval_mode)


def swap_and_rename(model, step):
    network = safeddp.unwrap(model)
    if step == 2:
        head, network.head = network.head, new_head()
        error(model.loss(torch.ones(1, 2, 2, 2).double())).detach()
        network.head = head
    if step == 3:
        network.neck = nn.Sequential(network.neck)
    if step == 4 and dist.is_initialized():
        assert sorted(model._reduced_names) == ["head.bias", "head.weight", "neck.0.bias", "neck.0.weight"]


def test_a_layer_may_be_put_back_or_renamed(two_ranks):
    assert_as_one_process(two_ranks, swap_and_rename)


def is_freed():
    network = Net()
    model = safeddp.prepare(network)
    for step, batch in enumerate(batches()):
        unfreeze_a_spare_layer(model, step), round_trip(model, step, at=(5,))
        plainly(model, batch)
    reference = weakref.ref(model)
    del model
    gc.collect()
    plainly(network, batch)
    return reference() is None


def test_the_hooks_do_not_keep_a_discarded_wrapper_alive(two_ranks):
    assert two_ranks(is_freed) == [True, True]
