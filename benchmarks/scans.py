"""NIfTI files of noise, with real headers."""

from pathlib import Path

import nibabel as nib
import numpy as np
from monai import transforms as T

KEYS = ["image", "label"]
LOAD = T.LoadImaged(KEYS, ensure_channel_first=True)


def scans(folder, shape, count=4, suffix=".nii"):
    cases = []
    for index in range(count):
        image = np.random.default_rng(index).random(shape, "float32")
        cases.append({key: Path(folder, f"{key}{index}_{shape[0]}{suffix}") for key in KEYS})
        for key, volume in zip(KEYS, (image, np.uint8(image > 0.5)), strict=True):
            nib.save(nib.Nifti1Image(volume, np.diag([1.2, 1.2, 2, 1])), cases[-1][key])
    return cases
