"""A sample reads only its patches, and equals CacheDataset's bit for bit."""

import functools
import itertools
import re
import warnings
from unittest import mock

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai import transforms as T
from monai.data import CacheDataset, MetaTensor
from monai.transforms.croppad import array as monai_crops

import safeddp
from safeddp.data.cache.crops import patches, voxels
from safeddp.system import pages
from tests.data.test_cache import KEYS, Apply, assert_same
from tests.helpers import caught_warnings

pytestmark = pytest.mark.internals
CLASSES = 3


@st.composite
def volumes(draw):
    shape = draw(st.lists(st.integers(1, 12), min_size=2, max_size=3))
    generator = np.random.default_rng(draw(st.integers(0, 100)))
    label = generator.integers(1, CLASSES, shape) * (generator.random(shape) < draw(st.sampled_from([0.3, 0.02, 0, 1])))
    label = np.stack([label == each for each in range(CLASSES)]) if draw(st.booleans()) else label[None]
    image = generator.normal(size=(draw(st.integers(1, 3)), *shape)).round(1)  # so some lie on a threshold
    image = image.astype(draw(st.sampled_from(["float32", "float32", "float64", "float16"])))
    label = label.astype(draw(st.sampled_from(["float32", "uint8", "int64"])))
    order = draw(st.permutations(range(image.ndim)))
    permuted = [np.ascontiguousarray(each.transpose(order)).transpose(np.argsort(order)) for each in (image, label)]
    affine, earlier = generator.normal(size=(draw(st.sampled_from([image.ndim, 4])),) * 2), [{"class": "Earlier"}]

    def scan(voxels):
        return MetaTensor(voxels, affine, {"pixdim": np.ones(8, "float32")}, earlier)

    wrap = draw(st.sampled_from([scan, scan, MetaTensor, torch.as_tensor, np.asarray]))
    return {"image": wrap(permuted[0]), "label": wrap(permuted[1]), "name": "case"}


@st.composite
def crops(draw):
    size, count = draw(st.integers(1, 6)), draw(st.integers(1, 3))
    guided = {
        "image_key": draw(st.sampled_from(["image", None])),
        "image_threshold": draw(st.sampled_from([0, 0.1, 9])),
    }
    guided.update(num_samples=count, allow_smaller=draw(st.sampled_from([True, True, False])))
    most = draw(st.sampled_from([None, 1, 7]))
    choices = [
        T.RandCropByPosNegLabeld(KEYS, "label", size, pos=draw(st.integers(0, 3)), **guided),
        T.RandCropByLabelClassesd(KEYS, "label", size, num_classes=CLASSES, max_samples_per_class=most, **guided),
    ]
    drawn = {"random_size": draw(st.booleans()), "random_center": draw(st.sampled_from([True, True, False]))}
    others = [T.RandSpatialCropd(KEYS, size, **drawn), T.RandSpatialCropSamplesd(KEYS, size, count, **drawn)]
    return draw(st.sampled_from(2 * choices + others))


def outcome(dataset, seed, index=0):
    """Return the item or the error, and the warnings."""
    dataset.transform.set_random_state(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "Using a non-tuple sequence")  # by MONAI 1.5, where it cuts a lazy patch
        try:
            found = dataset[index]
        except RuntimeError as error:
            found = [re.sub("0x[0-9a-f]+", "", str(each)) for each in (error, error.__cause__)]
    return found, [str(each.message) for each in caught]


def without_own_ids(value, is_inner=False):
    """MONAI makes some transforms for one call, and records their ids too."""
    if isinstance(value, MetaTensor):
        value.applied_operations = without_own_ids(value.applied_operations)
    if isinstance(value, dict):
        kept = {key: each for key, each in value.items() if not (is_inner and key == "id")}
        return {key: without_own_ids(each, is_inner or key == "extra_info") for key, each in kept.items()}
    return [without_own_ids(each, is_inner) for each in value] if isinstance(value, (list, tuple)) else value


def assert_as_stock(cases, transform, seeds=(0, 1), cache_dir=None, **options):
    stock = CacheDataset(cases, transform, progress=False, **options)
    ours = safeddp.SharedCacheDataset(cases, transform, progress=False, cache_dir=cache_dir, **options)
    for seed, index in itertools.product(seeds, range(len(cases))):
        assert_same(*(without_own_ids(outcome(each, seed, index)) for each in (ours, stock)))
    return ours


