"""Train SwinUNETR to segment grey and white matter in a brain MRI, on any number of GPUs or CPU ranks.

    python tutorials/swinunetr.py --nprocs 2
    python tutorials/swinunetr.py --data Task04_Hippocampus/dataset.json

By default it learns from slabs of one image, the MNI152 template (see tutorial_data.py). That shows the machinery at
work, and says nothing about accuracy on patients.
"""

import argparse
import zlib
from pathlib import Path

import torch
from monai import transforms as T
from monai.data import Dataset, decollate_batch
from monai.losses import DiceCELoss
from monai.metrics import CumulativeAverage, DiceMetric
from monai.networks import one_hot
from monai.networks.nets import SwinUNETR
from monai.utils import set_determinism
from tqdm import tqdm
from tutorial_data import brain_slabs, read_datalist, save_picture

import safeddp

KEYS = ["image", "label"]
PATCH = (64, 32, 32)


def preprocessing(keys=KEYS):
    return [
        T.LoadImaged(keys, ensure_channel_first=True),
        T.Orientationd(keys, axcodes="RAS", labels=(("L", "R"), ("P", "A"), ("I", "S"))),
        T.ScaleIntensityRangePercentilesd("image", 0.5, 99.5, b_min=-1, b_max=1, clip=True),
    ]


def augmentation():
    # The crop is the first random transform, so a sample reads only its patch from the cache.
    crop = T.RandCropByPosNegLabeld(KEYS, "label", PATCH, pos=2, neg=1)
    return [T.SpatialPadd(KEYS, PATCH), crop, T.RandFlipd(KEYS, prob=0.5, spatial_axis=0)]


@torch.no_grad()
def validate(model, cases, classes, out):
    """Return the mean Dice over all ranks' cases, or None after a stop signal. Save each prediction on its own grid."""
    model.eval()
    transform = T.Compose(preprocessing())
    invert = T.Invertd("pred", transform, orig_keys="image")
    dice = DiceMetric(include_background=False)
    for batch in safeddp.eval_loader(Dataset(cases, transform), cost="files"):
        if safeddp.should_stop(collective=False):  # the ranks have different numbers of cases
            break
        image, finish = batch["image"].to(safeddp.context().device), lambda logits: logits.argmax(dim=1, keepdim=True)
        batch["pred"] = safeddp.sliding_window_inference(image, PATCH, 4, model, overlap=0.125, finish=finish).cpu()
        dice(one_hot(batch["pred"], classes), one_hot(batch["label"], classes))
        for case in decollate_batch(batch):
            if case["name"] == cases[0]["name"]:
                save_picture(case["image"], case["label"], case["pred"], classes, out / "prediction.png")
            save = T.SaveImage(output_dtype="uint8", resample=False, print_log=False)
            save(invert(case)["pred"], filename=out / "predictions" / case["name"])
    return None if safeddp.should_stop() else safeddp.aggregate(dice).item()


