"""SharedCacheDataset(cache_dir=...), against MONAI's CacheDataset."""

import collections
import contextlib
import errno
import gc
import io
import json
import os
import pickle
import re
import resource
import shutil
import signal
import sys
import time
import types
import zlib
from pathlib import Path
from types import SimpleNamespace

import monai
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from monai import transforms as T
from monai.data import CacheDataset, MetaTensor, PersistentDataset
from monai.utils import MetaKeys

import safeddp
from safeddp.data.cache.disk import entries, filling
from safeddp.data.cache.disk.trial import FEW
from tests.data.test_cache import KEYS, Apply, assert_same, cases, pipeline  # noqa: F401
from tests.helpers import caught_warnings, failure, python, wait_until, write_script

pytestmark = pytest.mark.internals
FILES = Path(__file__).with_name("files")


class Noted(T.Transform):
    """It notes each case that it computes in a file."""

    def __init__(self, log, offset=0):
        self.log, self.offset = log, offset

    def __call__(self, case):
        with open(self.log, "a") as log:
            print(safeddp.context().rank, file=log)
        number = int(case.read_text()) if isinstance(case, Path) else case
        image = torch.arange(300_000.0).view(1, 600, 500) + number + self.offset
        return {"image": image, "label": image % 7 == 0}


def computed(log):
    """Return, and forget, how many cases each rank has computed."""
    counts = collections.Counter(log.read_text().split() if log.exists() else ())
    log.unlink(missing_ok=True)
    return [counts[rank] for rank in sorted(counts)]


def cached(data, transform, folder, **options):
    return safeddp.SharedCacheDataset(data, transform, cache_dir=folder, **{"progress": False, **options})


def numbers(dataset):
    return [int(item["image"][0, 0, 0]) for item in dataset]


def compare_with_stock(scans, folder):
    transform = pipeline()
    items = []
    for dataset in cached(scans, transform, folder), CacheDataset(scans, transform, progress=False):
        transform.set_random_state(0)
        items.append(list(dataset))
    assert_same(*items)
    return [list(transform.inverse(item)["image"].shape) for item in items[0]]


def test_items_equal_stocks_and_can_be_inverted_also_in_another_process(three_ranks, cases, tmp_path):  # noqa: F811
    shapes = [[1, side, side, side] for side in (9, 10, 80, 11, 12)]
    assert three_ranks(compare_with_stock, cases, tmp_path) == [shapes] * 3
    before = {each: each.stat().st_mtime_ns for each in tmp_path.glob("*/*")}
    assert compare_with_stock(cases, tmp_path) == shapes
    assert {each: each.stat().st_mtime_ns for each in tmp_path.glob("*/*")} == before


def fill(data, log, folder):
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        dataset = cached(data, Noted(log), folder, progress=True)
    return numbers(dataset), re.findall(r"(\d+/\d+)", shown.getvalue())[-1:]


def test_the_ranks_share_the_filling_with_one_bar_and_another_fold_reuses_it(three_ranks, tmp_path):
    log, folder = tmp_path / "log", tmp_path / "cache"
    assert three_ranks(fill, range(7), log, folder) == [(list(range(7)), bar) for bar in (["7/7"], [], [])]
    assert sum(computed(log)) == 7 + 2  # two ranks try what the first has written
    assert three_ranks(fill, [8, 5, 3, 8], log, folder)[0] == ([8, 5, 3, 8], ["1/1"])
    assert sum(computed(log)) == 3 + 1


def test_a_folder_that_is_local_to_each_rank_is_filled_whole(two_ranks, tmp_path):
    def apart():
        (own := tmp_path / str(safeddp.context().rank)).mkdir()
        before = os.getcwd()
        os.chdir(own)
        with caught_warnings() as caught:
            found = numbers(cached(range(6), Noted(tmp_path / "log"), "/proc/self/cwd/cache"))
        os.chdir(before)
        return found, caught

    assert two_ranks(apart) == [(list(range(6)), [])] * 2
    assert computed(tmp_path / "log") == [6, 6]


class Changed(Noted):
    def __call__(self, case):
        return super().__call__(case)


