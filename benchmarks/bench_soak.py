"""Descriptors and mappings while a loop keeps every MetaTensor loss, with soft and hard limits of 1024."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from monai import transforms as T
from monai.data import CacheDataset, DataLoader
from scans import KEYS, LOAD, scans

import safeddp


def soak(contender, steps):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    torch.set_num_threads(1)
    if contender == "safeddp":
        safeddp.setup_sharing()
    with tempfile.TemporaryDirectory() as folder:
        cached = CacheDataset(scans(folder, (32, 32, 32)), [LOAD, T.ToTensord(KEYS)], progress=False)
    sampler = [index % len(cached) for index in range(2 * steps)]
    losses = []
    try:
        for batch in DataLoader(cached, batch_size=2, sampler=sampler, num_workers=2, timeout=30):
            # No large temporary: between kept small tensors, those would fragment the heap with any loader.
            losses.append((batch["image"].mean() - batch["label"].mean()).detach().cpu())
            if len(losses) in (10, steps // 100, steps // 10, steps // 2, steps):
                process, mappings = psutil.Process(), Path("/proc/self/maps").read_text().count("\n")
                usage = f"{process.num_fds()} descriptors, {mappings} mappings, {process.memory_info().rss >> 20} MiB"
                print(f"{contender}, step {len(losses)}: {usage}", flush=True)
    except (RuntimeError, OSError) as error:
        print(f"{contender} dies after step {len(losses)}: {str(error)[:60]}", flush=True)
    os._exit(0)  # freeing millions of tensors takes a while


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000, help="each kept loss holds its batch's metadata")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        soak(args.contender, args.steps)
    with tempfile.TemporaryDirectory() as scratch:
        for contender in ("stock", "safeddp"):
            command = [sys.executable, __file__, "--steps", str(args.steps), "--contender", contender]
            subprocess.run(command, check=True, env={**os.environ, "TMPDIR": scratch})
