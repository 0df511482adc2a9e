"""Makes files/monai_1_4_features.npy. Run it from the repository's root, with MONAI 1.4 first on PYTHONPATH."""

from pathlib import Path

import monai
import numpy as np
import torch
from monai.networks.nets import SwinUNETR

FILE = Path(__file__).parent / "files/monai_1_4_features.npy"


def fill(model):
    """Set weights that depend on no version of torch or MONAI."""
    random = np.random.RandomState(0)
    for _, parameter in sorted(model.swinViT.named_parameters()):
        parameter.data.copy_(torch.from_numpy(random.normal(0, 0.2, parameter.shape)))
    return model


@torch.no_grad()
def features(model):
    image = torch.from_numpy(np.random.RandomState(1).normal(size=(1, 1, 20, 12, 14))).float()  # odd grids are padded
    return torch.cat([stage.flatten()[:200] for stage in model.eval().swinViT(image)[1:]]).numpy()


if __name__ == "__main__":
    assert monai.__version__.startswith("1.4.")
    np.save(FILE, features(fill(SwinUNETR(img_size=64, in_channels=1, out_channels=2, feature_size=12))))
