"""Running functions in new processes that see GPUs, real or simulated."""

import contextlib
import os
import pickle
import re
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import safeddp
from safeddp.utils import pickling
from tests.helpers import python, wait_until


class Task:
    def __init__(self, folder):
        self.folder = folder

    @property
    def log(self):
        """The task's output, less what torch says with no name server, and gloo at each start in torch 2.8."""
        return re.sub(
            r".*(hostname of the client socket|connected peer ranks).*\n", "", (self.folder / "log").read_text()
        )

    def status(self, limit=90):
        try:
            wait_until((self.folder / "status").exists, limit)
        except AssertionError:
            raise AssertionError(f"The task still runs after {limit} s:\n{self.log}") from None
        return int((self.folder / "status").read_text())

    def result(self, limit=90):
        assert self.status(limit) == 0, self.log
        return pickling.loads((self.folder / "result").read_bytes())

    def kill(self):
        if not (self.folder / "status").exists():
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                os.killpg(int((self.folder / "pid").read_text()), signal.SIGKILL)


@contextlib.contextmanager
def task_server(env):
    with python("-m", "tests.gpu.server", env={**env, "OMP_NUM_THREADS": "1"}, stdin=subprocess.PIPE) as server:
        yield server


def _launch(function, args, options):
    return safeddp.launch(function, args, **{"timeout": 60, **options})[0]


class Machine:
    """One test's GPUs. `env` makes any other program see them too."""

    def __init__(self, env, server, folder):
        self.env, self._server, self.folder, self._tasks = env, server, folder, []
        self.is_simulated = "SIM_GPUS" in {**os.environ, **env}

    def start(self, function, *args, env=None):
        folder = Path(tempfile.mkdtemp(prefix="task-", dir=self.folder))
        (folder / "log").touch()
        (folder / "env").write_bytes(pickle.dumps({**self.env, **(env or {})}))
        (folder / "call").write_bytes(pickling.dumps((function, args)))
        self._tasks.append(Task(folder))
        print(folder, file=self._server().stdin, flush=True)
        wait_until((folder / "pid").exists, limit=120)
        return self._tasks[-1]

    def run(self, function, *args, env=None):
        return self.start(function, *args, env=env).result()

    def start_tasks(self, function, *args, size=2, env=lambda rank: {}):
        """Start one task for each rank, with torchrun's variables and no agent to end them."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        job.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size), GROUP_RANK="0", TORCHELASTIC_RUN_ID="job")
        numbers = [{"RANK": str(rank), "LOCAL_RANK": str(rank), **env(rank)} for rank in range(size)]
        return [self.start(function, *args, env={**job, **own}) for own in numbers]

    def start_ranks(self, worker, *args, size=2, env=lambda rank: {}, **options):
        """The same, with `launch(worker, args, **options)` in each task."""
        return self.start_tasks(_launch, worker, args, options, size=size, env=env)

    def on_ranks(self, worker, *args, **options):
        return [task.result() for task in self.start_ranks(worker, *args, **options)]

    def close(self):
        for task in self._tasks:
            task.kill()
