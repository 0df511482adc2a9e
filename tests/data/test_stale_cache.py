"""The disk cache after edits: what its key sees, and what only computing a case again can show."""

import argparse
import contextlib
import importlib
import os
import random
import re
import sys
from pathlib import Path

import monai
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai import transforms as T
from monai.data import CacheDataset, MetaTensor

import safeddp
from safeddp.data.cache import project
from safeddp.data.cache.disk import trial
from safeddp.data.cache.disk.comparing import differences
from tests.data.test_cache import Apply
from tests.data.test_disk_cache import cached, read_only
from tests.helpers import caught_warnings, failure, run_python, write_script

pytestmark = pytest.mark.internals

HEAD = """\
import argparse, collections, dataclasses, enum, functools, json, os, types, numpy as np, torch
from monai import transforms as T
HERE = os.path.dirname(__file__)
"""
ARGS = "args = argparse.Namespace(a_max=@@, kind='a', rank=0)\n"
HOLDER = "class Step(T.Transform):\n def __init__(self, held): self.held = held\n def __call__(self, x): return {}\n"
# Each `step` returns its number @@, which is written in a different place. More files follow the script's source.
PLACES = {
    "args in a helper": ARGS + "def f(a): return a.a_max\n" + HOLDER.format("f(self.held)") + "step = Step(args)",
    "vars": ARGS + "def f(a_max, **_): return a_max\nstep = lambda x: f(**vars(args))",
    "a computed name": ARGS + "step = lambda x: getattr(args, f'{args.kind}_max')",
    "an attribute": "args = argparse.Namespace(a_max=@@, lr=LR)\nstep = lambda x: args.a_max",
    "a closure": "step = (lambda args: lambda x: [args.a for _ in 'a'][0])(types.SimpleNamespace(a=@@, lr=LR))",
    "asdict": "@dataclasses.dataclass\nclass C:\n a: int\nc = C(@@)\nstep = lambda x: dataclasses.asdict(c)['a']",
    "a class of settings": "class C:\n a, lr = @@, LR\nstep = lambda x: C.a",
    "slots": "class C:\n __slots__ = 'a'\nc = C()\nc.a = @@\nstep = lambda x: c.a",
    "a named tuple": "class C(collections.namedtuple('C', 'a')):\n def f(self): return @@\n"
    "c = C(1)\nstep = lambda x: c.f()",
    "a submodule": (
        "import own.sub\nstep = lambda x: own.sub.f()",
        {"own/__init__.py": "", "own/sub.py": "f = lambda: @@"},
    ),
    "a module of settings": ("import own_c\nstep = lambda x: own_c.A", {"own_c.py": "A, RATE = @@, LR"}),
    "a module that is handed on": (
        "import own_d\nstep = lambda x: getattr(own_d, 'a'.upper())",
        {"own_d.py": "A = @@"},
    ),
    "an import in a function": ("def step(x):\n from own_e import f\n return f()", {"own_e.py": "f = lambda: @@"}),
    "a whole import in a function": ("def step(x):\n import own_f\n return own_f.A", {"own_f.py": "A = @@"}),
    "a dict's order": "table = {each: 0 for each in sorted([1, 2, 3], key=lambda n: n != @@)}\n"
    "step = lambda x: [*table][0]",
    "an enum's method": "class E(enum.Enum):\n A = 1\n def f(self): return @@\n"
    + HOLDER.format("self.held.f()")
    + "step = Step(E.A)",
    "an enum's value": "class E(str, enum.Enum):\n A = '@@'\nstep = lambda x: int(E.A.value)",
    "a file in an option": (
        HOLDER.format("json.load(open(self.held))") + "step = Step(HERE + '/a.json')",
        {"a.json": "@@"},
    ),
    "a file in a partial": (
        "step = functools.partial(lambda x, path: int(np.loadtxt(path)), path=HERE + '/b.txt')",
        {"b.txt": "@@"},
    ),
    "a library's object": "line = np.polynomial.Polynomial([@@])\nstep = lambda x: int(line(0))",
    "a dict's entry": "cfg = {'data': {'a': @@}, 'lr': LR}\nstep = lambda x: cfg['data']['a']",
    "a dict with attributes": "class D(dict):\n __getattr__ = dict.__getitem__\n"
    "c = D(a=@@, lr=LR)\nstep = lambda x: c.a",
    "such a dict, held": "class D(dict):\n __getattr__ = dict.__getitem__\n"
    + HOLDER.format("self.held.a")
    + "step = Step(D(a=@@))",
    "a tuple's field": "c = collections.namedtuple('C', 'a lr')(@@, LR)\nstep = lambda x: c.a",
    "a pattern": "import re\npattern = re.compile('.{@@}')\nstep = lambda x: pattern.match('abcd').end()",
    "a dict's keys": HOLDER.format("max(self.held)") + "step = Step({@@: 0}.keys())",
    "TorchScript": "net = torch.jit.trace(torch.nn.Threshold(9, @@), torch.ones(1))\n"
    "step = lambda x: int(net(torch.ones(1)))",
    "a mask": "table = np.ma.masked_not_equal([1, 2, 3], @@)\nstep = lambda x: int(table.sum())",
    "a table of scanners": HOLDER.format("[*self.held.values()][0]['a']") + "step = Step({'device': {'a': @@}})",
    "a table of files": (
        HOLDER.format("int(np.loadtxt(self.held.get(str(x), self.held['all'])))")
        + "step = Step({'all': __file__, '77': HERE + '/c.txt'})",
        {"c.txt": "@@"},
    ),
    "a file under a computed name": (
        "args = argparse.Namespace(n77_stats=HERE + '/d.txt')\n"
        "step = lambda x: int(np.loadtxt(getattr(args, f'n{x}_stats')))",
        {"d.txt": "@@"},
    ),
    "a dict's attribute": "class D(dict):\n def __missing__(self, key): return self.default\n"
    "c = D()\nc.default = @@\nstep = lambda x: c[x]",
    "a default": "def step(x, *, a=@@): return a",
    "a function's attribute": "def step(x): return step.a\nstep.a = @@",
    "globals()": "A = @@\nstep = lambda x: globals()['a'.upper()]",
    "a base class": "class B:\n def f(self): return @@\n"
    "class C(B):\n def __call__(self, x): return super().f()\nstep = C()",
    "a network": "net = torch.nn.PReLU(init=@@)\nstep = lambda x: -int(net(-torch.ones(1)))",
    "a defaultdict": "table = collections.defaultdict(lambda: @@)\nstep = lambda x: table.copy()[0]",
}
RARE = 77