def test_what_rebuilds_an_entry_and_what_does_not(tmp_path, monkeypatch):
    log, files = tmp_path / "log", [tmp_path / f"{index}.txt" for index in range(3)]
    for index, file in enumerate(files):
        file.write_text(str(index))

    def rebuilt(first=None, *augmentation, **options):
        before = set(tmp_path.glob("cache/*/*.case"))
        with caught_warnings():
            dataset = cached(files, [first or Noted(log), *augmentation], tmp_path / "cache", **options)
        return len(set(tmp_path.glob("cache/*/*.case")) - before), None if augmentation else numbers(dataset)

    assert [rebuilt(), rebuilt()] == [(3, [0, 1, 2]), (0, [0, 1, 2])]
    for crop in T.RandCropByPosNegLabeld(KEYS, "label", 8), T.RandCropByLabelClassesd(KEYS, "label", 8, num_classes=2):
        assert rebuilt(None, crop, T.RandFlipd(KEYS)) == (0, None)
    stamp = files[1].stat().st_mtime_ns
    for text, time_ns in ("7", stamp + 1000), ("77", stamp + 1000):  # another time, and then another size alone
        files[1].write_text(text)
        os.utime(files[1], ns=(time_ns, time_ns))
        assert rebuilt() == (1, [0, int(text), 2])
    assert rebuilt(Noted(log, offset=1)) == (3, [1, 78, 3])
    assert rebuilt(cache_version=2)[0] == rebuilt(Changed(log))[0] == 3
    monkeypatch.setattr(Changed, "__call__", lambda self, case: Noted.__call__(self, 5))
    assert rebuilt(Changed(log)) == (3, [5, 5, 5])
    monkeypatch.setattr(monai, "__version__", "9.9")
    assert rebuilt()[0] == 3


