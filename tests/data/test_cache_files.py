"""The disk cache with a table's cases, with folders in cases, and on file systems that are not a local disk."""

import datetime
import decimal
import errno
import os
import shutil
import tempfile
import zoneinfo
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai import transforms as T
from monai.data import CacheDataset, MetaTensor

from safeddp.data.cache.digests import digest
from safeddp.data.cache.disk import case_names, entries
from safeddp.data.cache.disk.case_names import CaseNames
from safeddp.system import limits, mounts
from tests.data.test_cache import KEYS, Apply, assert_same
from tests.data.test_disk_cache import cached
from tests.helpers import caught_warnings, failure

pytestmark = pytest.mark.internals


def in_place(case):
    case["image"] *= 2
    case["path"] = Path(case["path"]).read_text()
    return case


def test_a_first_transform_may_write_into_its_case(tmp_path):
    (tmp_path / "a.txt").write_text("text")
    cases = [{"image": np.ones(1), "path": str(tmp_path / "a.txt")}]
    for _ in range(2):
        assert cached(cases, Apply(in_place), tmp_path / "cache")[0] == {"image": 2, "path": "text"}
    assert len(list(tmp_path.glob("cache/*/*.case"))) == 1


def test_a_tables_values_come_back_as_they_were(tmp_path):
    moment, berlin = datetime.datetime(2020, 10, 25, 2, 30, fold=1), zoneinfo.ZoneInfo("Europe/Berlin")
    values = [moment.date(), moment.time().replace(fold=0), moment.replace(fold=0), moment.replace(tzinfo=berlin)]
    values += [datetime.timedelta(-3, 5), decimal.Decimal("1.10"), pd.NA, pd.NaT, float("nan"), pd.Period("2020-03")]
    values += [
        pd.Timestamp("2020-01-01"),
        pd.Timestamp(1, tz=berlin),
        pd.Timedelta(5),
        pd.Timedelta(days=2),
        pd.Interval(1, 5),
    ]
    values += [np.str_("a"), np.str_(""), np.True_, np.float64("nan"), np.datetime64("NaT", "s"), np.uint8(3)]
    for _ in range(2):
        with caught_warnings() as caught:
            found = cached([dict(enumerate(values))], Apply(dict), tmp_path, as_contiguous=False)
        assert (list(map(repr, found[0].values())), caught) == (list(map(repr, values)), [])
    assert len(list(tmp_path.glob("*/*.case"))) == 1