@contextlib.contextmanager
def written_project(folder, numbers, rate):
    """Yield a transform that uses the steps for one case in a hundred, so that only the key can notice an edit."""
    files = {}
    for index, (place, number) in enumerate(numbers.items()):
        source, more = PLACES[place] if isinstance(PLACES[place], tuple) else (PLACES[place], {})
        for name, text in {f"own_{index}.py": HEAD + source, **more}.items():
            files[name] = text.replace("@@", str(number)).replace("LR", str(rate))
    steps = ", ".join(f"own_{index}.step(x)" for index in range(len(numbers)))
    imports = "".join(f"import own_{index}\n" for index in range(len(numbers)))
    files["own_train.py"] = f"{imports}RATE = {rate}\nrun = lambda x: [{steps}] if x == {RARE} else x"
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", True)
        patch.syspath_prepend(folder)
        try:
            yield Apply(importlib.import_module("own_train").run)
        finally:
            for name in [each for each in sys.modules if re.match(r"own\b|own_", each)]:
                del sys.modules[name]


def open_project(folder, numbers, rate=1):
    """Return the subfolder that it uses."""
    cases = list(range(70, 78))
    with written_project(folder, numbers, rate) as step, caught_warnings() as caught:
        dataset = cached(cases, step, folder / "cache")
        assert list(dataset) == list(CacheDataset(cases, step, progress=False)) == [*cases[:-1], [*numbers.values()]]
    assert [each for each in caught if "builds its cache anew" not in each] == []  # so no trial was needed
    return dataset._cache.paths[0]


