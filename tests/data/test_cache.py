"""SharedCacheDataset, against MONAI's CacheDataset."""

import argparse
import contextlib
import copy
import functools
import io
import os
import pickle
import re
from pathlib import Path

import nibabel as nib
import numpy as np
import psutil
import pytest
import torch
from monai import transforms as T
from monai.data import CacheDataset, DataLoader, MetaTensor

import safeddp
from safeddp.data.cache.memory import SAMPLE
from safeddp.system import descriptors, limits
from tests.helpers import caught_warnings, failure

pytestmark = pytest.mark.internals
KEYS = ["image", "label"]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder, result = tmp_path_factory.mktemp("scans"), []
    for index, side in enumerate([9, 10, 80, 11, 12]):  # one is large enough to be mapped
        image = np.random.default_rng(index).random((side, side, side), "float32")
        result.append({"name": f"case {index}", **{key: folder / f"{key}{index}.nii" for key in KEYS}})
        for key, volume in zip(KEYS, (image, np.uint8(image > 0.5)), strict=True):
            nib.save(nib.Nifti1Image(volume, np.diag([-1.2, 1.2, 2, 1])), result[-1][key])
    return result


def pipeline():
    steps = [
        T.LoadImaged(KEYS, ensure_channel_first=True),
        T.Orientationd(KEYS, "RAS", labels=None),
        T.Spacingd(KEYS, 1.3),
    ]
    return T.Compose([*steps, T.CropForegroundd(KEYS, "label"), T.RandFlipd(KEYS, 0.5)]).set_random_state(0)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, MetaTensor):
        assert_same(vars(ours), vars(theirs))
    if isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, (list, tuple)):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None)
        np.testing.assert_equal(np.asarray(ours), np.asarray(theirs))


def compare_with_stock(cases, options):
    transform = pipeline()
    ours, stock = (
        kind(cases, transform, progress=False, **options) for kind in (safeddp.SharedCacheDataset, CacheDataset)
    )
    items = []
    for dataset in (ours, stock):
        transform.set_random_state(0)
        items.append([*dataset, dataset[-1]] if ours.cache_num else list(dataset))
    assert_same(*items)  # the ids in applied_operations too, whichever rank made the item
    return [list(transform.inverse(item)["image"].shape) for item in items[0][:5]]


@pytest.mark.parametrize(
    "options",
    [{}, {"cache_rate": 0.5, "num_workers": 2}, {"cache_num": 0}, {"hash_as_key": True, "as_contiguous": False}],
    ids=str,
)
def test_items_equal_stocks_and_can_be_inverted(three_ranks, cases, options):
    shapes = [[1, side, side, side] for side in (9, 10, 80, 11, 12)]
    assert compare_with_stock(cases + cases[:1], options) == shapes
    assert three_ranks(compare_with_stock, cases + cases[:1], options) == [shapes] * 3


class Counted(T.Transform):
    calls = 0

    def __call__(self, index):
        self.calls += 1
        return {"small": np.full(3, index), "large": torch.full([300_000], float(index)), "empty": torch.ones(0)}


def spoil(item):
    item["small"] += 1
    return item["large"].add_(1).sum().item() + item["small"].sum()


def cached_bytes():
    """Return the sizes of the caches' files that this process has open, by inode."""
    paths = [path for path in Path("/proc/self/fd").iterdir() if path.exists() and "safeddp-cache" in os.readlink(path)]
    return {path.stat().st_ino: path.stat().st_size for path in paths}


def fill_and_spoil(apart):
    counted, before = Counted(), cached_bytes()
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()) as shown:
        if apart and safeddp.context().rank == 2:
            patch.setattr(descriptors, "_receive", lambda *args: {})  # as where a sandbox forbids Unix sockets
        dataset = safeddp.SharedCacheDataset(list(range(7)), [counted, spoil], copy_cache=False)
    files = {inode: size for inode, size in cached_bytes().items() if inode not in before}
    return counted.calls, files, ("14/14" if apart else "7/7") in shown.getvalue(), [list(dataset), list(dataset)]


@pytest.mark.parametrize(
    ("apart", "calls", "bars"), [(False, [3, 2, 2], [True, False, False]), (True, [4, 3, 7], [True, False, False])]
)
def test_a_nodes_ranks_share_the_work_and_one_copy_that_nothing_changes(three_ranks, apart, calls, bars):
    found = list(zip(*three_ranks(fill_and_spoil, apart), strict=True))
    assert (list(found[0]), list(found[2])) == (calls, bars)
    assert found[1][0] == found[1][1]
    assert 1 < sum(found[1][0].values()) / (7 * 1_200_000) < 1.01
    assert found[3] == ([[300_003 * (index + 1) for index in range(7)]] * 2,) * 3
    stock = CacheDataset([0], [Counted(), spoil], copy_cache=False, progress=False)
    assert stock[0] != stock[0]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_of_any_start_method_read_it(method):
    cases = [torch.full([300_000], 1.0).share_memory_(), torch.zeros(300_000)]
    dataset = safeddp.SharedCacheDataset([0, 1], T.Lambda(cases.__getitem__, track_meta=False), progress=False)
    items = dataset._cache  # the part that is ours; it spares the worker the import of MONAI
    loader = torch.utils.data.DataLoader(items, num_workers=1, multiprocessing_context=method)
    assert [batch.sum().item() for batch in loader] == [300_000, 0]


