"""A training step and a whole epoch on two ranks: safeddp against hand-tuned DDP, stock MONAI, Fabric and Accelerate.

All take turns inside the same two processes, with the same threads, weights, files and transforms. Batch norm is not
synchronized here, since the peers cannot do that on the CPU; bench_host.py measures it. All have the huge pages
that `launch` gives CPU ranks, whose own effect is measured apart.
"""

import argparse
import contextlib
import copy
import ctypes
import json
import logging
import os
import statistics
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from monai import transforms as T
from monai.data import CacheDataset, DataLoader, list_data_collate
from monai.losses import DiceCELoss
from monai.metrics import CumulativeAverage, DiceMetric
from monai.networks import one_hot
from monai.networks.nets import MILModel, SwinUNETR, UNet
from scans import KEYS, LOAD, scans
from timing import interleave, ratio
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

import safeddp
from safeddp.session.placement import memory_environment
from safeddp.system import limits

PR_SET_THP_DISABLE = 41
PEERS = ["stock", "Fabric", "Accelerate"]


class Workload(NamedTuple):
    network: object
    patch: tuple
    batch_size: int
    batches: int  # in a rank's epoch
    step_rounds: int
    is_bag: bool = False
    warm_up: int = 2  # untimed steps in each turn, since the checks compare all weights in a session's first two


WORKLOADS = {
    "UNet": Workload(lambda: UNet(3, 1, 2, (16, 32, 64), (2, 2), num_res_units=2), (32, 32, 32), 2, 16, 80),
    "SwinUNETR": Workload(lambda: SwinUNETR(1, 2, feature_size=12), (64, 32, 32), 1, 2, 20, warm_up=0),
    "MIL": Workload(lambda: MILModel(1, "att", False, "resnet18"), (12, 32, 32), 2, 8, 40, is_bag=True),
}


class Contender:
    """Stock MONAI with DDP. The others change what their own documentation says to."""

    dataset_class = CacheDataset

    def __init__(self, workload, network, device):
        self.workload, self.device = workload, device
        self.loss = torch.nn.BCEWithLogitsLoss() if workload.is_bag else DiceCELoss(to_onehot_y=True, softmax=True)
        with self.active():
            self.model, self.optimizer = self.wrap(network.to(device), torch.optim.SGD(network.parameters(), 1e-3))

    def active(self):
        return contextlib.nullcontext()

    def wrap(self, network, optimizer):
        return DistributedDataParallel(network), optimizer

    def loader(self, dataset, training):
        sampler = DistributedSampler(dataset, shuffle=training)
        return DataLoader(
            dataset, batch_size=self.workload.batch_size, num_workers=1, persistent_workers=True, sampler=sampler
        )

    def backward(self, loss):
        loss.backward()

    def aggregate(self, metric):
        return metric.aggregate()

    def predict(self, batch):
        image, label = (batch[key].to(self.device) for key in KEYS)
        if self.workload.is_bag:  # a patch's slices, three at a time, are the tiles
            return self.model(image.reshape(len(image), -1, 3, *image.shape[-2:])), label[:, :, 0, 0, 0]
        return self.model(image), label

    def step(self, batch):
        loss = self.loss(*self.predict(batch))
        self.optimizer.zero_grad()
        self.backward(loss)
        self.optimizer.step()
        return loss.item()

    def epoch(self, training, validation):
        self.model.train()
        for batch in training:
            self.step(batch)
        self.model.eval()
        metric = CumulativeAverage() if self.workload.is_bag else DiceMetric()
        with torch.no_grad():
            for batch in validation:
                logits, label = self.predict(batch)
                if self.workload.is_bag:
                    metric.append(((logits > 0) == label).float().mean())
                else:
                    metric(one_hot(logits.argmax(1, keepdim=True), 2), one_hot(label, 2))
        self.aggregate(metric)


class Tuned(Contender):
    """It is given plain tensors."""

    def wrap(self, network, optimizer):
        return DistributedDataParallel(network, gradient_as_bucket_view=True, broadcast_buffers=False), optimizer


class Fabric(Contender):
    def wrap(self, network, optimizer):
        import lightning

        logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
        self.fabric = lightning.Fabric(accelerator=self.device.type, devices=dist.get_world_size(), strategy="ddp")
        self.fabric.launch()
        return self.fabric.setup(network, optimizer)

    def loader(self, dataset, training):
        return self.fabric.setup_dataloaders(super().loader(dataset, training), use_distributed_sampler=False)

    def backward(self, loss):
        self.fabric.backward(loss)


class Accelerate(Contender):
    def wrap(self, network, optimizer):
        import accelerate

        self.accelerator = accelerate.Accelerator(cpu=self.device.type == "cpu")
        return self.accelerator.prepare(network, optimizer)

    def loader(self, dataset, training):
        options = {
            "batch_size": self.workload.batch_size,
            "num_workers": 1,
            "persistent_workers": True,
            "shuffle": training,
        }
        return self.accelerator.prepare(DataLoader(dataset, **options))

    def backward(self, loss):
        self.accelerator.backward(loss)


