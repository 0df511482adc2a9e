"""Known delays get the right column and the right verdict. How close the shares come is measured in benchmarks/."""

import json
import re
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import safeddp
from safeddp.diagnostics.profiler import verdicts
from safeddp.diagnostics.profiler.figures import COLUMNS, Figures, Loader, Loading
from safeddp.diagnostics.profiler.profile import profile_of
from safeddp.utils import timing
from tests.checks.programs import rank, sgd
from tests.checks.timed import on_a_fake_clock, profiled, program, work
from tests.helpers import command, write_script

# The delays, the verdict, what its text says, and each rank's largest column.
CASES = {
    "slow loading": ({"load": 0.08}, "input", "SharedCacheDataset would save", None),
    "slow workers": ({"load": 0.15, "num_workers": 1, "persistent_workers": True}, "input", "num_workers=", None),
    "slow augmentation": ({"augment": 0.1}, "input", "A cache would not help much", ["data", "data"]),
    "a thread that loads": ({"augment": 0.1, "kind": "threaded"}, "input", "SlowAugment", ["data", "data"]),
    "one rank's data": ({"load": (0, 0.1)}, "slow data", "for rank 1 on ", ["ranks", "data"]),
    "with synced batch norm": ({"load": (0.1, 0), "kind": "norm"}, "slow data", "for rank 0 on ", ["data", "ranks"]),
    "with DDP's buffers": ({"load": (0.1, 0), "kind": "stock norm"}, "slow data", "rank 0 on ", ["data", "ranks"]),
    "one rank's compute": ({"compute": (0.01, 0.12)}, "slow compute", "for rank 1 on ", ["ranks", "compute"]),
    "with a logged loss": ({"compute": (0.12, 0.01), "kind": "logs its loss"}, "slow compute", "rank 0 on", None),
    "restarts": ({"start": 0.8, "num_workers": 1, "epochs": 3}, "input", "persistent_workers=True", ["data"] * 2),
    "validation": ({"validate": (0.2, 0.01)}, "uneven validation", "for rank 0 on ", ["validation", "ranks"]),
    "saves": ({"save": 0.8}, "saves", "rank 0 saves for", ["saving", "ranks"]),
}


def largest_columns(data):
    return [max(each["seconds"], key=each["seconds"].get) for each in data["ranks"]]


@pytest.mark.internals
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_a_delay_is_named(two_ranks, tmp_path, case):
    delays, cause, words, columns = CASES[case]
    text, data = two_ranks(partial(profiled, program, tmp_path, **delays))[0]
    assert data["verdicts"][0]["cause"] == cause, text
    assert words in data["verdicts"][0]["text"] in text
    assert columns in (None, largest_columns(data)), text
    if "load" in delays and cause == "input":
        assert re.search(r"at timed.py:\d+ in program +for batch in loader:", text)
        assert re.search(r"Slowest cases: case3.nii .*\n +Slowest transforms: SlowLoad", text), text


@pytest.mark.slow
def test_a_healthy_job_with_a_long_validation_is_blamed_for_nothing(two_ranks, tmp_path):
    options = {"num_workers": 1, "persistent_workers": True, "start": 1}
    text, data = two_ranks(partial(profiled, program, tmp_path, load=0.01, compute=0.2, validate=0.2, **options))[0]
    assert (data["verdicts"], largest_columns(data)) == ([], ["compute"] * 2), text
    for each in data["ranks"]:
        assert (each["steps"], each["setup_seconds"] >= 1, each["seconds"]["validation"] >= 1.6) == (11, True, True)
    assert re.search(r"rank 0  d*#{10,}\.*v{5,}.*\n  rank 1 .*\n +time +waiting .*\n.*work.*\n(.*\n)*Healthy", text), (
        text
    )


class Slow:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        time.sleep(0.05)
        return torch.full([4], index + 10.0 * rank())


