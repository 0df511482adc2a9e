"""Predict a datalist with an ensemble of swinunetr.py's checkpoints, on any number of GPUs or CPU ranks.

    python tutorials/predict.py runs/swinunetr/last.pt
    python tutorials/predict.py fold*/last.pt --data Task04_Hippocampus/dataset.json --section test

It writes a NIfTI on each input's grid, cases.csv and prediction.png. Run again, it does only what is left.
"""

import argparse
import csv
import os
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from monai import transforms as T
from monai.data import Dataset
from monai.metrics import compute_dice, compute_hausdorff_distance
from monai.networks.nets import SwinUNETR
from swinunetr import PATCH, preprocessing
from tutorial_data import brain_slabs, read_cases, save_picture

import safeddp


def load_model(path):
    weights = safeddp.load_checkpoint(path)["model"]
    features, channels = weights["swinViT.patch_embed.proj.weight"].shape[:2]
    model = SwinUNETR(channels, len(weights["out.conv.conv.bias"]), feature_size=features)
    safeddp.load_checkpoint(path, into={"model": model})
    return model.to(safeddp.context().device).eval()


def ensemble(models, windows):
    with torch.autocast("cuda", enabled=windows.is_cuda):
        return sum(model(windows).softmax(dim=1) for model in models)


def scores(prediction, label, classes):
    """Return each class's Dice, and its Hausdorff distance in millimetres."""
    row, spacing = {}, label.pixdim.tolist()
    for number in range(1, classes):
        masks = [(each.as_tensor() == number)[None] for each in (prediction, label)]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about a class that is absent, whose scores say so
            row[f"dice_{number}"] = compute_dice(*masks).item()
            row[f"hausdorff_{number}"] = compute_hausdorff_distance(*masks, True, spacing=spacing).item()
    return row


def segment(case, folder, models, transform, overlap):
    image, classes = case["image"][None].to(safeddp.context().device), models[0].out.conv.conv.out_channels
    # Each band of the volume becomes labels as soon as it is complete, so the whole volume's scores never exist.
    labels = safeddp.sliding_window_inference(
        image, PATCH, 4, partial(ensemble, models), overlap=overlap, finish=lambda x: x.argmax(1, keepdim=True).short()
    )
    prediction = T.Invertd("pred", transform, orig_keys="image")({**case, "pred": labels[0].cpu()})["pred"]
    (file := folder / f"{case['name']}.nii.gz").parent.mkdir(parents=True, exist_ok=True)
    T.SaveImage(output_dtype="int16", resample=False, print_log=False)(prediction, filename=folder / case["name"])
    load = T.LoadImage(ensure_channel_first=True)
    label = load(case["truth"]) if case["truth"] else None
    if case["is_pictured"]:
        save_picture(load(case["first file"]), label, prediction, classes, folder / "prediction.png")
    # With ./ in front, a spreadsheet takes no name for a number or a formula.
    return {"case": f"./{file.relative_to(folder)}", **({} if label is None else scores(prediction, label, classes))}


def main_worker(local_rank, args, cases):
    models, transform = [load_model(path) for path in args.checkpoints], T.Compose(preprocessing(["image"]))
    rows = safeddp.map_cases(
        partial(segment, models=models, transform=transform, overlap=args.overlap),
        Dataset(cases, transform),
        out=args.out,
        resume=True,
        depends_on={"checkpoints": models, "transforms": transform, "PATCH": PATCH, "--overlap": args.overlap},
        num_workers=args.workers,
    )
    if safeddp.context().is_main:
        with open(args.out / "cases.csv", "w", newline="", encoding="utf-8-sig") as file:
            table = csv.DictWriter(file, max(rows, key=len), quoting=csv.QUOTE_NONNUMERIC)
            table.writeheader()
            table.writerows(rows)
    return rows


def named(cases):
    """Name each case by its image's path below the folder that all share, since many are called image.nii.gz."""
    files = [os.path.abspath(np.atleast_1d(case["image"])[0]) for case in cases]
    shared = os.path.commonpath([os.path.dirname(file) for file in files])
    for index, (case, file) in enumerate(zip(cases, files, strict=True)):
        name = os.path.splitext(os.path.relpath(file, shared).removesuffix(".gz"))[0]
        facts = {"name": name, "first file": file, "truth": case.get("label"), "is_pictured": index == 0}
        yield {"image": case["image"], **facts}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoints", type=Path, nargs="+", help="one last.pt for each member of the ensemble")
    parser.add_argument("--nprocs", type=int, help="ranks (default: one per GPU, or two on the CPU)")
    parser.add_argument("--out", type=Path, default=Path("runs/predictions"))
    parser.add_argument("--data", type=Path, help="a Decathlon-style datalist (JSON) in place of the template")
    parser.add_argument("--section", default="test", help="the datalist's list to predict (default: test)")
    parser.add_argument("--overlap", type=float, default=0.25, help="of the windows")
    parser.add_argument("--workers", type=int, default=1, help="loader workers per rank")
    args = parser.parse_args()
    for path in args.checkpoints:
        if not path.is_file():
            parser.error(f"{path} does not exist. swinunetr.py writes it")

    cases = read_cases(args.data, args.section) if args.data else brain_slabs(args.out / "data").validation
    nprocs = (torch.cuda.device_count() or 2) if args.nprocs is None else args.nprocs
    try:
        rows = safeddp.launch(main_worker, args=(args, list(named(cases))), nprocs=nprocs)[0]
    except safeddp.WorkerError as error:
        sys.exit(str(error.__cause__ if isinstance(error.__cause__, safeddp.SafeDDPError) else error))
    dice = [value for row in rows for name, value in row.items() if name.startswith("dice") and not np.isnan(value)]
    score = f", with a mean Dice of {np.mean(dice):.3f}" if dice else ""
    print(f"Predicted {len(rows)} cases{score}. Wrote them, cases.csv and prediction.png to {args.out}")


if __name__ == "__main__":
    main()
