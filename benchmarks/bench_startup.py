"""Seconds from the command to the first collective, for a script that imports MONAI."""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import interleave, ratio

SCRIPT = """
import os, sys, time
import monai, torch, torch.distributed as dist
how, count, port = sys.argv[1], int(sys.argv[2]), sys.argv[3]

def main_worker(rank):
    if how == "mp.spawn":
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", world_size=count, rank=rank)
    elif how == "torchrun":
        dist.init_process_group("gloo")
    elif how == "Fabric":
        import lightning
        lightning.Fabric(accelerator="cpu", devices=count, strategy="ddp").launch()
    elif how == "Accelerate":
        import accelerate
        accelerate.Accelerator(cpu=True)
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == count
    os.write(1, f"reached {time.time()}\\n".encode())
    dist.destroy_process_group()

if __name__ == "__main__":
    if how == "mp.spawn":
        torch.multiprocessing.spawn(main_worker, nprocs=count)
    elif how == "launch":
        import safeddp
        safeddp.launch(main_worker, nprocs=count)
    else:
        main_worker(None)
"""


def commands(count, port):
    """Return what comes between `python` and the script."""
    meeting = ["--num_processes", count, "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    return {
        "mp.spawn": [],
        "launch": [],
        "safeddp run --nprocs": ["-m", "safeddp", "run", "--nprocs", count],
        "torchrun": ["-m", "torch.distributed.run", "--nproc-per-node", count, "--master-port", port],
        "Fabric": [],
        # Its launcher for CPUs needs MPI. The one for GPUs starts the same processes with or without any.
        "Accelerate": ["-m", "accelerate.commands.launch", "--multi_gpu", *meeting],
    }


def seconds(script, how, count):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, *commands(count, port)[how], script, how, count, port]
    start, env = time.time(), {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, timeout=300)
    times = [float(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("reached")]
    assert len(times) == count, done.stderr
    return max(times) - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(SCRIPT)
        seconds(script, "Fabric", 2)  # warms the file cache
        for count in (2, 4):
            contenders = {how: lambda how=how, count=count: seconds(script, how, count) for how in commands(0, 0)}
            found = interleave(contenders, rounds, warm_up=0)
            for how, times in found.items():
                print(
                    f"| {count} | {how} | {statistics.median(times):.1f} s | {ratio(times, found['mp.spawn'])} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