def two_loaders():
    model = safeddp.prepare(nn.Linear(4, 1))
    for first, second in zip(DataLoader(Slow()), DataLoader(torch.rand(6, 4)), strict=True):
        model(first + second).sum().backward()


def batches_in_advance():
    model, batches = safeddp.prepare(nn.Linear(4, 1)), iter(DataLoader(Slow()))
    for _ in range(2):
        for batch in [next(batches) for _ in range(3)]:
            model(batch).sum().backward()


def lists_its_batches():
    model = safeddp.prepare(nn.Linear(4, 1))
    for _ in range(3):
        for batch in list(DataLoader(Slow())):
            model(batch).sum().backward()


@torch.no_grad()
def only_infers():
    list(DataLoader(Slow()))


def validates_without_a_loader():
    model = safeddp.prepare(nn.Linear(4, 1))
    for _ in range(3):
        model.train()(torch.rand(4)).sum().backward()
        with torch.no_grad():
            model.eval()(torch.rand(4))
            time.sleep(0.2)


def works_after_leaving_a_validation():
    model = safeddp.prepare(nn.Linear(4, 1))
    for _ in range(3):
        model(torch.rand(4)).sum().backward()
        for index, _ in enumerate(DataLoader(range(9))):
            if index == 2:
                break
        time.sleep(0.2)


def takes_a_new_iterator_at_each_step():
    model = safeddp.prepare(nn.Linear(4, 1))
    for _ in range(6):
        model(next(iter(DataLoader(Slow())))).sum().backward()


def validates_between_steps():
    model = safeddp.prepare(nn.Linear(4, 1))
    for batch in DataLoader(torch.rand(12, 4) + rank()):
        model(batch).sum().backward()
        with torch.no_grad():
            for _ in DataLoader(torch.rand(2, 4)):
                time.sleep(0.02)


def validates_on_slow_data_in_eval_mode():
    model = safeddp.prepare(nn.Linear(4, 1))
    for _ in range(2):
        model.train()(torch.rand(4)).sum().backward()
        model.eval()
        for batch in DataLoader(Slow()):
            with torch.no_grad():
                model(batch)


def trains_in_eval_mode():
    model = safeddp.prepare(nn.Linear(4, 1)).eval()
    for batch in DataLoader(Slow()):
        model(batch).sum().backward()


@pytest.mark.parametrize(
    ("loop", "column"),
    [
        (two_loaders, "data"),
        (batches_in_advance, "data"),
        (lists_its_batches, "data"),
        (only_infers, "data"),
        (takes_a_new_iterator_at_each_step, "data"),
        (works_after_leaving_a_validation, "compute"),
        (validates_without_a_loader, "validation"),
        (validates_between_steps, "validation"),
        (validates_on_slow_data_in_eval_mode, "validation"),
        (trains_in_eval_mode, "data"),
    ],
)
def test_training_is_told_from_validation(two_ranks, loop, column):
    text, data = two_ranks(on_a_fake_clock, profiled, loop)[0]
    assert largest_columns(data) == [column] * 2, text


def test_of_two_loaders_the_slow_one_is_described(two_ranks):
    text, data = two_ranks(on_a_fake_clock, profiled, two_loaders)[0]
    assert all(each["loader"]["loading"]["seconds_per_case"] == pytest.approx(0.05) for each in data["ranks"]), text


def makes_its_own_batches(make):
    def batches():
        while True:
            make(0.15)
            yield torch.rand(4)

    model, source = safeddp.prepare(nn.Linear(4, 1)), batches()
    optimizer, batch, teacher = sgd(model), next(source), nn.Linear(4, 1)
    for _ in range(9):
        model(batch).sum().backward()
        with torch.no_grad():
            teacher.eval()
        batch = next(source)
        optimizer.step()


