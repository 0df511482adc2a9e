"""Which rank this is, and how safeddp's own messages travel between ranks."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from safeddp.errors import SafeDDPError
from safeddp.utils import pickling
from safeddp.utils.messages import by_rank

T = TypeVar("T")
_SHARED_BYTES = 1024


@dataclass(frozen=True)
class Context:
    """This process's place in the job."""

    rank: int
    local_rank: int
    world_size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def __enter__(self) -> "Context":
        return self

    def __exit__(self, *exception: object) -> None:
        """Undo `init`, if this is the context that its first call returned."""
        global _undo
        if _undo is not None and _undo[0] is self:
            undo, _undo = _undo[1], None
            undo(*exception)


_assigned: Context | None = None
on_exchange: Callable[[str], None] | None = None  # the monitor's
_undo: tuple[Context, Callable[..., Any]] | None = None
_control: tuple[Any, Any] | None = None  # the default group, and the private group made for it


def assign(place: Context | None) -> None:
    """Record the place that `launch` or `init` gave this process."""
    global _assigned
    _assigned = place


def undo_with(place: Context, undo: Callable[..., Any]) -> None:
    """Have `undo` serve as the `__exit__` of a `with` block on `place`."""
    global _undo
    _undo = place, undo


def assigned() -> Context | None:
    return _assigned


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def world() -> tuple[int, int]:
    """Return the rank and size in the group that is up now. A rank that has left its group works alone."""
    return (dist.get_rank(), dist.get_world_size()) if has_group() else (0, 1)


def context() -> Context:
    """Return this process's rank, local rank, world size and device. Never communicates."""
    rank, size = world()
    if _assigned is not None:
        if not has_group():  # the script destroyed it, and rank 0 is still the one that saves
            rank, size = _assigned.rank, _assigned.world_size
        return Context(rank, _assigned.local_rank, size, _assigned.device)
    gpus = torch.cuda.device_count()
    chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    if size == 1:
        local_rank = 0
    elif os.environ.get("LOCAL_RANK", "").isdecimal():
        local_rank = int(os.environ["LOCAL_RANK"])
    else:
        local_rank = chosen or (rank % gpus if gpus else rank)
    # GPU 0 is also what a rank has when it chose none, so only another index counts as a choice.
    device = torch.device("cuda", chosen or local_rank % gpus) if gpus else torch.device("cpu")
    return Context(rank, local_rank, size, device)


def control_group(timeout: timedelta | None = None) -> Any:
    """Return the private gloo group, which keeps our messages off the GPU. The first call is collective."""
    global _control
    if _control is None or _control[0] is not dist.group.WORLD:
        _control = dist.group.WORLD, dist.new_group(backend="gloo", timeout=timeout)
    return _control[1]


def groups() -> list[Any]:
    """Return the default group, and the private one if it has been made."""
    return list(_control) if _control and _control[0] is dist.group.WORLD else [dist.group.WORLD]


def forget_control_group() -> None:
    """Let go of the groups, whose sockets stay open for as long as anything refers to them."""
    global _control
    _control = None


def announced(doing: str) -> Any:
    """Return the private group, having told the monitor which of safeddp's collectives is about to use it."""
    if on_exchange is not None:
        on_exchange(doing)
    return control_group()


@torch.inference_mode(False)
def share(value: Any) -> list[Any]:
    """Collective. Return every rank's short value, as JSON gives it back. For the set-up, which nobody monitors."""
    own = torch.frombuffer(bytearray(json.dumps(value).encode().ljust(_SHARED_BYTES)), dtype=torch.uint8)
    rows = own.new_empty(world()[1], _SHARED_BYTES)
    dist.all_gather(list(rows), own, group=control_group())
    return [json.loads(row.tobytes()) for row in rows.numpy()]


def exchange(compute: Callable[[], T], doing: str, error: type[SafeDDPError] = SafeDDPError) -> list[T]:
    """Collective. Return every rank's `compute()`, tensors on the CPU. A failure on any rank raises on all."""
    if world()[1] == 1:
        return [compute()]
    cause = None
    try:
        message = b"+" + pickling.dumps(compute())
    except Exception as failure:
        cause = failure
        text = str(failure) if isinstance(failure, SafeDDPError) else f"{type(failure).__name__}: {failure}"
        message = b"-" + text.encode(errors="replace")
    messages = _all_gather_bytes(message, announced(doing))
    failures = [(rank, each[1:].decode()) for rank, each in enumerate(messages) if each[:1] == b"-"]
    if failures:
        raise error(f"{doing} failed.\n{by_rank(failures)}") from cause
    return [pickling.loads(each[1:]) for each in messages]


@torch.inference_mode(False)  # gloo writes into the tensors from a thread of its own, which is outside that mode
def _all_gather_bytes(message: bytes, group: Any) -> list[bytes]:
    rank, size = world()
    lengths = [torch.zeros(1, dtype=torch.int64, device="cpu") for _ in range(size)]
    dist.all_gather(lengths, torch.tensor([len(message)], device="cpu"), group=group)
    # One broadcast per rank needs no padding to the longest message, which may be a whole checkpoint.
    buffers = [bytearray(message if source == rank else int(length)) for source, length in enumerate(lengths)]
    works: list[Any] = [
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source, group=group, async_op=True)
        for source, buffer in enumerate(buffers)
    ]
    for work in works:
        work.wait()
    return [bytes(buffer) for buffer in buffers]
