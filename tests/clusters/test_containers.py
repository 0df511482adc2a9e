"""A node's ranks share memory where they cannot see each other's /proc, and strangers get none of it."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from safeddp.system import descriptors
from safeddp.system.memfd import MemFile
from tests.clusters.test_rendezvous import free_port
from tests.helpers import ROOT, write_script

pytestmark = [pytest.mark.slow, pytest.mark.internals]
USER_NAMESPACE = ["unshare", "--user", "--map-current-user"]
JOB = """
import os, sys, safeddp, torch, torch.distributed as dist
from monai.transforms import Lambda

with safeddp.init(timeout=60) as context:
    peer = safeddp.gather([os.getpid()])[1 - context.rank]
    print("sees /proc of peer", os.access(f"/proc/{peer}/fd/1", os.F_OK))
    loaded = []
    note = Lambda(lambda x: loaded.append(x) or x, track_meta=False)
    cache = safeddp.SharedCacheDataset(range(8), note, progress=False)
    loader = safeddp.eval_loader(cache, num_workers=1, multiprocessing_context="fork")
    print("loaded", len(loaded), "read", sum(map(int, loader)), flush=True)
    dist.barrier()
    dist.all_reduce(torch.ones(3 + context.rank))
"""
LIKE_A_MAC = """
import errno, os, time
from safeddp.system import memfd

def refuse(name):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

memfd.memfd_create = refuse
del time.pthread_getcpuclockid, os.posix_fallocate, os.sched_getaffinity
"""
DEADLOCK = """
import torch, torch.distributed as dist

def main_worker(rank):
    dist.init_process_group("nccl", "tcp://127.0.0.1:1", world_size=2, rank=rank)
    group = dist.new_group()
    dist.all_reduce(torch.ones(1).cuda(rank), group=group if rank else None)

if __name__ == "__main__":
    torch.multiprocessing.spawn(main_worker, nprocs=2)
"""


def require(*prefix):
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")


def start(*command, env):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(list(map(str, command)), env={**os.environ, "PYTHONPATH": str(ROOT), **env}, **options)


def test_ranks_in_user_namespaces_share_one_cache_and_see_a_desync_before_it_aborts(tmp_path):
    require(*USER_NAMESPACE)
    job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = ["timeout", "-sKILL", 150, *USER_NAMESPACE, sys.executable, write_script(tmp_path, JOB)]
    tasks = [start(*command, env={**job, "RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    output = "".join(each.communicate()[0] for each in tasks)
    assert output.count("sees /proc of peer False") == 2, output
    assert re.findall(r"loaded (\d) read (\d+)", output) == [("4", "6"), ("4", "22")], output
    assert ([each.returncode for each in tasks], "SafeDDPWarning" in output) == ([1, 1], False), output
    assert re.search(
        r"DesyncError: .*\n +rank 0 +all_reduce +float32\[3\].*\n +rank 1 +all_reduce +float32\[4\]", output
    )


def test_a_rehearsal_sees_a_deadlock_with_no_memfd_and_no_proc(tmp_path):
    namespaces = ["unshare", "--user", "--map-root-user", "--mount"]
    require(*namespaces)
    write_script(tmp_path, LIKE_A_MAC, "sitecustomize.py")
    hidden = ["sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"]
    rehearse = [sys.executable, "-m", "safeddp", "rehearse", "--gpus", 2, write_script(tmp_path, DEADLOCK)]
    task = start("timeout", "-sKILL", 150, *namespaces, *hidden, *rehearse, env={"PYTHONPATH": f"{tmp_path}:{ROOT}"})
    output = task.communicate()[0]
    assert (
        "DesyncError: the ranks wait for each other in different groups" in output.partition("Rehearsal: 1 fault")[2]
    ), output
    assert "'batch_transport' is off" in output


def file_with(content):
    file = MemFile.create("test")
    file.append(content)
    return file


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_a_stranger_who_connects_gets_nothing_and_can_plant_nothing(monkeypatch, platform):
    monkeypatch.setattr(descriptors, "sys", SimpleNamespace(platform=platform))
    entries, barrier, strangers = {}, threading.Barrier(3, timeout=30), []

    def as_rank(rank):
        def gather(entry):
            entries.setdefault(rank, entry)
            barrier.wait()
            if rank == 0 and entry is None:  # after the peers, so that a planted file would replace theirs
                for message in (None, b"guess 1 planted", b"\xff"):
                    strangers.append(socket.socket(socket.AF_UNIX))
                    strangers[-1].connect(entries[0][0])
                    if message:
                        planted = file_with(b"!")
                        socket.send_fds(strangers[-1], [message], [planted.fd])
            return [entries[each] for each in range(3)]

        files = descriptors.share_on_node(file_with(b"%d" % rank), rank, [0, 1] if rank < 2 else [2], gather)
        return {peer: file.read(0, 1).tobytes() for peer, file in files.items()}

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(as_rank, range(3))) == [{0: b"0", 1: b"1"}] * 2 + [{2: b"2"}]
    for stranger in strangers:
        with stranger, contextlib.suppress(ConnectionResetError):
            assert socket.recv_fds(stranger, 1, 1)[:2] == (b"", [])


def test_many_ranks_pass_their_files_a_few_at_a_time_and_a_slow_rank_misses_none(monkeypatch):
    size = 11
    rounds, barrier = [{} for _ in range(size)], threading.Barrier(size, timeout=30)
    send_fds = socket.send_fds

    def send_slowly(*args):  # connected, with nothing to read yet
        time.sleep(0.1)
        return send_fds(*args)

    monkeypatch.setattr(socket, "send_fds", send_slowly)

    def as_rank(rank):
        entries = iter(rounds)

        def gather(entry):
            (everyones := next(entries))[rank] = entry
            barrier.wait()
            time.sleep(0.05 * (rank == 4))
            return [everyones[each] for each in range(size)]

        files = descriptors.share_on_node(file_with(bytes([rank])), rank, range(size), gather)
        return [file.read(0, 1)[0] for file in files.values()]

    with ThreadPoolExecutor(size) as threads:
        assert list(threads.map(as_rank, range(size))) == [list(range(size))] * size
    assert sum(map(bool, rounds)) == 6  # the addresses, three rounds, and the two waits between them
