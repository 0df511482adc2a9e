"""Timing consecutive intervals, on a GPU by CUDA events that are read once it has passed them.

So a wait of the host counts only as far as it leaves the GPU idle, and the intervals still add up to the wall time.
"""

from collections import defaultdict, deque
from time import perf_counter
from typing import NamedTuple

import torch

_UNREAD = 256  # intervals, after which reading them is tried without being asked for


class Account(NamedTuple):
    kind: str  # an activity, or one of the parts into which StepTiming divides those
    validates: bool = False
    dataset_id: int = 0  # that was awaited


class _Start(NamedTuple):
    time: float
    event: "torch.cuda.Event | None"
    account: Account


class Stopwatch:
    def __init__(self, stream: "torch.cuda.Stream | None" = None) -> None:
        self.stream = stream  # until it is set, the host's clock counts
        self.seconds: dict[Account, float] = defaultdict(float)
        self._starts: deque[_Start] = deque()  # the last one's interval is still open
        self._spare: list[torch.cuda.Event] = []

    def follow(self, stream: "torch.cuda.Stream") -> None:
        """An event stays with the GPU of its first use, so only the first stream's GPU is followed."""
        if self.stream is None or stream.device_index == self.stream.device_index:
            self.stream = stream

    @property
    def is_running(self) -> bool:
        return bool(self._starts)

    def switch(self, account: Account) -> None:
        """End the open interval, and begin one that is added to that account."""
        event = None
        if self.stream is not None:
            event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
            event.record(self.stream)
        self._starts.append(_Start(perf_counter(), event, account))
        if len(self._starts) > _UNREAD:
            self.read()

    def read(self, waits: bool = False) -> None:
        """Add up the intervals that the GPU has finished, or all."""
        starts = self._starts
        while len(starts) > 1:
            start, end = starts[0], starts[1]
            if start.event is None or end.event is None:
                seconds = end.time - start.time
            else:
                if waits:
                    start.event.synchronize()
                    end.event.synchronize()
                elif not (end.event.query() and start.event.query()):
                    return
                seconds = max(start.event.elapsed_time(end.event) / 1000, 0)  # two streams may pass each other
                self._spare.append(start.event)
            self.seconds[start.account] += seconds
            starts.popleft()