def test_it_can_be_copied_loaded_from_and_refilled_but_not_outlive_its_memory(cases):
    dataset = safeddp.SharedCacheDataset(cases[:2], pipeline(), progress=False)
    stored = pickle.dumps(dataset)
    for each in (copy.deepcopy(dataset), pickle.loads(stored)):
        assert [batch["name"] for batch in DataLoader(each)] == [["case 0"], ["case 1"]]
    del each
    dataset.set_data(cases[3:])
    assert dataset[0]["name"] == "case 3"
    assert "build the dataset again" in failure(pickle.loads, stored)


def test_descriptors_and_mappings_grow_neither_with_the_items_nor_without_bound_with_those_kept():
    def cost(count, size, reads):
        process = psutil.Process()
        before = process.num_fds(), Path("/proc/self/maps").read_text().count("safeddp-cache")
        dataset = safeddp.SharedCacheDataset([np.ones(size, np.uint8)] * count, progress=False)
        kept = [dataset[index % count] for index in range(reads)]
        assert kept[-1].sum() == size
        return process.num_fds() - before[0], Path("/proc/self/maps").read_text().count("safeddp-cache") - before[1]

    assert cost(70, 20_000, 70)[1] == cost(7000, 20_000, 7000)[1] == 0
    assert cost(7000, 20_000, 1)[0] <= 1
    assert cost(1, 2**20, 1100)[1] <= 1024


def build(cases, per_rank=lambda cases, rank: cases):
    return failure(safeddp.SharedCacheDataset, per_rank(cases, safeddp.context().rank), pipeline(), progress=False)


def test_a_file_that_cannot_be_read_is_named_on_all_ranks(three_ranks, cases, tmp_path):
    (tmp_path / "cut.nii").write_bytes(cases[2]["image"].read_bytes()[:500])
    for path in (tmp_path / "cut.nii", tmp_path / "absent.nii"):
        for message in three_ranks(build, [*cases, {**cases[0], "label": path}]):
            assert re.search(rf"SafeDDPError: .*\n +rank \d +Case 5 .*{path.name}.* cannot be loaded", message), message


@pytest.mark.parametrize(
    "per_rank",
    [
        lambda cases, rank: cases[rank::2],
        lambda cases, rank: cases[:: 1 - 2 * rank],
        lambda cases, rank: np.array(cases)[[rank, 4]],
        lambda cases, rank: torch.utils.data.Subset(cases, [rank, 4]),
        lambda cases, rank: range(rank, rank + 2),
    ],
)
def test_lists_that_differ_between_ranks_are_refused(two_ranks, cases, per_rank):
    assert all("needs the same list" in message for message in two_ranks(build, cases, per_rank))


def test_a_cache_that_will_not_fit_is_refused_early_with_a_rate_that_does(tmp_path, monkeypatch):
    files = {"memory.max": 60_000_000, "memory.current": 30_000_000, "memory.stat": "anon 1\ninactive_file 10000000"}
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(limits, "_cgroup_folders", lambda controller: [tmp_path])
    counted = Counted()
    message = failure(safeddp.SharedCacheDataset, range(1000), counted, progress=False)
    assert "needs about 1.12 GiB, but this job has 0.0373 GiB" in message
    assert counted.calls == SAMPLE
    rate = float(re.search(r"cache_rate=([\d.]+),", message)[1])
    assert 20 < safeddp.SharedCacheDataset(range(1000), counted, cache_rate=rate, progress=False).cache_num < 33


def test_what_cannot_be_cached_is_refused():
    assert "Leave runtime_cache out" in failure(safeddp.SharedCacheDataset, [0], runtime_cache=True)
    assert "a tensor is on meta" in failure(
        safeddp.SharedCacheDataset, [0], T.Lambda(lambda _: torch.ones(1, device="meta"))
    )


class Apply(T.Transform):
    def __init__(self, function):
        self.function = function

    def __call__(self, case):
        return self.function(case)


def tagged(tensor):
    tensor.spacing = (1, 2)
    return tensor


ODD_ITEMS = {
    "None": lambda: None,
    "large bytes": lambda: {"x": bytes(2**20)},
    "large big-endian array": lambda: np.ones((64, 64, 64), ">f4"),
    "long list": lambda: list(map(float, range(150_000))),
    "tensor with attributes": lambda: tagged(torch.ones(2)),
    "parameter with attributes": lambda: tagged(torch.nn.Parameter(torch.ones(2))),
}


@pytest.mark.parametrize("name", ODD_ITEMS)
def test_odd_items_equal_stocks(name):
    kinds = (safeddp.SharedCacheDataset, CacheDataset)
    ours, stock = (kind([0, 1], Apply(lambda _: ODD_ITEMS[name]()), progress=False)[1] for kind in kinds)
    assert (type(ours), getattr(ours, "spacing", None)) == (type(stock), getattr(stock, "spacing", None))
    assert np.array_equal(*(each.detach() if torch.is_tensor(each) else each for each in (ours, stock)))


