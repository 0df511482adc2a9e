"""What a whole training step costs the host on two NCCL ranks, beside stock DDP with torch's SyncBatchNorm.

Without a GPU, run it as `python -m tests.gpu_sim 2 python benchmarks/bench_host.py`. There torch's own host code runs,
and kernels and collectives do nothing. The images are small, since the host's work does not depend on their size.
Stock and safeddp each have two processes of their own, which take turns. On a real GPU the host spins while it
waits, so there the wall time is the figure to read.
"""

import collections
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
import warnings
from functools import partial

import torch
import torch.distributed as dist
from monai.losses import DiceCELoss
from monai.networks.nets import MILModel, SwinUNETR, UNet
from timing import interleave, ratio
from torch import nn
from torch.cuda import _gpu_trace
from torch.utils._python_dispatch import TorchDispatchMode

import safeddp
from safeddp.launcher.launcher import Launcher
from safeddp.session.platform import SharedGpu

IS_SIMULATED = "SIM_GPUS" in os.environ
ROUNDS, STEPS = (24, 5) if IS_SIMULATED else (6, 3)  # ranks that share a real GPU take milliseconds for a collective
# The network, its loss, and the shapes of a rank's images and labels.
NETWORKS = {
    "UNet": lambda: (
        UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, norm="batch"),
        DiceCELoss(softmax=True),
        (2, 1, 16, 16, 16),
        (2, 2, 16, 16, 16),
    ),
    "SwinUNETR": lambda: (
        SwinUNETR(1, 2, feature_size=12, spatial_dims=3),
        DiceCELoss(softmax=True),
        (1, 1, 64, 32, 32),
        (1, 2, 64, 32, 32),
    ),
    "MIL, ResNet-50": lambda: (
        MILModel(1, "att", False, "resnet50"),
        nn.BCEWithLogitsLoss(),
        (1, 2, 3, 32, 32),
        (1, 1),
    ),
}
NO_KERNEL = ("empty", "new_empty", "detach", "_local_scalar", "record_stream", "set_", "_unsafe_view")


class Counts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = collections.Counter(launches=0, collectives=0, events=0)
        torch._C._activate_gpu_trace()  # for good, and it slows each event down, so the times are taken first
        _gpu_trace.register_callback_for_event_record(lambda *_: self.found.update(["events"]))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            self.found["collectives"] += 1
        elif operator.namespace == "aten" and not (operator.is_view or operator.__name__.startswith(NO_KERNEL)):
            self.found["launches"] += any(
                getattr(each, "is_cuda", False) for each in torch.utils._pytree.tree_leaves(args)
            )
        return operator(*args, **kwargs or {})


def training(name, is_ours):
    """Return a function that takes some steps."""
    torch.manual_seed(0)
    network, criterion, *shapes = NETWORKS[name]()
    torch.manual_seed(dist.get_rank())
    cases = [[torch.rand(shape).pin_memory() for shape in shapes] for _ in range(STEPS)]
    if is_ours:
        model = safeddp.prepare(network)
    else:
        network = nn.SyncBatchNorm.convert_sync_batchnorm(network).cuda()
        model = nn.parallel.DistributedDataParallel(network, device_ids=[torch.cuda.current_device()])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def steps(count=STEPS):
        for batch in torch.utils.data.DataLoader(cases[:count], batch_size=None):
            images, labels = (each.cuda(non_blocking=True) for each in batch)
            optimizer.zero_grad()
            criterion(model(images), labels).backward()
            optimizer.step()

    steps(2)  # DDP arranges its buckets anew in the second step
    return steps


def serve(rank, pipes, is_ours):
    trainings = {name: training(name, is_ours) for name in NETWORKS}
    if IS_SIMULATED:
        warnings.simplefilter("ignore", safeddp.SafeDDPWarning)  # about the values, which are wrong from here on
        sys.modules["torch.simulated_operators"].stop_computing()
    while request := pipes[rank].recv():
        name, counts = request
        if counts:
            with Counts() as mode:
                trainings[name]()
            pipes[rank].send({kind: round(count / STEPS) for kind, count in mode.found.items()})
            continue
        start, cpu_start = time.perf_counter(), time.process_time()
        trainings[name]()
        cpu = time.process_time() - cpu_start
        torch.cuda.synchronize()
        pipes[rank].send((cpu / STEPS, (time.perf_counter() - start) / STEPS))


def stock_rank(rank, pipes, store):
    os.environ.update(RANK=str(rank), NCCL_SOCKET_IFNAME="lo")
    SharedGpu().set_up_rank()
    torch.set_num_threads(1)
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
    serve(rank, pipes, False)
    dist.destroy_process_group()


def main(store):
    (stock, of_stock), (ours, of_ours) = (
        zip(*(multiprocessing.Pipe() for _ in range(2)), strict=True) for _ in range(2)
    )
    peers = torch.multiprocessing.spawn(stock_rank, (of_stock, store), nprocs=2, join=False, daemon=True)
    job = threading.Thread(
        target=Launcher(SharedGpu()).launch, args=(serve, (of_ours, True), 2, {"warn_after": 600}), daemon=True
    )
    job.start()

    def ask(pipes, request):
        for pipe in pipes:
            pipe.send(request)
        while request and not all(pipe.poll(0.5) for pipe in pipes):
            if peers.join(0) or not job.is_alive():
                sys.exit("A rank has failed.")
        return request and [pipe.recv() for pipe in pipes][0]  # noqa: RUF015

    sides = {"stock": stock, "safeddp": ours}
    print(f"On {'simulated' if IS_SIMULATED else 'real'} GPUs. Each pair is stock's, and then safeddp's.")
    print("| Step | Host CPU, ms | Its ratio | Ratio of wall times |")
    for name in NETWORKS:
        found = interleave({side: partial(ask, pipes, (name, False)) for side, pipes in sides.items()}, ROUNDS, 2)
        cpu, wall = ({side: [each[index] for each in found[side]] for side in sides} for index in range(2))
        medians = ", ".join(f"{1000 * statistics.median(each):.1f}" for each in cpu.values())
        print(f"| {name} | {medians} |", *(f"{ratio(each['safeddp'], each['stock'])} |" for each in (cpu, wall)))
    print("| Step | Launches | Collectives | Events |")
    for name in NETWORKS:
        theirs, own = (ask(pipes, (name, True)) for pipes in sides.values())
        print(f"| {name} |", *(f"{theirs[kind]}, {own[kind]} |" for kind in theirs))
    ask(stock + ours, None)
    job.join()
    peers.join()


if __name__ == "__main__":
    if not torch.cuda.device_count():
        print(f"No GPU is visible.\n{__doc__}")
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(f"{folder}/store")
