"""map_cases: who does what, what comes back, and what is refused."""

import os
import re
import signal
import sys
import time
from collections import Counter, namedtuple

import pytest
import torch
import torch.distributed as dist
from monai.data import Dataset

import safeddp
from safeddp.patching import protections
from tests.helpers import failure, wait_until

pytestmark = pytest.mark.internals


def run(function, dataset, **options):
    return safeddp.map_cases(function, dataset, progress=False, **options)


def note(folder, text):
    with open(folder / "calls", "a") as file:
        print(text, file=file)


def calls(folder):
    return (folder / "calls").read_text().split() if (folder / "calls").exists() else []


def square(folder, count, workers):
    def function(case):
        note(folder, int(case))
        return {"square": torch.arange(9.0, requires_grad=True)[:1] + case**2}

    return run(function, Dataset(range(count), float), num_workers=workers)


@pytest.mark.parametrize(("count", "workers"), [(0, 0), (2, 0), (11, 0), (2, 1), (7, 2)])
def test_each_case_is_done_once_and_every_rank_gets_all_results_in_order(three_ranks, tmp_path, count, workers):
    for results in three_ranks(square, tmp_path, count, workers):
        assert [each["square"].item() for each in results] == [each**2 for each in range(count)]
    assert sorted(map(int, calls(tmp_path))) == list(range(count))


def one_is_long(folder, workers):
    def function(case):
        note(folder, case)
        if case == 0:  # until the other rank has done all that this one cannot have claimed
            wait_until(lambda: len(calls(folder)) >= 9 - bool(workers))
        return dist.get_rank()

    return run(function, range(9), num_workers=workers)


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_a_free_rank_takes_the_next_case_and_a_busy_one_holds_at_most_one(two_ranks, tmp_path, workers):
    ranks = two_ranks(one_is_long, tmp_path, workers)[0]
    assert (ranks[:2], ranks.count(0) <= 1 + bool(workers)) == ([0, 1], True)


def test_the_costliest_comes_first(tmp_path):
    cases, seen = [{"image": tmp_path / f"{size}.nii", "site": "a"} for size in (2, 9, 1, 5)], []
    for case in cases:
        case["image"].write_bytes(bytes(int(case["image"].stem)))
    for cost in "files", torch.tensor([1, 0, 3, 2]), None:
        run(lambda case: seen.append(case["image"].stem), cases, cost=cost)
    assert "".join(seen) == "9521" + "1529" + "2915"


def test_there_is_one_bar_and_the_global_generator_is_left_alone(capsys):
    state = torch.get_rng_state()
    assert safeddp.map_cases(abs, [-1, -2]) == [1, 2]
    assert ("2/2" in capsys.readouterr().err, torch.equal(state, torch.get_rng_state())) == (True, True)


def load(name):
    if name == "c.nii":
        raise OSError("no such scan")
    return os.kill(os.getpid(), signal.SIGKILL) if name == "kills" else name


def some_fail(folder, workers):
    def function(name):
        note(folder, name)
        return sys.exit(0) if name == "e.nii" else name

    return failure(run, function, Dataset([f"{each}.nii" for each in "abcdefg"], load), num_workers=workers)


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_failed_cases_do_not_stop_the_others_and_are_named_on_every_rank(two_ranks, tmp_path, workers):
    first, second = two_ranks(some_fail, tmp_path, workers)
    assert first == second
    assert re.search(
        r"2 of 7 cases failed: 2 \(c.nii\), 4 \(e.nii\).*Traceback.*(no such scan|SystemExit)", first, re.S
    )
    assert sorted(calls(tmp_path)) == [f"{each}.nii" for each in "abdefg"]


def loses_a_worker():
    seen = []
    found = failure(run, seen.append, Dataset(["kills", "a", "b"], load), num_workers=1)
    return "1 of 3 cases failed: 0 (kills)" in found, seen


def test_a_dead_worker_costs_only_its_case(on_ranks):
    assert on_ranks(1)(loses_a_worker) == [(True, ["a", "b"])]


