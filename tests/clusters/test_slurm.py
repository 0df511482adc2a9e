"""A real SLURM with two nodes."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.clusters import machines
from tests.clusters.machines import finish
from tests.clusters.outcomes import JOB, check_healthy, check_report
from tests.helpers import ROOT, wait_until, write_script
from tests.test_lightning import fit

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    machines.require("slurmctld", "slurmd", "srun", "munged")
    with machines.two_nodes(tmp_path_factory.mktemp("slurm")) as nodes:
        conf = machines.start_slurm(nodes)
        yield lambda *command, **env: nodes[0].start(*command, env={**conf, **env})


def test_uneven_tasks_are_one_rank_each(slurm, tmp_path):
    finish(slurm("srun", "-N2", "-n3", f"--chdir={tmp_path}", *JOB, "healthy", "swapped", "raises"))
    check_healthy(tmp_path, [[[0, 0, 3, 2]], [[1, 1, 3, 2]], [[2, 0, 3, 1]]], [True] * 3)
    for scenario in ("swapped", "raises"):
        check_report(tmp_path, scenario, 3, 3, [2])  # once on each node


def test_one_task_per_node_starts_that_nodes_ranks(slurm, tmp_path):
    command = f"exec {JOB[0]} {JOB[1]} --nprocs=$((2 - SLURM_NODEID)) healthy raises"
    finish(slurm("srun", "-N2", "-n2", f"--chdir={tmp_path}", "sh", "-c", command))
    check_healthy(tmp_path, [[[0, 0, 3, 2], [1, 1, 3, 2]], [[2, 0, 3, 1]]], [False, True])
    check_report(tmp_path, "raises", 2, 3, [2])


def test_two_steps_with_one_port_stay_apart_and_the_batch_script_waits_for_nobody(slurm, tmp_path):
    job = " ".join(map(str, JOB))
    steps = "".join(f"srun -n2 --exact --chdir={tmp_path}/{name} {job} healthy & " for name in "ab")
    for name in "ab":
        (tmp_path / name).mkdir()
    script = f"{steps} {job} --nprocs=2 healthy; wait; touch done"
    finish(slurm("sbatch", "-N1", "-n4", f"--chdir={tmp_path}", "--wrap", script, MASTER_PORT="29500"))
    wait_until((tmp_path / "done").exists, limit=200)
    for name in "ab":
        check_healthy(tmp_path / name, [[[0, 0, 2, 2]], [[1, 1, 2, 2]]], [True, True])
    check_healthy(tmp_path, [[[0, 0, 2, 2], [1, 1, 2, 2]]], [False])


def test_lightning_under_srun_equals_one_process(slurm, tmp_path):
    source = """
    import os, torch
    from tests.test_lightning import fit
    torch.save(fit("safeddp", 1, num_nodes=2)[:3], "result" + os.environ["SLURM_PROCID"])
    """
    options = ["-N2", "--ntasks-per-node=1", f"--chdir={tmp_path}"]
    started = slurm("srun", *options, sys.executable, write_script(tmp_path, source))
    expected, output = fit("auto", 1)[:3], finish(started)
    assert_close([torch.load(tmp_path / f"result{rank}") for rank in range(2)], [expected] * 2, atol=1e-6, rtol=0)
    assert "SafeDDPWarning" not in output


# Root is exempt from hidepid through its group and through this capability.
HIDEPID = "unshare -m sh -c 'mount -t proc -o hidepid=2,gid=1 proc /proc && "
HIDEPID += 'exec setpriv --bounding-set=-sys_ptrace "$@"\' sh'


@pytest.mark.parametrize("prefix", ["", HIDEPID], ids=["plain", "hidepid"])
def test_a_prompt_and_a_batch_script_are_alone_whatever_they_inherit(slurm, tmp_path, prefix):
    source = """
    import os
    from safeddp.launcher.cluster.environments import find_task
    task = find_task(os.environ)
    print("tasks", task and task.place.world_size, "hidden", not os.path.exists("/proc/1/cmdline"))
    """
    ask = f"{sys.executable} {write_script(tmp_path, source)}"
    script = write_script(tmp_path, f'#!/bin/sh\n[ -n "$1" ] || exec {prefix} sh "$0" again\n{ask}\n:\n', "job.sbatch")
    inner = f"sbatch --wait -w node1 -o {tmp_path}/batch {script}"
    typed = write_script(tmp_path, f"set -m; {ask}; srun --overlap -n2 {ask}; env -u SLURM_NTASKS {inner}", "typed")
    command = f"srun -N1 -w node0 -n2 --pty {prefix} bash -c '[ $SLURM_PROCID = 1 ] || bash {typed}; :'"
    shown = finish(slurm(sys.executable, "-c", "import pty, sys; pty.spawn(['sh', '-c', sys.argv[1]])", command))
    assert re.findall(r"tasks (\w+)", shown) == ["None", "2", "2"], shown
    assert f"None hidden {bool(prefix)}" in shown
    assert "tasks None" in (tmp_path / "batch").read_text()


def test_the_tutorials_job_script_saves_requeues_and_resumes(slurm, tmp_path):
    pytest.importorskip("skimage")
    shutil.copytree(ROOT / "tutorials", tmp_path / "tutorials")
    options = ["--parsable", "--gpus-per-node=0", "--cpus-per-task=1", "--ntasks-per-node=1", f"--chdir={tmp_path}"]
    script = [tmp_path / "tutorials/train.sbatch", "tutorials/mil.py", "--nprocs=1", "--epochs=1", "--out=out"]
    path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
    job = finish(slurm("sbatch", *options, *script, PATH=path, SLURM_UNBUFFEREDIO="1", OMP_NUM_THREADS="1")).strip()
    log = tmp_path / f"slurm-{job}.out"

    def state():
        return finish(slurm("squeue", "--noheader", "--states=all", "--format=%T", "--job", job)).strip()

    wait_until(lambda: log.exists() and re.search(r"\| +[1-9]\d*/", log.read_text()), limit=150)  # a step is done
    finish(slurm("scancel", "--batch", "--signal=USR1", job))  # what SLURM sends before the time limit
    wait_until(lambda: state() == "PENDING", limit=100)
    stopped = torch.load(tmp_path / "out/last.pt")["loader"]
    assert stopped["epoch"] == 0 < stopped["done"] < stopped["length"]
    # SLURM would hold it for two minutes, and refuses it within the second in which it last ended.
    finish(slurm("scontrol", "update", f"JobId={job}", "StartTime=now+4"))
    wait_until(lambda: state() in ("COMPLETED", "FAILED"), limit=200)
    assert state() == "COMPLETED", log.read_text()
    assert "Resuming" in log.read_text()
    assert torch.load(tmp_path / "out/last.pt")["loader"]["epoch"] == 1


NUMBERS = """
import os, subprocess, sys, safeddp

