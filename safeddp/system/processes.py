"""Ending processes that may have gone already."""

import contextlib
import os
import signal
import subprocess


def kill_group(pid: int, sent: signal.Signals = signal.SIGKILL) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, sent)


def wait_briefly(process: "subprocess.Popen[bytes]", seconds: float = 1) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
