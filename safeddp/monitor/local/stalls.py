"""Collectives that the ranks have begun and that do not finish. An NCCL call returns once it is queued."""

from types import FrameType
from typing import Literal, NamedTuple

import torch.distributed as dist

from safeddp import ranks
from safeddp.monitor.local import flight_recorder
from safeddp.monitor.local.hooks import operation_of
from safeddp.monitor.local.recorder import Stream

LEAD_SECONDS = 1.0  # by which a rank posts its state before another speaks of it
_BETWEEN_READINGS = 1.0
_OF_DDP = ("_verify_param_shape_across_processes", "_sync_params_and_buffers")


class Stall(NamedTuple):
    topic: Literal["stall", "stall timeout"]
    position: int
    seconds: float


class StallClock:
    """Times one group's stall from when its last member arrived. It works on plain data."""

    def __init__(self) -> None:
        self._begun, self._since = -1, 0.0
        self._first: tuple[int, float] | None = None  # the stalled collective, and when it was first heard of
        self._noticed = -1

    def pause(self, seconds: float) -> None:
        self._since += seconds

    def look(self, begun: int, unfinished: list[int], now: float, warn_after: float, timeout: float) -> Stall | None:
        """All members have `begun` so many collectives. `unfinished` holds the oldest that each waits for."""
        index = min((each for each in unfinished if each < begun), default=None)
        known = self._first and self._first[0]
        if begun != self._begun or (known is not None and index != known):
            self._begun, self._since, self._first = begun, now, None
        if index is None:
            return None
        self._first = self._first or (index, now)
        seconds = now - self._since
        if now < self._first[1] + LEAD_SECONDS / 2:
            return None
        if seconds >= timeout:
            return Stall("stall timeout", index, seconds)
        if seconds >= warn_after and self._noticed != index:
            self._noticed = index
            return Stall("stall", index, seconds)
        return None


def _is_inside_collective(frame: FrameType | None) -> bool:
    """NCCL connects inside a group's first collective, before torch has recorded that."""
    if frame is None:
        return False
    module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
    if module == "torch.distributed.distributed_c10d":
        return operation_of(function) is not None
    return function in _OF_DDP or (module, function) == (ranks.__name__, "_all_gather_bytes")


class Unfinished:
    """Finds this rank's oldest unfinished collective in one group, once it has begun none there for a while."""

    def __init__(self, stream: Stream, now: float) -> None:
        self._stream, self._count = stream, stream.count
        self.since = now
        self.index: int | None = None
        self._next_reading = 0.0

    def look(self, frame: FrameType | None, now: float, patience: float) -> None:
        if self._stream.count != self._count:
            self._count, self.since, self.index, self._next_reading = self._stream.count, now, None, 0.0
        elif self._count and now >= max(self.since + patience - LEAD_SECONDS, self._next_reading):
            before, self.index = self.index, self._find(frame)
            if before is not None and self.index != before:  # slow, but it moves
                self.since = now
            # With nothing unfinished, there can be none until the count moves.
            self._next_reading = float("inf") if self.index is None else now + _BETWEEN_READINGS

    def _find(self, frame: FrameType | None) -> int | None:
        stream, index = self._stream, self._count
        left = flight_recorder.since_first_unfinished(stream.group)
        if not left:
            return index - 1 if stream.recorder.latest is stream and _is_inside_collective(frame) else None
        while left and index:
            index -= 1
            call = stream.recorder.journal.read(stream.key, index)
            left -= not (call and call.operation.endswith(")"))  # safeddp's own travel in another group
        return index


def has_failed(group: dist.ProcessGroup) -> str | None:
    """Return "TIMEOUT" or another of torch's names once its watchdog has given up on the group."""
    backend = flight_recorder.nccl_backend(group)
    name = "SUCCESS" if backend is None else backend.get_error().name
    return None if name == "SUCCESS" else name
