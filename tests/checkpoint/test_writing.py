import enum
import fcntl
import multiprocessing
import os
import random
import resource
import tempfile
import time
from pathlib import Path

import pytest
import torch
from monai.data import MetaTensor
from torch import nn
from torch.testing import assert_close

import safeddp
from tests.helpers import failure, run_python, wait_until

pytestmark = pytest.mark.internals
FORK = multiprocessing.get_context("fork")


def save_for_ever(path):
    for step in range(10**6):
        safeddp.save_checkpoint(path, {"step": step, "weights": torch.full((2**20,), step)})


def test_sigkill_at_any_moment_leaves_a_whole_file_and_the_next_save_tidies_up(tmp_path):
    moments, strays = random.Random(0), 0
    for _ in range(12):
        saver = FORK.Process(target=save_for_ever, args=(tmp_path / "last.pt",))
        saver.start()
        wait_until((tmp_path / "last.pt").exists)
        time.sleep(moments.uniform(0.03, 0.15))
        saver.kill()
        saver.join()
        content = torch.load(tmp_path / "last.pt")
        assert (content["weights"] == content["step"]).all()
        strays += len(list(tmp_path.iterdir())) - 1
    assert strays > 0
    with open(tmp_path / ".other.pt.0.safeddp-tmp", "w") as running:
        fcntl.flock(running, fcntl.LOCK_EX)
        safeddp.save_checkpoint(tmp_path / "best.pt", {})
    assert sorted(path.name for path in tmp_path.iterdir()) == [".other.pt.0.safeddp-tmp", "best.pt", "last.pt"]


def save_under(limit, path):
    if limit == "File too large":  # a write that fails halfway, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    elif os.getuid() == 0:
        os.setuid(65534)  # root may write anywhere
    return failure(safeddp.save_checkpoint, path, {"weights": torch.ones(2**18)})


@pytest.mark.parametrize("limit", ["File too large", "Permission denied"])
def test_a_failed_write_raises_and_leaves_the_previous_file(limit):
    with tempfile.TemporaryDirectory() as folder, FORK.Pool(1) as pool:
        safeddp.save_checkpoint(Path(folder, "last.pt"), {"epoch": 1})
        os.chmod(folder, 0o555 if limit == "Permission denied" else 0o755)
        message = pool.apply_async(save_under, (limit, Path(folder, "last.pt"))).get(30)
        assert message.startswith("CheckpointError")
        assert message.endswith(f"is as it was: {limit}")
        assert os.listdir(folder) == ["last.pt"]
        assert safeddp.load_checkpoint(Path(folder, "last.pt")) == {"epoch": 1}


def test_the_file_has_the_usual_permissions_and_a_link_stays_a_link(tmp_path):
    (tmp_path / "link.pt").symlink_to(tmp_path / "real.pt")
    before = os.umask(0o027)
    try:
        safeddp.save_checkpoint(tmp_path / "link.pt", {})
    finally:
        os.umask(before)
    assert (tmp_path / "link.pt").is_symlink()
    assert (tmp_path / "real.pt").stat().st_mode & 0o777 == 0o640


def partly_compiled():
    return torch.compile(safeddp.prepare(nn.Sequential(torch.compile(nn.Linear(1, 1)), nn.BatchNorm1d(1))))


def test_the_file_opens_with_torch_alone(tmp_path):
    model, mode = partly_compiled(), enum.Enum("Mode", {"FAST": "fast"}).FAST
    state = {"model": model, "loss": MetaTensor(torch.ones(1)), "odd": [mode, 1j, {b"x"}, torch.Size([1]), 2**70]}
    safeddp.save_checkpoint(tmp_path / "last.pt", state, collective=True)
    code = """
import sys
sys.modules.update(monai=None, safeddp=None)  # importing either now fails
import torch
content = torch.load("last.pt", weights_only=True)
print(list(content["model"])[:3], content["odd"][0], content["__safeddp__"]["version"])
"""
    assert run_python("-c", code, cwd=tmp_path) == (0, "['0.weight', '0.bias', '1.weight'] fast 1\n")
    safeddp.load_checkpoint(tmp_path / "last.pt", into={"model": (restored := partly_compiled())})
    assert_close(restored.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "value", [b"", 2**5000, range(3), len, nn.parameter.UninitializedParameter()], ids=lambda _: ""
)
def test_what_would_not_load_is_refused_when_saving(tmp_path, value):
    assert "state['value'] is a" in failure(safeddp.save_checkpoint, tmp_path / "last.pt", {"value": value})


def test_a_file_of_format_1_restores():
    model = nn.Linear(1, 1)
    into = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "loader": safeddp.train_loader(range(6))}
    content = safeddp.load_checkpoint(Path(__file__).parent / "files/format_1.pt", into=into)
    assert (content["best"], into["loader"].epoch, into["optimizer"].state[model.bias]["step"]) == (0.5, 2, 1)
    assert_close(model.state_dict(), {"weight": torch.tensor([[1.9]]), "bias": torch.tensor([2.9])})
    assert [batch.item() for batch in into["loader"]] == content["rest of the epoch"]
    assert [torch.rand(1).item(), random.random()] == content["next draws"]
