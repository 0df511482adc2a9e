"""Forks a task for each folder that is named on its input. It has done the slow imports, and has not started CUDA."""

import contextlib
import gc
import importlib
import os
import pickle
import signal
import sys
from pathlib import Path

PRELOADED = ["safeddp.launcher.api", "torch._dynamo", "monai", "lightning", "ignite.metrics", "pytest"]


def run_task(folder):
    from safeddp.launcher import api
    from safeddp.launcher.launcher import Launcher
    from safeddp.session.platform import SharedGpu
    from safeddp.utils import pickling
    from tests.gpu.probes import take_own_host_id

    for fd, path, flags in ((0, os.devnull, os.O_RDONLY), (1, folder / "log", os.O_WRONLY | os.O_APPEND)):
        os.dup2(os.open(path, flags), fd)
    os.dup2(1, 2)
    os.chdir(folder.parent)
    os.environ.update(pickle.loads((folder / "env").read_bytes()))
    if "NCCL_HOSTID" in os.environ:
        take_own_host_id()
        api.given_launcher = Launcher(SharedGpu())
    function, args = pickling.loads((folder / "call").read_bytes())
    (folder / "result").write_bytes(pickling.dumps(function(*args)))
    sys.exit()  # through Python's own exit, where a rank may hang


def write_at_once(path, text):
    path.with_suffix(".part").write_text(text)
    path.with_suffix(".part").rename(path)


def main():
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import's is_available() would start the driver
    for name in PRELOADED:
        with contextlib.suppress(ImportError):  # a GPU machine may lack an optional one
            importlib.import_module(name)
    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        folder = Path(line.strip())
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if (pid := os.fork()) == 0:
                os.setsid()
                write_at_once(folder / "pid", str(os.getpid()))
                run_task(folder)
            write_at_once(folder / "status", str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
            os._exit(0)


if __name__ == "__main__":
    main()
