"""sliding_window_inference beside MONAI's: peak memory and time with `finish`, and one volume on two ranks.

Memory is the growth of the peak resident size in a process of its own, from before the input is made.
"""

import multiprocessing
import re
import statistics
import time
from functools import partial
from pathlib import Path

import monai.inferers
import torch
import torch.distributed as dist
from monai.networks.nets import UNet
from timing import interleave, ratio

import safeddp

ROI, CLASSES = (64, 64, 64), 32


def labels(logits):
    return logits.argmax(1, keepdim=True).byte()


CONTENDERS = {
    "safeddp": partial(safeddp.sliding_window_inference, finish=labels),
    "MONAI": lambda *args: labels(monai.inferers.sliding_window_inference(*args)),
    "MONAI, buffer_steps=1": lambda *args: labels(
        monai.inferers.sliding_window_inference(*args, buffer_steps=1, buffer_dim=0)
    ),
}


def mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@torch.no_grad()
def measure(name, length):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torch.nn.Conv3d(1, CLASSES, 1)
    model(torch.ones(1, 1, 8, 8, 8))
    Path("/proc/self/clear_refs").write_text("5")
    before, image = mib("VmRSS"), torch.randn(1, 1, length, 160, 160)
    start = time.perf_counter()
    result = CONTENDERS[name](image, ROI, 1, model)
    return mib("VmHWM") - before, time.perf_counter() - start, int(result.numpy().sum(dtype="int64"))


def in_a_process(*args):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(measure, args)


@torch.no_grad()
def two_ranks(local_rank):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, image = UNet(3, 1, 3, (16, 32, 64), (2, 2), num_res_units=1).eval(), torch.randn(1, 1, 256, 160, 160)

    def seconds(call):
        dist.barrier()
        start = time.perf_counter()
        call(image, ROI, 1, model)
        dist.barrier()
        return time.perf_counter() - start

    calls = {
        "one": lambda *args: local_rank or CONTENDERS["MONAI"](*args),
        "two": partial(CONTENDERS["safeddp"], across_ranks=True),
    }
    times = interleave({name: partial(seconds, call) for name, call in calls.items()}, 5)
    speed = ratio(times["one"], times["two"])
    return (
        f"One volume on 2 ranks takes {statistics.median(times['two']):.1f} s, and is {speed} times as fast as on one."
    )


if __name__ == "__main__":
    found = interleave({name: partial(in_a_process, name, 640) for name in CONTENDERS}, 3, warm_up=0)
    print("| 640x160x160 | Peak MiB | Seconds | Memory / safeddp | Time / safeddp | Sum of the labels |")
    for name, rounds in found.items():
        own, ours = (list(zip(*each, strict=True)) for each in (rounds, found["safeddp"]))
        cells = [
            f"{statistics.median(own[0]):.0f}",
            f"{statistics.median(own[1]):.1f}",
            ratio(own[0], ours[0]),
            ratio(own[1], ours[1]),
        ]
        print(f"| {name} | {' | '.join(cells)} | {own[2][0]} |")
    added = in_a_process("safeddp", 6400)[0] - statistics.median(each[0] for each in found["safeddp"])
    print(f"Ten times as long adds {added:.0f} MiB. Its input and labels add {5760 * 160 * 160 * 5 / 2**20:.0f}.")
    print(safeddp.launch(two_ranks, nprocs=2, backend="gloo")[0])
