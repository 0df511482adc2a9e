"""What the checks cost on two ranks, and what the timing does, as a share of a step, and whether their memory grows.

A whole step is too noisy to resolve half a percent. So the CPU time of the checks' own code is summed, on the thread
that trains and on rank 0's comparing thread. To that is added what the patches alone cost, with a tiny model.
"""

import argparse
import statistics
import threading
import time
import tracemalloc
from functools import partial, wraps

import torch
from bench_training import WORKLOADS
from monai.data import MetaTensor
from monai.losses import DiceCELoss
from timing import interleave

import safeddp
from safeddp.diagnostics.observer import Observer
from safeddp.distributed import ranks
from safeddp.session import table

# The network, the shape of a case, and the steps. The smaller cases are those of bench_training.py.
LOOPS = [
    ("UNet", (1, 32, 32, 32), 200),
    ("UNet", (1, 64, 64, 64), 40),
    ("SwinUNETR", (1, 64, 32, 32), 40),
    ("MIL", (4, 3, 32, 32), 200),
    ("MIL", (8, 3, 96, 96), 40),
]

TIMING = ["step_timing", "stall_notice"]
CHECKS = [each.name for each in table.CHECKS]


class Stopwatch(threading.local):
    is_running = False
    spent = []  # noqa: RUF012  # one list for all threads

    def around(self, function):
        @wraps(function)
        def timed(*args, **kwargs):
            if self.is_running:
                return function(*args, **kwargs)
            self.is_running, start = True, time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                self.is_running = False
                self.spent.append(time.thread_time() - start)

        return timed


def loop(network, shape, label, loss, batch_size):
    """Return a function that trains for some steps, and returns their wall time."""
    model, device = safeddp.prepare(network, sync_batchnorm=False), safeddp.context().device
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    scans = torch.rand(64, *shape, generator=torch.Generator().manual_seed(0))
    images = [MetaTensor(each, meta={"filename_or_obj": f"case{index}.nii"}) for index, each in enumerate(scans)]
    loader = safeddp.train_loader([{"image": each, "label": label} for each in images], batch_size)
    batches = (batch for _ in loader.epochs(10**6) for batch in loader)

    def train(steps):
        total = 0
        for _ in range(steps):
            batch, start = next(batches), time.perf_counter()
            optimizer.zero_grad()
            loss(model(batch["image"]), batch["label"].to(device)).backward()
            optimizer.step()
            total += time.perf_counter() - start
        return total

    return train


def tiny():
    return loop(torch.nn.Linear(4, 1), (4,), torch.ones(1), torch.nn.MSELoss(), 2)


def own_time(rank, loops):
    watch, checks, found = Stopwatch(), ranks.session().checks, {}
    Observer.safely, checks._compare = watch.around(Observer.safely), watch.around(checks._compare)
    Observer.guarded = watch.around(Observer.guarded)  # which the thread calls
    checks.observer.after_event = watch.around(checks.observer.after_event)
    for name, shape, length in loops:
        workload = WORKLOADS[name]
        if workload.is_bag:
            data = shape, torch.ones(1), torch.nn.BCEWithLogitsLoss()
        else:
            data = shape, torch.ones(shape), DiceCELoss(to_onehot_y=True, softmax=True)
        train, parts = loop(workload.network(), *data, workload.batch_size), []
        for steps in (length // 2,) * 2:
            watch.spent.clear()
            parts.append((train(steps) / steps, sum(watch.spent) / steps))
        found[f"{name} | {'x'.join(map(str, shape))} | {length}"] = parts
    return found


def patches_and_memory(rank):
    train, checks = tiny(), ranks.session().checks

    def cpu_time(has_patches):
        checks.observer.is_on = False
        for source, patch in checks._sources.items():
            patch.close()
            if has_patches:
                source(patch, checks.observer)
        start = time.thread_time()
        train(200)
        return (time.thread_time() - start) / 200

    sizes = []
    tracemalloc.start()
    for steps in (1_000, 4_000):
        train(steps)
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/safeddp/*")])
        sizes.append(sum(each.size for each in ours.traces))
    tracemalloc.stop()
    times = interleave({has: partial(cpu_time, has) for has in (True, False)}, 20)
    return statistics.median(ours - bare for ours, bare in zip(*times.values(), strict=True)), sizes


def measure(loops, disable):
    patches, sizes = safeddp.launch(patches_and_memory, nprocs=2, disable=disable)[0]
    print(f"The patches alone take {1e6 * patches:.0f} µs of a step.")
    print(f"safeddp holds {sizes[0] / 1024:.0f} KiB after 1,000 steps, and {sizes[1] / 1024:.0f} KiB after 5,000.")
    print("| Network | Case | Steps | Step, ms | Cost / step, first half | Second half |")
    for name, parts in safeddp.launch(own_time, (loops,), nprocs=2, disable=disable)[0].items():
        shares = [f"{(spent + patches) / step:.2%} ({1e6 * spent:.0f} µs)" for step, spent in parts]
        print(f"| {name} | {1000 * parts[1][0]:.0f} | {' | '.join(shares)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the start of a network's name")
    loops = [each for each in LOOPS if each[0].startswith(parser.parse_args().only)]
    print("The checks:")
    measure(loops, disable=TIMING)
    print("The timing and the stall notice:")
    measure([(name, shape, steps // 2) for name, shape, steps in loops], disable=CHECKS)


if __name__ == "__main__":
    main()
