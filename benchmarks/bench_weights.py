"""Time and memory while four ranks fill a model from one 300 MiB file: torch.load and load_state_dict, or load_weights.

Memory is the rise of the ranks' summed PSS, taken at the peak: when each has just copied its last tensor.
"""

import contextlib
import io
import os
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from timing import interleave, ratio

import safeddp

RANKS = 4


def network():
    return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(75)))


def total_pss():
    dist.barrier()
    own = psutil.Process().memory_full_info().pss
    return sum(safeddp.gather([own]))


def compare(local_rank, path):
    model = network()
    loaders = {
        "stock": lambda: model.load_state_dict(torch.load(path, map_location="cpu")),
        "safeddp": lambda: safeddp.load_weights(model, path),
    }

    def memory(load):
        before, peaks = total_pss(), []
        with model.register_load_state_dict_post_hook(lambda *_: peaks.append(total_pss())):
            load()
        return (peaks[0] - before) / path.stat().st_size

    def seconds(load):
        dist.barrier()
        start = time.perf_counter()
        load()
        dist.barrier()
        return time.perf_counter() - start

    with contextlib.redirect_stdout(io.StringIO()):
        sizes = {name: memory(loaders[name]) for name in ("safeddp", "stock")}  # stock's freed heap would hide a rise
        times = interleave({name: lambda load=load: seconds(load) for name, load in loaders.items()}, 7)
    return sizes, times


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        torch.save(network().state_dict(), path := Path(folder, "weights.pt"))
        sizes, times = safeddp.launch(compare, (path,), RANKS)[0]
    for name in sizes:
        print(f"{name}: PSS rises by {sizes[name]:.2f} times the file; {statistics.median(times[name]):.2f} s")
    print(f"time over stock's: {ratio(times['safeddp'], times['stock'])}")
