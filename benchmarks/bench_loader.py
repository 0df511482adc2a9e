"""Batches per second from NIfTI: stock MONAI, the same loader under safeddp, and train_loader.

The limit is that loader under safeddp, moving bare tensors of the same shapes: no metadata and no transforms.
A pass includes starting its workers, and the loop reads every batch's voxels.
"""

import argparse
import statistics
import tempfile
import time
import warnings

import torch
from monai import transforms as T
from monai.data import CacheDataset, DataLoader, Dataset
from scans import KEYS, LOAD, scans
from timing import interleave, ratio

import safeddp


def pipelines(folder):
    """Yield the name, the dataset, the batches in a pass, and the workers."""
    small, large = scans(folder, (48, 48, 48)), scans(folder, (192, 192, 96))

    def cached(cases, *steps, kind=CacheDataset):
        return kind(cases, [LOAD, *steps], progress=False)

    crop, flip = T.RandSpatialCropd(KEYS, 32), T.RandFlipd(KEYS, 0.5)
    yield "cached small patches", cached(small, crop), 300, 2
    yield "cached small patches, from SharedCacheDataset", cached(small, crop, kind=safeddp.SharedCacheDataset), 300, 2
    yield "cached small patches, augmented", cached(small, crop, flip, T.RandShiftIntensityd("image", 0.1, 1)), 200, 2
    yield "54 MiB batches", cached(large), 50, 2
    yield "54 MiB batches, augmented", cached(large, flip, T.RandShiftIntensityd("image", 0.1, 1)), 16, 2
    yield "uncached, resampled", Dataset(small, [LOAD, T.Spacingd(KEYS, 1.5), crop]), 24, 2
    yield "small patches, no workers", cached(small, crop), 40, 0
    yield "bare small tensors", [{key: torch.rand(1, 32, 32, 32) for key in KEYS}], 1000, 2


def rate(loader):
    start = time.perf_counter()
    for batch in loader:
        for key in KEYS:
            safeddp.to_tensor(batch[key]).sum()
    return len(loader) / (time.perf_counter() - start)


def compare(dataset, batches, workers, rounds):
    bare = [{key: safeddp.to_tensor(dataset[0][key]).clone() for key in KEYS}] * (2 * batches)
    repeated = torch.utils.data.Subset(dataset, [index % len(dataset) for index in range(2 * batches)])

    def protected(make, data):
        with safeddp.init(backend="gloo"):
            return rate(make(data, batch_size=2, num_workers=workers))

    contenders = {
        "stock": lambda: rate(DataLoader(repeated, batch_size=2, num_workers=workers)),
        "safeddp": lambda: protected(DataLoader, repeated),
        "train_loader": lambda: protected(safeddp.train_loader, repeated),
        "limit": lambda: protected(DataLoader, bare),
    }
    # With no workers the contenders differ by less than the machine's noise, which takes many short rounds to resolve.
    return interleave(contenders, rounds if workers else 20 * rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of the pipelines' names")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print("| Pipeline | Stock, batches/s | safeddp / stock | `train_loader` / stock | safeddp / limit |")
    with tempfile.TemporaryDirectory() as folder:
        for name, *pipeline in pipelines(folder):
            if args.only in name:
                found = compare(*pipeline, args.rounds)
                cells = [ratio(found[each], found["stock"]) for each in ("safeddp", "train_loader")]
                cells.append(ratio(found["safeddp"], found["limit"]))
                print(f"| {name} | {statistics.median(found['stock']):.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