def worker(local_rank, then):
    names = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")
    everyones = safeddp.gather(["".join(os.environ[name] for name in names)])
    if safeddp.context().is_main:
        print("numbers", *everyones, flush=True)
        subprocess.run(then or "true", shell=True, check=True)

if __name__ == "__main__":
    safeddp.launch(worker, (" ".join(sys.argv[1:]),), join_timeout=60)
"""


def test_a_heterogeneous_step_out_of_name_order_and_cyclic_tasks(slurm, tmp_path):
    program = [sys.executable, write_script(tmp_path, NUMBERS)]
    assert "numbers 00202 11202 20112" in finish(
        slurm("srun", "-w", "node1", "-n2", *program, ":", "-w", "node0", "-n1", *program)
    )
    assert "numbers 00202 10112 21202" in finish(slurm("srun", "-N2", "-n3", "--distribution=cyclic", *program))


def test_a_job_that_a_rank_submits_joins_its_own_tasks(slurm, tmp_path):
    program = f"{sys.executable} {write_script(tmp_path, NUMBERS)}"
    script = write_script(tmp_path, f"#!/bin/sh\nsrun -N2 -n2 {program}\n", "next.sbatch")
    output = finish(slurm("srun", "-n1", *program.split(), f"sbatch --wait -N2 -n2 -o {tmp_path}/next {script}"))
    assert "numbers 00101" in output
    assert re.findall("numbers .*", (tmp_path / "next").read_text()) == ["numbers 00102 10112"]


def test_the_tutorials_job_script_does_not_requeue_a_step_that_failed(slurm, tmp_path):
    source = "import signal\nsignal.signal(signal.SIGUSR1, lambda *_: exit(3))\nopen('ready', 'w')\nsignal.pause()"
    options = ["--parsable", "--nodes=1", "--gpus-per-node=0", "--cpus-per-task=1", f"--chdir={tmp_path}"]
    script = [ROOT / "tutorials/train.sbatch", write_script(tmp_path, source)]
    job = finish(slurm("sbatch", *options, *script, PATH=f"{Path(sys.executable).parent}:/usr/bin:/bin")).strip()
    wait_until((tmp_path / "ready").exists)
    finish(slurm("scancel", "--batch", "--signal=USR1", job))
    wait_until(lambda: not re.search("JobState=(RUNNING|COMPLETING)", finish(slurm("scontrol", "show", "job", job))))
    assert re.search(r"(?s)JobState=FAILED.*Restarts=0.*ExitCode=3:0", finish(slurm("scontrol", "show", "job", job)))


SUBMITIT = """
import os, pathlib, time, safeddp, submitit

def worker(local_rank):
    while not safeddp.should_stop():
        pathlib.Path("ready").touch()
        time.sleep(0.01)
    time.sleep(1)  # as a save takes time
    pathlib.Path(f"saved{safeddp.context().rank}").touch()

class Training:
    def __call__(self):
        safeddp.launch(worker, nprocs=NPROCS)

    def checkpoint(self):
        pathlib.Path("saved at the requeue").write_text(" ".join(sorted(map(str, pathlib.Path().glob("saved?")))))
        return submitit.helpers.DelayedSubmission(self)

executor = submitit.SlurmExecutor("logs")
executor.update_parameters(time=30, ntasks_per_node=3 - NPROCS)
print("job", executor.submit(Training()).job_id)
"""


@pytest.mark.parametrize("nprocs", [2, 1], ids=["launch starts the ranks", "a task for each rank"])
def test_under_submitit_the_ranks_save_before_the_job_is_requeued(slurm, tmp_path, nprocs):
    pytest.importorskip("submitit")
    script = write_script(tmp_path, f"import os; os.chdir({str(tmp_path)!r}); NPROCS = {nprocs}{SUBMITIT}")
    job = re.search(r"job (\d+)", finish(slurm(sys.executable, script)))[1]
    wait_until((tmp_path / "ready").exists, limit=120)
    finish(slurm("scancel", "--signal=USR2", job))
    wait_until(lambda: "Restarts=1" in finish(slurm("scontrol", "show", "job", job)))
    finish(slurm("scancel", job))
    assert "saved0" in (tmp_path / "saved at the requeue").read_text()
