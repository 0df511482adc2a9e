"""A rotated, scaled or warped patch reads only its region, and equals CacheDataset's bit for bit."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai import transforms as T
from monai.data import CacheDataset, MetaTensor
from torch.utils._python_dispatch import TorchDispatchMode

import safeddp
from safeddp.data.cache import storage
from safeddp.data.cache.disk import entries
from safeddp.system.memfd import MemFile
from tests.data.test_cache import KEYS, assert_same
from tests.data.test_crops import assert_as_stock, large_case, told_of

pytestmark = pytest.mark.internals
MODES = "bilinear", "nearest"


def on_nfs(is_on=True):
    return mock.patch("safeddp.system.mounts.file_system_of", return_value="nfs" if is_on else "ext4")


@st.composite
def samples(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    axes = one_of(2, 3)
    shape, size = (draw(st.lists(st.integers(*each), min_size=axes, max_size=axes)) for each in ((1, 40), (1, 8)))
    shape = one_of(shape, [each + 16 for each in shape], size)
    generator = np.random.default_rng(draw(st.integers(0, 100)))
    image = generator.normal(3, size=(one_of(1, 2), *shape)).astype(one_of("float32", "float64"))
    label = generator.integers(1, 9, (1, *shape)).astype(one_of("float32", "uint8"))
    affine = np.diag(generator.uniform(0.5, 2, axes + 1)) + np.eye(axes + 1, k=axes) * 7.3
    affine[-1, -1] = 1
    wrap = one_of(*[lambda each: MetaTensor(each, affine)] * 3, torch.as_tensor, np.asarray)
    mode = one_of(MODES, MODES, ("bicubic" if axes == 2 else "bilinear", "nearest"), (3, 0))
    options = {"prob": one_of(1, 1, 0.5), "mode": mode, "padding_mode": one_of("zeros", "border", "reflection")}
    moves = {"rotate_range": [one_of(0, 3)] * (2 * axes - 3), "scale_range": [one_of(0, 0.6)] * axes, **options}
    moves.update(translate_range=[one_of(0, 15, 15, 70)] * axes, spatial_size=size)
    warp = (
        T.Rand2DElasticd(KEYS, (3, 3), (1, 4), **moves)
        if axes == 2
        else T.Rand3DElasticd(KEYS, (1, 2), (9, 50), **moves)
    )
    pending = [
        T.RandRotated(KEYS, 1, 1, 1, align_corners=one_of(False, True), keep_size=one_of(False, True), **options),
        T.RandZoomd(KEYS, 1, 0.5, 2, mode=("bilinear" if axes == 2 else "trilinear", "nearest")),
        T.RandAffined(KEYS, **{**moves, "spatial_size": None}),
        T.RandFlipd(KEYS, 1, one_of(0, 1, None)),
        T.RandRotate90d(KEYS, 1, spatial_axes=(0, 1)),
        T.RandRotate90d(KEYS, 1, spatial_axes=(axes - 2, axes - 1)),
        T.SpatialPadd(KEYS, [each + 4 for each in size], mode=one_of("constant", "edge", "wrap")),
    ]
    chosen = draw(st.lists(st.sampled_from(pending), max_size=3, unique_by=id))
    crop = one_of(T.RandSpatialCropd(KEYS, size), T.RandSpatialCropSamplesd(KEYS, size, 2))
    lazy = [T.RandFlipd(KEYS, 0), *chosen, crop]
    steps = one_of([T.RandAffined(KEYS, **moves)], [warp], lazy, lazy)
    return {"image": wrap(image), "label": wrap(label)}, T.Compose(steps, lazy=steps is lazy or one_of(False, True))


@settings(max_examples=250)
@given(samples(), st.sampled_from(["memory", "memory", "disk", "nfs"]))
def test_items_errors_and_warnings_equal_stocks(tmp_path_factory, sample, place):
    folder = None if place == "memory" else tmp_path_factory.mktemp("cache")
    with on_nfs(place == "nfs"), mock.patch.object(entries, "LARGE", 1):
        assert_as_stock([sample[0]], sample[1], cache_dir=folder)


SIZE, TURN = (12, 12, 12), {"prob": 1, "mode": MODES}
PIPELINES = {
    "affine": lambda: T.Compose([T.RandAffined(KEYS, SIZE, rotate_range=[1] * 3, translate_range=[50] * 3, **TURN)]),
    "elastic": lambda: T.Compose([T.Rand3DElasticd(KEYS, (1, 1.5), (5, 9), SIZE, **TURN)]),
    "lazy": lambda: T.Compose([T.RandRotated(KEYS, 1, 1, **TURN), T.RandSpatialCropd(KEYS, SIZE)], lazy=True),
    "lazy flip": lambda: T.Compose([T.RandFlipd(KEYS, 1), T.RandSpatialCropd(KEYS, SIZE)], lazy=True),
    "guide": lambda: T.Compose([T.RandCropByPosNegLabeld("image", "label", SIZE, num_samples=3)]),
}


class LargestWrite(TorchDispatchMode):
    voxels = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not (operator.is_view or "set_" in operator.name()):
            self.voxels = max(self.voxels, result.numel())
        return result


@pytest.mark.parametrize("name", PIPELINES)
def test_stock_copies_the_volume_and_safeddp_does_not(name):
    cases, transform, written = [large_case()], PIPELINES[name](), []
    for dataset in CacheDataset(cases, transform, copy_cache=False, progress=False), assert_as_stock(cases, transform):
        with LargestWrite() as mode:
            dataset[0]
        written.append(mode.voxels / cases[0]["image"].numel())
    assert written[0] >= 1 and written[1] < 0.1


@pytest.mark.parametrize("name", ["affine", "elastic"])
def test_on_nfs_only_the_regions_planes_are_read(tmp_path, name):
    cases, real = [large_case((1, 256, 64, 64))], MemFile.read_into
    with on_nfs():
        dataset = assert_as_stock(cases, PIPELINES[name](), range(4), tmp_path)
    with mock.patch.object(MemFile, "read_into", autospec=True, side_effect=real) as read:
        dataset[0]
    assert 0 < sum(each.args[1].nbytes for each in read.call_args_list) < 2 * cases[0]["image"].nbytes / 4


@pytest.mark.parametrize("name", ["affine", "lazy", "lazy flip"])
def test_invertd_gives_stocks(name):
    cases, transform, found = [large_case((1, 30, 40, 20))], PIPELINES[name](), []
    for kind in safeddp.SharedCacheDataset, CacheDataset:
        transform.set_random_state(0)
        item = kind(cases, transform, progress=False)[0]
        found.append(T.Invertd("label", transform, "label")(item)["label"])
    assert_same(*found)
    assert found[0].shape == (1, 30, 40, 20)


def test_each_patch_has_its_own_guide(tmp_path):
    for folder in None, tmp_path:
        cases = [large_case()]
        assert cases[0]["label"].nbytes > storage.LARGE
        first, second, _ = assert_as_stock(cases, PIPELINES["guide"](), cache_dir=folder)[0]
        first["label"].add_(1)
        assert torch.equal(second["label"], cases[0]["label"])


def test_the_warning_gives_a_rewrite_with_the_same_meaning():
    rotation, crop = T.RandRotated(KEYS, 1), T.RandSpatialCropd(KEYS, 16)
    assert ["lazy=True" in each for each in told_of([rotation], crop=crop)] == [True]
    assert told_of([rotation], crop=crop, lazy=True) == told_of(PIPELINES["affine"]().transforms, crop=crop) == []
    for lazy in False, True:  # a crop by label needs the rotated label
        assert ["with a margin" in each for each in told_of([rotation], lazy=lazy)] == [True]


@pytest.mark.parametrize("crop", [T.RandSpatialCrop(SIZE), T.RandSpatialCropSamples(SIZE, 1)])
def test_the_disk_is_asked_only_for_an_arrays_patch(tmp_path, crop):
    dataset = assert_as_stock([large_case()["image"]], T.Compose([crop, T.RandFlip(1)]), cache_dir=tmp_path)
    with mock.patch("safeddp.system.pages.prefetch") as prefetch:
        dataset[0]
    assert [each.args[1] for each in prefetch.call_args_list] == [(1, *SIZE)]


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("kind", [T.RandRotated, T.RandAffined])
def test_following_the_lazy_advice_keeps_labels_and_borders(kind, padding):
    def steps(**lazy):
        angle = {"range_x": 1} if kind is T.RandRotated else {"rotate_range": [1]}
        return [
            kind(KEYS, **angle, **TURN, padding_mode=padding, **lazy),
            T.RandSpatialCropd(KEYS, (8, 128, 128), **lazy),
        ]

    (advice,) = told_of(steps()[:1], crop=steps()[1])
    advised = eval("dict" + advice.partition("outer Compose")[2].rstrip(".").replace("..., ", ""))
    cases, found = [large_case((1, 24, 32, 32))], []
    for transform in T.Compose(steps()), T.Compose(steps(lazy=True), **advised):
        item = safeddp.SharedCacheDataset(cases, transform.set_random_state(0), progress=False)[0]
        found.append([item[key].as_tensor() for key in KEYS])
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


def test_a_lazy_pipeline_that_still_resamples_the_volume_is_told():
    rotation, crop = T.RandRotated(KEYS, 1), T.RandSpatialCropd(KEYS, 16)
    for first in T.Compose([rotation]), T.OneOf([rotation]):
        assert len(told_of([first], crop=crop, lazy=True)) == 1
    assert len(told_of([T.RandAffined(KEYS, (-1, -1, -1))], crop=crop)) == 1
