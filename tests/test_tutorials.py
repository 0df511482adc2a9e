"""The tutorials, run as a user runs them, on the package as a wheel installs it."""

import json
import re
import shutil
import sys
import zipfile

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.networks.nets import SwinUNETR
from sklearn.metrics import f1_score

from tests.helpers import ROOT, run_python

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    status, output = run_python("-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    assert status == 0, output
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    assert (folder / "site/safeddp/py.typed").exists()
    shutil.copytree(ROOT / "tutorials", folder / "tutorials")

    def run(name, *args):
        env = {"PYTHONPATH": str(folder / "site")}
        status, output = run_python(folder / "tutorials" / name, *args, env=env, cwd=folder, limit=350)
        assert status == 0, output
        return output

    return run


@pytest.fixture
def tutorial_data(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tutorials")
    yield __import__("tutorial_data")
    del sys.modules["tutorial_data"]


def mean_dice(pairs, classes):
    scores = [f1_score(a.ravel(), b.ravel(), labels=range(1, classes), average="macro") for a, b in pairs]
    return np.mean(scores)


def test_swinunetr_learns_and_writes_predictions_on_the_inputs_grid(tutorial, tmp_path):
    output = tutorial("swinunetr.py", "--nprocs", 2, "--epochs", 1, "--out", tmp_path)
    assert output.count("validation Dice") == 1
    pairs = []
    for path in sorted((tmp_path / "predictions").iterdir()):
        prediction, label = nib.load(path), nib.load(tmp_path / "data" / f"label_{path.name}")
        np.testing.assert_allclose(prediction.affine, label.affine)
        pairs.append((label.get_fdata(), prediction.get_fdata()))
    assert len(pairs) == 2
    checkpoint = torch.load(tmp_path / "last.pt", weights_only=True)
    assert len(checkpoint["model"]) == 159
    assert checkpoint["dice"] == pytest.approx(mean_dice(pairs, 3), abs=1e-5)
    assert checkpoint["dice"] > 0.6
    assert (tmp_path / "prediction.png").read_bytes().startswith(b"\x89PNG")


def write_cases(folder, count):
    affine = np.array([[0, -1.5, 0, 9], [-0.8, 0, 0, 4], [0, 0, 2, 1], [0, 0, 0, 1]])
    for index in range(count):
        image = np.random.default_rng(index).random((20, 24 + index, 18, 2), "float32")
        nib.save(nib.Nifti1Image(image, affine), folder / f"image{index}.nii.gz")
        nib.save(nib.Nifti1Image(np.uint8(image[..., 0] > 0.5), affine), folder / f"label{index}.nii.gz")
    return [{"image": f"./image{index}.nii.gz", "label": f"./label{index}.nii.gz"} for index in range(count)]


@pytest.mark.preloaded("monai")
def test_swinunetr_takes_a_datalist_with_fewer_validation_cases_than_ranks(tutorial, tmp_path):
    (tmp_path / "dataset.json").write_text(json.dumps({"training": write_cases(tmp_path, 3)}), encoding="utf-8-sig")
    torch.save({"state_dict": SwinUNETR(2, 14, feature_size=12).state_dict()}, tmp_path / "other_task.pt")
    options = ["--data", tmp_path / "dataset.json", "--pretrained", tmp_path / "other_task.pt", "--legacy"]
    assert "loaded 157 of 159" in tutorial("swinunetr.py", *options, "--epochs", 1, "--out", tmp_path / "out")
    resumed = tutorial("swinunetr.py", *options, "--epochs", 2, "--out", tmp_path / "out")
    assert re.findall(r"epoch (\d): validation|loaded", resumed) == ["2"]
    prediction, label = nib.load(tmp_path / "out/predictions/000_image0.nii.gz"), nib.load(tmp_path / "label0.nii.gz")
    np.testing.assert_allclose(prediction.affine, label.affine, atol=1e-6)
    expected = mean_dice([(label.get_fdata(), prediction.get_fdata())], 2)
    assert torch.load(tmp_path / "out/last.pt")["dice"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cannot be read as JSON"),
        ("[]", 'needs a "training" list'),
        ('{"training": ["a.nii"]}', 'needs an "image"'),
        ('{"training": [{"image": "a.nii", "label": "b.nii"}]}', "a.nii does not exist"),
    ],
)
def test_a_bad_datalist_is_named(tutorial_data, tmp_path, text, message):
    (tmp_path / "dataset.json").write_text(text)
    with pytest.raises(SystemExit, match=message):
        tutorial_data.read_datalist(tmp_path / "dataset.json")


@pytest.mark.preloaded("monai")
def test_mil_learns_from_bags_of_unequal_size(tutorial, tutorial_data, tmp_path):
    assert len({len(bag["image"]) for bag in tutorial_data.slide_bags()[0]}) > 1
    output = tutorial("mil.py", "--nprocs", 2, "--out", tmp_path)
    auc = re.findall(r"validation AUC ([\d.]+)", output)[-1]
    assert torch.load(tmp_path / "last.pt", weights_only=True)["auc"] == pytest.approx(float(auc), abs=1e-3)
    assert float(auc) > 0.8


@pytest.mark.preloaded("monai")
def test_lightning_segmentation_learns(tutorial, tmp_path):
    output = tutorial("lightning_segmentation.py", "--nprocs", 2, "--epochs", 3, "--out", tmp_path)
    (dice,) = re.findall(r"Validation Dice (\d\.\d+)", output)
    assert float(dice) > 0.6
    assert torch.load(tmp_path / "last.ckpt")["epoch"] == 3