@pytest.mark.parametrize(("least_that_fails", "tried"), [(0, [19, 18, 17, 0]), (1, [19, 18, 17, 0, *range(16, 0, -1)])])
def test_it_ends_early_only_if_the_cheapest_fails_too(least_that_fails, tried):
    seen = []
    found = failure(run, lambda case: seen.append(case) or 1 / (case < least_that_fails), range(20), cost=range(20))
    assert (seen, "with 16 not tried" in found) == (tried, not least_that_fails)


def refusals(folder, has_monitor):
    rank, cases = dist.get_rank(), [f"case{index}.nii" for index in range(3000)]
    swapped = [*cases[:2], cases[5], *cases[3:5], cases[2], *cases[6:]]
    if not has_monitor:
        safeddp.distributed.ranks.session().monitor.default_history.begin = lambda *_: None
    try:
        return {
            "different lists": failure(run, str, swapped if rank else cases),
            "lists of cases": failure(run, str, cases[: 2 + rank]),
            "all_reduce is collective, but inside map_cases()": failure(
                run, lambda _: dist.all_reduce(torch.ones(1)), [1]
            ),
            "gather() is collective": failure(run, safeddp.gather, [1, 2]),
            "Use torch.save": failure(run, lambda _: safeddp.save_checkpoint(folder / "a.pt", {}), [1, 2]),
            "Use a plain DataLoader": failure(run, safeddp.eval_loader, [[1], [2]]),
            "map_cases() is collective": failure(run, lambda _: run(abs, [1]), [1]),
            "cannot be pickled": failure(run, lambda _: (each for each in ()), [1]),
            "result[0] is a Row": failure(run, lambda *_: [namedtuple("Row", "a")(1)], [1], out=folder / "out"),
            "cost[1] is -1": failure(run, abs, [1, 2], cost=[1, 1 - 2 * rank]),
            "each of the 2 cases, but it is 3 numbers": failure(run, abs, [1, 2], cost=[1, 2, 3]),
            "the same out": failure(run, abs, [1], out=folder / str(rank)),
            "the same depends_on[0]": failure(run, abs, [1], out=folder, depends_on=[torch.full([1], rank)]),
            "needs out=, and in depends_on=": failure(run, abs, [1], out=folder, resume=True),
            "num_workers must be": failure(run, abs, [1], num_workers=-1),
            "a dataset with __len__": failure(run, abs, iter([1])),
        }
    finally:
        vars(safeddp.distributed.ranks.session().monitor.default_history).pop("begin", None)


@pytest.mark.parametrize("has_monitor", [True, False])
def test_each_misuse_is_a_clear_error_on_every_rank(two_ranks, tmp_path, has_monitor):
    for found in two_ranks(refusals, tmp_path, has_monitor):
        assert {words: text for words, text in found.items() if words not in text} == {}
    assert not (tmp_path / "a.pt").exists()


def is_signalled(folder):
    def function(case, out):
        note(folder, case)
        if case == 3 and len(calls(folder)) < 9:
            signal.raise_signal(signal.SIGUSR1)
        time.sleep(0.05 * (2 < case < 9))
        return case

    safeddp.should_stop()
    first = run(function, range(40), out=folder / "out", resume=True, depends_on=1)
    asked, count = (safeddp.should_stop(collective=False), safeddp.should_stop()), len(calls(folder))
    protections.undo("stop_signals")
    dist.barrier()
    return first, asked, count, run(function, range(40), out=folder / "out", resume=True, depends_on=1)


def test_after_should_stop_a_signal_ends_it_between_cases(two_ranks, tmp_path):
    firsts, asked, counts, seconds = zip(*two_ranks(is_signalled, tmp_path), strict=True)
    assert (firsts, sorted(asked), max(counts) < 40) == ((None, None), [(False, True), (True, True)], True)
    assert (list(seconds), set(Counter(calls(tmp_path)).values())) == ([list(range(40))] * 2, {1})


def outlasts_the_timeout(rank):
    return run(time.sleep, [3.5, 0])


@pytest.mark.preloaded("monai")
def test_a_rank_that_has_finished_waits_with_no_notice_and_no_timeout(capfd):
    assert safeddp.launch(outlasts_the_timeout, nprocs=2, timeout=2, warn_after=1) == [[None, None]] * 2
    assert "safeddp" not in capfd.readouterr().err