SPELLINGS = {
    "relative": lambda root, name: {"root": root, "image": f"p/{name}"},
    "absolute": lambda root, name: {"root": root, "image": f"{root}/p/{name}"},
    "in steps": lambda root, name: {"root": Path(root), "patient": "p", "image": name},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_of_a_folder_only_the_files_that_a_case_names_are_watched(tmp_path, spelling):
    def names():
        return [CaseNames(["image"], False).name_of(SPELLINGS[spelling](str(tmp_path), each)) for each in "ab"]

    (tmp_path / "p").mkdir()
    (tmp_path / "p/a").touch(), (tmp_path / "p/b").touch()
    before = names()
    for name in "notes", "p/c", "p/b":
        (tmp_path / name).write_text("new")
    assert [old == new for old, new in zip(before, names(), strict=True)] == [True, False]


def test_a_series_that_is_loaded_is_listed_even_with_its_label_inside(tmp_path):
    case, names = {"image": str(tmp_path), "label": str(tmp_path / "label")}, set()
    for name in "label", "1.dcm":
        (tmp_path / name).touch()
        names.add(CaseNames(KEYS, False).name_of(case))
    assert len(names) == 2


def test_a_folder_that_all_cases_name_alone_is_listed_a_few_times_only(tmp_path, monkeypatch):
    (root := tmp_path / "data").mkdir()
    listed, real = [], case_names._listing
    monkeypatch.setattr(case_names, "_listing", lambda folder, *more: listed.append(folder) or real(folder, *more))
    for name in "ab":
        (root / name).touch()
        cached([{"root": str(root), "id": each} for each in range(30)], T.Identityd("id"), tmp_path / "cache")
    assert (len(listed), len(list(tmp_path.glob("cache/*/*.case")))) == (3, 60)


def test_an_entry_under_the_name_that_0_2_gave_to_a_series_is_used(tmp_path):
    (series := tmp_path / "series").mkdir()
    (file := series / "1.dcm").touch()
    case = {"image": str(series), "id": 1}
    cached([case], T.Identityd("id"), tmp_path / "cache")
    state = repr([repr((str(series), [("1.dcm", (0, file.stat().st_mtime_ns))], []))])
    (entry,) = tmp_path.glob("cache/*/*.case")
    old = entry.rename(entry.with_name(f"{digest(case)[:20]}-{digest(state)[:20]}.case"))
    assert cached([case], T.Identityd("id"), tmp_path / "cache")[0]["id"] == 1
    assert list(tmp_path.glob("cache/*/*.case")) == [old]


def volumes(form):
    generator = torch.Generator().manual_seed(0)
    image = 1 + torch.rand(2, 60, 70, 80, generator=generator)
    label = (torch.rand(1, 60, 70, 80, generator=generator) > 0.99).float()
    item = {"image": MetaTensor(image), "label": MetaTensor(label)}
    return {
        "usual": item,
        "plain": {"image": image, "label": label},
        "numpy": {"image": image.numpy(), "label": label.numpy()},
        "held twice": {**item, "more": [item["image"]], "view": item["label"][:, 1:]},
        "channels last": {**item, "image": MetaTensor(image.movedim(0, -1).contiguous().movedim(-1, 0))},
    }[form]


CROPS = {
    "by label": lambda: T.RandCropByPosNegLabeld(
        KEYS, "label", 20, num_samples=3, image_key="image", image_threshold=1.5
    ),
    "a guide outside keys": lambda: T.RandCropByPosNegLabeld("image", "label", 20),
    "by class": lambda: T.RandCropByLabelClassesd(KEYS, "label", 20, num_classes=2),
    "indices of its own": lambda: T.RandCropByPosNegLabeld(KEYS, "label", 20, fg_indices_key="absent"),
    "anywhere": lambda: T.RandSpatialCropd(KEYS, 20, random_size=True),
    "central": lambda: T.RandSpatialCropd(KEYS, 20, random_center=False),
    "several": lambda: T.Compose([T.RandSpatialCropSamplesd(KEYS, 20, 3)]),
    "lazy": lambda: T.Compose([T.RandSpatialCropd(KEYS, 20), T.RandRotated(KEYS, 1, prob=1)], lazy=True),
    "none": lambda: T.RandFlipd(KEYS, 1),
}


def on_nfs(folder, form="usual", crop="by label"):
    """Return our dataset and stock's. No NFS is mounted here, so a local folder is taken for one."""
    steps, options = [Apply(volumes), CROPS[crop]()], {"as_contiguous": False, "progress": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mounts, "file_system_of", lambda path: "nfs4")
        return cached([form], steps, folder, **options), CacheDataset([form], steps, **options)


def sample(dataset, seed=0):
    dataset.transform.set_random_state(seed)
    found = dataset[0]
    return [
        [np.asarray(each[key]).tobytes() for key in KEYS]
        + [np.sum(each.get("more", 0)), each.get("view", torch.ones(1)).sum()]
        for each in (found if isinstance(found, list) else [found])
    ]


@settings(max_examples=60)
@given(
    st.sampled_from(["usual", "plain", "numpy", "held twice", "channels last"]),
    st.sampled_from(list(CROPS)),
    st.integers(0, 99),
)
def test_plain_reads_give_stocks_samples_and_map_nothing(tmp_path_factory, form, crop, seed):
    ours, stock = on_nfs(folder := tmp_path_factory.getbasetemp() / "nfs", form, crop)
    assert sample(ours, seed) == sample(stock, seed)
    descriptors, kept = psutil.Process().num_fds(), ours[0]
    assert (str(folder) in Path("/proc/self/maps").read_text(), psutil.Process().num_fds()) == (False, descriptors), (
        kept
    )


def test_a_patch_is_read_in_one_piece_for_each_channel(tmp_path, monkeypatch):
    ours, _ = on_nfs(tmp_path, crop="central")
    sizes, real = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: sizes.append(real(*args)) or sizes[-1])
    ours[0]
    assert len([each for each in sizes if each > 10_000]) <= 3
    assert sum(sizes) < 0.7 * 3 * 60 * 70 * 80 * 4


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_stale_handle_at_any_read_changes_no_sample(tmp_path, monkeypatch, is_gone):
    (ours, stock), real, reads = on_nfs(tmp_path), os.preadv, []

    def preadv(*args):
        reads.append(args)
        if len(reads) == failing:
            for each in tmp_path.glob("*/*") if is_gone else ():
                each.unlink()
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return real(*args)

    monkeypatch.setattr(os, "preadv", preadv)
    failing, expected = 0, sample(stock)
    assert sample(ours) == expected
    for failing in range(1, len(reads) + 1):  # noqa: B007
        reads.clear()
        with caught_warnings():
            assert sample(ours) == expected


def test_a_local_entry_may_be_deleted_or_replaced_under_a_live_item(tmp_path):
    dataset = cached(["plain"], Apply(volumes), tmp_path)
    kept = dataset[0]
    shutil.rmtree(tmp_path)
    with caught_warnings():
        assert_same(dataset[0], kept)
    assert_same(kept, volumes("plain"))


@pytest.fixture
def tmpfs():
    if mounts.file_system_of(Path("/dev/shm")) != "tmpfs":
        pytest.skip("/dev/shm is no tmpfs")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def zeros(case):
    return torch.zeros(2**19)


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_cache_on_tmpfs_does_not_grow_as_it_is_read(tmpfs, is_copied):
    dataset = cached([0], Apply(zeros), tmpfs)
    (file,) = tmpfs.glob("*/*.case")
    if is_copied:  # with its holes, as by cp -a
        entries.write(file, entries.encode(zeros(0), {}), replaces=True)
    before = file.stat().st_blocks
    assert (dataset[0].sum(), file.stat().st_blocks, 512 * before > 2**21) == (0, before, not is_copied)


def test_a_cache_on_tmpfs_must_fit_into_the_jobs_memory_with_its_zeros(tmpfs, monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda: 2**23)
    assert "more cases needs about" in failure(cached, range(12), Apply(zeros), tmpfs)