STEP = "class Step(T.Transform):\n def __call__(self, x): return x * self.factor(){}\nstep = Step()"
READER = "class Own(NumpyReader):\n{}\n def get_data(self, array): return array * {}, {{}}\nstep = T.LoadImage(Own({}))"
# Scripts whose cached transform multiplies by N, which is written in a different place in each.
EDITS = {
    "a static method": STEP.format("\n @staticmethod\n def factor(): return N"),
    "a class method": STEP.format("\n own = N\n @classmethod\n def factor(cls): return cls.own"),
    "a property": STEP.format("\n @property\n def factor(self): return lambda: N"),
    "a decorated method": STEP.format("\n @torch.no_grad()\n def factor(self): return N"),
    "a set": "KEPT = {N}\nstep = T.Lambda(lambda x: x * sum(KEPT))",
    "a global transform": "scale = T.ScaleIntensity(None, None, N - 1)\nstep = T.Lambda(lambda x: scale(x))",
    "a partial": "times = functools.partial(torch.mul, other=N)\nstep = T.Lambda(lambda x: times(x))",
    "a cached helper": "@functools.cache\ndef factor(): return N\nstep = T.Lambda(lambda x: x * factor())",
    "an object made in the call": "class A:\n def f(self): return N\n def __call__(self, x): return x * self.f()\n"
    "step = T.Lambda(lambda x: A()(x))",
    "a class's own method": "class A:\n @classmethod\n def f(cls, x): return x * N\nstep = T.Lambda(A.f)",
    "a setting behind a property": "class A:\n @property\n def f(self): return self.g\nown = A()\nown.g = N\n"
    "step = T.Lambda(lambda x: x * own.f)",
    "a bundle's parser": "own = ConfigParser({'f': N})\nstep = T.Lambda(lambda x: x * own['f'])",
    "a reader's code": READER.format("", "N", ""),
    "a reader's option": READER.format(" def __init__(self, f): super().__init__(); self._f = f", "self._f", "N"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_anywhere_in_the_scripts_code_rebuilds_and_no_edit_does_not(tmp_path, monkeypatch, edit):
    imports = "import functools, torch\nfrom monai import transforms as T\nfrom monai.data import NumpyReader\n"
    np.save(tmp_path / "case.npy", np.ones((1, 2)))
    case = tmp_path / "case.npy" if "reader" in edit else torch.ones(1, 2)
    for factor in 2, 3, 2:
        script = types.ModuleType("script")
        script.__file__ = str(tmp_path / "script.py")
        monkeypatch.setitem(sys.modules, "script", script)
        source = f"{imports}from monai.bundle import ConfigParser\n{EDITS[edit]}"
        exec(compile(re.sub(r"\bN\b", str(factor), source), script.__file__, "exec"), vars(script))
        assert cached([case], [script.step], tmp_path / "cache")[0].max() == factor
    assert len(list((tmp_path / "cache").iterdir())) == 2


@pytest.mark.parametrize(("named", "changed"), [("series", "series/2.dcm"), ("scan.mhd", "scan.raw")])
def test_a_folders_files_and_a_headers_data_count_as_sources(tmp_path, named, changed):
    (tmp_path / "series").mkdir(), (tmp_path / "scan.mhd").touch()
    for content in "1", "22":
        (tmp_path / changed).write_text(content)
        read = Apply(lambda case: (tmp_path / changed).read_text())
        assert cached([{"image": [str(tmp_path / named)]}], read, tmp_path / "cache")[0] == content


DAMAGE = {
    "truncated": lambda file: os.truncate(file, file.stat().st_size // 2),
    "emptied": lambda file: file.write_bytes(b""),
    "deleted": Path.unlink,
    "zeros at the end": lambda file: file.write_bytes(file.read_bytes()[:-20] + bytes(20)),
    "garbled": lambda file: file.write_bytes(file.read_bytes()[:40] + b"garbage" + file.read_bytes()[47:]),
    "a pickle": lambda file: file.write_bytes(pickle.dumps(np.zeros(100))),
}


@pytest.mark.parametrize("suffix", ["case", "counts"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_gives_the_right_item_and_is_mended(tmp_path, damage, suffix):
    transform = T.Compose([Noted(tmp_path / "log"), T.RandCropByPosNegLabeld(KEYS, "label", 8)])
    dataset, items = cached([4], transform, tmp_path / "cache"), []
    for is_damaged in False, True, False:
        if is_damaged:
            DAMAGE[damage](file := next(tmp_path.glob(f"cache/*/*.{suffix}")))
        transform.set_random_state(0)
        with caught_warnings() as caught:
            items.append(dataset[0][0]["image"].tolist())
        assert [str(file) in each and "written again" in each for each in caught] == [True] * is_damaged
    assert items[0] == items[1] == items[2]


def test_the_folder_may_be_deleted_during_a_run(tmp_path):
    dataset = cached(range(3), Noted(tmp_path / "log"), tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    with caught_warnings() as caught:
        assert numbers(dataset) == numbers(dataset) == [0, 1, 2]
    assert (len(caught), computed(tmp_path / "log")) == (1, [6])


JOB = """
import sys, time, pathlib, safeddp
from tests.data.test_disk_cache import Noted, cached, numbers

folder = pathlib.Path(sys.argv[1])
(folder / f"ready{sys.argv[2]}").touch()
while not (folder / "go").exists():
    time.sleep(0.01)
print(numbers(cached(range(150), Noted(folder / "log"), folder / "cache")) == list(range(150)))
"""


@pytest.mark.preloaded("monai")
def test_jobs_may_fill_one_folder_and_be_killed_at_any_moment(tmp_path):
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(python(write_script(tmp_path, JOB, f"{n}.py"), tmp_path, n)) for n in range(4)]
        wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 4, limit=120)
        (tmp_path / "go").touch()
        for job, count in zip(jobs, (10, 40), strict=False):
            wait_until(lambda count=count: len(list(tmp_path.glob("cache/*/*.case"))) >= count)
            job.kill()
        assert [job.communicate(timeout=100)[0] for job in jobs[2:]] == ["True\n"] * 2
        assert [job.wait() for job in jobs[:1]] == [-signal.SIGKILL]
    assert sum(computed(tmp_path / "log")) < 200
    assert numbers(cached(range(151), Noted(tmp_path / "log"), tmp_path / "cache")) == list(range(151))
    assert computed(tmp_path / "log") == [FEW + 1]
    (folder,) = (tmp_path / "cache").iterdir()
    assert len(list(folder.iterdir())) == 151 + 1  # with the recipe, and no leftover


@contextlib.contextmanager
def read_only(folder, monkeypatch):
    """Root may write anywhere, so for it the refusal is a stand-in."""

    def refusing(real):
        def call(path, *args, **kwargs):
            if Path(path).is_relative_to(folder):
                raise PermissionError(errno.EROFS, os.strerror(errno.EROFS))
            return real(path, *args, **kwargs)

        return call

    folders = [folder, *folder.iterdir()]
    with monkeypatch.context() as patch:
        if os.geteuid() == 0:
            patch.setattr(Path, "touch", refusing(Path.touch))
            patch.setattr(entries, "write", refusing(entries.write))
        for each in folders:
            each.chmod(0o555)
        yield
        for each in folders:
            each.chmod(0o755)


def test_a_read_only_folder_serves_what_it_has_and_names_what_it_lacks(tmp_path, monkeypatch):
    noted, folder = Noted(tmp_path / "log"), tmp_path / "cache"
    cached(range(3), noted, folder)
    with read_only(folder, monkeypatch), caught_warnings() as caught:
        assert numbers(cached(range(3), noted, folder)) == [0, 1, 2]
        assert "lacks 1 of 4 cases, and cannot be written" in failure(cached, range(4), noted, folder)
        assert (
            cached(range(3), [noted, T.RandCropByPosNegLabeld(KEYS, "label", 8)], folder)[0][0]["image"].numel() == 64
        )
    assert ["each sample scans its volume" in each for each in caught] == [True]
    assert len(list(folder.glob("*/*"))) == 3 + 1  # with the recipe


def test_a_write_that_fails_is_named_on_all_ranks_and_loses_nothing(two_ranks, tmp_path):
    def with_small_files():
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limit[1]))  # a write then fails half way, as on a full disk
        message = failure(cached, range(6), Noted(tmp_path / "log"), tmp_path / "cache")
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        return message

    cached(range(2), Noted(tmp_path / "log"), tmp_path / "cache")
    before = set(tmp_path.glob("cache/*/*"))
    for message in two_ranks(with_small_files):
        assert re.search(rf"Case \d cannot be cached in {tmp_path}.*File too large", message), message
    assert set(tmp_path.glob("cache/*/*")) == before
    assert numbers(cached(range(6), Noted(tmp_path / "log"), tmp_path / "cache")) == list(range(6))


def test_a_cache_that_will_not_fit_is_refused_early_with_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**29))
    message = failure(cached, range(1000), Noted(tmp_path / "log"), tmp_path / "cache")
    assert re.search(r"997 more cases needs about 1\.[45]\d? GiB, but .* had 0.5 GiB free", message), message
    assert computed(tmp_path / "log") == [FEW + filling.SAMPLE]


