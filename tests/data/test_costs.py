"""`cost=` and `total_batch_size=`."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, RandomSampler, WeightedRandomSampler

import safeddp
from safeddp.data.loaders.costs import cuts_by_cost
from tests.helpers import failure

TILES = np.random.default_rng(0).integers(4, 500, 200).tolist()


@given(st.lists(st.integers(0, 50) | st.floats(0.01, 1e9), max_size=8), st.integers(1, 4))
def test_no_other_contiguous_cut_is_better(costs, parts):
    def largest(cuts):
        return max(sum(costs[start:stop]) for start, stop in itertools.pairwise(cuts))

    cuts, inner = cuts_by_cost(costs, parts), itertools.combinations_with_replacement(range(len(costs) + 1), parts - 1)
    assert largest(cuts) == pytest.approx(min(largest([0, *each, len(costs)]) for each in inner))
    sizes = np.diff(cuts)
    assert (cuts[0], cuts[-1], sizes[: len(costs)].all(), sizes.min() >= 0) == (0, len(costs), True, True)


def evaluated(cases, cost):
    own = [case["index"].item() for case in safeddp.eval_loader(cases, cost=cost[safeddp.context().rank])]
    return own, safeddp.gather(own)


def test_eval_loader_cuts_by_rank_zeros_costs_and_keeps_the_order(two_ranks, tmp_path):
    cases = [{"index": index, "image": str(tmp_path / str(index))} for index in range(5)]
    for case, size in zip(cases, (9, 2, 2, 2, 2), strict=True):
        (tmp_path / str(case["index"])).write_bytes(bytes(size))
    for cost in ["files"] * 2, [np.array([9, 2, 2, 2, 2]), [1] * 5]:
        assert two_ranks(evaluated, cases, cost) == [([0], [0, 1, 2, 3, 4]), ([1, 2, 3, 4], [0, 1, 2, 3, 4])]


def loader_of(kind, cases=50, **options):
    samplers = {"weighted": {"sampler": WeightedRandomSampler(TILES[:cases], 40)}}
    return safeddp.train_loader(range(cases), seed=1, **samplers.get(kind, {}), **options)


def steps(kind, options, state=None, stop=None):
    loader, found = loader_of(kind, total_batch_size=6, **options), []
    if state:
        loader.load_state_dict(state)
    for _ in loader.epochs(2):
        for batch in loader:
            found.append(sorted(safeddp.gather(batch).tolist()))
            if len(found) == stop:
                return found, loader.state_dict()
    return found, None


@pytest.mark.parametrize("kind", ["shuffled", "weighted"])
@pytest.mark.parametrize("options", [{}, {"cost": TILES[:50]}, {"cost": TILES[:50], "drop_last": True}], ids=len)
def test_the_steps_are_the_same_on_any_number_of_ranks_and_resume_exactly(two_ranks, three_ranks, kind, options):
    alone, _ = steps(kind, options)
    first, state = two_ranks(steps, kind, options, None, 4)[0]
    rest, _ = three_ranks(steps, kind, options, state)[0]
    assert (first + rest, {len(each) for each in alone}) == (alone, {6})
    assert alone[: len(alone) // 2] != alone[len(alone) // 2 :]


@pytest.mark.parametrize("kind", ["shuffled", "weighted"])
def test_costs_only_regroup_an_epochs_draws(kind):
    plain, grouped = (
        torch.cat(list(loader_of(kind, 40, batch_size=4, cost=each))).tolist() for each in (None, TILES[:40])
    )
    assert (Counter(plain), plain != grouped) == (Counter(grouped), True)


def test_bags_of_like_size_come_in_one_step_and_the_steps_in_no_order():
    def sizes(cost):
        return torch.tensor(TILES)[torch.stack(list(loader_of("shuffled", 200, batch_size=8, cost=cost)))].float()

    plain, grouped = (each.mean(1).sum() / each.amax(1).sum() for each in (sizes(None), sizes(TILES)))
    assert plain < 0.65 < 0.9 < grouped
    assert (sizes(TILES).mean(1).diff() < 0).sum() > 6


def whole_batches():
    batches = BatchSampler(RandomSampler(range(40)), 2, False)
    return [each.tolist() for each in safeddp.train_loader(range(40), batch_sampler=batches, cost=TILES[:40])]


def test_a_batch_samplers_batches_stay_whole(two_ranks):
    first, second = two_ranks(whole_batches)
    assert (sorted(sum(first + second, [])), set(map(len, first + second))) == (list(range(40)), {2})  # noqa: RUF017


@pytest.mark.parametrize("other", [{"cost": TILES[1:51]}, {"cost": None}, {"total_batch_size": 2}])
def test_only_a_resume_in_mid_epoch_needs_the_same_costs_and_total(other):
    options = {"cost": TILES[:50], "total_batch_size": 6}
    middle, loader = steps("shuffled", {"cost": TILES[:50]}, None, 4)[1], loader_of("shuffled", **options)
    list(loader)
    changed = loader_of("shuffled", **{**options, **other})
    assert "with other costs" in failure(changed.load_state_dict, middle)
    changed.load_state_dict(loader.state_dict())
    assert changed.epoch == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"total_batch_size": 7}, "2 ranks cannot divide total_batch_size=7. Choose a multiple of 2, such as 8"),
        ({"total_batch_size": 0}, "from 1 up"),
        ({"total_batch_size": 4, "batch_size": 2}, "but only one"),
        ({"total_batch_size": 60, "drop_last": True}, "has no batch"),
        ({"cost": [1, 2]}, "each of the 50 cases, but it is 2 numbers"),
        ({"cost": "size"}, "but it is 'size'"),
        ({"cost": [float("nan")] * 50}, "cost[0] is nan"),
        ({"cost": "files"}, "finds no file"),
    ],
)
def test_bad_options_are_named_on_every_rank(two_ranks, options, message):
    assert [message in each for each in two_ranks(lambda: failure(loader_of, "shuffled", **options))] == [True] * 2
