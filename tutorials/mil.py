"""Train MONAI's MILModel on bags of tiles from a stained slide, on any number of GPUs or CPU ranks.

    python tutorials/mil.py --nprocs 2

This is the set-up that crashes stock DDP: a ResNet with synchronized batch norm and in-place ReLUs, fed MetaTensors.
The labels are computed from the stain of one slide (see tutorial_data.py), so the AUC has no clinical meaning.
"""

import argparse
from pathlib import Path

import torch
from monai import transforms as T
from monai.data import Dataset
from monai.metrics import ROCAUCMetric
from monai.networks.nets import MILModel
from monai.utils import set_determinism
from tqdm import tqdm
from tutorial_data import slide_bags

import safeddp


@torch.no_grad()
def validate(model, dataset):
    model.eval()
    auc = ROCAUCMetric()
    for batch in safeddp.eval_loader(dataset):  # the ranks' shares are uneven, and no bag counts twice
        auc(model(batch["image"]).cpu(), batch["label"])
    return float(safeddp.aggregate(auc))


def main_worker(local_rank, args, train_bags, val_bags):
    context = safeddp.context()
    set_determinism(0)
    scale = T.ScaleIntensityRanged("image", a_min=0, a_max=255, b_min=-1, b_max=1)  # gives a MetaTensor
    flips = [T.RandFlipd("image", prob=0.5, spatial_axis=axis) for axis in (1, 2)]  # a bag is [tiles, RGB, y, x]
    # One bag per rank and step, since bags differ in size. Batch norm pools the tiles of all ranks.
    loader = safeddp.train_loader(Dataset(train_bags, T.Compose([scale, *flips])), batch_size=1)

    model = safeddp.prepare(MILModel(num_classes=1, mil_mode="att", backbone="resnet18", pretrained=False))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    last, state, auc = args.out / "last.pt", {"model": model, "optimizer": optimizer, "loader": loader}, None
    if args.resume:
        auc = safeddp.load_checkpoint(last, into=state)["auc"]

    for epoch in range(loader.epoch, args.epochs):
        model.train()
        progress = tqdm(loader, desc=f"epoch {epoch + 1}/{args.epochs}", disable=not context.is_main)
        for batch in progress:
            logits = model(batch["image"])
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, batch["label"].to(context.device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
            if safeddp.should_stop():  # the scheduler's signal: the same command goes on from here
                safeddp.save_checkpoint(last, {**state, "auc": auc}, collective=True)
                return None
        auc = validate(model, Dataset(val_bags, scale))
        safeddp.save_checkpoint(last, {**state, "auc": auc}, collective=True)
        if context.is_main:
            print(f"epoch {epoch + 1}: validation AUC {auc:.3f}")
    return auc


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nprocs", type=int, help="ranks (default: one per GPU, or two on the CPU)")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--out", type=Path, default=Path("runs/mil"))
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be 1 or more")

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
