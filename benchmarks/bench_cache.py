"""Memory, filling and reading: MONAI's CacheDataset against SharedCacheDataset, on four ranks.

Memory is the rise in the ranks' summed PSS of private pages, plus the whole of the shared files, mapped or not.
"""

import gc
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch.distributed as dist
from monai import transforms as T
from monai.data import CacheDataset
from scans import KEYS, LOAD, scans
from timing import interleave, ratio

import safeddp
from safeddp.system import limits

RANKS, SHAPE, CASES = 4, (128, 128, 128), 32
CACHED = CASES * len(KEYS) * np.prod(SHAPE) * 4
KINDS = {"stock": CacheDataset, "safeddp": safeddp.SharedCacheDataset}


def node_memory():
    dist.barrier()
    family = [psutil.Process(), *psutil.Process().children()]
    private = sum(
        int(re.search(r"Pss_Anon: +(\d+)", Path(f"/proc/{each.pid}/smaps_rollup").read_text())[1]) for each in family
    )
    files = [path for path in Path("/proc/self/fd").iterdir() if path.exists() and "safeddp-cache" in os.readlink(path)]
    return 1024 * sum(safeddp.gather([private])) + sum(path.stat().st_blocks * 512 for path in files)


def read(dataset, count):
    """Return the CPU time that all ranks took to read items and their voxels."""
    start = time.process_time()
    for index in range(count):
        safeddp.to_tensor(dataset[index % len(dataset)]["image"]).sum()
    return sum(safeddp.gather([time.process_time() - start]))


def fill_and_train(kind, cases):
    gc.collect()
    limits.return_freed_memory()  # or the last round's freed memory would hide this one's
    before, start = node_memory(), time.process_time()
    dataset = kind(cases, [LOAD, T.NormalizeIntensityd("image"), T.RandSpatialCropd(KEYS, 64)], progress=False)
    seconds = sum(safeddp.gather([time.process_time() - start]))
    filled = node_memory()
    for _ in range(3):
        for batch in safeddp.train_loader(dataset, batch_size=2, num_workers=1):
            batch["image"].sum()
    return seconds, (filled - before) / CACHED, (node_memory() - before) / CACHED


def handles(count):
    process = psutil.Process()
    before = process.num_fds(), len(process.memory_maps(grouped=False))
    dataset = safeddp.SharedCacheDataset(
        [{"image": np.ones((1, 16, 16), "float32")}] * count, T.EnsureTyped("image"), progress=False
    )
    read(dataset, 2000)
    return process.num_fds() - before[0], len(process.memory_maps(grouped=False)) - before[1]


def main_worker(local_rank, large, small):
    found = interleave({name: lambda kind=kind: fill_and_train(kind, large) for name, kind in KINDS.items()}, 3)
    stock, ours = (list(zip(*found[name], strict=True)) for name in KINDS)
    lines = [f"{CACHED / 2**20:.0f} MiB cached. CPU time to fill, safeddp / stock: {ratio(ours[0], stock[0])}"]
    for name, figures in (("stock", stock), ("safeddp", ours)):
        lines.append(
            f"{name}: memory / cached bytes {ratio(figures[1], [1] * 3)}, after 3 epochs {ratio(figures[2], [1] * 3)}"
        )
    for title, cases, steps, count in [
        ("a crop of a large volume", large[:4], [T.RandSpatialCropd(KEYS, 64)], 12),
        ("a whole large volume", large[:4], [T.RandLambdad(KEYS, lambda x: x, prob=0)], 12),
        ("a crop of a small volume", small, [T.RandSpatialCropd(KEYS, 32)], 40),
    ]:
        datasets = {name: kind(cases, [LOAD, *steps], progress=False) for name, kind in KINDS.items()}
        times = interleave({name: lambda each=each, n=count: read(each, n) for name, each in datasets.items()}, 7)
        lines.append(f"CPU time to read {title}, safeddp / stock: {ratio(times['safeddp'], times['stock'])}")
    del datasets
    return lines + [f"{count} small items: {handles(count)} more descriptors and mappings" for count in (7000, 70000)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        data = scans(folder, SHAPE, 4, ".nii.gz") * (CASES // 4), scans(folder, (48, 48, 48))
        print("\n".join(safeddp.launch(main_worker, data, RANKS, backend="gloo")[0]))