@pytest.mark.internals
@pytest.mark.parametrize(
    ("make", "cause", "code"), [(time.sleep, "waiting", "make(0.15)"), (work, "unaccounted", "in work")]
)
def test_a_job_that_is_starved_by_its_own_loader_is_not_healthy(two_ranks, make, cause, code):
    text, data = two_ranks(profiled, makes_its_own_batches, make)[0]
    assert (data["verdicts"][0]["cause"], "Healthy" in text) == (cause, False), text
    for each in data["ranks"]:
        first = each["lines"][0]
        assert (code in first["line"], first["waiting"] > first["share"] / 2) == (True, cause == "waiting"), text
    assert re.search(rf"\d+% +\d+%  .*{re.escape(code)}", text), text


def makes_saliency_maps():
    model = nn.Linear(4, 1).eval()
    for batch in safeddp.eval_loader(torch.rand(40, 4)):
        time.sleep(0.1)
        model(batch).sum().backward()


def test_neither_saliency_maps_nor_a_starved_validation_are_healthy(two_ranks):
    text, data = two_ranks(on_a_fake_clock, profiled, makes_saliency_maps)[0]
    assert (largest_columns(data), data["ranks"][0]["steps"], "Healthy" in text) == (["compute"] * 2, 0, False), text
    assert causes(replace(figures(compute=70, validation=30), validation_data_seconds=20)) == [
        ("validation's input", 0.2)
    ]


def sized_bags():
    model = safeddp.prepare(nn.Linear(4, 1))
    for step in range(6):
        model(torch.rand(1 + step + rank(), 4)).sum().backward()


def test_the_sizes_of_the_inputs_are_measured(two_ranks):
    _, data = two_ranks(profiled, sized_bags)[0]
    assert [each["input_sizes"] for each in data["ranks"]] == [[8, 12, 16, 20, 24], [12, 16, 20, 24, 28]]


def figures(node="a", loader=None, **seconds):
    return Figures(node, 4, 1, 100, 2, {**dict.fromkeys(COLUMNS, 0), **seconds}, loader, False)


def causes(*ranks):
    return [(each.cause, round(each.share, 2)) for each in verdicts.losses(dict(enumerate(ranks)), 0.1)]


def test_two_causes_on_two_ranks_are_both_named_and_the_links_are_not_blamed():
    late, saving = figures(compute=80, ranks=20), figures(compute=50, ranks=30, saving=20)
    assert causes(saving, late, figures(compute=50, ranks=50)) == [("slow compute", 0.3), ("saves", 0.2)]
    assert causes(*[figures(compute=60, ranks=40)] * 3) == [("exchange", 0.4)]
    assert causes(figures(compute=50, validation=50), figures(compute=50)) == []  # nobody waits


def test_uneven_cases_are_named_and_not_the_hardware_or_the_links():
    def with_sizes(sizes, **seconds):
        return replace(figures(**seconds), input_sizes=sizes)

    taking_turns = [with_sizes(sizes, compute=60, ranks=40) for sizes in ([1, 9, 2], [9, 1, 8])]
    assert causes(*taking_turns) == [("uneven cases", 0.4)]
    assert causes(*[with_sizes([8, 8, 1], compute=60, ranks=40)] * 2) == [("exchange", 0.4)]  # a short last batch
    assert causes(with_sizes([9], compute=100), with_sizes([4], compute=50, ranks=50)) == [("uneven cases", 0.5)]
    logs = with_sizes([9, 1], compute=100), with_sizes([1, 9], compute=50, ranks=50)
    assert causes(*logs) == [("slow compute", 0.5)]
    for waits in 0, 60:  # for the results, or it just ends
        inference = {0: replace(figures(compute=100), steps=0), 1: replace(figures(compute=40, ranks=waits), steps=0)}
        text = profile_of(inference, 2).text
        assert "Uneven cases: the others wait 60% of the time for rank 0" in text
        assert not re.search("GPU|links", text)
    assert "Healthy" not in profile_of({0: inference[0]}, 1).text


