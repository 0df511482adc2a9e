"""Jobs that fail: who is blamed, and what is left. benchmarks/bench_teardown.py measures how long it takes."""

import ctypes
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import safeddp
from tests.helpers import alive, python, wait_until, write_script

pytestmark = pytest.mark.internals


class Stalling(torch.utils.data.Dataset):
    """Its worker is in the middle of a sample for ever, so it never notices by itself that its rank is gone."""

    def __init__(self, marker=None):
        self.marker = marker

    def __len__(self):
        return 9

    def __getitem__(self, index):
        if index and self.marker:
            self.marker.touch()
        time.sleep(600 if index else 0)
        return torch.ones(1)


def fault(kind):
    if kind == "raise":
        raise ValueError("bad scan")
    if kind == "finally":
        try:
            raise ValueError("bad scan")
        finally:
            dist.destroy_process_group()
            time.sleep(600)
    if kind == "segfault":
        ctypes.string_at(0)
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == "exit":
        sys.exit(3)
    if kind == "_exit":
        os._exit(4)
    time.sleep(600)


def train(local_rank, folder, kind, method):
    loader = torch.utils.data.DataLoader(Stalling(), num_workers=1, multiprocessing_context=method) if method else [0]
    for _ in loader:
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        maps = Path("/proc/self/maps").read_text().splitlines()
        inodes = {line.split()[4] for line in maps if "/dev/shm/" in line}
        shared = [str(path) for path in Path("/dev/shm").iterdir() if str(path.stat().st_ino) in inodes]
        Path(folder, f"shared{local_rank}").write_text(" ".join(shared))
        Path(folder, f"pids{local_rank}").write_text(" ".join(str(each.pid) for each in family))
        dist.barrier()
        if local_rank == 1:
            Path(folder, "ready").touch()
            fault(kind)
        dist.all_reduce(torch.ones(1))


def recorded(folder, what):
    return [word for path in folder.glob(f"{what}*") for word in path.read_text().split()]


def leftovers(folder):
    files = [path for path in recorded(folder, "shared") if os.path.exists(path)]
    return alive(map(int, recorded(folder, "pids"))) + files + list((folder / "tmp").glob("[sp]*-*"))


@pytest.fixture
def folder(tmp_path_factory, monkeypatch):
    tmp_path = tmp_path_factory.mktemp("job")  # short, since stock's sockets go there
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return tmp_path


@pytest.mark.preloaded
@pytest.mark.parametrize(
    ("kind", "method", "message"),
    [
        ("raise", "spawn", r'Rank 1 raised ValueError.*test_failures.py", line \d+, in fault.*ValueError: bad scan'),
        ("finally", None, r"Rank 1 raised ValueError.*bad scan"),
        ("kill", "fork", r"Rank 1 was killed by SIGKILL.*out-of-memory killer"),
        ("segfault", None, r'Rank 1 crashed with SIGSEGV.*test_failures.py", line \d+ in fault'),
        ("exit", "fork", r"Rank 1 called exit\(3\)"),
        ("_exit", None, r"Rank 1 exited with status 4"),
    ],
)
def test_the_first_failure_is_named_and_nothing_is_left(folder, capfd, kind, method, message):
    with pytest.raises(safeddp.WorkerError, match=f"(?s){message}") as caught:
        safeddp.launch(train, args=(folder, kind, method), nprocs=2, log_dir=folder / "logs")
    assert caught.value.rank == 1
    assert len(recorded(folder, "pids")) == (4 if method else 2)
    assert bool(recorded(folder, "shared")) == (method == "spawn")
    wait_until(lambda: leftovers(folder) == [], limit=5)
    assert "leaked" not in capfd.readouterr().err
    assert str(caught.value).splitlines()[-1] in (folder / "logs/rank1.log").read_text()


CALLER = """
import signal, sys
import torch.distributed as dist, torch.multiprocessing as mp
from tests.launcher.test_failures import train
import safeddp

def stock(rank, folder, *args):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    train(rank, folder, *args)

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    launcher, *args = sys.argv[1:]
    if launcher == "stock":
        mp.spawn(stock, args=args, nprocs=2)
    else:
        safeddp.launch(train, args=args, nprocs=2)
"""


@pytest.mark.preloaded
@pytest.mark.parametrize(("sent", "method"), [(signal.SIGINT, "fork"), (signal.SIGKILL, "spawn")])
def test_ending_the_caller_ends_everything(folder, sent, method):
    with python(write_script(folder, CALLER), "safeddp", folder, "hang", method) as caller:
        wait_until((folder / "ready").exists)
        family = [each.pid for each in psutil.Process(caller.pid).children(recursive=True)]
        caller.send_signal(sent)
        output = caller.communicate(timeout=20)[0]
        wait_until(lambda: leftovers(folder) + alive(family) == [], limit=5)
    assert caller.returncode == -sent
    assert output.count("Traceback") == (sent == signal.SIGINT)
    assert "leaked" not in output


@pytest.mark.slow
def test_stock_leaves_processes_when_the_caller_is_killed(folder):
    with python(write_script(folder, CALLER), "stock", folder, "hang", "fork") as caller:
        wait_until((folder / "ready").exists)
        caller.kill()
        with pytest.raises(AssertionError, match="in vain"):
            wait_until(lambda: alive(map(int, recorded(folder, "pids"))) == [], limit=2)


def abandon_loader(folder):
    marker = folder / f"busy{safeddp.context().rank}"
    iterator = iter(torch.utils.data.DataLoader(Stalling(marker), num_workers=1))
    next(iterator)
    wait_until(marker.exists)
    worker = iterator._workers[0].pid
    del iterator
    still_there = alive([worker])
    wait_until(lambda: not alive([worker]))
    return len(still_there)


def test_leaving_a_loop_does_not_wait_for_a_busy_loader_worker(two_ranks, tmp_path):
    assert two_ranks(abandon_loader, tmp_path) == [1, 1]
