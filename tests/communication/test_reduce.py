import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.data import MetaTensor

import safeddp
from tests.helpers import failure

pytestmark = pytest.mark.internals
KINDS = [float, int, bool, np.float32, lambda x: np.array([x, 1]), lambda x: torch.tensor([[x], [2]]).double()]


def reduce_own(values, op="mean", weights=None):
    rank = safeddp.context().rank
    return safeddp.reduce(values[rank], op if isinstance(op, str) else op[rank], weight=weights and weights[rank])


@pytest.mark.parametrize("op", ["mean", "sum", "min", "max", "any", "all"])
@settings(max_examples=12)
@given(st.lists(st.floats(-9, 9, width=32), min_size=1, max_size=4))
def test_each_op_and_kind_equals_numpy(on_ranks, op, numbers):
    values = [{"nested": {index: kind(each) for index, kind in enumerate(KINDS)}} for each in numbers]
    results = on_ranks(len(values))(reduce_own, values, op) if len(values) > 1 else [reduce_own(values, op)]
    for index in range(len(KINDS)):
        given, found = [each["nested"][index] for each in values], [each["nested"][index] for each in results]
        expected = getattr(np, op)(np.array([np.asarray(each) for each in given]), axis=0)
        np.testing.assert_allclose(np.asarray(found[0]), expected, atol=1e-5 if index == 3 else 1e-12)
        assert all(np.array_equal(each, found[0]) for each in found)
        assert type(found[0]) is (type(expected.item()) if index < 3 else type(expected) if index < 5 else torch.Tensor)


@pytest.mark.parametrize("idle", [math.nan, None, {}, torch.empty(0)])
def test_a_rank_of_weight_zero_counts_for_nothing(three_ranks, idle):
    values = [{"loss": MetaTensor(torch.tensor(1.0, requires_grad=True))}, idle, {"loss": torch.tensor(5.0)}]
    for found in three_ranks(reduce_own, values, "mean", [3, 0, torch.tensor(1)]):
        assert (type(found["loss"]), found["loss"].item(), found["loss"].requires_grad) == (torch.Tensor, 2, False)


def test_a_number_beside_tensors_takes_their_kind(two_ranks):
    assert [(each.dtype, each.item()) for each in two_ranks(reduce_own, [0, torch.tensor(1.5)], "sum")] == [
        (torch.float32, 1.5)
    ] * 2
    assert two_ranks(reduce_own, [0.5, torch.tensor(1)], "sum") == [1.5] * 2
    assert two_ranks(reduce_own, [2**60 + 1, 1], "sum") == [2**60 + 2] * 2


@pytest.mark.parametrize("op", ["mean", "sum", "min", "max"])
def test_a_nan_that_counts_reaches_all(two_ranks, op):
    assert all(map(math.isnan, two_ranks(reduce_own, [1.0, math.nan], op)))


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (([1, 2], ["mean", "avg"]), "rank 1   reduce() has no op 'avg'"),
        (([1, 2], ["min", "max"]), "needs one op"),
        (([1, "2"],), "value is a str"),
        (([{"a": 1}, {"b": 1}],), "rank 1   value['b']"),
        (([torch.ones(2), torch.ones(3)],), "rank 1   float32[3]"),
        (([1, 2], "mean", [0, 0]), "weight of 0 on every rank"),
        (([1, 2], "mean", [1, -1]), "got -1"),
        (([1, 2], "mean", [1, math.nan]), "got nan"),
        (([1, 2], "mean", [1, None]), "a weight on all ranks or none"),
        (([1, 2], "sum", [1, 1]), "weighs only a mean"),
    ],
)
def test_bad_input_is_named_on_every_rank(two_ranks, args, cause):
    for message in two_ranks(failure, reduce_own, *args):
        assert cause in message


def broadcasts():
    rank = safeddp.context().rank
    return [
        safeddp.broadcast((lambda: rank, torch.tensor([rank])) if rank == 1 else open, source=1)[0](),
        safeddp.broadcast(rank or None),
        failure(safeddp.broadcast, 1, 2),
        failure(safeddp.broadcast, 1, rank),
        failure(safeddp.broadcast, (each for each in ())),
    ]


def test_broadcast(two_ranks):
    for value, none, outside, differing, unpicklable in two_ranks(broadcasts):
        assert (value, none) == (1, None)
        assert "from 0 to 1, but got 2" in outside
        assert "one source on all ranks" in differing
        assert "rank 0   TypeError: cannot pickle" in unpicklable
    assert safeddp.broadcast(open) is open


@pytest.mark.parametrize("kind", [np.uint16, np.uint64])
def test_the_maximum_of_unsigned_numbers(two_ranks, kind):
    largest = np.iinfo(kind).max
    assert two_ranks(reduce_own, [kind(3), kind(largest)], "max") == [largest] * 2
