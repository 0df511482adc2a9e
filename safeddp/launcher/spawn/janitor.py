"""A small process that outlives a job and cleans up after it, even if the launcher is killed.

It runs as a script, without site-packages, so that it starts in milliseconds. The launcher writes `+pid` for each rank
that it starts and `-pid` for each that is over; when that pipe closes, the ranks still listed are killed.
"""

import contextlib
import os
import shutil
import signal
import sys
import threading
from multiprocessing import resource_tracker


def kill_ranks_left(pids_fd: int) -> None:
    with open(pids_fd) as pids:
        changes = [int(line) for line in pids]
    groups = [pid for pid in changes if pid > 0 and -pid not in changes]
    for pid in groups:
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


def main(folder: str, pids_fd: int, tracker_fd: int) -> None:
    for name in ("SIGHUP", "SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):  # a scheduler signals the whole tree
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    killer = threading.Thread(target=kill_ranks_left, args=(pids_fd,))
    killer.start()
    try:
        # Returns once every rank and loader worker is gone, having unlinked their semaphores and shared memory.
        resource_tracker.main(tracker_fd)
    finally:
        killer.join()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
