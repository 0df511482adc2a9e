"""The script that the cluster tests start: `job.py [--nprocs N] [--own-flags NODE] scenario...`.

Importing torch takes seconds, so a task forks once for each scenario. The fork's output goes to
`<scenario>.<task>.log`, and its exit status to `<scenario>.<task>.status`.
"""

import argparse
import atexit
import ctypes
import json
import os
import signal
import sys
import time
import warnings
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import safeddp
from tests.helpers import wait_until


def ones(size, dtype=None):
    return torch.ones(size, dtype=dtype, device=safeddp.context().device)


def healthy(rank):
    if rank == 1:
        ctypes.PyDLL(None).sleep(4)  # with the GIL held, and for longer than lost_after
    steps = 0
    while not safeddp.should_stop():
        steps += 1
        if (rank, steps) == (1, 5):
            os.kill(os.getpid(), signal.SIGUSR1)
    total = ones(1) + rank
    dist.all_reduce(total)
    listening = sorted({each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"})
    numbers = [int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")]
    found = {"numbers": numbers, "total": total.item(), "steps": steps, "pid": os.getpid(), "listening": listening}
    return {**found, "backend": dist.get_backend(), "device": str(total.device)}


def infers(rank):
    from tests.inference.test_windows import compare, labels

    def write(case, folder):
        (folder / f"{case}.txt").write_text(str(rank))
        return case, rank

    rows = safeddp.map_cases(write, list(range(9)), out="predictions", resume=True, depends_on=1, progress=False)
    assert [case for case, _ in rows] == list(range(9)) and [by for _, by in rows[:2]] == [0, 1]
    assert [int(Path(f"predictions/{case}.txt").read_text()) for case in range(9)] == [by for _, by in rows]
    warnings.filterwarnings("ignore", "Using a non-tuple sequence", module="monai.inferers")  # in 1.5
    compare(((1, 1, 13, 9), [4, 4], 2, "dict", {}), across_ranks=True, finish=labels)


def outlives_rank_zero(rank):
    time.sleep(4 if rank else 0)


def leaves_abruptly(rank):
    os._exit(0) if rank else time.sleep(3)


def goes_first_on_each_node(rank):
    for per_node in False, True:
        with safeddp.main_first(per_node=per_node):
            Path(f"inside.{per_node}.{rank}").touch()
            if per_node:  # each of the two is its node's first, so they meet inside
                wait_until(Path(f"inside.True.{1 - rank}").exists)
            elif rank == 0:
                time.sleep(1)
                assert not Path("inside.False.1").exists()


def drifts(rank):
    model = safeddp.prepare(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        model(ones(4)).sum().backward()
        optimizer.param_groups[0]["lr"] += rank * (step == 2)  # so only the last notes show it
        optimizer.step()


def straggles(rank):
    model = safeddp.prepare(torch.nn.Linear(4, 1))
    for _ in range(10):
        time.sleep(0.15 * rank)
        model(ones(4)).sum().backward()


def stands_still(rank):
    time.sleep(5)


def swapped(rank):
    dist.broadcast(ones(3), 0) if rank == dist.get_world_size() - 1 else dist.all_reduce(ones(3))


def garbage(rank):
    dist.all_reduce(torch.ones(3, dtype=torch.int32 if rank else torch.float32))


def sizes(rank):
    dist.all_reduce(torch.ones(30 if rank else 3))


def returns(rank):
    if rank == 0:
        atexit.register(Path("returned").touch)
    else:
        wait_until(Path("returned").exists)
        dist.barrier()


def deadlock(rank):
    group = dist.new_group()
    dist.all_reduce(torch.ones(1), group=group if rank else None)


def late(rank):
    time.sleep(600 if rank else 0)
    dist.barrier()


def stalls(rank):
    dist.barrier()
    total = ones(1)
    torch.cuda._sleep(rank * 40 * 10**9)
    dist.all_reduce(total)
    total.item()


def skips_backward(rank):
    model = safeddp.prepare(torch.nn.Linear(8, 8))
    for step in range(4):
        loss = model(ones(8)).sum()
        if (rank, step) != (1, 3):
            loss.backward()
        dist.all_reduce(ones(1))
    time.sleep(600)


def raises(rank):
    if rank == dist.get_world_size() - 1:
        raise ValueError("bad scan")
    time.sleep(600)


def abandons(rank):
    try:
        dist.barrier()
        if rank == dist.get_world_size() - 1:
            raise ValueError("bad scan")
        dist.barrier()
    finally:
        dist.destroy_process_group()


def killed(rank):
    if rank == dist.get_world_size() - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)


def trains(rank):
    Path(f"ready{rank}").touch()
    for _ in range(6000):
        dist.all_reduce(torch.ones(1))
        time.sleep(0.1)


def main_worker(local_rank, scenario, args):
    if args.own_flags is not None:
        rank = args.own_flags * args.nprocs + local_rank
        dist.init_process_group("nccl", "tcp://node0:23456", world_size=2 * args.nprocs, rank=rank)
    return globals()[scenario](dist.get_rank())


def run(scenario, args):
    timeouts = {"warn_after": 1, "timeout": 4} if scenario in ("late", "stalls") else {}
    options = {"straggles": {"profile": True}, "stands_still": {"warn_after": 1}}.get(scenario, timeouts)
    results = safeddp.launch(main_worker, (scenario, args), args.nprocs, lost_after=3, **options)
    print("results", json.dumps([os.getpid(), results]))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--nprocs", type=int)
    parser.add_argument("--own-flags", type=int)
    parser.add_argument("scenarios", nargs="+")
    args = parser.parse_args()
    numbers = [
        ("RANK", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ]
    found = (map(int, (os.environ[rank], os.environ[size])) for rank, size in numbers if size in os.environ)
    task, tasks = next(found, (0, 1) if args.own_flags is None else (args.own_flags, 2))
    safeddp.launch  # noqa: B018  # imported once, before the forks
    for scenario in args.scenarios:
        Path(f"{scenario}.{task}.begun").touch()
        while len(list(Path().glob(f"{scenario}.*.begun"))) < tasks:
            time.sleep(0.02)
        if os.fork() == 0:
            log = os.open(f"{scenario}.{task}.log", os.O_WRONLY | os.O_CREAT)
            for fd in (1, 2):
                os.dup2(log, fd)
            run(scenario, args)
            sys.exit()
        Path(f"{scenario}.{task}.status").write_text(str(os.waitstatus_to_exitcode(os.wait()[1])))


if __name__ == "__main__":
    main()
