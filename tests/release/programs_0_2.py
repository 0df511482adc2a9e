"""Programs written against release 0.2.0, beside those of `programs`, which it also ran. Its code made `files/0.2.0`.

To pin a new release, check it out and run `PYTHONPATH=<that checkout>:. python -P -m <this module> <folder>`.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import monai
import nibabel as nib
import numpy as np
import torch
from monai import data
from monai import transforms as T
from monai.losses import DiceCELoss
from torch import nn
from torch.utils.data import WeightedRandomSampler

import safeddp
from tests.release import programs


class ScaledError(nn.Module):
    def get_extra_state(self):
        return 3

    def set_extra_state(self, state):
        pass

    def forward(self, prediction, target):
        return self.get_extra_state() * (prediction - target).square().mean().sqrt()


def losses():
    return [safeddp.sync_loss(each) for each in (DiceCELoss(sigmoid=True, batch=True), ScaledError())]


def values_of(synced_losses):
    volume = programs.volumes()[safeddp.context().rank][None].requires_grad_()
    values = [each(volume, (volume > 0.5).double()) for each in synced_losses]
    return [(each.detach(), *torch.autograd.grad(each, volume)) for each in values]


def train(checkpoint, stop_after=None):
    """Like `programs.train`, with `epochs`, a sampler, `accumulate` and a synced loss."""
    torch.manual_seed(safeddp.context().rank)
    network = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.Conv2d(3, 1, 1)).double()
    model, loss = safeddp.prepare(network), losses()[0]
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
    sampler = WeightedRandomSampler(range(1, 15), 20)
    loader = safeddp.train_loader(data.Dataset(programs.images(), programs.augmentation()), 2, sampler=sampler)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    if checkpoint.exists():
        safeddp.load_checkpoint(checkpoint, into=state)
    for _ in loader.epochs(3):
        for group in safeddp.accumulate(loader, model, 2):
            optimizer.zero_grad()
            for batch in group:
                (loss(model(batch.double()), (batch[..., 1:3, 1:3] > 0.5).double()) / len(group)).backward()
            optimizer.step()
            scheduler.step()
            if scheduler.last_epoch == stop_after:
                return safeddp.save_checkpoint(checkpoint, state, collective=True)
    return dict(network.state_dict())


def write_scans():
    """Write them into the current folder. A key holds a file's path and time, so those are the same everywhere."""
    cases = []
    for number in range(2):
        image = np.random.RandomState(number).rand(9, 8, 7).astype("float32")
        cases.append({"fold": number})
        for key, voxels in (("image", image), ("label", (image > 0.7).astype("uint8"))):
            cases[-1][key] = path = f"/proc/self/cwd/{key}{number}.nii"
            nib.save(nib.Nifti1Image(voxels, np.diag([-1.0, 1.5, 2.0, 1.0])), path)
            os.utime(path, (10**9, 10**9))
    return cases


def pipeline():
    keys = "image", "label"
    steps = [
        T.LoadImaged(keys),
        T.EnsureChannelFirstd(keys),
        T.Orientationd(keys, "RAS", labels=(("L", "R"), ("P", "A"), ("I", "S"))),
        T.Spacingd(keys, (1.5, 1.5, 1.5), mode=("bilinear", "nearest")),
        T.ScaleIntensityRanged("image", 0, 0.9, 0, 1, clip=True),
        T.CropForegroundd(keys, "image"),
        T.EnsureTyped(keys),
        T.RandCropByPosNegLabeld(keys, "label", (4, 4, 4), num_samples=2),
    ]
    return T.Compose(steps).set_random_state(0)


def _on_ranks(local_rank, folder):
    steps = programs.pickle_model(folder / "distributed_model.pt"), values_of(losses())
    train(folder / "mid_epoch.pt", stop_after=4)
    return *steps, train(folder / "mid_epoch.pt")


def main(folder):
    folder.mkdir(parents=True)
    (folder / "interface.json").write_text(json.dumps(programs.interface(), indent=1) + "\n")
    torch.save(losses(), folder / "losses.pt")
    steps, values, weights = zip(*safeddp.launch(_on_ranks, (folder,), nprocs=2), strict=True)
    expected = {
        "distributed step": list(steps),
        "undistributed step": programs.pickle_model(folder / "undistributed_model.pt"),
        "losses": list(values),
        "resumed weights": weights[0],
        "samples": {name: programs.samples(name) for name in programs.DATASETS},
        "MONAI": monai.__version__,
    }
    torch.save(expected, folder / "expected.pt")
    with tempfile.TemporaryDirectory() as scans:
        os.chdir(scans)
        safeddp.SharedCacheDataset(write_scans(), pipeline(), cache_dir="cache", progress=False)
        shutil.copytree("cache", folder / "cache")


if __name__ == "__main__":
    from tests.release import programs_0_2  # under this name, which the pickles then hold

    programs_0_2.main(Path(sys.argv[1]).absolute())
