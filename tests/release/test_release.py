"""What users wrote and stored with release 0.1.0 (b8330ca) still works. Never make its files again with later code."""

import json
import zipfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.release import programs

FILES = Path(__file__).parent / "files/0.1.0"
RELEASED = json.loads((FILES / "interface.json").read_text())
EXPECTED = torch.load(FILES / "expected.pt")
EXACT = {"atol": 1e-9, "rtol": 0}


@pytest.fixture(scope="module")
def current():
    return programs.interface()


@pytest.mark.parametrize("name", RELEASED["arguments"])
def test_a_released_call_binds_as_it_did(current, name):
    before, now = RELEASED["arguments"][name], current["arguments"][name]
    positional = [each for each in before if each[1].startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    assert [each for each in before if each not in now] == []
    assert [each for each in now if each not in before and each[2] == "required" and "VAR" not in each[1]] == []


@pytest.mark.parametrize("kind", ["bases", "fields", "flags"])
def test_released_errors_fields_and_flags_remain(current, kind):
    for name, before in RELEASED[kind].items():
        assert set(before) <= set(current[kind][name]), name


def test_released_protections_can_still_be_named(current):
    assert set(RELEASED["protections"]) <= set(current["protections"])


def step_of(name):
    return programs.one_step(torch.load(FILES / name, weights_only=False))


def test_pickled_prepared_models_compute_and_train_as_they_did(two_ranks):
    assert_close(step_of("undistributed_model.pt"), EXPECTED["undistributed step"], **EXACT)
    assert_close(two_ranks(step_of, "distributed_model.pt"), EXPECTED["distributed step"], **EXACT)


def test_those_models_name_every_class_that_must_stay_put():
    pickles = b""
    for name in ("undistributed_model", "distributed_model"):
        with zipfile.ZipFile(FILES / f"{name}.pt") as archive:
            pickles += archive.read(f"{name}/data.pkl")
    paths = {
        "model.mixins": "rebuild",
        "model.plain": "PlainInputs",
        "model.batchnorm": "SyncedStock SyncedCustom SyncedByTorch BatchNorm GroupHandle",
        "model.prepared": "Distributed Undistributed",
        "checkpoint.swinunetr": "LegacyPatchMerging",
    }
    for module, names in paths.items():
        for name in names.split():
            assert f"safeddp.{module}\n{name}\n".encode() in pickles


@pytest.mark.internals
def test_a_checkpoint_from_mid_epoch_resumes_to_the_same_weights(two_ranks):
    assert torch.load(FILES / "mid_epoch.pt")["loader"]["done"] == 8
    assert_close(two_ranks(programs.train, FILES / "mid_epoch.pt"), [EXPECTED["resumed weights"]] * 2, **EXACT)


@pytest.mark.parametrize("name", EXPECTED["samples"])
def test_the_order_and_the_seeds_of_samples_are_as_they_were(name):
    assert programs.samples(name) == pytest.approx(EXPECTED["samples"][name], abs=1e-3)
