"""The other tests rest on these. Where there are real GPUs, this checks the simulator's model against them."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from tests.gpu.probes import contexts, host_waits, keep_gpu_busy, ones
from tests.helpers import failure

pytestmark = [pytest.mark.gpu, pytest.mark.internals]


def collectives(backend):
    rank = int(os.environ["RANK"])
    device = torch.device("cuda", rank % torch.cuda.device_count()) if backend == "nccl" else torch.device("cpu")
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    found = []
    for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.uint8):
        own = (torch.arange(4) * (rank + 2)).to(device, dtype)
        total, largest, sent, dealt, parts = own.clone(), own.clone(), own.clone(), own.clone(), [own.clone(), own * 0]
        dist.all_reduce(total)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        dist.broadcast(sent, 1)
        dist.all_to_all_single(dealt, own)
        dist.all_gather(parts, own)
        found += [total, largest, sent, dealt, *parts]
    dist.send(own, 0) if rank else dist.recv(own, 1)
    found = [each.cpu() for each in (*found, own)]
    dist.destroy_process_group()
    return found


def test_nccl_gives_gloos_results(gpus):
    by_nccl, by_gloo = ([task.result() for task in gpus.start_tasks(collectives, each)] for each in ("nccl", "gloo"))
    assert_close(by_nccl, by_gloo, atol=0, rtol=0)


def stock_habits():
    found = {"at first": contexts()}
    torch.manual_seed(0)
    layer, batch = nn.Conv2d(2, 3, 3).double(), torch.randn(2, 2, 5, 5).double()
    found["on both"] = layer(batch).relu().sum().item(), layer.cuda()(batch.cuda()).relu().sum().item()
    found["mixed"] = failure(torch.add, ones(2), torch.ones(2))
    keep_gpu_busy(0.5)
    found["queued"] = not torch.cuda.current_stream().query()
    values, pinned = ones(3), torch.ones(3).pin_memory()
    for name, action in {
        "item": values.sum().item,
        "mask": lambda: values[values > 0],
        "copy": pinned.cuda,
        "async copy": lambda: pinned.cuda(non_blocking=True),
    }.items():
        with host_waits() as found[name]:
            action()
    return found, contexts()


def test_devices_queueing_and_waits(one_gpu):
    found, at_last = one_gpu.run(stock_habits)
    assert (found["at first"], at_last, found["queued"]) == ([], [0], True)
    assert_close(*found["on both"])
    assert "same device" in found["mixed"]
    assert [found[name] for name in ("item", "mask", "copy", "async copy")] == [[1], [1], [1], [0]]