def slow_fill(rank, folder):
    slow = Apply(lambda case: time.sleep(5 * case) or case)
    return [list(safeddp.SharedCacheDataset([0, 1], slow, progress=False, cache_dir=each)) for each in (folder, None)]


@pytest.mark.preloaded("monai")
@pytest.mark.slow
def test_a_long_fill_does_not_trip_the_timeout(tmp_path, capfd):
    assert safeddp.launch(slow_fill, (tmp_path,), 2, timeout=4, warn_after=3, join_timeout=60) == [[[0, 1]] * 2] * 2
    assert "waited" not in capfd.readouterr().err


def test_reading_holds_no_descriptor_and_no_mapping_and_changes_nothing(tmp_path):
    dataset, process = cached(range(3), Noted(tmp_path / "log"), tmp_path / "cache"), psutil.Process()
    gc.collect()
    before = process.num_fds()
    kept = [dataset[index % 3]["image"].add_(1) for index in range(30)]
    assert (process.num_fds(), Path("/proc/self/maps").read_text().count(str(tmp_path))) == (before, 30)
    del kept
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert numbers(pickle.loads(pickle.dumps(dataset))) == [0, 1, 2]


def test_it_takes_less_disk_than_persistent_dataset(tmp_path):
    label = torch.zeros(1, 80, 80, 80)
    label[:, 30:50, 30:50, 30:50] = 1
    steps = [Apply(lambda _: {"image": torch.rand(1, 80, 80, 80), "label": label})]
    steps.append(T.RandCropByPosNegLabeld(KEYS, "label", 8))
    cached([0], steps, tmp_path / "ours"), PersistentDataset([0], steps, tmp_path / "stock")[0]
    ours, stock = (sum(each.stat().st_blocks for each in (tmp_path / name).rglob("*.*")) for name in ("ours", "stock"))
    assert ours < stock


ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.complex_numbers()
ARRAYS = arrays.arrays(
    arrays.scalar_dtypes() | arrays.unicode_string_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)
)
TENSORS = arrays.arrays(st.sampled_from(["f4", "i2", "?"]), arrays.array_shapes(min_dims=2)).map(torch.from_numpy)
OTHERS = [
    Path("a b"),
    MetaKeys.AFFINE,
    np.float32,
    np.int16(3),
    np.dtype("f2"),
    torch.bfloat16,
    slice(1, None),
    range(3),
]
OTHERS += [torch.Size([1, 2]), torch.device("cpu"), np.array([None, [1]], object), np.zeros(2**18 + 1, "f4"), {1}]
ITEMS = st.recursive(
    ATOMS
    | ARRAYS
    | ARRAYS.map(np.transpose)
    | TENSORS
    | TENSORS.map(lambda each: MetaTensor(each.mT))
    | st.sampled_from(OTHERS),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=6,
)


