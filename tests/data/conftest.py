import nibabel as nib
import numpy as np
import pytest

import safeddp
from safeddp.patching import protections


@pytest.fixture
def protected():
    with protections.restoring():
        safeddp.setup_sharing()
        yield


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    """Four NIfTI image-label pairs."""
    folder, cases = tmp_path_factory.mktemp("scans"), []
    for index in range(4):
        image = np.random.default_rng(index).random((40, 40, 40), "float32")
        cases.append({key: str(folder / f"{key}{index}.nii") for key in ("image", "label")})
        for key, volume in (("image", image), ("label", np.uint8(image > 0.5))):
            nib.save(nib.Nifti1Image(volume, np.diag([1.3, 1.1, 2, 1])), cases[-1][key])
    return cases