@pytest.mark.parametrize("place", PLACES)
def test_the_key_sees_an_edit_and_not_the_learning_rate(tmp_path, place):
    first, second, again = (open_project(tmp_path, {place: n}, rate) for n, rate in ((2, 1), (3, 1), (2, 5)))
    assert first == again != second


@settings(max_examples=15)
@given(st.lists(st.sampled_from(list(PLACES)), min_size=2, max_size=4, unique=True), st.data())
def test_a_project_that_is_edited_at_random_gives_stocks_items(tmp_path_factory, places, data):
    folder, numbers, used = tmp_path_factory.mktemp("project"), dict.fromkeys(places, 1), {}
    for _ in range(4):
        numbers[data.draw(st.sampled_from(places))] = data.draw(st.integers(1, 3))
        path = open_project(folder, numbers, data.draw(st.integers(1, 2)))
        assert used.setdefault(tuple(numbers.values()), path) == path
    assert len(set(used.values())) == len(used)


def scale(x, args):
    return x * args.factor


class Holding(T.Transform):
    def __init__(self, **options):
        self.args = argparse.Namespace(**{"factor": 2, **options})

    def __call__(self, x):
        return scale(x, self.args)


def test_a_new_subfolder_names_the_value_that_differs_and_stores_no_text(tmp_path):
    with caught_warnings() as caught:
        for stamp in "monday", "tuesday":
            cached(range(4), Holding(stamp=stamp), tmp_path)
        cached(range(4, 8), Holding(factor=3), tmp_path)  # other cases, as for validation
    (message,) = caught
    assert re.search(r"builds its cache anew.* in transform 1 \(Holding\)\.args\.stamp\.$", message), message
    assert [each for each in tmp_path.glob("*/recipe.txt") if "day" in each.read_text()] == []


def test_what_differs_between_ranks_is_left_out(on_ranks, tmp_path):
    def run():
        rank, size = safeddp.context().rank, safeddp.context().world_size
        step = Holding(rank=rank, world_size=size, seed=7 + rank, writer=rank or None)
        with caught_warnings() as caught:
            return list(cached(range(5), step, tmp_path / "cache")), caught

    assert on_ranks(2)(run) + on_ranks(3)(run) == [([0, 2, 4, 6, 8], [])] * 5
    assert len(os.listdir(tmp_path / "cache")) == 1


def test_a_file_that_no_code_reads_or_that_the_transform_writes_rebuilds_nothing(tmp_path):
    log, last = tmp_path / "log", tmp_path / "last.pt"

    def logging(x):
        with log.open("a") as file:
            return print(x, file=file) or x

    for run in range(3):
        last.write_text(str(run))
        assert list(cached([1, 2], [Holding(checkpoint=str(last)), Apply(logging)], tmp_path / "cache")) == [2, 4]
    assert len(os.listdir(tmp_path / "cache")) == 1


class Remembering(T.Transform):
    def __init__(self):
        self.seen = {}

    def __call__(self, x):
        return self.seen.setdefault(x, x)


def test_what_the_fill_leaves_in_a_transform_changes_no_key(tmp_path):
    step = Remembering()
    for cases in range(6), range(3, 9), range(9):
        assert list(cached(cases, step, tmp_path)) == list(cases)
    assert len(os.listdir(tmp_path)) == 1


def test_a_transform_may_read_the_rank_to_log(two_ranks, tmp_path):
    def run():
        args = argparse.Namespace(rank=safeddp.context().rank)
        return list(cached(range(5), Apply(lambda x: x if args.rank else [x][0]), tmp_path))

    assert (two_ranks(run), run(), len(os.listdir(tmp_path))) == ([list(range(5))] * 2, list(range(5)), 1)


@pytest.mark.parametrize("is_by_name", [False, True])
def test_ranks_whose_transforms_really_differ_get_their_own_items(two_ranks, tmp_path, is_by_name):
    def run():
        args = argparse.Namespace(shift=safeddp.context().rank)
        step = Apply((lambda x: x + args.shift) if is_by_name else (lambda x: x + sum(vars(args).values())))
        with caught_warnings():
            return list(cached(range(6), step, tmp_path))

    for _ in range(2):
        assert two_ranks(run) == [list(range(6)), list(range(1, 7))]
        assert len(os.listdir(tmp_path)) == 2