def test_a_slow_node_is_named_in_a_table_that_stays_small():
    ranks = {i: figures("b", compute=100) if 8 <= i < 16 else figures("a", compute=60, ranks=40) for i in range(64)}
    text = profile_of(ranks, 65).text
    assert "wait 40% of the time for ranks 8-15 on b, whose compute is slow" in text
    assert ("rank 8 on b" in text, "from rank 64." in text, len(text.splitlines()) < 25) == (True, True, True)


@pytest.mark.parametrize(
    ("workers", "cpu_share", "advice"),
    [(1, 1, "would help: try num_workers=2"), (4, 1, "would not help, since a rank has 4"), (4, 0.1, "num_workers=8")],
)
def test_more_workers_are_advised_only_where_they_can_help(workers, cpu_share, advice):
    loader = Loader("", workers, 0, Loading(1, cpu_share, 0, {}, {}))
    assert advice in verdicts.losses({0: figures(loader=loader, data=50, compute=50)}, 0.1)[0].text


@given(st.lists(st.fixed_dictionaries({each: st.integers(0, 1000) for each in COLUMNS}), min_size=1, max_size=5))
def test_any_figures_give_a_profile_whose_bars_are_whole(rows):
    profile = profile_of({index: figures(**each) for index, each in enumerate(rows)}, len(rows))
    bars = re.findall(r"^  rank \d  ([d#.vs]*)", profile.text, re.MULTILINE)
    assert list(map(len, bars)) == [30 * any(each.values()) for each in rows]
    assert all(0.1 <= each["share"] <= 1 for each in json.loads(profile.data)["verdicts"])


def straggles(local_rank, advice_after, fails=False):
    timing.ADVICE_AFTER, timing.FIGURES_INTERVAL = advice_after, 0.2
    safeddp.distributed.ranks.session().checks._checks["step_timing"]._post_at = 0
    model = safeddp.prepare(nn.Linear(4, 1))
    optimizer = sgd(model)
    for _ in range(25):
        time.sleep(0.08 * local_rank)
        model(torch.rand(4)).sum().backward()
        optimizer.step()
    dist.barrier()
    assert not fails


@pytest.mark.preloaded("monai")
@pytest.mark.parametrize(("advice_after", "notices"), [(0.5, 1), (timing.ADVICE_AFTER, 0)])
@pytest.mark.slow
def test_a_long_job_gets_one_notice_which_strict_ignores(capfd, advice_after, notices):
    safeddp.launch(straggles, (advice_after,), nprocs=2, strict=True)
    said = capfd.readouterr().err
    assert len(re.findall("could be faster. A straggler: .* for rank 1 on", said)) == said.count("safeddp:") == notices


@pytest.mark.preloaded("monai")
def test_a_job_that_fails_still_gives_its_profile_and_the_json(capfd, tmp_path):
    with pytest.raises(safeddp.WorkerError):
        safeddp.launch(straggles, (0.5, True), nprocs=2, profile=True, log_dir=tmp_path)
    said = capfd.readouterr().err
    assert (said.count("where the time went"), "could be faster" in said) == (1, False)
    assert json.loads((tmp_path / "profile.json").read_text())["verdicts"][0]["text"] in said
    assert "whose compute is slow" in (tmp_path / "rank0.log").read_text()


@pytest.mark.preloaded
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            ["run"],
            r"where the time went.*\n.*\n  rank 0 .*\n  rank 1 .*\n(  .*\n)*No verdict, since the job was too short",
        ),
        (["run", "--disable", "step_timing"], "no profile, since the protection 'step_timing' is off"),
        (["rehearse", "--gpus", "2"], "no profile, since a rehearsal gives no verdict on speed"),
    ],
)
def test_the_commands_always_answer_the_flag(tmp_path, words, expected):
    status, output = command(*words, "--nprocs", "2", "--profile", write_script(tmp_path, "pass"))
    assert (status, len(re.findall(expected, output))) == (0, 1), output


def test_a_flag_that_is_no_bool_is_refused():
    with pytest.raises(safeddp.LaunchError, match="profile must be True or False"):
        safeddp.launch(print, profile="false")
