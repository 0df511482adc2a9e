import enum
import io
import multiprocessing
import os
import random
import resource
import struct
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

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
    safeddp.save_checkpoint(tmp_path / "best.pt", {})
    assert sorted(os.listdir(tmp_path)) == ["best.pt", "last.pt"]


def test_another_nodes_temporary_file_is_removed_only_once_it_is_old(tmp_path):
    running, killed = (tmp_path / f".00000000-{2**22 + 1}-{name}.safeddp-tmp" for name in "ab")  # no such process here
    running.touch()
    killed.touch()
    os.utime(killed, (0, time.time() - 700))
    safeddp.save_checkpoint(tmp_path / "last.pt", {})
    assert sorted(os.listdir(tmp_path)) == [running.name, "last.pt"]


def while_saving(monkeypatch, action):
    """Have `action` run once, in the middle of the next save. Return a list that gets its result."""
    results, original = [], torch.save

    def save(*args):
        monkeypatch.setattr(torch, "save", original)
        results.append(action())
        original(*args)

    monkeypatch.setattr(torch, "save", save)
    return results


@pytest.mark.parametrize("other", ["last.pt", "other.pt"])
def test_another_jobs_save_leaves_a_running_one_alone(tmp_path, monkeypatch, other):
    def other_job():
        saver = FORK.Process(target=safeddp.save_checkpoint, args=(tmp_path / other, {"job": 2}))
        saver.start()
        saver.join()
        return saver.exitcode, len(list(tmp_path.glob(".*")))

    results = while_saving(monkeypatch, other_job)
    safeddp.save_checkpoint(tmp_path / "last.pt", {"job": 1})
    assert (results, torch.load(tmp_path / "last.pt")) == ([(0, 1)], {"job": 1, "__safeddp__": {"version": 1}})


def test_a_save_whose_temporary_file_was_removed_starts_again(tmp_path, monkeypatch):
    while_saving(monkeypatch, lambda: next(tmp_path.iterdir()).unlink())
    safeddp.save_checkpoint(tmp_path / "last.pt", {"epoch": 1})
    assert safeddp.load_checkpoint(tmp_path / "last.pt") == {"epoch": 1}


def permissions(path):
    acl = [os.getxattr(path, name) for name in os.listxattr(path) if "acl" in name]
    return path.stat().st_mode, path.stat().st_uid, path.stat().st_gid, acl


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, "acl"])
def test_permissions_stay_as_with_torch_save_also_while_writing(tmp_path, monkeypatch, mode):
    path = tmp_path / "last.pt"
    path.touch()
    if os.getuid() == 0:
        os.chown(path, 1234, 2345)
    if mode == "acl":  # one more user may read, and the group may not, although the mode shows it so
        rows = [(1, 6, -1), (2, 4, 4321), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
        acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *row) for row in rows)
        if failure(os.setxattr, path, "system.posix_acl_access", acl) != "no error":
            pytest.skip("needs a file system with ACLs")
    else:
        path.chmod(mode)
    torch.save({}, path)
    stock = permissions(path)
    during = while_saving(monkeypatch, lambda: permissions(next(tmp_path.glob(".*"))))
    safeddp.save_checkpoint(path, {})
    assert [*during, permissions(path)] == [stock, stock]


def test_a_group_that_cannot_be_kept_gets_no_access(tmp_path, monkeypatch):
    (tmp_path / "last.pt").touch(0o640)
    if failure(os.chown, tmp_path / "last.pt", -1, 2345) != "no error":
        pytest.skip("needs root")
    monkeypatch.setattr(os, "fchown", mock.Mock(side_effect=PermissionError))
    safeddp.save_checkpoint(tmp_path / "last.pt", {})
    assert (tmp_path / "last.pt").stat().st_mode & 0o777 == 0o600


def test_a_pipe_and_a_descriptor_are_written_through(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe, tempfile.TemporaryFile() as file:
        for path, reader in ((tmp_path / "pipe", pipe), (f"/proc/self/fd/{file.fileno()}", file)):
            safeddp.save_checkpoint(path, {"epoch": 1})
            assert torch.load(io.BytesIO(reader.read()))["epoch"] == 1
    assert (tmp_path / "pipe").is_fifo()


def test_the_longest_name_works_and_a_folder_is_refused(tmp_path):
    path = tmp_path / ("n" * os.pathconf(tmp_path, "PC_NAME_MAX"))
    safeddp.save_checkpoint(path, {"epoch": 1})
    assert safeddp.load_checkpoint(path) == {"epoch": 1}
    assert "Is a directory" in failure(safeddp.save_checkpoint, tmp_path, {})


def test_a_write_protected_file_is_refused_as_by_torch_save():
    with tempfile.TemporaryDirectory() as folder, FORK.Pool(1) as pool:
        os.chmod(folder, 0o777)
        Path(folder, "last.pt").touch(0o444)
        assert pool.apply_async(save_under, (None, Path(folder, "last.pt"))).get(30).endswith("Permission denied")


def save_under(limit, path):
    if limit == "File too large":  # a write that fails halfway, as on a full disk
        sys.dont_write_bytecode = True  # an import would leave a file that is cut short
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
