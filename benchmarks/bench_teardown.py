"""Seconds from a fault until the job's last process is gone, for mp.spawn and for launch.

Two ranks have two loader workers each. Rank 0 is blocked in a collective when the fault comes.
"""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

FAULTS = ["rank raises", "rank is killed", "Ctrl-C", "parent is killed"]
GIVE_UP_SECONDS = 15
ROUNDS = 3


class Scans:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(3 if index > 1 else 0)  # a slow sample, so the workers are busy
        return index


def worker(rank, launcher, fault, folder):
    import torch
    import torch.distributed as dist

    if launcher == "stock":
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for _ in torch.utils.data.DataLoader(Scans(), num_workers=2, multiprocessing_context="fork"):
        dist.barrier()
        if rank == 1:
            Path(folder, "ready").touch()
            while not Path(folder, "go").exists():
                time.sleep(0.002)
            if fault == "rank raises":
                raise ValueError("fault")
            if fault == "rank is killed":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(600)
        dist.barrier()


def job(launcher, *args):
    import torch.multiprocessing as mp

    import safeddp

    signal.signal(signal.SIGINT, signal.default_int_handler)
    (mp.spawn if launcher == "stock" else safeddp.launch)(worker, args=(launcher, *args), nprocs=2)


def running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def measure(launcher, fault):
    with tempfile.TemporaryDirectory() as folder:
        parent = subprocess.Popen(
            [sys.executable, __file__, launcher, fault, folder],
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "TMPDIR": folder},
        )
        while not Path(folder, "ready").exists():
            if parent.poll() is not None:
                sys.exit(f"the {launcher} job ended before its fault")
            time.sleep(0.01)
        family = psutil.Process(parent.pid).children(recursive=True)
        start = time.monotonic()
        Path(folder, "go").touch()
        if fault == "Ctrl-C":
            os.killpg(parent.pid, signal.SIGINT)  # as a terminal does
        elif fault == "parent is killed":
            parent.kill()
        # Stock's resource tracker lives as long as the parent does, so it is left out.
        watched = [each for each in family if "resource_tracker" not in command_of(each)]
        while any(map(running, watched)) and time.monotonic() < start + GIVE_UP_SECONDS:
            time.sleep(0.005)
        seconds = time.monotonic() - start
        for process in filter(running, watched):
            process.kill()
        parent.wait()
        return seconds


def command_of(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def main():
    print(f"Seconds until every process is gone: median (worst) of {ROUNDS}; {GIVE_UP_SECONDS} means still there")
    for fault in FAULTS:
        stock, ours = zip(*((measure("stock", fault), measure("safeddp", fault)) for _ in range(ROUNDS)), strict=True)
        cells = [f"{statistics.median(each):5.2f} ({max(each):5.2f})" for each in (stock, ours)]
        ratio = statistics.median(ours) / statistics.median(stock)
        print(f"  {fault:<18} mp.spawn {cells[0]}   launch {cells[1]}   ratio {ratio:.3f}")


if __name__ == "__main__":
    job(*sys.argv[1:]) if sys.argv[1:] else main()
