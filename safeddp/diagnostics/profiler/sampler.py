"""Sampling at which of the user's lines the training thread stands, and whether it runs or waits there."""

import contextlib
import os
import random
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path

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


class Sampler:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._stopping = observer, threading.Event()
        self.clear()
        start_thread("sampler", self._run, "the profile shows no lines")

    def clear(self) -> None:
        self._lines: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])

    def stop(self) -> None:
        self._stopping.set()

    def _run(self) -> None:
        observer, jitter, place, then, busy = self._observer, random.Random(), None, time.monotonic(), 0.0
        # At uneven intervals, which cannot keep time with the steps.
        while not self._stopping.wait(timing.SAMPLE_INTERVAL * jitter.uniform(0.5, 1.5)):
            thread, before = observer.training_thread, (place, then, busy)
            is_explained = observer.activity != "compute" or observer.backwards_running
            line = line_of(innermost_frame(thread))
            place, then, busy = (thread, line, observer.events), time.monotonic(), _busy_seconds(thread)
            if line and observer.is_on:
                seconds, sums = then - before[1], self._lines[line]
                # If the thread has moved since the last look, it may have waited anywhere.
                waiting = min(seconds - (busy - before[2]), seconds) if place == before[0] else 0
                sums[:] = sums[0] + seconds, sums[1] + waiting, sums[2] + waiting * (not is_explained)

    def lines(self) -> list[SampledLine]:
        """Return those that take the most time."""
        found = sorted(self._lines.copy().items(), key=lambda each: -each[1][0])
        total = sum(sums[0] for _, sums in found)
        return [
            SampledLine(line, *(min(max(each, 0), sums[0]) / total for each in sums)) for line, sums in found[:_LINES]
        ]
