"""What users wrote and stored with 0.1.0 (b8330ca) and 0.2.0 (e2c6187) still works. Never make their files again."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import monai
import pytest
import torch
from torch.testing import assert_close

import safeddp
from tests.release import programs, programs_0_2

FILES = Path(__file__).parent / "files"
PROGRAMS = {"0.1.0": programs, "0.2.0": programs_0_2}
RELEASED = {release: json.loads((FILES / release / "interface.json").read_text()) for release in PROGRAMS}
EXPECTED = {release: torch.load(FILES / release / "expected.pt") for release in PROGRAMS}
EXACT = {"atol": 1e-9, "rtol": 0}
each_release = pytest.mark.parametrize("release", PROGRAMS)


@pytest.fixture(scope="module")
def current():
    return programs.interface()


@each_release
def test_a_released_call_binds_as_it_did(current, release):
    for name, before in RELEASED[release]["arguments"].items():
        now = current["arguments"][name]
        positional = [each for each in before if each[1].startswith("POSITIONAL")]
        assert now[: len(positional)] == positional, name
        assert [each for each in before if each not in now] == [], name
        assert [each for each in now if each not in before and each[2] == "required" and "VAR" not in each[1]] == []


@each_release
@pytest.mark.parametrize("kind", ["bases", "fields", "flags"])
def test_released_errors_fields_and_flags_remain(current, release, kind):
    for name, before in RELEASED[release][kind].items():
        assert set(before) <= set(current[kind][name]), name


@each_release
def test_released_protections_can_still_be_named(current, release):
    assert set(RELEASED[release]["protections"]) <= set(current["protections"])


def step_of(file):
    return programs.one_step(torch.load(file, weights_only=False))


@each_release
def test_pickled_prepared_models_compute_and_train_as_they_did(two_ranks, release):
    folder, expected = FILES / release, EXPECTED[release]
    assert_close(step_of(folder / "undistributed_model.pt"), expected["undistributed step"], **EXACT)
    assert_close(two_ranks(step_of, folder / "distributed_model.pt"), expected["distributed step"], **EXACT)


def test_pickled_synced_losses_compute_as_they_did(two_ranks):
    found = two_ranks(lambda: programs_0_2.values_of(torch.load(FILES / "0.2.0/losses.pt", weights_only=False)))
    assert_close(found, EXPECTED["0.2.0"]["losses"], **EXACT)


def test_those_pickles_name_every_class_that_must_stay_put():
    pickles = b""
    for name in ("undistributed_model", "distributed_model", "losses"):
        with zipfile.ZipFile(FILES / f"0.2.0/{name}.pt") as archive:
            pickles += archive.read(f"{name}/data.pkl")
    paths = {
        "model.mixins": "rebuild",
        "model.plain": "PlainInputs",
        "model.batchnorm": "SyncedStock SyncedCustom SyncedByTorch BatchNorm GroupHandle",
        "model.prepared": "Distributed Undistributed",
        "checkpoint.swinunetr": "LegacyPatchMerging",
        "training.synced_loss": "SyncedLoss SyncedLossWithExtraState",
    }
    for module, names in paths.items():
        for name in names.split():
            assert f"safeddp.{module}\n{name}\n".encode() in pickles


@pytest.mark.internals
@each_release
def test_a_checkpoint_from_mid_epoch_resumes_to_the_same_weights(two_ranks, release):
    file = FILES / release / "mid_epoch.pt"
    assert torch.load(file)["loader"]["done"] == 8
    assert_close(two_ranks(PROGRAMS[release].train, file), [EXPECTED[release]["resumed weights"]] * 2, **EXACT)


@each_release
def test_the_order_and_the_seeds_of_samples_are_as_they_were(release):
    for name, expected in EXPECTED[release]["samples"].items():
        assert programs.samples(name) == pytest.approx(expected, abs=1e-3), name


@pytest.mark.skipif(monai.__version__ != EXPECTED["0.2.0"]["MONAI"], reason="the cache's key holds MONAI's version")
def test_a_disk_cache_of_monais_transforms_is_used_as_it_is(tmp_path, monkeypatch):
    def files():
        return {each: each.stat().st_ino for each in tmp_path.glob("cache/*/*")}

    monkeypatch.chdir(tmp_path)
    shutil.copytree(FILES / "0.2.0/cache", "cache")
    cases, before = programs_0_2.write_scans(), files()
    ours = safeddp.SharedCacheDataset(cases, programs_0_2.pipeline(), cache_dir="cache", progress=False)
    stock = monai.data.CacheDataset(cases, programs_0_2.pipeline(), progress=False)
    for index in range(len(cases)):
        for found, expected in zip(ours[index], stock[index], strict=True):
            assert_close(safeddp.to_tensor(found), safeddp.to_tensor(expected))
            assert_close(found["image"].affine, expected["image"].affine)
    assert (files(), len(before)) == (before, 5)


def test_a_context_that_0_2_0_has_pickled_opens():
    stored = (FILES / "0.2.0" / "context.pickle").read_bytes()
    assert pickle.loads(stored) == safeddp.context()