def unseen(case):
    """What no key can see: `SHIFT` is added to the cases in `SHIFTED`, or to all. `CALLS` counts."""
    os.environ["CALLS"] = f"{os.environ.get('CALLS', '')} {case}"
    return case + float(os.environ["SHIFT"]) * (os.environ.get("SHIFTED", str(case)) == str(case))


def opened(folder, shift, cases=range(20)):
    """Return whether the items are right, the warnings, and the cases that were computed."""
    with pytest.MonkeyPatch.context() as patch, caught_warnings() as caught:
        patch.setenv("SHIFT", str(shift))
        patch.setenv("CALLS", "")
        dataset = cached(cases, Apply(unseen), folder)
        computed = os.environ["CALLS"].split()
        return list(dataset) == pytest.approx(list(map(unseen, cases)), abs=1e-6), caught, computed


def contents(folder):
    return {each: each.read_bytes() for each in folder.glob("*/*")}


def test_an_unseen_change_starts_a_subfolder_and_changing_back_finds_the_first(tmp_path):
    assert opened(tmp_path, 0)[:2] == (True, [])
    before, (first,) = contents(tmp_path), tmp_path.iterdir()
    for shift, used in (1, f"{first}-2"), (0, first):
        is_right, (message,), computed = opened(tmp_path, shift)
        assert (is_right, len(computed) >= 20) == (True, bool(shift))
        assert re.search(rf"uses {used}, since item of case \d+ in \S+ is not what the transforms give now", message)
        assert opened(tmp_path, shift)[:2] == (True, [])
    assert before.items() <= contents(tmp_path).items()


def test_each_run_tries_other_cases_and_rounding_is_no_difference(tmp_path):
    opened(tmp_path, 0, range(1, 21))
    random.seed(0)
    tried = [opened(tmp_path, 1e-7, range(1, 21))[2] for _ in range(6)]
    assert ({len(each) for each in tried}, len(os.listdir(tmp_path))) == ({trial.FEW}, 1)
    assert len({case for each in tried for case in each}) > trial.FEW


def test_the_ranks_try_one_case_each_and_all_follow_a_difference(three_ranks, tmp_path):
    three_ranks(opened, tmp_path, 0)
    tried = [each[2] for each in three_ranks(opened, tmp_path, 0)]
    assert (list(map(len, tried)), len({each[0] for each in tried})) == ([1, 1, 1], 3)
    is_right, caught, _ = zip(*three_ranks(opened, tmp_path, 1), strict=True)
    assert (is_right, list(map(len, caught)), len(os.listdir(tmp_path))) == ((True,) * 3, [1, 0, 0], 2)


def test_a_case_that_has_differed_once_is_always_tried(tmp_path, monkeypatch):
    monkeypatch.setenv("SHIFTED", "2")
    opened(tmp_path, 0)
    assert opened(tmp_path, 1, [1, 2, 3])[0]
    assert [opened(tmp_path, shift)[0] for shift in (1, 0, 1, 0)] == [True] * 4


def test_jobs_with_no_case_in_common_do_not_mix_and_a_fold_reads_from_both(tmp_path):
    for shift, cases in (0, range(10)), (1, range(10, 20)), (0, range(20, 30)):
        opened(tmp_path, shift, cases)
    is_right, _, computed = opened(tmp_path, 0, [*range(10), *range(20, 30)])
    assert (is_right, len(computed)) == (True, 2 * trial.FEW)
    assert [opened(tmp_path, shift, range(30))[0] for shift in (0, 1)] == [True] * 2


def test_a_job_that_loses_the_race_for_a_name_tries_the_winners_entries(tmp_path, monkeypatch):
    def after_another_job(*paths):
        monkeypatch.undo()
        assert opened(tmp_path, 1)[0]
        os.rename(*paths)

    monkeypatch.setattr(os, "rename", after_another_job)
    assert opened(tmp_path, 0)[0]
    assert (len(os.listdir(tmp_path)), opened(tmp_path, 1)[0]) == (2, True)