class Safe(Contender):
    dataset_class = safeddp.SharedCacheDataset

    def active(self):
        return safeddp.init()

    def wrap(self, network, optimizer):
        return safeddp.prepare(network, sync_batchnorm=False), optimizer

    def loader(self, dataset, training):
        make = safeddp.train_loader if training else safeddp.eval_loader
        return make(dataset, batch_size=self.workload.batch_size, num_workers=1, persistent_workers=True)

    def aggregate(self, metric):
        return safeddp.aggregate(metric)


def timed(contender, work, *args, has_huge_pages=True, warm_up=0):
    if os.environ.get("THP_MEM_ALLOC_ENABLE") == "1":
        ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, not has_huge_pages, 0, 0, 0)
    with contender.active():
        for _ in range(warm_up):
            work(*args)
        dist.barrier()
        start = time.perf_counter()
        work(*args)
        if contender.device.type == "cuda":
            torch.cuda.synchronize()
        dist.barrier()
        return time.perf_counter() - start


def compare(workload, cases, device, scale):
    torch.manual_seed(0)
    network = workload.network()
    kinds = {"safeddp": Safe, "tuned": Tuned, "stock": Contender, "Fabric": Fabric, "Accelerate": Accelerate}
    contenders = {name: kind(workload, copy.deepcopy(network), device) for name, kind in kinds.items()}
    fixed = [LOAD, T.ScaleIntensityd("image")]
    training = [
        *fixed,
        T.RandSpatialCropd(KEYS, workload.patch),
        T.RandFlipd(KEYS, 0.5),
        T.RandShiftIntensityd("image", 0.1, 1),
    ]
    validation = [*fixed, T.CenterSpatialCropd(KEYS, workload.patch)]

    batch = list_data_collate([T.Compose(training)(case) for case in cases[: workload.batch_size]])
    batches = {name: safeddp.to_tensor(batch) if name == "tuned" else batch for name in contenders}
    steps = {
        name: partial(timed, each, each.step, batches[name], warm_up=workload.warm_up)
        for name, each in contenders.items()
    }
    found = {"step": interleave(steps, max(3, round(workload.step_rounds * scale)))}
    for name, each in contenders.items():  # the same steps have given the same weights
        torch.testing.assert_close(
            list(each.model.parameters()), list(contenders["stock"].model.parameters()), msg=name
        )

    def epochs(contender):
        with contender.active():
            count = 2 * workload.batch_size * workload.batches
            sets = [(cases * count)[:count], training], [(cases * count)[: max(2, count // 16 * 4)], validation]
            loaders = [
                contender.loader(contender.dataset_class(*each, progress=False), each is sets[0]) for each in sets
            ]
        return lambda: timed(contender, contender.epoch, *loaders)

    found["epoch"] = interleave(
        {name: epochs(contenders[name]) for name in ("safeddp", *PEERS)}, max(3, round(5 * scale))
    )
    # Last, and each after a step of its own kind, since huge pages must first come back from the kernel.
    stock, batch = contenders["stock"], batches["stock"]
    pages = {has: partial(timed, stock, stock.step, batch, has_huge_pages=has, warm_up=1) for has in (False, True)}
    found["pages"] = interleave(pages, max(3, len(found["step"]["stock"]) // 4))
    return found


def main_worker(rank, folder, cases, args):
    warnings.simplefilter("ignore")
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank if gpus != 1 else 0))
    dist.init_process_group("nccl" if gpus > 1 else "gloo", f"file://{folder}/store", world_size=2, rank=rank)
    torch.multiprocessing.set_start_method("fork", force=True)
    results = {}
    for name, workload in WORKLOADS.items():
        if name.startswith(args.only):
            results[name] = compare(workload, cases, device, args.scale)
    if rank == 0:
        Path(folder, "results").write_text(json.dumps(results))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the start of a network's name")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of rounds")
    args = parser.parse_args()
    threads = str(max(1, len(os.sched_getaffinity(0)) // 2))
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    os.environ.update(OMP_NUM_THREADS=threads, GLOO_SOCKET_IFNAME="lo")
    os.environ.update(memory_environment(os.environ, torch.cuda.device_count() == 0, limits.huge_pages_on_request()))
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main_worker, (folder, scans(folder, (72, 48, 48)), args), 2)
        results = json.loads(Path(folder, "results").read_text())
    print(f"| Step | safeddp, ms | safeddp / hand-tuned | {' / safeddp | '.join(PEERS)} / safeddp |")
    for name, found in results.items():
        step = found["step"]
        cells = [ratio(step["safeddp"], step["tuned"]), *(ratio(step[peer], step["safeddp"]) for peer in PEERS)]
        print(f"| {name} | {1000 * statistics.median(step['safeddp']):.0f} | {' | '.join(cells)} |")
    print(f"| Epoch | safeddp, s | {' / safeddp | '.join(PEERS)} / safeddp |")
    for name, found in results.items():
        epoch = found["epoch"]
        cells = [ratio(epoch[peer], epoch["safeddp"]) for peer in PEERS]
        print(f"| {name} | {statistics.median(epoch['safeddp']):.2f} | {' | '.join(cells)} |")
    for name, found in results.items():
        print(f"{name}: a stock step without huge pages / with them: {ratio(*found['pages'].values())}")


if __name__ == "__main__":
    main()
