"""Nodes made of Linux namespaces, and a SLURM inside them. None of their traffic can leave this machine."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.helpers import PYTHONPATH, wait_until

UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-x", "PYTHONPATH"]
ADDRESSES = ["10.231.0.1", "10.231.0.2"]


def require(*programs):
    missing = [name for name in (*programs, "unshare", "nsenter", "ip") if shutil.which(name) is None]
    if missing:
        pytest.skip(f"needs {', '.join(missing)}; .ci/run names the Debian packages")
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs root, to make network namespaces")


class Node:
    """It has its own network, host name and processes. Killing it ends all of those."""

    def __init__(self, name, folder):
        self.folder = folder
        hosts = folder / f"hosts-{name}"
        peers = "".join(
            f"{address} node{index}\n::ffff:{address} v6-{index}\n" for index, address in enumerate(ADDRESSES)
        )
        hosts.write_text(f"127.0.0.1 localhost\n::ffff:127.0.0.1 v6\n127.0.1.1 {name}\n{peers}")  # as Debian writes it
        # The shell, as process 1, reaps orphans.
        script = f"hostname {name} && mount --bind {hosts} /etc/hosts && ip link set lo up && echo up && sleep 3000; :"
        self._holder = subprocess.Popen([*UNSHARE, "sh", "-c", script], stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"up\n"
        self.pid = psutil.Process(self._holder.pid).children()[0].pid
        self._started = []

    def enter(self):
        return ["nsenter", "-t", str(self.pid), "--net", "--uts", "--pid", "--mount", f"--wd={self.folder}"]

    def start(self, *command, env=None, enter=None):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("GLOO_", "SLURM_"))}
        process = subprocess.Popen(
            [*(enter or self.enter()), *map(str, command)],
            env={**inherited, "PYTHONPATH": PYTHONPATH, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._started.append(process)
        return process

    def run(self, *command, env=None):
        return finish(self.start(*command, env=env))

    def kill(self):
        if self._holder.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
        for process in (*self._started, self._holder):
            process.wait(20)
            process.stdout.close()


def finish(process, status=0, limit=170):
    output = process.communicate(timeout=limit)[0]
    assert process.returncode == status, output
    return output


@contextlib.contextmanager
def two_nodes(folder):
    with contextlib.ExitStack() as stack:
        nodes = []
        for index in range(2):
            nodes.append(Node(f"node{index}", folder))
            stack.callback(nodes[-1].kill)
        ends = [("eth0", "netns", str(node.pid)) for node in nodes]
        subprocess.run(["ip", "link", "add", *ends[0], "type", "veth", "peer", "name", *ends[1]], check=True)
        for node, address in zip(nodes, ADDRESSES, strict=True):
            node.run("sh", "-c", f"ip address add {address}/24 dev eth0 && ip link set eth0 up")
        yield nodes


def start_slurm(nodes):
    """Start a controller and one daemon per node, and return the environment that SLURM's commands need."""
    folder = Path(nodes[0].folder, "slurm")
    folder.mkdir()
    (folder / "key").write_bytes(os.urandom(64))
    (folder / "key").chmod(0o600)
    (folder / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost=node0({ADDRESSES[0]})
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
NodeName=node[0-1] NodeAddr={",".join(ADDRESSES)} CPUs=4 Gres=gpu:2
GresTypes=gpu
PartitionName=all Nodes=ALL Default=YES
""")
    (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")  # any device will do
    env = {"SLURM_CONF": str(folder / "slurm.conf")}
    files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "log", "seed")]
    nodes[0].run("munged", "--force", f"--socket={folder}/munge", *files)
    nodes[0].run("slurmctld", env=env)
    for node in nodes:
        node.run("slurmd", env=env)
    wait_until(lambda: nodes[0].run("sinfo", "--noheader", "--format=%T %D", env=env) == "idle 2\n")
    return env
