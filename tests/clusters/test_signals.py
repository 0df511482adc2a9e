"""A signal to torchrun or mpirun itself. SLURM's is in test_slurm.py."""

import signal
import sys

import psutil
import pytest

from tests.clusters import machines
from tests.helpers import wait_until, write_script

SCRIPT = """
import pathlib, time, safeddp

def main_worker(local_rank):
    step = 0
    while not safeddp.should_stop():
        pathlib.Path(f"ready{local_rank}").touch()
        step += 1
        time.sleep(0.01)
    pathlib.Path(f"stopped{local_rank}").write_text(str(step))

safeddp.launch(main_worker)
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]


@pytest.mark.parametrize(
    ("starter", "number"),
    [(TORCHRUN, signal.SIGTERM), ([*machines.MPIRUN, "-n", 2, sys.executable], signal.SIGUSR1)],
    ids=["torchrun", "mpirun"],
)
def test_all_ranks_stop_at_the_same_step(nodes, tmp_path, starter, number):
    machines.require(starter[0])
    entered = nodes[0].start(*starter, write_script(tmp_path, SCRIPT))
    wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2, limit=120)
    psutil.Process(entered.pid).children()[0].send_signal(number)
    output = entered.communicate(timeout=60)[0]
    first, second = (int(path.read_text()) for path in tmp_path.glob("stopped*"))
    assert first == second > 0
    assert "safeddp.errors" not in output
