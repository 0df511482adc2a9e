import io
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

import safeddp
from tests.helpers import failure

pytestmark = pytest.mark.internals
CASES = torch.arange(84.0 * 3, dtype=torch.float64).reshape(84, 3).sin()  # 7 batches of 12


class Network(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 1))
        self.double()

    def predict(self, x):
        return self(x)


def loader_of(cases=CASES):
    return safeddp.train_loader(cases, 12 // safeddp.context().world_size, shuffle=False)


def one_process(epochs=2, steps=3, skip=()):
    model = Network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(epochs):
        for index, cases in enumerate(CASES.split(12 * steps)):
            if index not in skip:
                optimizer.zero_grad()
                model(cases).square().mean().backward()
                optimizer.step()
    return model.state_dict()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(CASES[safeddp.context().rank :: safeddp.context().world_size])

    def __len__(self):
        return 999  # as wrong as such lengths often are


def train(wrap=safeddp.prepare, source="loader", path=None, stop_at=None, call="__call__"):
    model, loader, joins, steps = wrap(Network()), loader_of(), [], 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    if isinstance(model, DistributedDataParallel):
        model.register_comm_hook(None, lambda group, bucket: joins.append(1) or allreduce_hook(group, bucket))
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    if path is not None and stop_at is None:
        safeddp.load_checkpoint(path, into=state)
    for _ in loader.epochs(2):
        sources = {"loader": loader, "bar": tqdm(loader, file=io.StringIO())}
        batches = sources[source] if source in sources else DataLoader(Stream(), loader.batch_size)
        for group in safeddp.accumulate(batches, model, 3):
            for batch in group:
                (getattr(model, call)(batch).square().mean() / len(group)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if (steps := steps + 1) == stop_at:
                return safeddp.save_checkpoint(path, state, collective=True)
    return safeddp.unwrap(model).state_dict(), len(joins)


def assert_right(results, joins):
    assert_close([weights for weights, _ in results], [one_process()] * len(results), atol=1e-9, rtol=0)
    assert [count for _, count in results] == [joins] * len(results)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_groups_equal_large_batches_with_one_join_each(on_ranks, size):
    assert_right(on_ranks(size)(train) if size > 1 else [train()], 6 * (size > 1))


def static(model):
    return safeddp.prepare(model, static_graph=True)


@pytest.mark.parametrize(
    ("args", "joins"),
    [
        ((DistributedDataParallel,), 6),
        ((safeddp.prepare, "stream"), 6),
        ((safeddp.prepare, "loader", None, None, "predict"), 6),
        ((static,), 14),
    ],
)
def test_stock_ddp_streams_methods_and_static_graphs(two_ranks, args, joins):
    assert_right(two_ranks(train, *args), joins)


@pytest.mark.parametrize("source", ["loader", "bar"])
@pytest.mark.parametrize("stop_at", [1, 2, 3, 4])
def test_a_resume_is_exact_on_any_number_of_ranks(two_ranks, three_ranks, tmp_path, source, stop_at):
    two_ranks(train, safeddp.prepare, source, tmp_path / "last.pt", stop_at)
    assert_right(three_ranks(train, safeddp.prepare, source, tmp_path / "last.pt"), 6 - stop_at)


def leave_early(wrap, how):
    model = wrap(Network())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for group in safeddp.accumulate(loader_of(), model, 3):
        for index, batch in enumerate(group):
            loss = model(batch).sum()
            if how == "backward after the break" or (how == "break" and index == 1):
                break
            if how == "no last backward" and index == 2:
                continue
            loss.backward()
            if how == "step inside":
                return failure(optimizer.step)
        if how == "backward after the break":
            loss.backward()
        break
    return failure(optimizer.step)


@pytest.mark.parametrize("wrap", [safeddp.prepare, DistributedDataParallel])
@pytest.mark.parametrize("how", ["break", "backward after the break", "no last backward", "step inside"])
def test_a_step_on_unjoined_gradients_raises(two_ranks, wrap, how):
    for message in two_ranks(leave_early, wrap, how):
        assert "not all-reduced, for 0.weight" in message
        assert "optimizer.zero_grad()" in message


def drop_second_group(set_to_none):
    model = safeddp.prepare(Network())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for index, group in enumerate(safeddp.accumulate(loader_of(), model, 3)):
        for batch in group:
            (model(batch).square().mean() / len(group)).backward()
            if index == 1:
                break
        else:
            optimizer.step()
        optimizer.zero_grad(set_to_none)
    weights = {name: each.clone() for name, each in model.module.state_dict().items()}
    with suppress(ZeroDivisionError):
        for group in safeddp.accumulate(loader_of(), model, 3):
            for batch in group:
                model(batch).sum().backward()
                raise ZeroDivisionError
    model(CASES[safeddp.context().rank]).sum().backward()  # an ordinary step joins what was left
    optimizer.step()
    return weights, model.module.state_dict()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_dropping_a_group_as_advised(two_ranks, set_to_none):
    (first, first_later), (second, second_later) = two_ranks(drop_second_group, set_to_none)
    assert_close([first, second], [one_process(1, skip=[1])] * 2, atol=1e-9, rtol=0)
    assert_close(first_later, second_later, atol=0, rtol=0)


def two_models():
    whole = Network()
    body, head = safeddp.prepare(whole[0]), safeddp.prepare(whole[2])
    optimizer, syncs = torch.optim.SGD(whole.parameters(), 0.1, momentum=0.9), []
    for group in safeddp.accumulate(loader_of(), [body, head], 3):
        for batch in group:
            syncs.append(body.require_backward_grad_sync + head.require_backward_grad_sync)
            (head(body(batch).tanh()).square().mean() / len(group)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return whole.state_dict(), syncs


def test_a_list_of_models(two_ranks):
    for weights, syncs in two_ranks(two_models):
        assert_close(weights, one_process(1), atol=1e-9, rtol=0)
        assert syncs == [0, 0, 2, 0, 0, 2, 2]


def test_a_group_loads_lazily():
    loader = loader_of()
    assert [
        (len(group), [loader.batches_done for _ in group]) for group in safeddp.accumulate(loader, Network(), 4)
    ] == [
        (4, [1, 2, 3, 4]),
        (3, [5, 6, 7]),
    ]
    assert loader.epoch == 1


def bad_input():
    model = safeddp.prepare(Network())
    short = DataLoader(CASES, sampler=type("Short", (list,), {"__len__": lambda _: 9})([1, 2]))
    stale, _ = safeddp.accumulate([1, 2, 3], model, 2)
    return [
        *(failure(safeddp.accumulate, [], model, steps) for steps in (0, -1, 2.5)),
        failure(safeddp.accumulate, [], Network(), 2),
        failure(list, stale),
        failure(list, safeddp.accumulate(short, model, 3)),
    ]


def test_bad_input_is_named_on_every_rank(two_ranks):
    causes = ["got 0", "got -1", "got 2.5", "got a Network", "batches are gone", "before its len()"]
    for messages in two_ranks(bad_input):
        assert [cause in message for cause, message in zip(causes, messages, strict=True)] == [True] * 6, messages