def test_a_difference_in_a_read_only_folder_is_an_error(tmp_path, monkeypatch):
    opened(tmp_path, 0)
    with read_only(tmp_path, monkeypatch):
        assert opened(tmp_path, 0)[0]
        assert re.search("is not what the transforms give now.* cannot be written", failure(opened, tmp_path, 1))


def test_transforms_that_differ_in_every_run_are_not_rebuilt_for_ever(tmp_path):
    for shift in range(trial.MOST_VARIANTS):
        assert opened(tmp_path, shift, range(3))[0]
    assert "pass it as cache_version" in failure(opened, tmp_path, 99, range(3))


def test_a_transform_that_does_not_repeat_is_named_and_the_rest_is_still_checked(tmp_path, monkeypatch):
    step = Apply(lambda case: {"image": unseen(case), "noise": torch.rand(1) + random.random() + np.random.rand()})
    monkeypatch.setenv("CALLS", "")
    for shift in 0, 1:
        monkeypatch.setenv("SHIFT", str(shift))
        with caught_warnings():
            cached(range(5), step, tmp_path)
        before, draws = contents(tmp_path), (torch.get_rng_state(), random.getstate(), np.random.get_state()[2])
        with caught_warnings() as caught:
            assert [each["image"] for each in cached(range(5), step, tmp_path)] == list(range(shift, 5 + shift))
        assert ["item['noise'] of case" in each and "changes each time" in each for each in caught] == [True]
        assert (contents(tmp_path), len(os.listdir(tmp_path))) == (before, 1 + shift)
        assert torch.equal(torch.get_rng_state(), draws[0])
        assert (random.getstate(), np.random.get_state()[2]) == draws[1:]


def image(voxel=1.0, spacing=1.0, record=1):
    made = MetaTensor(torch.tensor([[voxel, 1000, np.nan]]), affine=torch.eye(2) * spacing)
    made.applied_operations = [{"class": "Pad", "id": record}]
    return {"image": made}


@pytest.mark.parametrize(
    ("other", "place"),
    [
        (image(voxel=1.0001, record=2), None),
        (image(voxel=1.1), "item['image']"),
        (image(spacing=1.01), "affine"),
        ({**image(), "label": 1}, "the keys of item"),
        ({"image": image()["image"].double()}, "item['image']"),
    ],
)
def test_what_counts_as_a_difference(other, place):
    assert [place in each for each in differences(image(), other)][:1] == [True] * bool(place)


def test_a_library_is_known_by_what_it_is(tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    for name, notes in {"own_bare": None, "own_wheel": {}, "own_local": {"direct_url.json": "{}"}}.items():
        (site / name).mkdir(parents=True)
        (site / name / "__init__.py").touch()
        if notes is not None:
            (info := site / f"{name}-1.2.dist-info").mkdir()
            for file, text in {
                "METADATA": f"Name: {name}\nVersion: 1.2",
                "RECORD": f"{name}/__init__.py,,",
                **notes,
            }.items():
                (info / file).write_text(text)
    monkeypatch.syspath_prepend(site)
    modules = "own_bare", "own_wheel.part", "own_local", "monai.transforms", "json", "math", "os", "__main__"
    assert list(map(project.library_version, modules)) == [None, "1.2", None, "", "", "", "", None]


@pytest.mark.preloaded
def test_monai_in_a_source_tree_finds_the_same_cache(tmp_path):
    source = """
    import sys, torch, monai, safeddp
    from monai import transforms as T
    steps = [T.CropForegroundd("image", "image"), T.Spacingd("image", 1), T.Lambdad("image", lambda x: T.Flip()(x))]
    safeddp.SharedCacheDataset([{"image": torch.ones(1, 4, 4)}], steps, cache_dir=sys.argv[1], progress=False)
    print(monai.__file__)
    """
    (tree := tmp_path / "tree").mkdir()
    (tree / "monai").symlink_to(Path(monai.__file__).parent)
    for first in "", f"import sys; sys.path.insert(0, '{tree}')":
        status, output = run_python(write_script(tmp_path, f"\n    {first}{source}"), tmp_path / "cache")
        assert (status, str(tree) in output) == (0, bool(first)), output
    assert len(os.listdir(tmp_path / "cache")) == 1
