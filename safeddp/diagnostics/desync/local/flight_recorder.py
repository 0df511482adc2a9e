"""Reading torch's own record of recent collectives. That takes milliseconds, so it is read only after a wait."""

import itertools
import os
import pickle
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from safeddp.compat.torch_names import nccl_backend

SIZE = 2000  # torch's default, but for 2.8, which records nothing
_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"
_has_blocked = False


def is_safe_under_nccl() -> bool:
    """A group with blocking wait has no watchdog to retire its entries, so they keep pointers to freed CUDA events.

    Call it whenever a group is made, since torch reads the variable only then, and all groups share one recorder.
    """
    global _has_blocked
    _has_blocked |= any(os.environ.get(name, "").lower() in ("1", "y", "yes", "t", "true") for name in _BLOCKING_WAIT)
    return not _has_blocked


class Entry(NamedTuple):
    number: int  # as the group's sequence number, which under gloo counts sends and receives too
    position: int  # among the group's collectives alone
    operation: str
    dtypes: list[str]
    shapes: list[list[int]]
    is_finished: bool


def _recorded(group: dist.ProcessGroup) -> list[dict[str, Any]]:
    """Return the latest calls of all groups that have this one's kind of backend."""
    if nccl_backend(group) is not None and not is_safe_under_nccl():
        return []
    dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace" if nccl_backend(group) is None else "_dump_nccl_trace")
    return list(pickle.loads(dump(True, False, False)).get("entries", ()))


def _is_finished(record: dict[str, Any]) -> bool:
    return bool(record["retired"] or record["state"] == "completed")


def entries(group: dist.ProcessGroup) -> list[Entry]:
    """Return the group's latest collectives, oldest first."""
    number = "op_id" if nccl_backend(group) is None else "collective_seq_id"
    return [
        Entry(
            each[number],
            each["collective_seq_id"],
            each["profiling_name"].partition(":")[2],
            each["input_dtypes"],
            each["input_sizes"],
            _is_finished(each),
        )
        for each in _recorded(group)
        if each["process_group"][0] == group.group_name and not each["is_p2p"]
    ]


def since_first_unfinished(group: dist.ProcessGroup) -> int:
    """Return how many collectives the group has begun from its oldest unfinished one on, or 0 if there is none."""
    known = entries(group)
    if nccl_backend(group) is not None:
        # It runs them in order, and never marks the parts of a coalesced call, such as an uneven all_gather.
        known = list(itertools.takewhile(lambda each: not each.is_finished, reversed(known)))[::-1]
    return next((known[-1].position - each.position + 1 for each in known if not each.is_finished), 0)


def is_idle(group: dist.ProcessGroup) -> bool:
    """Tell whether the group is known to have no call in flight, sends and receives included."""
    recorded = _recorded(group)  # nothing at all, if the recorder is off
    transfers = [each for each in recorded if each["process_group"][0] == group.group_name and each["is_p2p"]]
    return bool(recorded) and all(map(_is_finished, transfers)) and not since_first_unfinished(group)
