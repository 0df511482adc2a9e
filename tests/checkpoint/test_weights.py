import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import safeddp
from tests.helpers import save_as_if_from_gpu


def network(classes=2):
    return nn.ModuleDict({"body": nn.Linear(2, 3), "head": nn.Linear(3, classes)})


def test_weights_are_found_under_an_entry_and_wrapper_prefixes(tmp_path):
    source, model = network(), network()
    weights = {f"_orig_mod.module.{name}": value for name, value in source.state_dict().items()}
    save_as_if_from_gpu({"epoch": 3, "state_dict": {**weights, "spare": torch.ones(1)}}, tmp_path / "model.pt")
    report = safeddp.load_weights(safeddp.prepare(model), tmp_path / "model.pt")
    assert report == safeddp.LoadReport(list(source.state_dict()), [], ["spare"], [])
    assert_close(model.state_dict(), source.state_dict())


def test_two_equal_readings_need_a_key():
    content, model = {"model": network().state_dict(), "ema": network().state_dict()}, network()
    with pytest.raises(safeddp.CheckpointError, match=r"(?s)'model'.*'ema'.*key="):
        safeddp.load_weights(model, content)
    safeddp.load_weights(model, content, key="ema")
    assert_close(model.state_dict(), content["ema"])


def test_a_tensor_left_unloaded_is_an_error_that_changes_nothing():
    model, weights = network(), network(classes=5).state_dict()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(safeddp.CheckpointError, match=r"(?s)head.weight.*allow_missing"):
        safeddp.load_weights(model, weights)
    assert_close(model.state_dict(), before)
    report = safeddp.load_weights(model, weights, allow_missing=["head.*"])
    assert (report.loaded, report.mismatched) == (["body.weight", "body.bias"], ["head.weight", "head.bias"])


def test_loading_nothing_is_always_an_error_and_rename_mends_it():
    weights = {
        name.replace("body", "trunk").replace("head", "fc"): each for name, each in network().state_dict().items()
    }
    with pytest.raises(safeddp.CheckpointError, match="No tensor"):
        safeddp.load_weights(network(), weights, allow_missing=["*"])
    assert len(safeddp.load_weights(network(), weights, rename={"trunk": "body", "fc": "head"}).loaded) == 4