@settings(max_examples=150)
@given(volumes(), crops(), st.sampled_from([1, 5, 40, 16384]), st.data())
def test_items_errors_and_warnings_equal_stocks(tmp_path_factory, case, crop, block, data):
    # The second works in place, so overlapping patches show whether they still share their volume.
    steps = [crop, T.NormalizeIntensityd("image", channel_wise=True), T.RandFlipd(KEYS, 0.5, 0)]
    is_nested, is_lazy, is_on_disk, as_contiguous = (data.draw(st.booleans()) for _ in range(4))
    transform = T.Compose([T.Identityd(KEYS), *([T.Compose(steps)] if is_nested else steps)], lazy=is_lazy)
    folder = tmp_path_factory.mktemp("cache") if is_on_disk else None
    with mock.patch.object(voxels, "BLOCK", block):
        assert_as_stock([case], transform, cache_dir=folder, as_contiguous=as_contiguous)


@pytest.mark.parametrize("side", [3, 24])
def test_an_array_keeps_the_order_of_its_axes_in_memory(tmp_path, side):
    image = np.random.default_rng(0).normal(size=(side, 2, side, side)).astype("float32").transpose(1, 0, 3, 2)
    steps = [T.RandSpatialCropSamplesd("image", side - 1, 3), T.NormalizeIntensityd("image", channel_wise=True)]
    for folder in None, tmp_path:
        assert_as_stock([{"image": image}], T.Compose(steps), cache_dir=folder, as_contiguous=False)


def test_a_meta_dict_keeps_the_files_spacing(tmp_path):
    nib.save(nib.Nifti1Image(np.ones((8, 8, 8), "float32"), np.diag([1, 2, 3, 1])), file := tmp_path / "scan.nii")
    steps = [T.LoadImaged("image", image_only=False, ensure_channel_first=True), T.RandRotate90d("image", 1, 1)]
    for folder in None, tmp_path / "cache":
        dataset = safeddp.SharedCacheDataset([{"image": file}], steps, cache_dir=folder, progress=False)
        assert [dataset[0]["image_meta_dict"]["pixdim"][1:4].tolist() for _ in range(2)] == [[1, 2, 3]] * 2


def large_case(shape=(1, 96, 80, 72)):
    generator = torch.Generator().manual_seed(0)
    image = torch.randn(shape, generator=generator)
    return {"image": MetaTensor(image), "label": MetaTensor((image > 2).float())}


BY_LABEL = {
    "pos and neg": lambda **options: T.RandCropByPosNegLabeld(KEYS, "label", 16, num_samples=4, **options),
    "classes": lambda **options: T.RandCropByLabelClassesd(KEYS, "label", 16, num_classes=2, num_samples=4, **options),
}


def voxels_scanned(dataset):
    sizes, real = [], T.utils.nonzero
    with mock.patch.object(T.utils, "nonzero", lambda flat: sizes.append(len(flat)) or real(flat)):
        dataset[0]
    return sum(sizes)


@pytest.mark.parametrize("is_on_disk", [False, True])
@pytest.mark.parametrize("name", BY_LABEL)
def test_a_sample_scans_a_block_for_each_patch_where_stock_scans_the_volume(tmp_path, name, is_on_disk):
    cases, transform = [large_case()], T.Compose([BY_LABEL[name](image_key="image"), T.NormalizeIntensityd("image")])
    ours = assert_as_stock(cases, transform, range(5), tmp_path if is_on_disk else None)
    assert 0 < voxels_scanned(ours) <= 2 * 4 * voxels.BLOCK
    assert voxels_scanned(CacheDataset(cases, transform, progress=False)) == 2 * 96 * 80 * 72


@pytest.mark.parametrize("crop", [*(each() for each in BY_LABEL.values()), T.RandSpatialCropd(KEYS, 16)])
def test_patches_are_cut_without_monai_unless_it_records_more_than_we_know(crop):
    real, cases, transform = monai_crops.crop_func, [large_case((1, 20, 20, 20))], T.Compose([crop])

    def newer(*args):
        patch = real(*args)
        patch.meta["a new field"] = 1
        return patch

    dataset = assert_as_stock(cases, transform)
    with mock.patch.object(monai_crops, "crop_func", side_effect=newer) as called:
        dataset[0]
        assert not called.called
        with mock.patch.object(patches, "_sets_pixdim", functools.cache(patches._sets_pixdim.__wrapped__)):
            assert ["an unknown way" in each for each in outcome(dataset, 0)[1]] == [True]
            assert_as_stock(cases, transform)


