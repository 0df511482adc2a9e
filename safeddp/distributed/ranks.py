"""Which rank this process is."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Context:
    """This process's place in the job, as `context()` and `init()` return it.

    Attributes:
        rank: Its number among all ranks, from 0.
        local_rank: Its number on its node, from 0.
        world_size: How many ranks the job has.
        device: Its GPU, or the CPU.
    """

    rank: int
    local_rank: int
    world_size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    def __enter__(self) -> "Context":
        if _session is not None and _session.first_context is self:
            _session.is_in_block = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Undo `init`, if this is the context that its first call returned."""
        if _session is not None and _session.first_context is self:
            _session.close(error)


class ActiveSession(Protocol):
    """What the layers below the launcher may ask of its `Session`."""

    first_context: Context
    context: Context  # another, once the script's own init_process_group has renumbered the ranks
    is_spawned: bool  # by `launch`
    is_in_block: bool  # so it ends with that `with` block, and not only with the process

    @property
    def timeout(self) -> timedelta: ...

    def record_collective(self, operation: str) -> None: ...

    def collective_counts(self) -> dict[str, int]: ...

    def report(self, finding: Any) -> None: ...

    def compares_weights(self, ddp: Any) -> bool: ...

    def saving(self, file: Path, state: object, is_collective: bool) -> AbstractContextManager[None]: ...

    def waiting(self) -> AbstractContextManager[None]: ...

    def close(self, error: BaseException | None) -> None: ...


_session: ActiveSession | None = None  # process-wide, since `context()` takes no argument


def session() -> ActiveSession | None:
    """Return the session that `launch`, `init` or the Lightning strategy has opened in this process."""
    return _session


def set_session(active: ActiveSession | None) -> None:
    global _session
    _session = active


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def world() -> tuple[int, int]:
    """Return the rank and size in the group that is up now. A rank that has left its group works alone."""
    return (dist.get_rank(), dist.get_world_size()) if has_group() else (0, 1)


def context() -> Context:
    """Return this process's rank, local rank, world size and device. Never communicates.

    It also works in a plain process, and in a process group that the script has made itself.

    Example:
        device = safeddp.context().device
        labels = batch["label"].to(device)
    """
    rank, size = world()
    if _session is not None:
        given = _session.context
        if not has_group():  # the script destroyed it, and rank 0 is still the one that saves
            rank, size = given.rank, given.world_size
        return Context(rank, given.local_rank, size, given.device)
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
