"""The published layouts, built from their descriptions in MONAI's own loaders, which are the reference."""

import copy
import pickle
import re

import numpy as np
import pytest
import torch
from monai.networks.nets import SwinUNETR
from monai.networks.nets.swin_unetr import filter_swinunetr
from monai.networks.utils import copy_model_state
from torch.testing import assert_close

import safeddp
from tests.checkpoint import monai_1_4
from tests.helpers import caught_warnings

pytestmark = pytest.mark.internals


def swin(classes=2, channels=1):
    return SwinUNETR(channels, classes, feature_size=12)


def swinvit_layout(model):
    weights = {
        f"module.{re.sub('mlp.linear', 'mlp.fc', name)}": each for name, each in model.swinViT.state_dict().items()
    }
    spare = {f"module.{name}.weight": torch.ones(4) for name in ("norm", "convTrans3d", "rotation_head")}
    return {"epoch": 1, "state_dict": {**weights, **spare}}


def ssl_layout(model):
    def name_of(name):
        return re.sub(r"^swinViT\.", "encoder.", re.sub(r"(layers\d\.0)\.", r"\1.0.", name))

    weights = {name_of(name): each for name, each in model.state_dict().items()}
    return {"model": {**weights, "encoder.mask_token": torch.ones(1), "encoder.norm.weight": torch.ones(4)}}


def test_model_swinvit_fills_what_monais_load_from_does(capsys):
    content, model = swinvit_layout(monai_1_4.fill(swin())), swin()
    reference = copy.deepcopy(model)
    assert len(reference.load_state_dict(content["state_dict"], strict=False).missing_keys) == 159  # as scripts do
    reference.load_from(content)
    with caught_warnings() as caught:
        report = safeddp.load_weights(model, content)
    assert (len(report.loaded), len(report.missing), len(report.unexpected)) == (126, 33, 3)
    assert_close(model.state_dict(), reference.state_dict())
    assert re.fullmatch(
        r"safeddp: loaded 126 of 159 tensors \(\d+\.\d% of the param.*decoder5.\*.*\n", capsys.readouterr().out
    )
    assert "model_swinvit.pt" in caught[0]
    assert "legacy_patch_merging=True" in caught[0]


@pytest.mark.parametrize("classes", [2, 14])
def test_ssl_pretrained_weights_fills_what_monais_filter_does(classes):
    content, model = ssl_layout(monai_1_4.fill(swin(14))), swin(classes)
    reference = copy.deepcopy(model)
    headless = {name: each for name, each in content["model"].items() if not name.startswith("out.")}
    _, updated, _ = copy_model_state(reference, headless, filter_func=filter_swinunetr)
    with caught_warnings() as caught:
        report = safeddp.load_weights(model, content)
    assert sorted(report.loaded) == sorted(updated)
    assert (len(report.loaded), report.missing) == (157, ["out.conv.conv.weight", "out.conv.conv.bias"])
    assert_close(model.state_dict(), reference.state_dict())
    assert len(caught) == 1


def test_a_published_layout_still_needs_its_encoder_to_fit():
    with pytest.raises(safeddp.CheckpointError, match=r"allow_missing=\['swinViT.patch_embed.proj.weight'\]"):
        safeddp.load_weights(swin(channels=4), swinvit_layout(swin()))


def computes_as_monai_1_4(model):
    return np.allclose(monai_1_4.features(model), np.load(monai_1_4.FILE), atol=1e-3)


@pytest.mark.parametrize(("option", "warnings"), [(None, 1), (False, 0), (True, 0)])
def test_the_old_merging_is_only_on_when_asked_and_gives_monai_1_4s_features(option, warnings):
    model = swin()
    with caught_warnings() as caught:
        safeddp.load_weights(model, swinvit_layout(monai_1_4.fill(swin())), legacy_patch_merging=option)
    assert (computes_as_monai_1_4(model), len(caught)) == (bool(option), warnings)


def test_checkpoints_record_the_old_merging_and_loading_honours_that(tmp_path):
    old, new = swin(), monai_1_4.fill(swin())
    safeddp.load_weights(old, new.state_dict(), legacy_patch_merging=True)
    safeddp.save_checkpoint(tmp_path / "old.pt", {"model": safeddp.prepare(old)})
    safeddp.save_checkpoint(tmp_path / "new.pt", {"model": new})
    torch.save(old.state_dict(), tmp_path / "plain.pt")
    assert list(old.state_dict()) == list(new.state_dict())
    assert computes_as_monai_1_4(pickle.loads(pickle.dumps(old)))
    for source in (tmp_path / "old.pt", tmp_path / "plain.pt", safeddp.load_checkpoint(tmp_path / "old.pt")):
        safeddp.load_weights(model := swin(), source)
        assert computes_as_monai_1_4(model)
    for name in ("new", "old"):
        safeddp.load_checkpoint(tmp_path / f"{name}.pt", into={"model": model})
        assert computes_as_monai_1_4(model) == (name == "old")


def test_the_record_is_followed_layer_by_layer(tmp_path):
    def pair():
        return torch.nn.ModuleDict({"teacher": monai_1_4.fill(swin()), "student": monai_1_4.fill(swin())})

    saved, restored = pair(), pair()
    safeddp.load_weights(saved.teacher, saved.student.state_dict(), legacy_patch_merging=True)
    safeddp.save_checkpoint(tmp_path / "last.pt", {"model": saved})
    safeddp.load_checkpoint(tmp_path / "last.pt", into={"model": restored})
    assert [computes_as_monai_1_4(each) for each in restored.values()] == [True, False]
    safeddp.load_weights(restored.teacher, tmp_path / "last.pt", key="model.student")
    assert not computes_as_monai_1_4(restored.teacher)


def test_the_option_is_refused_where_it_would_do_nothing():
    model = SwinUNETR(1, 2, feature_size=12, spatial_dims=2)
    with pytest.raises(safeddp.CheckpointError, match="no 3D PatchMerging"):
        safeddp.load_weights(model, model.state_dict(), legacy_patch_merging=True)
