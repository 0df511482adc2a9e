"""A rotated and scaled patch of 96 voxels a side, and other pipelines, against CacheDataset at its fastest.

One process with one thread. All contenders get the same seeds, and each patch is copied into a batch.
"""

import argparse
import tempfile
import time
import warnings
from functools import partial
from unittest import mock

import torch
from bench_patches import BATCH, SHAPE, compare, ct, pipeline, show, warm_up
from monai import transforms as T
from monai.data import CacheDataset, PersistentDataset
from scans import KEYS, LOAD

import safeddp

CT, TENTH, MEDIUM, SIZE = (512, 512, 300), (238, 238, 139), (288, 288, 160), (96, 96, 96)
MODES = "bilinear", "nearest"
shared = partial(safeddp.SharedCacheDataset, progress=False)
stock = partial(CacheDataset, copy_cache=False, progress=False)


def affine(size=SIZE, **options):
    return T.RandAffined(KEYS, size, 1, rotate_range=[0.5] * 3, scale_range=[0.25] * 3, mode=MODES, **options)


def rotation():
    zoom = T.RandZoomd(KEYS, 1, 0.75, 1.25, mode=("trilinear", "nearest"))
    return [T.RandRotated(KEYS, 0.5, 0.5, 0.5, 1, mode=MODES), zoom, T.RandSpatialCropd(KEYS, SIZE)]


def by_label(keys=KEYS, **options):
    return T.RandCropByPosNegLabeld(keys, "label", SIZE, num_samples=4, **options)


INDICES = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
ROTATED = {
    "eager": lambda: T.Compose([LOAD, affine(translate_range=[20] * 3)]),
    "lazy": lambda: T.Compose([LOAD, *rotation()], lazy=True, overrides={"label": {"mode": "nearest"}}),
}
OTHERS = {
    "A crop by label": lambda: T.Compose([LOAD, by_label()]),
    "The same with FgBgToIndicesd": lambda: T.Compose([LOAD, T.FgBgToIndicesd("label"), by_label(**INDICES)]),
    "The same with the label outside keys": lambda: T.Compose([LOAD, by_label("image"), T.DeleteItemsd("label")]),
    "RandAffined(spatial_size=)": ROTATED["eager"],
    "Rotation and zoom, then a crop": lambda: T.Compose([LOAD, *rotation()]),
    "A flip, then a crop": lambda: T.Compose([LOAD, T.RandFlipd(KEYS, 1, 0), T.RandSpatialCropd(KEYS, SIZE)]),
    "A crop first, lazy": lambda: T.Compose([LOAD, by_label(), T.RandFlipd(KEYS, 1, 0)], lazy=True),
    "A crop with a margin, then RandAffined": lambda: T.Compose(
        [LOAD, T.RandCropByPosNegLabeld(KEYS, "label", 160), affine()]
    ),
}


def sample(dataset, seed):
    dataset.transform.set_random_state(seed)
    start = time.perf_counter()
    found = dataset[0]
    for row, patch in zip(BATCH, found if isinstance(found, list) else [found], strict=False):
        volumes = [patch[key] for key in KEYS if key in patch] if isinstance(patch, dict) else [patch]
        for place, volume in zip(row, volumes, strict=False):
            place.copy_(volume.as_tensor()[0, :96, :96, :96])
    del found, patch, volumes, volume
    return time.perf_counter() - start


def bare(dataset, volumes, seed):
    """The same two calls of grid_sample, in float32, on volumes that are in memory already."""
    dataset.transform.set_random_state(seed)
    with mock.patch.object(torch, "grid_sampler", wraps=torch.grid_sampler) as spy:
        dataset[0]
    calls = [
        (volume, each.args[1].float(), *each.args[2:]) for volume, each in zip(volumes, spy.mock_calls, strict=True)
    ]
    start = time.perf_counter()
    for each in calls:
        torch.grid_sampler(*each)
    return time.perf_counter() - start


def rotated(folder, rounds):
    cases, tenth = [ct(folder, CT, 0)], [ct(folder, TENTH, 0)]
    for name, make in ROTATED.items():
        datasets = {
            "CacheDataset": stock(cases, make()),
            "PersistentDataset": PersistentDataset(cases, make(), f"{folder}/stores/persistent"),
            "in memory": shared(cases, make()),
            "on disk": shared(cases, make(), cache_dir=f"{folder}/stores/safeddp"),
            "a tenth": shared(tenth, make()),
        }
        with mock.patch("safeddp.system.mounts.file_system_of", return_value="nfs"):
            datasets["plain reads"] = shared(cases, make(), cache_dir=f"{folder}/stores/safeddp")
        works = {key: partial(sample, each) for key, each in datasets.items()}
        volumes = [datasets["CacheDataset"]._cache[0][key].as_tensor()[None] for key in KEYS]
        works["grid_sample"] = partial(bare, datasets["in memory"], volumes)
        datasets["PersistentDataset"][0]
        warm_up(f"{folder}/stores")
        found = compare(works, rounds)
        show(name, found, "CacheDataset", "in memory")
        show(name, found, "PersistentDataset", "on disk")
        show(name, found, "PersistentDataset", "plain reads")
        show(name, found, "in memory", "grid_sample")
        show(name, found, "in memory", "a tenth")


def against_stock(name, cases, make, rounds):
    works = {"CacheDataset": partial(sample, stock(cases, make())), "safeddp": partial(sample, shared(cases, make()))}
    show(name, compare(works, rounds), "CacheDataset", "safeddp")


def others(folder, rounds):
    cases = [ct(folder, MEDIUM, 0)]
    for name, make in OTHERS.items():
        against_stock(name, cases, make, rounds)
    array = [T.LoadImage(ensure_channel_first=True), T.RandSpatialCrop(SIZE)]
    against_stock("An array's crop", [cases[0]["image"]], lambda: T.Compose(array), rounds)
    against_stock(
        "A large volume, flipped", [ct(folder, CT, 0)], lambda: T.Compose([LOAD, T.RandFlipd(KEYS, 1, 0)]), rounds
    )


def btcv(folder, rounds):
    cases, steps = [ct(folder, SHAPE, 0)], list(pipeline().transforms)
    steps[3:4] = T.FgBgToIndicesd("label", image_key="image"), by_label(**INDICES)
    expert, ours = stock(cases, T.Compose(steps)), shared(cases, pipeline())
    found = compare({"FgBgToIndicesd": partial(sample, expert), "safeddp": partial(sample, ours)}, rounds)
    show("BTCV", found, "FgBgToIndicesd", "safeddp")
    sizes = sum(getattr(each, "nbytes", 0) for each in expert._cache[0].values()), ours._cache.nbytes
    print("MiB for a case: {:.0f} on each rank, against {:.0f} on each node".format(*(each / 2**20 for each in sizes)))


def main():
    parts = {each.__name__: each for each in (rotated, others, btcv)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--only", choices=parts)
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".* comes before ")
    with tempfile.TemporaryDirectory() as folder:
        for name in [args.only] if args.only else parts:
            parts[name](folder, args.rounds)


if __name__ == "__main__":
    main()
