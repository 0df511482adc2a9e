"""Sampling at which of the user's lines the training thread stands, and whether it runs or waits there."""

import contextlib
import os
import random
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from safeddp.diagnostics.observer import Observer
from safeddp.diagnostics.profiler.figures import SampledLine
from safeddp.utils import timing
from safeddp.utils.messages import line_of
from safeddp.utils.stacks import innermost_frame
from safeddp.utils.threads import start_thread

_LINES = 8  # that a rank reports


def _busy_seconds(thread: int) -> float:
    """Return how long a thread has run, or has been ready to run while all CPUs were taken."""
    native = next((each.native_id for each in threading.enumerate() if each.ident == thread), None)
    native = os.getpid() if thread == threading.main_thread().ident else native  # whose own is stale after a fork
    if native is None or sys.platform != "linux":  # there, no wait is seen
        return time.monotonic()
    seconds = 0.0
    with contextlib.suppress(OSError):  # the thread may have ended, and not every kernel counts the latter
        seconds = time.clock_gettime(~native << 3 | 6)  # pthread_getcpuclockid's number; that crashes on a dead thread
        seconds += int(Path(f"/proc/self/task/{native}/schedstat").read_text().split()[1]) / 1e9
    return seconds


class _Look(NamedTuple):
    place: object  # which changes when the thread moves
    at: float
    busy: float


class Sampler:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._stopping = observer, threading.Event()
        self.clear()
        start_thread("sampler", self._run, "the profile shows no lines")

    def clear(self) -> None:
        self._seconds, self._waiting, self._unexplained = (defaultdict[str, float](float) for _ in range(3))  # by line

    def stop(self) -> None:
        self._stopping.set()

    def _run(self) -> None:
        observer, jitter, last = self._observer, random.Random(), _Look(None, time.monotonic(), 0)
        # At uneven intervals, which cannot keep time with the steps.
        while not self._stopping.wait(timing.SAMPLE_INTERVAL * jitter.uniform(0.5, 1.5)):
            thread = observer.training_thread
            is_explained = observer.activity != "compute" or observer.backwards_running
            line = line_of(innermost_frame(thread))
            before, last = last, _Look((thread, line, observer.events), time.monotonic(), _busy_seconds(thread))
            if line and observer.is_on:
                self._seconds[line] += (seconds := last.at - before.at)
                if last.place == before.place:  # else the thread has moved, and may have waited anywhere
                    self._waiting[line] += (waiting := min(seconds - (last.busy - before.busy), seconds))
                    self._unexplained[line] += waiting * (not is_explained)

    def lines(self) -> list[SampledLine]:
        """Return those that take the most time."""
        seconds, tables = self._seconds.copy(), (self._seconds, self._waiting, self._unexplained)
        total, longest = sum(seconds.values()), sorted(seconds, key=seconds.__getitem__, reverse=True)[:_LINES]
        return [SampledLine(line, *(max(each[line], 0) / total for each in tables)) for line in longest]
