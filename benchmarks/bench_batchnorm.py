"""Synchronized batch norm on two ranks: collectives per step against torch's, and time.

torch's layer runs only on a GPU. On the CPU its own Python code is counted with stand-ins for its kernels, and the time
is set against batch norm that is not synchronized.
"""

import collections
import contextlib
import copy
import time
from unittest import mock

import torch
import torch.distributed as dist
from monai.networks.nets import MILModel, UNet
from timing import interleave, ratio
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm
from torch.nn.parallel import DistributedDataParallel

import safeddp

NETWORKS = {
    "UNet": (lambda: UNet(3, 1, 2, (16, 32, 64), (2, 2), num_res_units=2, norm="batch"), (2, 1, 32, 32, 32)),
    "MIL": (lambda: MILModel(1, "att", False, "resnet18"), (2, 4, 3, 32, 32)),
}
KERNELS = {
    "batch_norm_stats": lambda x, eps: (x.new_zeros(x.shape[1]), x.new_ones(x.shape[1])),
    "batch_norm_gather_stats_with_counts": lambda x, means, scales, *_: (means[0], scales[0]),
    "batch_norm_elemt": lambda x, *_: x.clone(),
    "batch_norm_backward_reduce": lambda grad, x, *_: [x.new_zeros(x.shape[1]) for _ in range(4)],
    "batch_norm_backward_elemt": lambda grad, *_: grad,
}


def through_torchs_function(layer, x):
    buffers = layer.running_mean, layer.running_var
    return SyncBatchNorm.apply(x, layer.weight, layer.bias, *buffers, layer.eps, layer.momentum, dist.group.WORLD, 2)


def step(model, batch):
    dist.barrier()
    start = time.perf_counter()
    loss = model(batch).sum()
    loss.backward()
    loss.item()
    return time.perf_counter() - start


def collectives(model, batch):
    for _ in range(2):  # DDP arranges its buckets anew in the second step
        step(model, batch)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(batch).sum().backward()
    return dict(
        collections.Counter(each.name.partition(":")[2] for each in profile.events() if each.name.startswith("gloo:"))
    )


def main_worker(local_rank):
    device, lines = safeddp.context().device, []
    for name, (build, shape) in NETWORKS.items():
        network, batch = build().to(device), torch.randn(shape, device=device)
        ours, on_gpu = safeddp.prepare(copy.deepcopy(network)), device.type == "cuda"
        peer = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(network) if on_gpu else network)
        with contextlib.ExitStack() as stack:
            if not on_gpu:
                stack.enter_context(mock.patch.multiple(torch, **KERNELS))
                stack.enter_context(
                    mock.patch.object(nn.modules.batchnorm._BatchNorm, "forward", through_torchs_function)
                )
            theirs = collectives(peer, batch)
        times = interleave({each: lambda each=each, batch=batch: step(each, batch) for each in (ours, peer)}, 40)
        against = "torch's" if on_gpu else "unsynchronized"
        lines.append(f"{name}: safeddp {collectives(ours, batch)}, torch {theirs}")
        lines.append(f"{name}: time / {against} {ratio(times[ours], times[peer])}")
    return lines


if __name__ == "__main__":
    print("\n".join(safeddp.launch(main_worker, nprocs=2, backend="gloo", disable=["sync_batchnorm"])[0]))
