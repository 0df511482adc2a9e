"""The tutorials, run as a user runs them, on the package as a wheel installs it."""

import csv
import json
import re
import shutil
import sys
import zipfile

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.inferers import sliding_window_inference
from monai.networks.nets import SwinUNETR
from scipy.ndimage import binary_erosion
from scipy.spatial.distance import directed_hausdorff
from sklearn.metrics import f1_score

import safeddp
from tests.helpers import ROOT, run_python, write_script
from tests.manual.examples import example

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    status, output = run_python("-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    assert status == 0, output
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    assert (folder / "site/safeddp/py.typed").exists()
    shutil.copytree(ROOT / "tutorials", folder / "tutorials")

    def run(name, *args, expected=0, cwd=folder):
        env = {"PYTHONPATH": f"{folder / 'site'}:{folder / 'tutorials'}"}
        status, output = run_python(folder / "tutorials" / name, *args, env=env, cwd=cwd, limit=350)
        assert status == expected, output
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
    block = example("tutorials", "Train SwinUNETR", "sh") + example("tutorials", "Predict with an ensemble", "sh")
    train, predict = (line.removeprefix("python tutorials/").split() for line in block.splitlines())
    output, out = tutorial(*train, "--epochs", 1, cwd=tmp_path), tmp_path / "runs/swinunetr"
    assert output.count("validation Dice") == 1
    pairs = []
    for path in sorted((out / "predictions").iterdir()):
        prediction, label = nib.load(path), nib.load(out / "data" / f"label_{path.name}")
        np.testing.assert_allclose(prediction.affine, label.affine)
        pairs.append((label.get_fdata(), prediction.get_fdata()))
    assert len(pairs) == 2
    checkpoint = torch.load(out / "last.pt", weights_only=True)
    assert len(checkpoint["model"]) == 159
    assert checkpoint["dice"] == pytest.approx(mean_dice(pairs, 3), abs=1e-5)
    assert checkpoint["dice"] > 0.6
    assert (out / "prediction.png").read_bytes().startswith(b"\x89PNG")
    (dice,) = re.findall(r"Predicted 2 cases, with a mean Dice of (\d\.\d+)", tutorial(*predict, cwd=tmp_path))
    assert float(dice) == pytest.approx(checkpoint["dice"], abs=0.02)  # its windows overlap more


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
    (tmp_path / "label2.nii.gz").write_bytes((tmp_path / "label1.nii.gz").read_bytes())  # the names stay
    assert "trained on other cases" in tutorial("swinunetr.py", *options, "--out", tmp_path / "out", expected=2)
    (tmp_path / "dataset.json").write_text(json.dumps({"training": write_cases(tmp_path, 4)}))
    assert "trained on other cases" in tutorial("swinunetr.py", *options, "--out", tmp_path / "out", expected=2)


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


SIGNALLED = """
import os, signal, sys, safeddp, {name}
def is_signalled(*args, real=safeddp.eval_loader, **options):
    if safeddp.context().rank == 0:
        os.kill(os.getpid(), signal.SIGTERM)
    return real(*args, **options)
safeddp.eval_loader = is_signalled
if __name__ == "__main__":
    {name}.main()
"""


@pytest.mark.preloaded("monai")
@pytest.mark.parametrize(("name", "score"), [("swinunetr", "dice"), ("mil", "auc")])
def test_a_signal_during_validation_costs_no_training_and_gives_no_score(tutorial, tmp_path, name, score):
    (tmp_path / "dataset.json").write_text(json.dumps({"training": write_cases(tmp_path, 3)}))
    options = ["--epochs", 1, "--out", tmp_path / "out", *["--data", tmp_path / "dataset.json"] * (name != "mil")]
    output = tutorial(write_script(tmp_path, SIGNALLED.format(name=name)), *options)
    stopped = torch.load(tmp_path / "out/last.pt")
    assert ("Stopped by a signal" in output, "alidation" in output, stopped[score]) == (True, False, None)
    output, resumed = tutorial(f"{name}.py", *options), torch.load(tmp_path / "out/last.pt")
    assert (f"{resumed[score]:.3f}" in output, "epoch 1" in output) == (True, False)
    torch.testing.assert_close(resumed["model"], stopped["model"], atol=0, rtol=0)


@pytest.mark.preloaded("monai")
def test_an_ensemble_predicts_a_datalist_and_then_only_what_is_left(tutorial, tmp_path):
    cases, folds, out = write_cases(tmp_path, 3), [tmp_path / f"fold{each}.pt" for each in range(2)], tmp_path / "out"
    (tmp_path / "image2.nii.gz").rename(tmp_path / "=007.nii.gz")
    (tmp_path / "dataset.json").write_text(json.dumps({"test": [*cases[:2], "=007.nii.gz"]}), encoding="utf-16")
    torch.manual_seed(0)
    models = [SwinUNETR(2, 2, feature_size=12).eval() for _ in folds]
    for model, path in zip(models, folds, strict=True):
        safeddp.save_checkpoint(path, {"model": model})
    options = ["--data", tmp_path / "dataset.json", "--out", out]
    tutorial("predict.py", *folds, *options)

    with open(out / "cases.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))
    assert [row["case"] for row in rows] == ["./image0.nii.gz", "./image1.nii.gz", "./=007.nii.gz"]
    prediction, label = nib.load(out / "image1.nii.gz"), nib.load(tmp_path / "label1.nii.gz")
    np.testing.assert_allclose(prediction.affine, label.affine, atol=1e-6)
    assert (prediction.get_fdata() == by_monai_alone(tmp_path / "image1.nii.gz", models)).mean() > 0.999
    masks = [each.get_fdata() > 0 for each in (label, prediction)]
    edges = [np.argwhere(each & ~binary_erosion(each)) * label.header.get_zooms() for each in masks]
    distance = max(directed_hausdorff(*edges)[0], directed_hausdorff(*edges[::-1])[0])
    assert (rows[1]["dice_1"], rows[1]["hausdorff_1"]) == pytest.approx((mean_dice([masks], 2), distance), abs=1e-5)
    assert (rows[2]["dice_1"], (out / "prediction.png").read_bytes()[:4]) == ("", b"\x89PNG")

    table, written = (out / "cases.csv").read_bytes(), (out / "image0.nii.gz").stat().st_mtime_ns
    (out / "image1.nii.gz").unlink()
    tutorial("predict.py", *folds, *options, "--nprocs", 1)
    assert ((out / "cases.csv").read_bytes(), (out / "image0.nii.gz").stat().st_mtime_ns) == (table, written)
    assert (out / "image1.nii.gz").exists()
    assert "cannot be resumed" in tutorial("predict.py", folds[0], *options, "--nprocs", 1, expected=1)
    for edit in "PATCH = 32, 32, 32", "preprocessing = lambda keys: [predict.T.LoadImaged(keys)]":
        edited = write_script(tmp_path, f"import predict\npredict.{edit}\n__name__ == '__main__' and predict.main()")
        assert "cannot be resumed" in tutorial(edited, *folds, *options, "--nprocs", 1, expected=1)


@torch.no_grad()
def by_monai_alone(file, models):
    orient = T.Orientation("RAS", labels=(("L", "R"), ("P", "A"), ("I", "S")))
    image = orient(T.LoadImage(ensure_channel_first=True)(file))
    scaled = T.ScaleIntensityRangePercentiles(0.5, 99.5, -1, 1, clip=True)(image)[None]
    found = sliding_window_inference(scaled, (64, 32, 32), 4, lambda x: sum(each(x).softmax(1) for each in models))
    image.array = found[0].argmax(0, keepdim=True).expand_as(image)
    return orient.inverse(image)[0].numpy()
