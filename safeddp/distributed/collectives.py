"""safeddp's own collectives. They use a private gloo group, which keeps them off the GPU."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from safeddp.distributed import ranks
from safeddp.errors import SafeDDPError
from safeddp.system.network import Host, Topology
from safeddp.utils import pickling, timing
from safeddp.utils.messages import by_rank, user_line

T = TypeVar("T")
_SHARED_BYTES = 1024


@dataclass
class _Control:
    default_group: dist.ProcessGroup | None
    group: dist.ProcessGroup
    topology: Topology | None


_control: _Control | None = None  # not on the session, since a script that made its own group has none
MAP_CASES = "map_cases()"
IN_BATCH_NORM = "    in the synchronized batch norm"
purpose = ""  # of the collectives that begin now, which a report shows behind their line
forbidden_by = ""  # a call, such as main_first or map_cases, in which the ranks each do work of their own
is_after_main = False  # inside the block of main_first, on a rank that runs it once rank 0 has


@contextmanager
def forbidden(by: str, after_main: bool = False) -> Iterator[None]:
    global forbidden_by, is_after_main
    forbidden_by, is_after_main = by, after_main
    try:
        yield
    finally:
        forbidden_by, is_after_main = "", False


def require_allowed(operation: str) -> None:
    if forbidden_by:
        raise SafeDDPError(
            f"{operation} is collective, but inside {forbidden_by} each rank works alone, so it would wait for ever.\n"
            f"  {user_line()}\nMove it out of there."
        )


def refuse_within_a_case(operation: str, loss: str, remedy: str) -> None:
    if forbidden_by == MAP_CASES:
        raise SafeDDPError(
            f"Inside {MAP_CASES} one rank does each case, so {operation} {loss}.\n  {user_line()}\n{remedy}"
        )


def _current(timeout: timedelta | None = None, known: Topology | None = None) -> _Control:
    global _control
    if _control is None or _control.default_group is not dist.group.WORLD:
        group: Any = dist.new_group(backend="gloo", timeout=timeout)
        _control = _Control(dist.group.WORLD, group, known)
    return _control


def control_group(timeout: timedelta | None = None, known: Topology | None = None) -> dist.ProcessGroup:
    """Return the private group. The first call is collective, and may pass on what a rendezvous has found out."""
    return _current(timeout, known).group


def groups() -> list[dist.ProcessGroup]:
    """Return the default group, and the private one if it has been made."""
    own = [_control.group] if _control and _control.default_group is dist.group.WORLD else []
    return [each for each in (dist.group.WORLD, *own) if each is not None]


def forget_control_group() -> None:
    """Let go of the groups, whose sockets stay open for as long as anything refers to them."""
    global _control
    _control = None


def topology() -> Topology:
    """Return which ranks share a node. The first call in a group is collective, and all others get its answer."""
    if not ranks.has_group():
        return Topology([Host.here()])
    control = _current()
    control.topology = control.topology or Topology([Host(*each) for each in share(Host.here())])
    return control.topology


def recorded_as(operation: str) -> dist.ProcessGroup:
    """Return the private group, having had the session's monitor record the collective that is about to use it."""
    require_allowed(operation)
    if (session := ranks.session()) is not None:
        session.record_collective(operation)
    return control_group()


def untimed_barrier(store: dist.Store, key: str, meanwhile: Callable[[], object] = lambda: None) -> None:
    """Wait for all ranks at a counter in the store, where neither the monitor nor torch times the wait."""
    start, arrived = time.monotonic(), store.add(key, 1)
    longest = max(timing.POLL / 2, ranks.world()[1] / timing.POSTS_PER_SECOND)
    with session.waiting() if (session := ranks.session()) else nullcontext():
        while arrived < ranks.world()[1]:
            time.sleep(min((time.monotonic() - start) / 10, longest))
            arrived = store.add(key, 0)
            meanwhile()


@torch.inference_mode(False)
def share(value: object) -> list[Any]:
    """Collective. Return every rank's short value, as JSON gives it back. For the set-up, which is not monitored."""
    own = torch.frombuffer(bytearray(json.dumps(value).encode().ljust(_SHARED_BYTES)), dtype=torch.uint8)
    rows = own.new_empty(ranks.world()[1], _SHARED_BYTES)
    dist.all_gather(list(rows), own, group=control_group())
    return [json.loads(row.tobytes()) for row in rows.numpy()]


def exchange(compute: Callable[[], T], operation: str, error: type[SafeDDPError] = SafeDDPError) -> list[T]:
    """Collective. Return every rank's `compute()`, tensors on the CPU. A failure on any rank raises on all."""
    require_allowed(operation)
    if ranks.world()[1] == 1:
        return [compute()]
    cause = None
    try:
        message = b"+" + pickling.dumps(compute())
    except Exception as failure:
        cause = failure
        text = str(failure) if isinstance(failure, SafeDDPError) else f"{type(failure).__name__}: {failure}"
        message = b"-" + text.encode(errors="replace")
    messages = all_gather_bytes(message, recorded_as(operation))
    failures = [(rank, each[1:].decode()) for rank, each in enumerate(messages) if each[:1] == b"-"]
    if failures:
        raise error(f"{operation} failed.\n{by_rank(failures)}") from cause
    return [pickling.loads(each[1:]) for each in messages]


def require_same(
    values: Iterable[object], problem: str, remedy: str = "", error: type[SafeDDPError] = SafeDDPError
) -> None:
    """Raise unless the values, one from each rank, read the same."""
    if len(set(texts := list(map(str, values)))) > 1:
        raise error(f"{problem}\n{by_rank(enumerate(texts))}\n{remedy}".rstrip())


def by_name(tables: Sequence[Mapping[str, Any]], missing: object) -> dict[str, list[Any]]:
    """Turn one table from each rank into all ranks' values for each name."""
    return {name: [each.get(name, missing) for each in tables] for name in dict.fromkeys(chain(*tables))}


@torch.inference_mode(False)  # gloo writes into the tensors from a thread of its own, which is outside that mode
def all_gather_bytes(message: bytes, group: dist.ProcessGroup) -> list[bytes]:
    rank, size = ranks.world()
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
