"""A TMPDIR at a long path, or on a file system with no locks."""

import shutil
import subprocess

import pytest

from tests.helpers import command, run_python, write_script

pytestmark = pytest.mark.internals
LOADS = """
import safeddp, torch

def count(local_rank=0):
    return len(list(torch.utils.data.DataLoader([torch.zeros(2**19)] * 4, num_workers=1, timeout=60)))

if __name__ == "__main__":
    print("launched", safeddp.launch(count))
    with safeddp.init():
        print("here", count())
"""
SPAWNS = """
import fcntl, torch, torch.distributed as dist

def main_worker(rank):
    dist.init_process_group("nccl", "tcp://127.0.0.1:1", world_size=2, rank=rank)
    total = torch.tensor([len(list(torch.utils.data.DataLoader(range(9))))]).cuda(rank)
    dist.all_reduce(total)
    print("total %d" % total.item())  # in one write, or the ranks' words mix

if __name__ == "__main__":
    try:
        fcntl.flock(open(__file__), fcntl.LOCK_EX)
    except Exception as error:
        print(error)
    torch.multiprocessing.spawn(main_worker, nprocs=2)
"""


def test_a_long_path(tmp_path):
    folder = tmp_path / ("x" * 90)
    folder.mkdir()
    status, output = run_python(write_script(tmp_path, LOADS), env={"TMPDIR": str(folder)})
    assert (status, "launched [4]" in output, "here 4" in output) == (0, True, True), output


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler, for the stand-in")
def test_no_flock(tmp_path):
    source = b"#include <errno.h>\nint flock(int fd, int how) { errno = ENOSYS; return -1; }"  # as Lustre's noflock
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "noflock.so"], input=source, check=True)
    script = write_script(tmp_path, SPAWNS)
    env = {"LD_PRELOAD": str(tmp_path / "noflock.so")}
    status, output = command("rehearse", "--gpus", 2, "--steps", 2, script, env=env)
    assert "Function not implemented" in output
    assert (status, output.count("total 4")) == (0, 2), output
