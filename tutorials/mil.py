"""Train MONAI's MILModel on bags of tiles from a stained slide, on any number of GPUs or CPU ranks.

    python tutorials/mil.py --nprocs 2

This is the set-up that crashes stock DDP: a ResNet with synchronized batch norm and in-place ReLUs, fed MetaTensors.
The labels are computed from the stain of one slide (see tutorial_data.py), so the AUC has no clinical meaning.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from monai import transforms as T
from monai.data import Dataset
from monai.metrics import CumulativeAverage, ROCAUCMetric
from monai.networks.nets import MILModel
from monai.utils import set_determinism
from torch.utils.data import WeightedRandomSampler
from tqdm import tqdm
from tutorial_data import slide_bags

import safeddp

BAGS_PER_EPOCH = 64
BAGS_PER_STEP = 16  # over all ranks


def fill(bag):
    """Repeat tiles up to the largest bag's size, so that bags can share a batch. That changes no label."""
    return np.resize(bag, (8, *bag.shape[1:]))


@torch.no_grad()
def validate(model, dataset):
    """Return the AUC over all ranks' bags, or None after a stop signal."""
    model.eval()
    auc = ROCAUCMetric()
    for batch in safeddp.eval_loader(dataset):  # the ranks' shares are uneven, and no bag counts twice
        if safeddp.should_stop(collective=False):
            break
        auc(model(batch["image"]).cpu(), batch["label"])
    return None if safeddp.should_stop() else float(safeddp.aggregate(auc))


def main_worker(local_rank, args, train_bags, val_bags):
    context = safeddp.context()
    on_gpu = context.device.type == "cuda"
    set_determinism(args.seed)
    scale = T.ScaleIntensityRanged("image", a_min=0, a_max=255, b_min=-1, b_max=1)  # gives a MetaTensor
    flips = [T.RandFlipd("image", prob=0.5, spatial_axis=axis) for axis in (1, 2)]  # a bag is [tiles, RGB, y, x]
    turn = T.RandRotate90d("image", prob=0.5, max_k=1, spatial_axes=(1, 2))
    train_set = Dataset(train_bags, T.Compose([T.Lambdad("image", fill, track_meta=False), scale, *flips, turn]))
    labels = torch.tensor([bag["label"].item() for bag in train_bags]).long()
    # Draws both classes equally often. It is an ordinary sampler: train_loader divides its draws among the ranks.
    sampler = WeightedRandomSampler(1 / labels.bincount()[labels], BAGS_PER_EPOCH)
    loader = safeddp.train_loader(train_set, batch_size=math.ceil(BAGS_PER_STEP / context.world_size), sampler=sampler)

    network = MILModel(num_classes=1, mil_mode="att", backbone="resnet18", pretrained=False)
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 0.3  # in so few steps, the default leaves the statistics far behind the weights
    model = safeddp.prepare(network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    scaler, losses = torch.amp.GradScaler(enabled=on_gpu), CumulativeAverage()

    state = {"model": model, "optimizer": optimizer, "loader": loader, "scaler": scaler, "losses": losses}
    last, auc = args.out / "last.pt", None
    if args.resume:
        # Restore only what the file has: a scaler that was saved on the CPU is empty.
        saved = {name for name, entry in safeddp.load_checkpoint(last).items() if entry}
        auc = safeddp.load_checkpoint(last, into={name: state[name] for name in state if name in saved})["auc"]

    def validate_and_save():
        if (auc := validate(model, Dataset(val_bags, scale))) is not None:
            safeddp.save_checkpoint(last, {**state, "auc": auc}, collective=True)
        return auc

    for epoch in loader.epochs(args.epochs):
        model.train()
        title = f"epoch {epoch + 1}/{args.epochs}"
        progress = tqdm(loader, title, initial=loader.batches_done, disable=not context.is_main)
        for step, batch in enumerate(progress, loader.batches_done):
            done = (epoch + step / len(loader)) / args.epochs  # a cosine schedule, with no state to save
            optimizer.param_groups[0]["lr"] = args.lr * (1 + math.cos(math.pi * done)) / 2
            with torch.autocast("cuda", enabled=on_gpu):
                logits = model(batch["image"])
                loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, batch["label"].to(context.device))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss, count=len(logits))
            if safeddp.should_stop():  # the scheduler's signal: the same command goes on from here
                safeddp.save_checkpoint(last, {**state, "auc": None}, collective=True)
                return None
        mean_loss = safeddp.reduce(losses.sum, "sum") / safeddp.reduce(losses.count, "sum")
        losses.reset()
        safeddp.save_checkpoint(last, {**state, "auc": None}, collective=True)  # first, since validation may be long
        if (auc := validate_and_save()) is None:
            return None
        if context.is_main:
            print(f"epoch {epoch + 1}: validation AUC {auc:.3f}, mean training loss {mean_loss:.4f}")
    return validate_and_save() if auc is None else auc  # the last run was stopped in its last validation


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nprocs", type=int, help="ranks (default: one per GPU, or two on the CPU)")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--out", type=Path, default=Path("runs/mil"))
    parser.add_argument("--lr", type=float, default=3e-4, help="the first learning rate, which falls to 0")
    parser.add_argument(
        "--seed", type=int, default=0, help="for the weights, the draws and the augmentation, not the bags"
    )
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be 1 or more")
    if not 0 <= args.seed < 2**32:
        parser.error("--seed must be from 0 to 2**32 - 1")

    args.resume = (args.out / "last.pt").exists()
    if args.resume:
        print(f"Resuming from {args.out / 'last.pt'}. To start anew, choose another --out.")
    nprocs = (torch.cuda.device_count() or 2) if args.nprocs is None else args.nprocs
    auc = safeddp.launch(main_worker, args=(args, *slide_bags()), nprocs=nprocs)[0]
    if auc is None:
        print("Stopped by a signal, and saved. Run the same command to go on.")
        return
    print(f"Validation AUC {auc:.3f}, against labels computed from the stain. Wrote last.pt to {args.out}")


if __name__ == "__main__":
    main()
