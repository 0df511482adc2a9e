"""Small tools for tests. No MONAI here: ranks import this module."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
import warnings
from pathlib import Path

import psutil
import torch

ON_DEMAND = "region_resampling", "training_count", "stop_signals", "mp_spawn"  # protections
ROOT = Path(__file__).parent.parent
PYTHONPATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # MONAI may be found there


def failure(function, *args, **kwargs):
    """Return what the call raises, so that a rank can report it and live on."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


@contextlib.contextmanager
def caught_warnings():
    """Collect safeddp's warnings as `file:line: text`."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    ours = [each for each in caught if each.category.__name__ == "SafeDDPWarning"]
    texts += [f"{Path(each.filename).name}:{each.lineno}: {each.message}" for each in ours]


def backward():
    """In a plain process, this is training to a train_loader."""
    torch.ones((), requires_grad=True).backward()


def write_script(folder, source, name="train.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    return path


@contextlib.contextmanager
def python(*args, env=None, **options):
    """Start Python in a process group of its own, and end that group afterwards."""
    with subprocess.Popen(
        [sys.executable, *map(str, args)],
        env={**os.environ, "PYTHONPATH": PYTHONPATH, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **{"start_new_session": True, **options},
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_python(*args, limit=150, **options):
    """Return Python's exit status and output."""
    with python(*args, **options) as process:
        output = process.communicate(timeout=limit)[0]
        return process.returncode, output


def wait_until(condition, limit=60):
    deadline = time.monotonic() + limit
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def alive(pids):
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found


def save_as_if_from_gpu(content, path, device="cuda:3"):
    original = torch.serialization.location_tag
    torch.serialization.location_tag = lambda storage: device
    try:
        torch.save(content, path)
    finally:
        torch.serialization.location_tag = original


def command(*args, **options):
    """Return the exit status and output of `safeddp ...`."""
    return run_python("-m", "safeddp", *args, **options)
