"""What a worker returns reaches the caller, as far as it can."""

import argparse
import threading

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import safeddp
from safeddp.launcher.spawn import results
from safeddp.utils import pickling
from tests.helpers import caught_warnings

pytestmark = pytest.mark.internals
INPUT = torch.arange(6.0).view(3, 2)


def network():
    return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), nn.BatchNorm1d(2))


def trains(rank):
    models = [safeddp.prepare(network()), DistributedDataParallel(network())]
    for model in models:
        model(INPUT + rank).square().sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    models.append(torch.compile(models[0], backend="eager"))
    return {"models": models, "outputs": [each.eval()(INPUT).detach() for each in models], "lock": threading.Lock()}


@pytest.mark.preloaded
def test_the_caller_gets_the_trained_networks():
    with caught_warnings() as caught:
        result, _ = safeddp.launch(trains, nprocs=2)
    assert [isinstance(each, nn.Sequential) for each in result["models"]] == [True] * 3
    assert_close([each(INPUT) for each in result["models"]], result["outputs"], atol=0, rtol=0)
    assert result["lock"] is None
    assert "result['lock'] (TypeError: cannot pickle '_thread.lock'" in caught[0]


class FailsToLoad:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_part_that_cannot_be_pickled_costs_no_other():
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].lock = threading.Lock()
    data, lost = results.pack((model, [1, FailsToLoad()], {"dice": 0.9, "batches": (each for each in "a")}))
    copy, numbers, table = pickling.loads(data)
    assert_close(copy(INPUT), model(INPUT))
    assert (copy[0].lock, numbers, table) == (None, [1, None], {"dice": 0.9, "batches": None})
    assert [each.split(" (")[0][-8:] for each in lost] == ["['lock']", "lt[1][1]", "atches']"]
    assert model[0].lock is not None


def test_an_object_and_a_model_with_a_hook_keep_what_they_can():
    model, lock = nn.Linear(2, 2), threading.Lock()
    model.register_forward_hook(lambda *args: lock and None)
    data, lost = results.pack(argparse.Namespace(model=model, lock=lock))
    assert_close(pickling.loads(data).model(INPUT), model(INPUT))
    assert len(lost) == 2
