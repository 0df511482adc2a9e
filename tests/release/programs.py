"""Programs written against release 0.1.0. Its own code ran them to make `files/`, and every later release must agree.

To pin a new release, check it out and run `PYTHONPATH=<that checkout>:. python -P -m tests.release.programs <folder>`.
The pickled models name this module's classes, so those keep their names.
"""

import dataclasses
import inspect
import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from monai import data
from monai import transforms as T
from monai.networks.nets.swin_unetr import PatchMerging
from torch import nn
from torch.utils.data import ConcatDataset, Subset

import safeddp


def _parameters(function):
    def default(value):
        return "required" if value is inspect.Parameter.empty else getattr(value, "__name__", repr(value))

    return [
        [each.name, each.kind.name, default(each.default)] for each in inspect.signature(function).parameters.values()
    ]


def interface():
    """Return the public names with their arguments, fields or bases, the commands' flags, and the protections."""
    from safeddp.cli.main import _parsers
    from safeddp.lightning import SafeDDPStrategy
    from safeddp.patching import registry

    public = {name: getattr(safeddp, name) for name in safeddp.__all__} | {"SafeDDPStrategy": SafeDDPStrategy}
    errors = {name for name, each in public.items() if inspect.isclass(each) and issubclass(each, BaseException)}
    return {
        "arguments": {name: _parameters(each) for name, each in public.items() if name not in errors},
        "bases": {name: [base.__name__ for base in public[name].__mro__] for name in sorted(errors)},
        "fields": {
            name: [field.name for field in dataclasses.fields(each)]
            for name, each in public.items()
            if dataclasses.is_dataclass(each)
        },
        "flags": {name: sorted(parser._option_string_actions) for name, parser in _parsers()[1].items()},
        "protections": list(registry.NAMES),
    }


class NormThenTanh(nn.BatchNorm3d):
    def forward(self, x):
        return super().forward(x).tanh()


class TorchsSubclass(nn.SyncBatchNorm):
    pass


class Network(nn.Module):
    """It holds each kind of layer that safeddp changes."""

    def __init__(self, for_gpu):
        super().__init__()
        layers = [nn.Conv3d(1, 2, 1), nn.BatchNorm3d(2), NormThenTanh(2), nn.SyncBatchNorm(2)]
        self.body = nn.Sequential(*layers, *[TorchsSubclass(2)] * for_gpu)
        self.merge = PatchMerging(2)

    def forward(self, x):
        return self.merge(self.body(x).permute(0, 2, 3, 4, 1))


def volumes():
    return torch.arange(128, dtype=torch.float64).reshape(2, 1, 4, 4, 4).sin()


def one_step(model):
    """Return the output and gradients for this rank's volume, in training mode where the layers allow it."""
    model.train(dist.is_initialized()).zero_grad()
    output = model(data.MetaTensor(volumes()[safeddp.context().rank][None]))
    output.square().sum().backward()
    return safeddp.to_tensor(output).detach(), [each.grad.clone() for each in model.parameters()]


def pickle_model(path):
    torch.manual_seed(0)
    network = Network(for_gpu=not dist.is_initialized()).double()
    safeddp.load_weights(network, network.state_dict(), legacy_patch_merging=True)
    safeddp.convert_sync_batchnorm(network.body[1], dist.group.WORLD)
    model = safeddp.prepare(network)
    if safeddp.context().is_main:
        torch.save(model, path)
    return one_step(model)


def images():
    return list(np.random.RandomState(0).rand(14, 1, 6, 6))


def augmentation():
    choice = T.OneOf([T.RandScaleIntensity(0.5, 1), T.Compose([T.RandRotate90(1), T.RandShiftIntensity(1, prob=1)])])
    return T.Compose([T.RandFlip(0.5), T.RandGaussianNoise(1), choice, T.RandSpatialCrop(4)])


def train(checkpoint, stop_after=None):
    """Train for three epochs, from `checkpoint` if it exists, or else save there after some steps."""
    torch.manual_seed(safeddp.context().rank)
    network = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.Conv2d(3, 1, 1)).double()
    model = safeddp.prepare(network)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
    loader = safeddp.train_loader(data.Dataset(images(), augmentation()), 2)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    if checkpoint.exists():
        safeddp.load_checkpoint(checkpoint, into=state)
    for _ in range(loader.epoch, 3):
        for batch in loader:
            optimizer.zero_grad()
            model(batch.double()).square().mean().backward()
            optimizer.step()
            scheduler.step()
            if scheduler.last_epoch == stop_after:
                return safeddp.save_checkpoint(checkpoint, state, collective=True)
    return dict(network.state_dict())


def two_sets():
    return [data.Dataset(images()[:3], augmentation()) for _ in range(2)]


def seeded_alike():
    return ConcatDataset([data.Dataset(images()[:3], augmentation().set_random_state(1)) for _ in range(2)])


DATASETS = {
    "Dataset": lambda: data.Dataset(images(), augmentation()),
    "seeded": lambda: data.Dataset(images(), augmentation().set_random_state(1)),
    "list of transforms": lambda: data.Dataset(images(), list(augmentation().transforms)),
    "CacheDataset": lambda: data.CacheDataset(images(), augmentation(), progress=False),
    "SmartCacheDataset": lambda: data.SmartCacheDataset(images(), augmentation(), cache_num=6, progress=False),
    "ArrayDataset": lambda: data.ArrayDataset(images(), augmentation(), images(), augmentation()),
    "ZipDataset": lambda: data.ZipDataset(two_sets()),
    "ConcatDataset": lambda: ConcatDataset(two_sets()),
    "ConcatDataset, seeded alike": seeded_alike,
    "Subset": lambda: Subset(data.Dataset(images(), augmentation()), [5, 1, 7]),
    "nested": lambda: data.Dataset(data.Dataset(images(), augmentation()), augmentation()),
}


def samples(name):
    """Return a number for each sample of two epochs, which depends on its case and on every draw for it."""
    loader, weights = safeddp.train_loader(DATASETS[name](), seed=7), torch.arange(16.0).reshape(4, 4)
    batches = [batch if isinstance(batch, list) else [batch] for _ in range(2) for batch in loader]
    return [float((part * weights).sum()) for batch in batches for part in batch]


def _on_ranks(local_rank, folder):
    step = pickle_model(folder / "distributed_model.pt")
    train(folder / "mid_epoch.pt", stop_after=6)
    return step, train(folder / "mid_epoch.pt")


def main(folder):
    folder.mkdir(parents=True)
    (folder / "interface.json").write_text(json.dumps(interface(), indent=1) + "\n")
    steps, weights = zip(*safeddp.launch(_on_ranks, (folder,), nprocs=2), strict=True)
    expected = {
        "distributed step": list(steps),
        "undistributed step": pickle_model(folder / "undistributed_model.pt"),
        "resumed weights": weights[0],
        "samples": {name: samples(name) for name in DATASETS},
    }
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    from tests.release import programs  # under this name, which the pickles then hold

    programs.main(Path(sys.argv[1]))