@pytest.mark.parametrize("free", [2**40, 1000])
def test_the_old_items_outlive_a_set_data_that_fails(monkeypatch, free):
    dataset = safeddp.SharedCacheDataset([1, 2, 3], Apply(lambda case: np.full(1000, 6 // case)), progress=False)
    monkeypatch.setattr(limits, "free_memory", lambda: free)  # with little, the old cache must go first
    assert failure(dataset.set_data, [0]) != "no error"
    assert [item[0] for item in dataset] == [6, 3, 2]


class Case:
    def __init__(self, number):
        self.number = number


class ByOptions(T.Transform):
    def __init__(self, args):
        self.args = args

    def __call__(self, case):
        return case + self.args.offset


OFFSET = 0


def add_global(case):
    return case + OFFSET


def by_global(rank):
    global OFFSET
    OFFSET = rank
    return T.Lambda(add_global)


def arguments(rank, offset):
    return argparse.Namespace(rank=rank, offset=offset)


def used_by_rank_zero(rank):
    transform = T.Compose([T.Flip(), T.RandShiftIntensity(rank, prob=0)]).set_random_state(rank)
    if rank == 0:
        transform(np.zeros((1, 1)))
    return transform


ZEROS = [np.zeros((1, 1))] * 4


class Settings:
    offset = rank = 0


SETTINGS = Settings()


class ByClassAttribute(T.Transform):
    offset = 0

    def __call__(self, case):
        return case + self.offset


def by_settings(rank, offset):
    SETTINGS.rank, SETTINGS.offset = rank, offset
    return T.Lambda(lambda case: case + SETTINGS.offset)


def by_class_attribute(rank):
    ByClassAttribute.offset = rank
    return ByClassAttribute()


DIFFERENT = {
    "a settings object": lambda rank: (ZEROS, by_settings(rank, rank)),
    "class attribute": lambda rank: (ZEROS, by_class_attribute(rank)),
    "operator": lambda rank: (ZEROS, T.Lambda((lambda case: case + 2) if rank else (lambda case: case * 2))),
    "plain class": lambda rank: ([Case(10 * rank + each) for each in range(4)], Apply(lambda case: case.number)),
    "option": lambda rank: (ZEROS, T.ShiftIntensity(rank)),
    "nested option": lambda rank: (ZEROS, T.Compose([T.Identity(), T.ScaleIntensityRange(0, 1, rank, 2)])),
    "closure": lambda rank: (ZEROS, T.Lambda(lambda case: case + rank)),
    "partial": lambda rank: (ZEROS, T.Lambda(functools.partial(np.add, rank))),
    "global": lambda rank: (ZEROS, by_global(rank)),
    "tensor": lambda rank: (ZEROS, T.NormalizeIntensity(torch.full((1, 1), rank), 1)),
    "args": lambda rank: (ZEROS, ByOptions(arguments(rank, rank))),
}
ALIKE = {
    "settings that hold the rank": lambda rank: (ZEROS, by_settings(rank, 1)),
    "plain class": lambda rank: ([Case(each) for each in range(4)], Apply(lambda case: case.number)),
    "args that hold the rank": lambda rank: (ZEROS, ByOptions(arguments(rank, 1))),
    "closure over args": lambda rank: (ZEROS, T.Lambda((lambda args: lambda x: x + args.offset)(arguments(rank, 1)))),
    "augmentation and earlier use": lambda rank: (ZEROS, used_by_rank_zero(rank)),
}


def own_items(make):
    with caught_warnings() as caught:
        ours = safeddp.SharedCacheDataset(*make(safeddp.context().rank), progress=False)
    stock = CacheDataset(ours.data, ours.transform, progress=False)
    assert [float(np.sum(np.asarray(each))) for each in ours] == [float(np.sum(np.asarray(each))) for each in stock]
    return len(ours._cache._segments), caught


@pytest.mark.parametrize("name", DIFFERENT)
def test_ranks_whose_items_may_differ_keep_their_own_and_are_told(two_ranks, name):
    (first, (message,)), second = two_ranks(own_items, DIFFERENT[name])
    assert (first, second) == (1, (1, []))
    what = "the list of cases" if name == "plain class" else r"transform \d \(\w+\).*"
    assert re.search(f"{what} differs between rank 0 and rank 1", message)


@pytest.mark.parametrize("name", ALIKE)
def test_differences_that_cannot_matter_leave_the_cache_shared(two_ranks, name):
    assert two_ranks(own_items, ALIKE[name]) == [(2, [])] * 2


def shelves_for_scans(cases):
    transform = pipeline()
    return [
        len(safeddp.SharedCacheDataset(each, transform, progress=False)._cache._segments) for each in (cases, cases)
    ]


def test_a_real_pipeline_is_shared_also_at_its_second_use(two_ranks, cases):
    assert two_ranks(shelves_for_scans, cases[:1] + cases[3:]) == [[2, 2]] * 2