@given(ITEMS)
def test_any_plain_item_comes_back_as_it_was(tmp_path_factory, item):
    entries.write(file := tmp_path_factory.mktemp("entry") / "case", entries.encode(item, {}))
    found = entries.read(file)
    assert repr(found) == repr(item)
    assert type(found) is type(item)
    if isinstance(item, (np.ndarray, torch.Tensor)) and item.dtype != object:
        assert (found.dtype, found.shape, np.asarray(found).tobytes()) == (
            item.dtype,
            item.shape,
            np.asarray(item).tobytes(),
        )


def test_what_is_shared_within_an_item_stays_so(tmp_path):
    image = MetaTensor(torch.zeros(2, 3))
    item = cached(
        [0], Apply(lambda _: {"image": image, "meta": image.meta, "row": image[1]}), tmp_path, as_contiguous=False
    )[0]
    item["row"] += 1
    assert (item["meta"] is item["image"].meta, item["image"].sum()) == (True, 3)


def test_other_objects_are_refused_by_place_and_no_file_can_name_one(tmp_path):
    message = failure(cached, [0], Apply(lambda _: {"extra": [1, SimpleNamespace()]}), tmp_path)
    assert "item['extra'][1] is a types.SimpleNamespace" in message
    for node in ["enum", "os", "system", "x"], ["array", "O", [1], "00" * 8], ["dtype", "torch.load"], ["eval", 0]:
        header = zlib.compress(json.dumps([[node], [], []]).encode())
        entries.write(tmp_path / "made", entries.Encoded(header, [], *entries._places(len(header), [])), replaces=True)
        assert failure(entries.read, tmp_path / "made").startswith("Damaged")


def stored_item():
    image = MetaTensor(torch.arange(6.0).view(1, 2, 3), meta={"dim": np.arange(3, dtype="i2"), "file": Path("a.nii")})
    image.applied_operations = [{"class": "Flip", "id": 77}]
    return {"image": image, "table": np.eye(9), "name": ("case", 1.5, None)}


@pytest.mark.parametrize("number", [1, 2])
def test_an_entry_of_each_format_opens(number):
    item, expected = entries.read(FILES / f"format_{number}.case", aliases=[77]), stored_item()
    for name in vars(item["image"]).keys() - vars(expected["image"]).keys():
        delattr(item["image"], name)  # the file is from MONAI 1.6, whose MetaTensor has more than 1.5's
    assert_same(item, expected)


def test_bad_folders_are_named(two_ranks, tmp_path):
    (tmp_path / "file").touch()
    assert "cannot be written: Not a directory" in failure(cached, [0], None, tmp_path / "file")
    assert "needs a folder's path" in failure(cached, [0], None, True)
    for message in two_ranks(lambda: failure(cached, [0], None, tmp_path if safeddp.context().rank else None)):
        assert "a cache_dir on every rank, or on none" in message
