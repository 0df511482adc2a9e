"""What the desync monitor costs on two ranks, beside TORCH_DISTRIBUTED_DEBUG=DETAIL, and how soon it reports.

It measures should_stop() too.
"""

import argparse
import os
import statistics
import tempfile
import time
import timeit
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from timing import interleave, ratio

import safeddp
from safeddp.diagnostics.desync.local import hooks
from safeddp.distributed import ranks


class Switch:
    """Turns the default group's recording off and on, so that both are measured in one process, in turns."""

    def __init__(self):
        self.history = ranks.session().monitor.default_history

    def without(self, measure):
        history, group = self.history, dist.group.WORLD
        if hooks.HAS_HOOKS:
            group.unregister_pre_hook(hooks._HOOK_ID)
        else:
            del history.open[group]
        try:
            return measure()
        finally:
            history.register()


def collectives(count, group=None):
    """Return the calling thread's CPU time and the wall time per collective, in microseconds."""
    value = torch.ones(1)
    cpu, wall = time.thread_time(), time.perf_counter()
    for _ in range(count):
        dist.all_reduce(value, group=group)
    return (time.thread_time() - cpu) / count * 1e6, (time.perf_counter() - wall) / count * 1e6


def costs(local_rank, million):
    from monai.networks.nets import UNet

    switch, lines = Switch(), []
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    detail = dist.new_group()
    dist.set_debug_level(dist.DebugLevel.OFF)
    contenders = {
        "stock": lambda: switch.without(lambda: collectives(500)),
        "monitor": lambda: collectives(500),
        "DETAIL": lambda: collectives(100, detail),
    }
    found = interleave(contenders, 15)
    extra = {}
    for name in ("monitor", "DETAIL"):
        extra[name] = statistics.median(
            ours[0] - stock[0] for ours, stock in zip(found[name], found["stock"], strict=True)
        )
        walls = ratio(*([each[1] for each in found[which]] for which in (name, "stock")))
        lines.append(f"{name}: {extra[name]:.1f} us more CPU per collective; wall time over stock's {walls}")

    model = safeddp.prepare(UNet(3, 1, 2, (8, 16, 32), (2, 2), num_res_units=2, norm="batch"))
    batch = torch.randn(2, 1, 32, 32, 32)

    def step():
        start = time.perf_counter()
        model(batch).mean().backward()
        return time.perf_counter() - start

    found = interleave({"stock": lambda: switch.without(step), "monitor": step}, 150)
    before = switch.history.count
    step()
    count, seconds = switch.history.count - before, statistics.median(found["stock"])
    lines.append(
        f"UNet step of {seconds * 1e3:.0f} ms and {count} collectives: {ratio(found['monitor'], found['stock'])} "
        f"of stock's time; the CPU cost comes to {count * extra['monitor'] / seconds / 1e4:.2f}%"
    )

    stop = statistics.median(timeit.repeat(safeddp.should_stop, number=1, repeat=500))
    lines.append(f"should_stop(): {stop * 1e6:.0f} us, or {stop / seconds:.2%} of that step")

    sizes = []
    for _ in range(10):
        collectives(million // 10)
        sizes.append(psutil.Process().memory_info().rss / 2**20)
    lines.append(f"RSS after {million // 10} collectives: {sizes[0]:.1f} MiB; after {million}: {sizes[-1]:.1f} MiB")
    return lines


def fault(rank, kind, folder):
    model, group = safeddp.prepare(torch.nn.Linear(3, 2)), dist.new_group()
    for _ in range(3):
        model(torch.ones(3)).sum().backward()
    Path(folder, "began").write_text(str(time.monotonic()))
    if kind == "different operations":
        dist.all_reduce(torch.ones(1)) if rank else dist.broadcast(torch.ones(1), 0)
    elif kind == "one batch more":
        model(torch.ones(3)).sum().backward() if rank else dist.barrier()
    elif kind == "one rank returns" and rank:
        dist.barrier()
    elif kind == "different groups":
        dist.barrier(group if rank else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collectives", type=int, default=1_000_000)
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print("\n".join(safeddp.launch(costs, (args.collectives,), 2)[0]), flush=True)
    for kind in ("different operations", "one batch more", "one rank returns", "different groups"):
        with tempfile.TemporaryDirectory() as folder:
            try:
                safeddp.launch(fault, (kind, folder), 2)
            except safeddp.DesyncError:
                print(
                    f"{kind}: the job is over after {time.monotonic() - float(Path(folder, 'began').read_text()):.2f} s"
                )
            else:
                raise SystemExit(f"{kind} was not reported")


if __name__ == "__main__":
    main()
