"""The supervisor's end of the janitor."""

import contextlib
import os
import subprocess
import sys

from safeddp.launcher.spawn import janitor
from safeddp.system.processes import wait_briefly


class JanitorProcess:
    def __init__(self, folder: str, cleanup: contextlib.ExitStack) -> None:
        pids_read, self._pids_fd = os.pipe()
        tracker_read, self.tracker_fd = os.pipe()
        try:
            # Ignoring warnings silences "leaked semaphores": those of a killed rank are expected, and are removed.
            command = [sys.executable, "-I", "-S", "-W", "ignore", janitor.__file__, folder]
            process = subprocess.Popen(
                [*command, str(pids_read), str(tracker_read)],
                pass_fds=(pids_read, tracker_read),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            cleanup.callback(wait_briefly, process)
        finally:
            os.close(pids_read)
            os.close(tracker_read)
            cleanup.callback(os.close, self._pids_fd)
            cleanup.callback(os.close, self.tracker_fd)

    def watch(self, pid: int) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._pids_fd, f"{pid:+}\n".encode())

    def forget(self, pid: int) -> None:
        self.watch(-pid)
