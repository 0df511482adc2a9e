"""A cache on disk of ten times the job's memory limit: filling it, and an epoch. CacheDataset gets that limit too.

The limit is the kernel's RLIMIT_DATA, which needs no root. It counts all private memory that the process can write,
mapped entries too. The page cache is outside it, as the kernel gives that up on demand.
"""

import argparse
import resource
import tempfile
import threading
import time
from pathlib import Path

import psutil
import timing  # noqa: F401  # for its environment
import torch
from monai import transforms as T
from monai.data import CacheDataset
from scans import KEYS

import safeddp

SHAPE = (1, 256, 256, 128)
CASE_BYTES = 2 * 4 * torch.Size(SHAPE).numel()


class Scan(T.Transform):
    """It has no runs of zeros, so that the cache takes its full size."""

    def __call__(self, number):
        return {
            "image": torch.full(SHAPE, number + 1.0),
            "label": torch.arange(SHAPE[-1]).remainder(2).float().expand(SHAPE),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on a disk with 20 GiB free")
    folder, process = parser.parse_args().folder, psutil.Process()
    torch.set_num_threads(1)
    steps = [Scan(), T.RandCropByPosNegLabeld(KEYS, "label", 96, num_samples=2)]
    safeddp.SharedCacheDataset  # noqa: B018  # imported before the limit is set
    limit = process.memory_info().data + 2**29
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    cases = range(10 * limit // CASE_BYTES + 1)
    with tempfile.TemporaryDirectory(dir=folder) as cache_dir:
        start = time.perf_counter()
        dataset = safeddp.SharedCacheDataset(cases, steps, cache_dir=cache_dir, progress=False)
        filled, resident = time.perf_counter(), []
        size = sum(512 * each.stat().st_blocks for each in Path(cache_dir).rglob("*.*"))
        for number, batch in enumerate(safeddp.train_loader(dataset, shuffle=False)):
            assert (batch["image"] == number + 1).all()
            resident.append(process.memory_info().rss / 2**20)
    print(f"{len(cases)} cases take {size / 2**30:.1f} GiB, {size / limit:.1f} times the limit.")
    print(f"Filled in {filled - start:.0f} s.")
    print(f"Resident: {max(resident[:20]):.0f} MiB at first, {max(resident):.0f} at most.")
    try:
        CacheDataset(cases, steps, progress=False)
        print("CacheDataset fits too.")
    except (RuntimeError, MemoryError) as error:
        print(f"CacheDataset fails: {error.__cause__ or error!r:.150}")
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join(5)  # one of its threads is still inside torch, which would abort the exit


if __name__ == "__main__":
    main()