def main_worker(local_rank, args, data):
    context = safeddp.context()
    on_gpu = context.device.type == "cuda"
    set_determinism(0)
    transform = T.Compose(preprocessing() + augmentation())
    train_set = safeddp.SharedCacheDataset(data.training, transform, cache_dir=args.out / "cache", progress=False)
    loader = safeddp.train_loader(train_set, batch_size=1, num_workers=args.workers)

    model = safeddp.prepare(SwinUNETR(data.channels, data.classes, feature_size=args.feature_size))
    # One Dice over all ranks' patches, so a class that one patch lacks does not upset the step.
    loss_function = safeddp.sync_loss(DiceCELoss(to_onehot_y=True, softmax=True, batch=True))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    scaler, losses = torch.amp.GradScaler(enabled=on_gpu), CumulativeAverage()

    state = {"model": model, "optimizer": optimizer, "loader": loader, "scaler": scaler, "losses": losses}
    last, dice = args.out / "last.pt", None
    if args.saved:
        dice = safeddp.load_checkpoint(last, into={name: state[name] for name in state if name in args.saved})["dice"]
    elif args.pretrained:
        safeddp.load_weights(model, args.pretrained, allow_missing=["out.*"], legacy_patch_merging=args.legacy)

    def save(dice=None):
        safeddp.save_checkpoint(last, {**state, **args.labels, "dice": dice}, collective=True)

    def validate_and_save():
        if (dice := validate(model, data.validation, data.classes, args.out)) is not None:
            save(dice)
        return dice

    for epoch in loader.epochs(args.epochs):
        model.train()
        title = f"epoch {epoch + 1}/{args.epochs}"
        with tqdm(desc=title, total=len(loader), initial=loader.batches_done, disable=not context.is_main) as progress:
            for group in safeddp.accumulate(loader, model, steps=args.accumulate):
                for batch in group:
                    with torch.autocast("cuda", enabled=on_gpu):
                        logits = model(batch["image"])
                    loss = loss_function(logits.float(), batch["label"].to(context.device))
                    scaler.scale(loss / len(group)).backward()
                    losses.append(loss)
                    progress.update()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                if safeddp.should_stop():  # the scheduler's signal: the same command goes on from here
                    save()
                    return None
        mean_loss = safeddp.reduce(losses.sum, "sum") / safeddp.reduce(losses.count, "sum")
        losses.reset()
        save()  # first, since validation may be long
        if (dice := validate_and_save()) is None:
            return None
        if context.is_main:
            print(f"epoch {epoch + 1}: validation Dice {dice:.3f}, mean training loss {mean_loss:.4f}")
    return validate_and_save() if dice is None else dice  # the last run was stopped in its last validation


def entries_to_resume(last, labels, parser):
    """Return the names of those that the file has filled. A scaler that was saved on the CPU is empty."""
    if not last.exists():
        return set()
    content = safeddp.load_checkpoint(last)
    if any(content.get(name, now) != now for name, now in labels.items()):
        parser.error(f"{last} was trained on other cases. Choose another --out")
    print(f"Resuming from {last}. To start anew, choose another --out.")
    return {name for name, entry in content.items() if entry}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nprocs", type=int, help="ranks (default: one per GPU, or two on the CPU)")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("runs/swinunetr"))
    parser.add_argument("--data", type=Path, help="a Decathlon-style datalist (JSON) in place of the template")
    parser.add_argument("--pretrained", type=Path, metavar="FILE", help="weights to start from")
    parser.add_argument(
        "--legacy", action=argparse.BooleanOptionalAction, help="merge patches as MONAI 1.4 did, for older weights"
    )
    parser.add_argument("--feature-size", type=int, default=12, help="a multiple of 12; the published models have 48")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--accumulate", type=int, default=1, metavar="N", help="batches per optimizer step")
    parser.add_argument("--workers", type=int, default=0, help="loader workers per rank")
    args = parser.parse_args()
    if args.epochs < 1 or args.accumulate < 1:
        parser.error("--epochs and --accumulate must be 1 or more")

    data = read_datalist(args.data) if args.data else brain_slabs(args.out / "data")
    (args.out / "predictions").mkdir(parents=True, exist_ok=True)
    # Not by whole paths, since the data may move. Names alone may repeat in another data set.
    labels = [Path(case["label"]) for case in data.training]
    checksums = sorted(zlib.crc32(each.read_bytes()) for each in labels)
    args.labels = {"cases": sorted(each.name for each in labels), "checksums": checksums}
    args.saved = entries_to_resume(args.out / "last.pt", args.labels, parser)
    nprocs = (torch.cuda.device_count() or 2) if args.nprocs is None else args.nprocs
    dice = safeddp.launch(main_worker, args=(args, data), nprocs=nprocs)[0]
    if dice is None:
        print("Stopped by a signal, and saved. Run the same command to go on.")
        return
    print(f"Validation Dice {dice:.3f}. Wrote last.pt, predictions/ and prediction.png to {args.out}")


if __name__ == "__main__":
    main()
