"""How busy 8 ranks are with cases of uneven cost, and what map_cases itself costs. Sleeps stand for a GPU's work.

Busy is the work's sum over 8 times the time until the last rank is done. The fixed divisions make no call while they
work, so theirs follows from each rank's share. map_cases is timed, with its set-up and its exchange of results.
"""

import statistics
import tempfile
import time

import numpy as np
import timing  # noqa: F401  # for its environment
import torch.distributed as dist
from accelerate.data_loader import BatchSamplerShard
from monai.data import partition_dataset
from torch.utils.data import BatchSampler, DistributedSampler

import safeddp

RANKS, CASES, LISTS, SECONDS = 8, 40, 8, 1  # the last is the median case's


def busy(costs, own):
    return sum(costs) / RANKS / safeddp.reduce(float(sum(costs[each] for each in own)), "max")


def evaluation(costs):
    cases, rank = list(range(CASES)), dist.get_rank()
    shares = {
        "DistributedSampler": DistributedSampler(cases, shuffle=False),
        "partition_dataset": partition_dataset(cases, num_partitions=RANKS)[rank],
        "Accelerate": [index for (index,) in BatchSamplerShard(BatchSampler(cases, 1, False), RANKS, rank)],
        "eval_loader": safeddp.eval_loader(cases).sampler,
        "eval_loader(cost=)": safeddp.eval_loader(cases, cost=costs).sampler,
    }
    found = {name: busy(costs, share) for name, share in shares.items()}
    dist.barrier()
    start = time.perf_counter()
    safeddp.map_cases(time.sleep, costs, cost=costs, progress=False)
    return {**found, "map_cases": sum(costs) / RANKS / safeddp.reduce(time.perf_counter() - start, "max")}


def training(tiles):
    """Each step waits for its largest bag."""
    bags = list(range(len(tiles)))
    found = {}
    for name, own in (
        ("DistributedSampler", DistributedSampler(bags)),
        ("cost=", safeddp.train_loader(bags, cost=tiles).sampler),
    ):
        steps = safeddp.gather(tiles[list(own)][None])
        found[name] = steps.mean(0).sum() / steps.max(0).sum()
    return found


def means(rows):
    return ", ".join(f"{name} {statistics.fmean(row[name] for row in rows):.0%}" for name in rows[0])


def balance(local_rank):
    random = np.random.default_rng(0)
    lists = [(SECONDS * random.lognormal(0, 0.8, CASES)).tolist() for _ in range(LISTS)]
    safeddp.map_cases(abs, [0] * RANKS, progress=False)  # for the imports
    lines = [
        f"{kind}: {means([evaluation(order(each)) for each in lists])}"
        for kind, order in (("sorted", sorted), ("mixed", list))
    ]
    return [
        *lines,
        f"400 bags of 4 to 500 tiles: {means([training(random.integers(4, 501, 400)) for _ in range(LISTS)])}",
    ]


def write(case, folder):
    (folder / f"{case['name']}.txt").touch()
    return {"case": case["name"], "dice": 0.9}


def overhead(local_rank, folder):
    def seconds(function, count, **options):
        cases, start = [{"name": f"case{index}"} for index in range(count)], time.perf_counter()
        safeddp.map_cases(function, cases, progress=False, **options)
        return time.perf_counter() - start

    seconds(dict, 2)
    lines = [f"{count} cases: {1000 * seconds(dict, count) / count:.2f} ms a case" for count in (7_000, 70_000)]
    first, again = (seconds(write, 7_000, out=folder, resume=True, depends_on=1) for _ in range(2))
    return [*lines, f"7000 cases with out=: {first / 7:.2f} ms a case. The finished folder reopens in {again:.1f} s."]


if __name__ == "__main__":
    print(*safeddp.launch(balance, nprocs=RANKS, backend="gloo")[0], sep="\n")
    with tempfile.TemporaryDirectory() as out:
        print(*safeddp.launch(overhead, (out,), nprocs=2, backend="gloo")[0], sep="\n")
