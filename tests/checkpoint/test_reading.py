import argparse
import io
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from monai import transforms as T
from torch import nn

import safeddp
from tests.helpers import failure, run_python

pytestmark = pytest.mark.internals


def everyday_values():
    steps = [
        T.Spacing(1.5),
        T.Orientation("LPS", labels=None),
        T.RandRotate(1, prob=1),
        T.SpatialPad(9),
        T.RandSpatialCrop(3),
    ]
    return {
        "best": np.float32(0.5),
        "curve": np.arange(3, dtype="u2"),
        "history": np.array([]),
        "names": np.array(["a", "bc"]),
        "args": argparse.Namespace(out=Path("runs"), flag=np.bool_(True)),
        "image": T.Compose([T.ToTensor(track_meta=True), *steps])(torch.ones(1, 4, 4, 4)),
    }


def summary(content):
    image = content.pop("image")
    return repr(content), type(image).__name__, len(image.applied_operations)


def read_both_ways(path):
    return summary(torch.load(path)), summary(safeddp.load_checkpoint(path))


@pytest.mark.parametrize("numpy_package", ["numpy._core", "numpy.core"])
def test_everyday_values_load_with_no_code_run(two_ranks, tmp_path, numpy_package):
    torch.save(everyday_values(), buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as old, zipfile.ZipFile(tmp_path / "last.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"cnumpy._core", b"c" + numpy_package.encode()))
    allowed = set(torch.serialization.get_safe_globals())
    expected = summary(everyday_values())
    assert summary(safeddp.load_checkpoint(tmp_path / "last.pt")) == expected
    assert set(torch.serialization.get_safe_globals()) == allowed
    assert "Weights only load failed" in failure(torch.load, tmp_path / "last.pt")
    assert two_ranks(read_both_ways, tmp_path / "last.pt") == [(expected, expected)] * 2


@pytest.mark.preloaded
def test_meta_tensors_load_in_a_script_that_has_not_imported_monai(tmp_path):
    torch.save(everyday_values(), tmp_path / "last.pt")
    code = "import safeddp; print(type(safeddp.load_checkpoint('last.pt')['image']).__name__)"
    assert run_python("-W", "ignore", "-c", code, cwd=tmp_path) == (0, "MetaTensor\n")


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.makedirs, (str(self.path),)


@pytest.mark.parametrize("zipped", [True, False])
def test_any_other_class_is_refused_by_name_until_trusted(tmp_path, zipped):
    content = {"model": nn.Linear(1, 1).state_dict(), "extra": MakesAFolder(tmp_path / "ran")}
    torch.save(content, tmp_path / "last.pt", _use_new_zipfile_serialization=zipped)
    for load in (safeddp.load_checkpoint, lambda path: safeddp.load_weights(nn.Linear(1, 1), path)):
        with pytest.raises(safeddp.CheckpointError, match=r"holds a os.makedirs.*trust=True"):
            load(tmp_path / "last.pt")
    assert not (tmp_path / "ran").exists()
    safeddp.load_weights(nn.Linear(1, 1), tmp_path / "last.pt", trust=True)
    assert (tmp_path / "ran").exists()


def saved(kind):
    weights, buffer = nn.Linear(20, 20).state_dict(), io.BytesIO()
    if kind == "safetensors":
        return safetensors.torch.save(weights)
    torch.save(weights, buffer, _use_new_zipfile_serialization=kind == "zip")
    return buffer.getvalue()


BROKEN = {
    "does not exist": lambda path: None,
    "is a folder": Path.mkdir,
    "is empty": Path.touch,
    "is a Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:4d\n"),
    "is an HTML page": lambda path: path.write_text("\n<!DOCTYPE html><title>Quota exceeded</title>", "utf-8-sig"),
    "is neither a torch nor": lambda path: path.write_text("Not Found"),
}


@pytest.mark.parametrize("problem", BROKEN)
def test_what_is_not_a_checkpoint_is_named(tmp_path, problem):
    BROKEN[problem](tmp_path / "model.pt")
    for load in (safeddp.load_checkpoint, lambda path: safeddp.load_weights(nn.Linear(1, 1), path)):
        with pytest.raises(safeddp.CheckpointError, match=f"model.pt {problem}"):
            load(tmp_path / "model.pt")


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
def test_a_file_cut_anywhere_is_called_truncated(tmp_path, kind):
    data = saved(kind)
    for length in range(20, len(data), 23):
        (tmp_path / "model.pt").write_bytes(data[:length])
        assert "is truncated" in failure(safeddp.load_checkpoint, tmp_path / "model.pt"), length


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
def test_nothing_returned_points_into_the_file(tmp_path, kind):
    (tmp_path / "model.pt").write_bytes(saved(kind))
    content = safeddp.load_checkpoint(tmp_path / "model.pt")
    assert content["weight"].shape == (20, 20)
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
