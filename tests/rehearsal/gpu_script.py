"""A script with the habits of public ones, written for CUDA and NCCL. `--fault` adds a mistake."""

import argparse
import os
import threading
import warnings

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

warnings.filterwarnings("ignore")
assert torch.cuda.is_available(), "this script needs a GPU"  # also in spawned loader workers
CASES = torch.arange(41 * 4.0).view(41, 4).sin()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.BatchNorm1d(4, momentum=None), nn.Linear(4, 1))


@torch.cuda.nvtx.range("api")
def touch_the_cuda_api(gpu):
    device = torch.device("cuda", gpu)
    assert (torch.cuda.current_device(), torch.device(gpu)) == (gpu, device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    with torch.cuda.device(gpu), torch.cuda.stream(torch.cuda.Stream()), torch.device(device):
        values = [torch.zeros(1), torch.ones(1, device=gpu), torch.tensor([1.0], device="cuda").pin_memory()]
    values += [
        torch.cuda.FloatTensor([1]),
        torch.ones(1).to(f"cuda:{gpu}", non_blocking=True).type("torch.cuda.FloatTensor"),
    ]
    thread = threading.Thread(target=lambda: values.append(torch.jit.script(nn.ReLU())(torch.ones(1).cuda())))
    thread.start()
    thread.join()
    leaf = torch.ones(1, requires_grad=True)
    checkpoint(lambda x: x * torch.ones(1, device=device), leaf, use_reentrant=False).backward()
    total = sum(values) + leaf.grad
    dist.all_reduce(total, group=dist.new_group(backend="nccl"))
    dist.barrier(device_ids=[gpu])
    end.record()
    torch.cuda.synchronize()
    assert total.item() == 6 * dist.get_world_size() and start.elapsed_time(end) > 0
    print(
        torch.cuda.get_device_name(gpu),
        torch.cuda.max_memory_allocated(),
        torch.cuda.memory_stats()["allocation.all.peak"],
    )


class Product(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, (x.mT @ gradient).sum((0, 1, 2))


def use_gpu_kernels():
    conv, image = nn.Conv3d(1, 1, 1).cuda(), torch.rand(1, 1, 2, 2, 2).cuda()
    autocasts = (
        torch.autocast(f"cuda:{torch.cuda.current_device()}"),
        torch.cuda.amp.autocast(),
        torch.autocast(image.device.type, torch.bfloat16),
    )
    for autocast, dtype in zip(autocasts, (torch.half, torch.half, torch.bfloat16), strict=True):
        half = image.to(dtype).requires_grad_()
        with autocast:
            results = [conv(half), *(checkpoint(conv, half, use_reentrant=each) for each in (False, True))]
            results.append(Product.apply(half, torch.eye(2).cuda()))
            written = half.detach().clone()
            written[image > 0] = conv(half).flatten()  # which is 16-bit on a GPU
            assert torch.dot(written.flatten(), image.flatten()).isfinite()
            assert "unsafe to autocast" in refusal(nn.BCELoss(), image, image)
            with torch.autocast("cuda", enabled=False):
                assert "should be the same" in refusal(conv, half)
        torch.cat([*results, half]).sum().backward()
        assert torch.equal(autocast(conv)(half), conv(half.float()))
        assert "should be the same" in refusal(conv, half)  # as on a GPU
        assert torch.equal(nn.AvgPool3d(2)(half), nn.AvgPool3d(2)(half.float()).to(dtype))
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel(backend):
            nn.functional.scaled_dot_product_attention(*[image[0].half()] * 3)
    torch.optim.AdamW(conv.parameters(), fused=True).step()


def refusal(function, *args):
    try:
        function(*args)
    except RuntimeError as error:
        return str(error)
    return ""


def main_worker(gpu, args):
    rank = args.rank * torch.cuda.device_count() + gpu
    if not (args.check_group and dist.is_initialized()):
        dist.init_process_group("nccl", args.url, world_size=args.world_size, rank=rank)
    torch.cuda.set_device(gpu)
    eval("torch.cuda.set_device(gpu)", {"__name__": "monai", "torch": torch, "gpu": gpu})  # as MONAI does for a script
    touch_the_cuda_api(gpu)
    use_gpu_kernels()
    assert {dist.get_backend(each) for each in (None, dist.group.WORLD, dist.new_group())} == {"nccl"}
    model = nn.SyncBatchNorm.convert_sync_batchnorm(network()).cuda(gpu)
    if args.weights:
        model.load_state_dict(torch.load(args.weights, map_location="cuda:0"), strict=False)
    model = nn.parallel.DistributedDataParallel(model, device_ids=[gpu], output_device=gpu)
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cuda")
    cases = CASES[: 40 - 4 * rank] if args.fault == "uneven" else CASES[:40]
    loader = DataLoader(cases, 2, sampler=DistributedSampler(cases), pin_memory=True)
    seen = []
    for _ in range(2):
        for batch in loader:
            batch = batch.cuda({"global rank": rank, "gpu 0": 0}.get(args.fault, gpu))
            seen.append(batch)
            with torch.autocast("cuda"):
                loss = model(batch).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            assert loss.is_cuda and scaler.state_dict()["scale"]
        dist.barrier()
    options = {"num_workers": 1, "multiprocessing_context": "spawn"} if rank == 0 else {}
    with torch.no_grad():
        for batch in DataLoader(CASES, sampler=DistributedSampler(CASES, shuffle=False), **options):
            model.module.eval()(batch.to(gpu))
    torch.save({"model": model.module.state_dict(), "seen": torch.stack(seen), "steps": len(loader)}, f"rank{rank}.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--fault")
    parser.add_argument("--weights")
    parser.add_argument("--url", default="tcp://127.0.0.1:23456")
    parser.add_argument("--check_group", action="store_true")
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--world_size", type=int, default=1)
    args = parser.parse_args()
    args.world_size *= len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    try:
        mp.spawn(main_worker, (args,), torch.cuda.device_count())
    except Exception as error:
        print("training failed:", error)
