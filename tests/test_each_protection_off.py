"""No protection leans on another: real work on two ranks, with each switched off in turn, and with all."""

import contextlib
import json
import os
import socket
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from monai import transforms as T
from monai.data import MetaTensor, ThreadBuffer
from monai.losses import DiceLoss
from monai.metrics import MSEMetric
from torch import nn
from torch.testing import assert_close

import safeddp
from safeddp.diagnostics.desync.remote.client import StatusClient
from safeddp.diagnostics.desync.remote.store import StatusStore
from safeddp.distributed import ranks
from safeddp.patching import protections, registry
from safeddp.system import memfd
from tests.helpers import caught_warnings, python, wait_until

pytestmark = pytest.mark.slow

NAMES = [*registry.NAMES, ",".join(registry.NAMES)]
CASES = [MetaTensor(torch.arange(16.0).add(index).sin().reshape(1, 4, 4)) for index in range(8)]


def work(path):
    torch.manual_seed(0)
    dataset = safeddp.SharedCacheDataset(CASES, [T.ScaleIntensity(), T.RandFlip(0.5)], progress=False)
    options = {"seed": 0, "num_workers": 1, "multiprocessing_context": "fork"}
    loader = safeddp.train_loader(dataset, 4 // safeddp.context().world_size, **options)
    model = safeddp.prepare(nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1)).double())
    optimizer, metric = torch.optim.SGD(model.parameters(), 0.1), MSEMetric()
    for batch in ThreadBuffer(loader):
        optimizer.zero_grad()
        DiceLoss(sigmoid=True)(input=model(batch.double()), target=batch > 0.5).backward()
        optimizer.step()
        assert not safeddp.should_stop()
    safeddp.save_checkpoint(path, {"model": model}, collective=True)
    safeddp.load_checkpoint(path, into={"model": model})
    with torch.no_grad():
        for batch in safeddp.eval_loader(CASES[:3]):
            metric(model.eval()(batch.double()), batch)
    if dist.is_initialized():
        group = dist.new_group(ranks=[0, 1])
        dist.all_reduce(tensor=torch.ones(1), group=group)
        dist.destroy_process_group(group=group)
    return safeddp.aggregate(metric).item()


def no_memfd(name):
    raise OSError(38, "Function not implemented")


def fail_once(patch, owner, name, result):
    def once(*args):
        patch.setattr(owner, name, real)
        failed.append(name)
        return result()

    real, failed = getattr(owner, name), []
    patch.setattr(owner, name, once)
    return failed


def reset():
    raise RuntimeError("Connection reset by peer")


def main(folder):
    rank, results = int(os.environ["RANK"]), {}
    for name in NAMES:
        with caught_warnings() as caught, safeddp.init(disable=name, timeout=60):
            results[name] = [work(folder / "last.pt"), caught, ranks.session().monitor._client is not None]
    for lacking in ("no memfd", "no file either"):
        with pytest.MonkeyPatch.context() as patch, caught_warnings() as caught:
            if rank == 0:
                patch.setattr(memfd, "memfd_create", no_memfd)
            if (rank, lacking) == (0, "no file either"):
                patch.setattr(memfd.MemFile, "on_disk", no_memfd)
            with safeddp.init(timeout=60):
                safeddp.setup_sharing()
                results[lacking] = [work(folder / "last.pt"), caught, sorted(protections.unavailable())]
    for unlucky in range(2):
        with pytest.MonkeyPatch.context() as patch, safeddp.init(timeout=60):
            if rank == unlucky:
                failed = fail_once(patch, StatusStore, "connect", lambda: None)
                fail_once(patch, StatusClient, "_exchange", reset)
                wait_until(failed.__len__)
            results[f"outage {unlucky}"] = safeddp.gather([rank])
    (folder / f"{rank}.json").write_text(json.dumps(results))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("off")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    env = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    with contextlib.ExitStack() as stack:
        tasks = [
            stack.enter_context(python("-m", __name__, folder, env={**env, "RANK": rank, "LOCAL_RANK": rank}))
            for rank in "01"
        ]
        outputs = [each.communicate(timeout=170)[0] for each in tasks]
        assert [each.returncode for each in tasks] == [0, 0], outputs
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with protections.restoring():
        return work(tmp_path_factory.mktemp("alone") / "last.pt")


@pytest.mark.parametrize("name", NAMES, ids=lambda name: "all" if "," in name else name)
def test_the_rest_still_gives_one_processs_result(results, alone, name):
    for score, caught, is_watched in (each[name] for each in results):
        assert_close(score, alone, atol=1e-6, rtol=0)
        assert is_watched == ("job_watch" not in name)
        assert caught == []


@pytest.mark.parametrize(
    ("lacking", "off"),
    [("no memfd", ["batch_transport"]), ("no file either", ["batch_transport", "desync_monitor", "job_watch"])],
)
def test_where_one_rank_has_no_memfd_each_loss_is_named_once_and_the_job_goes_on(results, alone, lacking, off):
    (score, caught, unavailable), (_, others, _) = (each[lacking] for each in results)
    assert_close(score, alone, atol=1e-6, rtol=0)
    assert (unavailable, others) == (off, [])
    for subject, message in zip([*(f"'{name}' is off" for name in off), "copy for each rank"], caught, strict=True):
        assert subject in message
        assert "[Errno 38]" in message


def test_a_failed_reconnection_to_the_status_store_does_not_hang_the_job(results):
    assert [each[f"outage {rank}"] for each in results for rank in range(2)] == [[0, 1]] * 4


if __name__ == "__main__":
    main(Path(sys.argv[1]))