def test_a_change_to_a_patch_in_huge_pages_stays_out_of_the_cache():
    cases = [large_case((1, 130, 128, 100))] * 2  # so each array holds whole huge pages, and begins inside one
    scale = Apply(lambda patch: {**patch, "image": patch["image"].mul_(2)})
    assert_as_stock(cases, T.Compose([T.RandSpatialCropd(KEYS, (120, 8, 8)), scale]), range(3))


class OwnCrop(T.RandCropByPosNegLabeld):
    def randomize(self, label=None, fg_indices=None, bg_indices=None, image=None):
        super().randomize(1 - label, fg_indices, bg_indices, image)


ORDINARY = {
    "a subclass": lambda: [OwnCrop(KEYS, "label", 16)],
    "a flip first": lambda: [T.RandFlipd(KEYS, 1), BY_LABEL["pos and neg"]()],
    "one of several": lambda: [T.OneOf([each() for each in BY_LABEL.values()])],
    "several cached samples": lambda: [Apply(lambda case: [case, dict(case)]), BY_LABEL["classes"](allow_smaller=True)],
    "indices of the script's own": lambda: [
        T.FgBgToIndicesd("label", image_key="image", image_threshold=1),
        BY_LABEL["pos and neg"](fg_indices_key="label_fg_indices", bg_indices_key="label_bg_indices"),
    ],
}


@pytest.mark.parametrize("name", ORDINARY)
def test_what_is_not_recognised_takes_the_ordinary_way(name):
    assert_as_stock([large_case((1, 40, 40, 20))], T.Compose(ORDINARY[name]()))


@pytest.mark.parametrize("options", [{"cache_rate": 0.5}, {"hash_as_key": True}], ids=str)
def test_with_stocks_options(tmp_path, options):
    cases = [{key: each.numpy() for key, each in large_case((1, side, 20, 20)).items()} for side in (20, 21, 20, 22)]
    for folder in None, tmp_path:
        assert_as_stock(cases, T.Compose([BY_LABEL["pos and neg"]()]), cache_dir=folder, **options)


def test_a_crop_that_is_changed_afterwards_is_followed():
    cases, transform = [large_case()], T.Compose([BY_LABEL["pos and neg"](image_key="image")])
    ours, stock = (kind(cases, transform, progress=False) for kind in (safeddp.SharedCacheDataset, CacheDataset))
    transform.transforms[0].cropper.image_threshold = 1.5
    assert_same(*(without_own_ids(outcome(each, 0)) for each in (ours, stock)))


def test_ranks_with_different_crops_each_get_stocks_items(two_ranks):
    def compare():
        crop = BY_LABEL["pos and neg"](image_key="image", image_threshold=safeddp.context().rank)
        return len(assert_as_stock([large_case()] * 2, T.Compose([crop])))

    assert two_ranks(compare) == [2, 2]


def told_of(first, shape=(1, 128, 128, 128), crop=None, lazy=False):
    transform = T.Compose([*first, crop or BY_LABEL["classes"]()], lazy=lazy)
    with caught_warnings() as caught:
        dataset = safeddp.SharedCacheDataset([large_case(shape)], transform, progress=False)
        dataset[0]
    return caught


def test_a_transform_before_the_crop_is_told_once_with_its_cost(two_ranks):
    (message,), others = two_ranks(told_of, [T.RandFlipd(KEYS)])
    assert "RandFlipd comes before RandCropByLabelClassesd" in message
    assert "16 MiB, or 128 times its patches" in message
    assert others == told_of([]) == told_of([T.RandFlipd(KEYS)], (1, 32, 32, 32)) == []
    assert ["as with Lambdad" in each for each in told_of([lambda case: case])] == [True]


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 40_000)), max_size=4))
def test_the_prefetched_spans_cover_a_view(axes):
    shape, strides = (tuple(each[part] for each in axes) for part in range(2))
    offsets, length = pages.spans(shape, strides, 4)
    for index in np.ndindex(shape):
        place = sum(each * stride for each, stride in zip(index, strides, strict=True))
        assert any(start <= place and place + 4 <= start + length for start in offsets)


def test_a_patchs_spans_skip_the_rest_of_each_plane():
    offsets, length = pages.spans((1, 96, 96, 96), (0, 320 * 240 * 4, 240 * 4, 4), 4)
    assert (len(offsets), length) == (96, (95 * 240 + 96) * 4)
