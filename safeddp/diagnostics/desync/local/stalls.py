"""Collectives that the ranks have begun and that do not finish. An NCCL call returns once it is queued."""

import torch.distributed as dist

from safeddp.compat.torch_names import nccl_backend
from safeddp.diagnostics.desync.local import flight_recorder
from safeddp.diagnostics.desync.local.hooks import operation_of
from safeddp.diagnostics.desync.local.recorder import History
from safeddp.distributed import collectives
from safeddp.utils import timing
from safeddp.utils.stacks import FrameCopy


def _is_inside_collective(frame: FrameCopy | None) -> bool:
    """NCCL connects inside a group's first collective, before torch has recorded that."""
    if frame is None:
        return False
    module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
    if module == "torch.distributed.distributed_c10d":
        return operation_of(function) is not None
    of_ddp = "_verify_param_shape_across_processes", "_sync_params_and_buffers"
    return function in of_ddp or (module, function) == (collectives.__name__, collectives.all_gather_bytes.__name__)


class Unfinished:
    """Finds this rank's oldest unfinished collective in one group, once it has begun none there for a while."""

    def __init__(self, history: History, now: float) -> None:
        self._history, self._count = history, history.count
        self.since = now
        self.index: int | None = None
        self._next_reading = 0.0

    def look(self, frame: FrameCopy | None, now: float, after: float) -> None:
        if self._history.count != self._count:
            self._count, self.since, self.index, self._next_reading = self._history.count, now, None, 0.0
        elif self._count and now >= max(self.since + after - timing.STACK_LEAD, self._next_reading):
            before, self.index = self.index, self._find(frame)
            if before is not None and self.index != before:  # the group is slow, but not stalled
                self.since = now
            # With nothing unfinished, there can be none until the count moves.
            self._next_reading = float("inf") if self.index is None else now + timing.FLIGHT_RECORDER_INTERVAL

    def _find(self, frame: FrameCopy | None) -> int | None:
        history, index = self._history, self._count
        left = flight_recorder.since_first_unfinished(history.group)
        if not left:
            return index - 1 if history.recorder.latest is history and _is_inside_collective(frame) else None
        while left and index:
            index -= 1
            call = history.recorder.journal.read(history.key, index)
            left -= not (call and call.operation.endswith(")"))  # safeddp's own run in the private group
        return index


def has_failed(group: dist.ProcessGroup) -> str | None:
    """Return "TIMEOUT" or another of torch's names once its watchdog has given up on the group."""
    backend = nccl_backend(group)
    name = "SUCCESS" if backend is None else backend.get_error().name
    return None if name == "SUCCESS" else name
