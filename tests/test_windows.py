"""What a user of Windows gets, tried by hiding what Windows lacks. Windows itself has not been run."""

import pytest

from tests.helpers import run_python, write_script

HIDE = """
import ctypes, multiprocessing.reduction, os, signal, socket, sys
sys.platform, sys.modules["resource"], sys.modules["fcntl"] = "win32", None, None
del os.register_at_fork, os.fchown, os.fchmod, os.getxattr, os.killpg, signal.SIGUSR1, signal.SIGKILL, socket.AF_UNIX
del multiprocessing.reduction.DupFd
ctypes.CDLL = None
"""
LINE = "does not run on Windows. Use it under WSL2: https://aka.ms/wsl\n"


@pytest.mark.parametrize(
    ("code", "what"),
    [
        ("from safeddp.cli.main import main; main(['rehearse', '--gpus', '2', 'train.py'])", "safeddp rehearse"),
        ("from safeddp.cli.main import main; main(['doctor'])", "safeddp doctor"),
        ("from safeddp import init, launch; launch(print)", "safeddp.launch"),
        ("import safeddp.lightning", "safeddp.lightning"),
    ],
)
def test_what_cannot_work_gives_one_line(code, what):
    assert run_python("-c", f"import argparse, shutil, subprocess, sysconfig\nsysconfig.get_paths()\n{HIDE}{code}") == (
        1,
        f"{what} {LINE}",
    )


def test_the_rest_works(tmp_path):
    source = f"""
import monai, psutil, torch
{HIDE}
from safeddp import *

model = prepare(torch.nn.Linear(1, 1))
for batch in train_loader([torch.ones(1)] * 2):
    model(batch).sum().backward()
for _ in range(2):
    save_checkpoint("last.pt", {{"model": model}})
load_weights(model, "last.pt")
try:
    should_stop()
except SafeDDPError:
    print(gather([context().world_size]))
"""
    status, output = run_python(write_script(tmp_path, source), cwd=tmp_path)
    assert (status, output.splitlines()[-1]) == (0, "[1]"), output
