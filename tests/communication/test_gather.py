import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.data import MetaTensor

import safeddp
from tests.helpers import failure

KINDS = {
    "list": lambda rows: [{"row": row} for row in rows],
    "array": lambda rows: np.array(rows, dtype=np.int16),
    "strings": lambda rows: np.array([str(row) for row in rows]),
    "tensor": lambda rows: torch.tensor(rows, dtype=torch.bfloat16, requires_grad=True) * 1,
    "meta": lambda rows: MetaTensor(torch.tensor(rows)),
}


def gather_own(parts):
    return safeddp.gather(parts[safeddp.context().rank])


def gather_rows(kind, shares):
    return gather_own([KINDS[kind](rows) for rows in shares])


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15)
@given(st.lists(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), max_size=3), min_size=3, max_size=3))
def test_any_lengths_are_joined_in_rank_order(on_ranks, kind, shares):
    expected = safeddp.to_tensor(KINDS[kind]([row for rows in shares for row in rows]))
    for found in on_ranks(3)(gather_rows, kind, shares):
        assert type(found) is type(expected)
        assert getattr(found, "dtype", None) == getattr(expected, "dtype", None)
        assert found == expected if kind == "list" else found.tolist() == expected.tolist()


def test_a_rank_with_no_cases_may_give_an_empty_list(two_ranks):
    assert [each.shape for each in two_ranks(gather_own, [[], torch.ones(2, 3)])] == [(2, 3)] * 2


@pytest.mark.parametrize(
    ("other", "description"),
    [
        (torch.ones(1, 4), "tensor float32[1, 4]"),
        (torch.ones(1, 3, dtype=torch.int32), "tensor int32[1, 3]"),
        (np.ones((1, 3), "float32"), "array float32[1, 3]"),
        ([1], "a list of 1"),
    ],
)
def test_values_that_cannot_be_joined_raise_on_every_rank(two_ranks, other, description):
    for message in two_ranks(failure, gather_own, [torch.ones(2, 3), other]):
        assert f"rank 0   tensor float32[2, 3]\n  rank 1   {description}" in message


def one_rank_cannot_send():
    return [failure(gather_own, [[1], bad]) for bad in ([threading.Lock()], torch.tensor(1.0), {"a": 1}, {1})]


def test_one_ranks_bad_value_raises_on_every_rank(two_ranks):
    for lock, scalar, mapping, unordered in two_ranks(one_rank_cannot_send):
        assert "rank 1   TypeError: cannot pickle" in lock
        assert "rank 0   a list of 1\n  rank 1   a scalar torch.float32" in scalar
        assert "rank 1   a dict of ['a']" in mapping
        assert "not a set. Write gather([value])" in unordered


def test_one_process_gets_its_own_values():
    assert safeddp.gather((1, "a")) == [1, "a"]
    assert type(safeddp.gather(MetaTensor(torch.ones(2)))) is torch.Tensor


@torch.inference_mode()
def in_inference_mode():
    return safeddp.gather(torch.ones(1)).tolist()


@pytest.mark.internals
def test_inference_mode(two_ranks):
    assert two_ranks(in_inference_mode) == [[1, 1]] * 2


def test_scalars_and_dicts(three_ranks):
    for kind, joined in [(int, list), (str, list), (np.float32, np.ndarray), (torch.tensor, torch.Tensor)]:
        for found in three_ranks(gather_own, [kind(rank) for rank in range(3)]):
            assert (type(found), list(map(int, found))) == (joined, [0, 1, 2])
    tables = [
        {"case": ["a", "b"], "by": {"dice": torch.ones(2, 3)}},
        {},
        {"by": {"dice": torch.zeros(1, 3)}, "case": ["c"]},
    ]
    for found in three_ranks(gather_own, tables):
        assert (found["case"], found["by"]["dice"][:, 0].tolist()) == (["a", "b", "c"], [1, 1, 0])
    for message in three_ranks(failure, gather_own, [{"a": [1]}, {"a": [1]}, {"b": [1]}]):
        assert "rank 2      a dict of ['b']" in message
    for message in three_ranks(failure, gather_own, [{"a": [1]}, {"a": [1]}, {"a": torch.ones(1)}]):
        assert "gather() of ['a'] cannot concatenate" in message


def pairwise(sizes, is_local):
    """Each case against all others, on all ranks alike or each rank for its own rows, and a layer after the gather."""
    torch.manual_seed(0)
    rank, model = safeddp.context().rank, torch.nn.ModuleList([torch.nn.Linear(3, 2), torch.nn.Linear(2, 2)]).double()
    x, labels = torch.randn(sum(sizes), 3).double(), torch.arange(sum(sizes)) % 2 == 0
    body, head = map(safeddp.prepare, model) if len(sizes) > 1 else model
    own = {"z": body(x.split(sizes)[rank]), "label": labels.split(sizes)[rank]}
    whole = safeddp.gather(own, grad=True) if len(sizes) > 1 else own
    keys = head(whole["z"].tanh_() if len(sizes) > 1 else whole["z"].tanh()) * whole["label"][:, None]
    scores = ((own["z"] if is_local else x[:, :2]) @ keys.T).logsumexp(1)
    (scores.sum() * (len(sizes) if is_local else 1)).backward()
    return [each.grad for each in model.parameters()]


@pytest.mark.internals
@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize("sizes", [[2, 2], [3, 0, 1], [0, 1, 2, 1]], ids=str)
def test_with_grad_gives_one_processs_gradients(on_ranks, sizes, is_local):
    found = on_ranks(len(sizes))(pairwise, sizes, is_local)
    torch.testing.assert_close(found, [pairwise([4], is_local)] * len(sizes), atol=1e-9, rtol=0)


def with_grad(case):
    rank, x = safeddp.context().rank, torch.ones(2, requires_grad=True)
    own = {"graph": [x, x.detach()], "shape": [x, x[None]], "keys": [{"a": x}, x], "list": [x, [x]]}[case][rank]
    return failure(safeddp.gather, own, grad=True)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("graph", "rank 1   float32[2] on cpu, with no graph"),
        ("shape", "[1, 2]"),
        ("keys", "same keys"),
        ("list", "Stack"),
    ],
)
def test_with_grad_one_ranks_bad_value_raises_on_all(two_ranks, case, cause):
    assert all(cause in message for message in two_ranks(with_grad, case))


def test_with_grad_in_one_process():
    x = torch.tensor(3.0, requires_grad=True)
    safeddp.gather(x, grad=True).square()[0].backward()
    assert x.grad == 6


def test_scalars_of_different_kinds_give_a_list(three_ranks):
    values = [0.0, np.float64(1.5), torch.tensor(2.0)]
    assert three_ranks(lambda: safeddp.gather(values[safeddp.context().rank])) == [[0, 1.5, 2]] * 3
