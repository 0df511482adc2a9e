"""Loaders under the limits of a cluster with no sudo. Each case runs in a fork, since a hard limit cannot be raised."""

import ctypes
import gc
import multiprocessing
import os
import re
import resource
import signal
import subprocess
import time
import warnings

import psutil
import pytest
import torch
from monai import transforms as T
from monai.data import CacheDataset, DataLoader

import safeddp
from tests.data.datasets import Filled, usage
from tests.helpers import alive, failure, wait_until

pytestmark = pytest.mark.internals


@pytest.fixture(autouse=True)
def sockets_in_tmp_path(tmp_path_factory, monkeypatch):
    # A killed fork cannot remove multiprocessing's folder.
    monkeypatch.setitem(multiprocessing.current_process()._config, "tempdir", str(tmp_path_factory.mktemp("mp")))


def in_fork(function, *args, protect):
    """Return the function's result, or the text of its error."""
    ours, theirs = multiprocessing.Pipe()

    def run():
        os.setsid()
        gc.freeze()  # or the garbage of earlier tests would give its descriptors back in the middle of a count
        warnings.simplefilter("ignore")
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        if protect:
            safeddp.setup_sharing()
        results = []
        message = failure(lambda: results.append(function(*args)))
        theirs.send(results[0] if results else message)
        time.sleep(60)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    try:
        assert ours.poll(120)
        return ours.recv()
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.join()


def patches_of(scans, length):
    keys = ["image", "label"]
    cached = CacheDataset(scans, [T.LoadImaged(keys, ensure_channel_first=True), T.CenterSpatialCropd(keys, 4)])
    return [cached[index % len(cached)] for index in range(length)]


def keep_losses(dataset):
    losses, seen = [], []
    for batch in DataLoader(dataset, batch_size=2, num_workers=2, timeout=5):
        losses.append((batch["image"] - batch["label"]).mean().detach().cpu())
        if len(losses) in (100, 2000):
            seen.append(usage())
    return len(losses), seen


def test_keeping_every_loss(scans):
    dataset = patches_of(scans, 4000)
    assert isinstance(in_fork(keep_losses, dataset, protect=False), str)
    steps, (early, late) = in_fork(keep_losses, dataset, protect=True)
    assert steps == 2000
    assert late == early


class OneSlow(list):
    def __getitem__(self, index):
        time.sleep(2 if index == 0 else 0)
        return super().__getitem__(index)


def eight_workers(dataset):
    return sum(1 for _ in DataLoader(OneSlow(dataset), batch_size=2, num_workers=8, timeout=10))


def test_eight_workers_and_one_slow_sample(scans):
    dataset = patches_of(scans, 80)
    assert isinstance(in_fork(eight_workers, dataset, protect=False), str)
    assert in_fork(eight_workers, dataset, protect=True) == 40


def with_dockers_shm():
    libc = ctypes.CDLL(None)
    new_mount_namespace, recursively_private = 0x20000, 0x44000
    if libc.unshare(new_mount_namespace) or libc.mount(None, b"/", None, recursively_private, None):
        return "no namespace"
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", "/dev/shm"], check=True)
    iterator = iter(torch.utils.data.DataLoader(Filled(16, 2**23), batch_size=2, num_workers=2, timeout=20))
    batches = [next(iterator) for _ in range(5)]
    return batches[0].nbytes, [batch[1, -1].item() for batch in batches], os.listdir("/dev/shm"), os.statvfs("/dev/shm")


def test_64_mib_batches_flow_through_a_64_mb_dev_shm():
    stock = in_fork(with_dockers_shm, protect=False)
    if stock == "no namespace":
        pytest.skip("mounting a small /dev/shm needs root")
    assert re.search("shared memory|Bus error|exited unexpectedly", stock)  # older torch dies of SIGBUS
    size, values, files, status = in_fork(with_dockers_shm, protect=True)
    assert (size, values, files) == (2**26, [1, 3, 5, 7, 9], [])
    assert status.f_blocks - status.f_bfree < 100  # the queues' semaphores


def kill_the_tree(strategy):
    safeddp.setup_sharing(strategy) if strategy == "auto" else torch.multiprocessing.set_sharing_strategy(strategy)
    iterator = iter(torch.utils.data.DataLoader(Filled(99, 50_000), num_workers=2))
    kill_the_tree.kept = iterator, [next(iterator) for _ in range(4)]
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    family = psutil.Process().children(recursive=True)
    for sent in (signal.SIGSTOP, signal.SIGKILL):  # torch's shared-memory managers too, as a scheduler does
        for process in family:
            process.send_signal(sent)
    return [each.pid for each in family]


@pytest.mark.parametrize("strategy", ["file_system", "auto"])
def test_what_sigkill_of_the_whole_tree_leaves_in_dev_shm(strategy):
    before = set(os.listdir("/dev/shm"))
    pids = in_fork(kill_the_tree, strategy, protect=False)
    wait_until(lambda: not alive(pids))
    left = set(os.listdir("/dev/shm")) - before
    stocks = [name for name in left if any(f"_{pid}_" in name for pid in pids)]
    for name in stocks:
        os.unlink(f"/dev/shm/{name}")
    # Not all of `left`, since another test may run meanwhile.
    assert (bool(stocks), [name for name in left if "safeddp" in name]) == (strategy == "file_system", [])
