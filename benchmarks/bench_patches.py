"""A sample of SwinUNETR's BTCV pipeline from CT-sized volumes: SharedCacheDataset against its peers, in one process.

The scans are synthetic: a noisy body in air, with 13 round organs. "Cold" drops the files from the page cache first.
"""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import blosc2
import nibabel as nib
import numpy as np
import psutil
import torch
from monai import transforms as T
from monai.data import CacheDataset, PersistentDataset
from scans import KEYS, LOAD, scans
from timing import interleave, ratio

import safeddp

SHAPE, LARGE_SHAPE, SIDE, PATCHES = (320, 320, 240), (690, 690, 516), 96, 4


def ct(folder, shape, seed):
    generator = np.random.default_rng(seed)
    x, y, z = (
        each.astype("f4") for each in np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij", sparse=True)
    )
    image = np.where(x**2 + y**2 < 1, generator.integers(-60, 140, shape, "i2"), np.int16(-1000))
    label = np.zeros(shape, "u1")
    for organ in range(1, 14):
        (a, b, c), radius = generator.uniform(-0.5, 0.5, 3).astype("f4"), generator.uniform(0.08, 0.3)
        label[(x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2 < radius**2] = organ
    case = {key: str(Path(folder, f"{key}{seed}_{shape[0]}.nii")) for key in KEYS}
    for key, volume in zip(KEYS, (image, label), strict=True):
        nib.save(nib.Nifti1Image(volume, np.diag([1.5, 1.5, 2, 1])), case[key])
    return case


def pipeline(augments=True):
    """The scans have BTCV's orientation and spacing already. That changes what a fill costs, and not a sample."""
    fixed = [LOAD, T.ScaleIntensityRanged("image", -175, 250, 0, 1, clip=True), T.CropForegroundd(KEYS, "image")]
    crop = T.RandCropByPosNegLabeld(KEYS, "label", SIDE, pos=1, neg=1, num_samples=PATCHES, image_key="image")
    flips = [T.RandFlipd(KEYS, 0.2, axis) for axis in range(3)]
    intensity = [T.RandScaleIntensityd("image", 0.1, prob=0.1), T.RandShiftIntensityd("image", 0.1, prob=0.1)]
    rest = [*flips, T.RandRotate90d(KEYS, 0.2, 3), *intensity, T.ToTensord(KEYS)]
    return T.Compose([*fixed, crop, *rest * augments])


BATCH = torch.zeros(PATCHES, len(KEYS), SIDE, SIDE, SIDE)


def sample(dataset, seed):
    """A patch may be a view, so each is copied into a batch, as a loader would."""
    dataset.transform.set_random_state(seed)
    start = time.perf_counter()
    for row, patch in zip(BATCH, dataset[seed % len(dataset)], strict=True):
        for place, key in zip(row, KEYS, strict=True):
            place.copy_(patch[key].as_tensor()[0])
    return time.perf_counter() - start


def bare_crops(open_volume, files, places, seed):
    start = time.perf_counter()
    volumes = [open_volume(each) for each in files[seed % len(files)]]
    for row, place in zip(BATCH.numpy(), places[seed], strict=True):
        for target, volume in zip(row, volumes, strict=True):
            target[...] = volume[place]
    del volumes, volume
    return time.perf_counter() - start


def places_of(dataset, seed):
    dataset.transform.set_random_state(seed)
    centers = [patch["image"].meta["crop_center"] for patch in dataset[seed % len(dataset)]]
    return [tuple(slice(each - SIDE // 2, each + SIDE // 2) for each in center) for center in centers]


def compare(contenders, rounds, before=lambda: None):
    """Return each one's seconds and bytes read from the disk, in each round. All get the same seeds."""

    def measure(work, seeds):
        before()
        read = psutil.Process().io_counters().read_bytes
        return work(next(seeds)), psutil.Process().io_counters().read_bytes - read

    found = interleave(
        {name: partial(measure, work, iter(range(rounds + 1))) for name, work in contenders.items()}, rounds
    )
    return {name: list(zip(*values, strict=True)) for name, values in found.items()}


def drop_from_page_cache(folder):
    for file in Path(folder).rglob("*.*"):
        with open(file, "rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm_up(folder):
    for file in Path(folder).rglob("*.*"):
        file.read_bytes()


def show(title, found, top, bottom, column=0):
    scale, unit = ((1000, "ms"), (2**-20, "MiB"))[column]
    values = [found[name][column] for name in (top, bottom)]
    first, second = (f"{scale * statistics.median(each):.1f} {unit}" for each in values)
    print(f"| {title} | {top} {first} | {bottom} {second} | {ratio(*values)} |", flush=True)


def disk_use(folder):
    return sum(512 * each.stat().st_blocks for each in Path(folder).rglob("*.*"))


def samples(folder, rounds):
    cases, stores = [ct(folder, SHAPE, seed) for seed in range(2)], Path(folder, "stores")
    shared = partial(safeddp.SharedCacheDataset, progress=False)
    datasets = {
        "CacheDataset": CacheDataset(cases, pipeline(), progress=False),
        "PersistentDataset": PersistentDataset(cases, pipeline(), stores / "persistent"),
        "in memory": shared(cases, pipeline()),
        "on disk": shared(cases, pipeline(), cache_dir=stores / "safeddp"),
    }
    with mock.patch("safeddp.system.mounts.file_system_of", return_value="nfs"):  # its way of reading, on this disk
        datasets["plain reads"] = shared(cases, pipeline(), cache_dir=stores / "safeddp")
    list(datasets["PersistentDataset"])
    print(f"Disk / PersistentDataset's: {disk_use(stores / 'safeddp') / disk_use(stores / 'persistent'):.2f}")
    works = {name: partial(sample, each) for name, each in datasets.items()}
    warm_up(stores)
    found = compare(works, rounds)
    show("A sample", found, "CacheDataset", "in memory")
    show("A sample, warm", found, "PersistentDataset", "on disk")
    show("A sample, warm", found, "PersistentDataset", "plain reads")

    crops, files = shared(cases, pipeline(augments=False), cache_dir=stores / "safeddp"), {".npy": [], ".b2nd": []}
    for index, item in enumerate(CacheDataset(cases, pipeline().transforms[:3], progress=False)):
        for suffix, names in files.items():
            names.append([str(stores / f"{key}{index}{suffix}") for key in KEYS])
        for key, plain, packed in zip(KEYS, files[".npy"][-1], files[".b2nd"][-1], strict=True):
            np.save(plain, volume := item[key].numpy()[0])
            options = {"codec": blosc2.Codec.ZSTD, "clevel": 8, "nthreads": 1}
            blosc2.asarray(volume, urlpath=packed, chunks=(SIDE,) * 3, blocks=(32,) * 3, cparams=options)
    places = [places_of(crops, seed) for seed in range(4 * rounds + 1)]
    alone = {
        "safeddp": partial(sample, crops),
        "memmap": partial(bare_crops, partial(np.load, mmap_mode="r"), files[".npy"], places),
    }
    warm_up(stores)
    show("The crops alone, warm", compare(alone, 4 * rounds), "safeddp", "memmap")
    opened = partial(blosc2.open, mode="r", mmap_mode="r", dparams={"nthreads": 1})
    alone["blosc2"] = partial(bare_crops, opened, files[".b2nd"], places)
    cold = {**alone, **{name: works[name] for name in ("PersistentDataset", "on disk", "plain reads")}}
    found = compare(cold, rounds, partial(drop_from_page_cache, stores))
    for column in range(2):
        show("A sample, cold", found, "PersistentDataset", "on disk", column)
        show("A sample, cold", found, "PersistentDataset", "plain reads", column)
        show("The crops alone, cold", found, "blosc2", "safeddp", column)
        show("The crops alone, cold", found, "memmap", "safeddp", column)

    del datasets["CacheDataset"], works["CacheDataset"]
    large = [ct(folder, LARGE_SHAPE, 0)]
    for name, options in ("in memory", {}), ("on disk", {"cache_dir": stores / "safeddp"}):
        pair = {"large": partial(sample, shared(large, pipeline(), **options)), "usual": works[name]}
        warm_up(stores / "safeddp")
        show(f"10 times the voxels, {name}", compare(pair, 4 * rounds), "large", "usual")


def reopening(folder, count=7000):
    (small,), process = scans(folder, (8, 8, 8), 1), psutil.Process()
    cases = [{key: f"{folder}/{key}_{index}.nii" for key in KEYS} for index in range(count)]
    for case in cases:
        for key in KEYS:
            os.link(small[key], case[key])
    steps = [LOAD, T.RandCropByPosNegLabeld(KEYS, "label", 4)]
    make = partial(safeddp.SharedCacheDataset, cases, steps, cache_dir=f"{folder}/many", progress=False)
    make()
    before, start = (process.num_fds(), len(process.memory_maps(grouped=False))), time.perf_counter()
    dataset = make()
    seconds = time.perf_counter() - start
    for index in range(count):
        dataset[index]
    more = process.num_fds() - before[0], len(process.memory_maps(grouped=False)) - before[1]
    print(f"Reopening {count} cases: {seconds:.2f} s. More descriptors and mappings after reading all: {more}")


def filling(folder, count):
    """Each case names the data folder, and its own file in it."""
    (root := Path(folder, f"data{count}")).mkdir()
    cases = [{"root": str(root), "image": f"{index}.png"} for index in range(count)]
    for case in cases:
        (root / case["image"]).touch()
    step, start = T.Identityd("image"), time.perf_counter()
    safeddp.SharedCacheDataset(cases, step, cache_dir=f"{root}_cache", progress=False)
    print(f"Filling {count} cases that name their folder: {1000 * (time.perf_counter() - start) / count:.2f} ms each")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--only", choices=["samples", "many"])
    parser.add_argument("--folder", help="on the disk to measure; it needs 5 GiB")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        if args.only != "many":
            samples(folder, args.rounds)
        if args.only != "samples":
            reopening(folder)
            for count in 7000, 70_000:
                filling(folder, count)


if __name__ == "__main__":
    main()
