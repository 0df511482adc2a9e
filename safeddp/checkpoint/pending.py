"""Making a rank's load wait for the save that it also called and that rank 0 makes, with no collective.

The ranks start a group's collectives in the same order, so their counts of them give each call a position. Rank 0
records its saves in the job's store, and a thread there gives its position on request. A load goes ahead once the same
save is recorded, or once rank 0 is past that position and so will not make it.
"""

import contextlib
import hashlib
import json
import os
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from safeddp.distributed import collectives, ranks
from safeddp.errors import CheckpointError
from safeddp.utils import timing
from safeddp.utils.messages import call_site, warn
from safeddp.utils.threads import start_thread

Position = dict[str, int]  # for each group, the collectives that a rank has started
_LEFT, _ENDED = "left the group", "ended"


class Save(NamedTuple):
    position: Position
    calls: dict[str, int]  # by the script's lines: the saves of that path since the last collective of all ranks
    site: str  # this one's lines, which tell it from a save that rank 0 made alone
    done: bool = False
    modified: float | None = None  # the file's time, after a save that succeeded


def is_past(position: Position, other: Position) -> bool:
    return any(count > other.get(group, count) for group, count in position.items())


def covers(made: Save, called: Save) -> bool:
    """Tell whether rank 0's save is the one that this rank called, or a later one."""
    if is_past(called.position, made.position):
        return False
    same_place = _of_all_ranks(made.position) == _of_all_ranks(called.position)
    is_made = made.calls.get(called.site, 0) >= called.calls[called.site]
    return is_past(made.position, called.position) or (same_place and is_made)


@dataclass
class _Saves:
    """The saves that this rank called in one default group, by the file's real path."""

    store: dist.Store
    latest: dict[str, Save] = field(default_factory=dict)

    def put(self, key: str, value: object) -> None:
        with contextlib.suppress(RuntimeError):  # the store has ended with its job, so nobody waits
            self.store.set(key, json.dumps(value))

    def get(self, key: str) -> Any:
        return json.loads(self.store.get(key)) if self.store.check([key]) else None


_by_group: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Saves]" = weakref.WeakKeyDictionary()
_watched: _Saves | None = None  # those of the session's group, which the script may destroy before it loads


def _saves() -> _Saves | None:
    if not ranks.has_group():
        return _watched
    if (group := dist.group.WORLD) is None or group.size() == 1:
        return None
    if group not in _by_group:
        _by_group[group] = _Saves(dist.PrefixStore("safeddp/saves", dist.distributed_c10d._get_default_store()))
    return _by_group[group]


def _position() -> Position:
    if not ranks.has_group():
        return {_LEFT: 1}
    session = ranks.session()
    position, size, counted = {_LEFT: 0}, dist.get_world_size(), session.collective_counts() if session else {}
    for group in list(dist.distributed_c10d._world.pg_map):
        name = f"{'all' if group.size() == size else 'some'}/{group.group_name}"
        if group.group_name in counted:  # better than gloo's own number, which includes each rank's sends and receives
            position[f"{name}/counted"] = counted[group.group_name]
        else:
            with contextlib.suppress(RuntimeError):  # some backends have none
                position[name] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return position


def _of_all_ranks(position: Position) -> Position:
    return {name: count for name, count in position.items() if not name.startswith("some/")}


def _key(path: Path) -> str:
    return hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:32]


@contextlib.contextmanager
def saving(path: Path) -> Iterator[None]:
    """Note a call of `save_checkpoint` that is not collective. On rank 0, the block writes the file."""
    saves = _saves()
    if saves is None or collectives.is_after_main:
        yield
        return
    key, position = _key(path), _position()
    last = saves.latest.get(key)
    calls, site = last.calls if last and _of_all_ranks(last.position) == _of_all_ranks(position) else {}, call_site()
    save = saves.latest[key] = Save(position, {**calls, site: calls.get(site, 0) + 1}, site)
    if not ranks.context().is_main:
        yield
        return
    saves.put(key, save)
    try:
        yield
        with contextlib.suppress(OSError):
            save = save._replace(modified=path.stat().st_mtime)
    finally:
        saves.put(key, save._replace(done=True))


def wait_for_save(path: Path) -> None:
    """Return once rank 0 has made the last save of `path` that this rank called, or is known not to make it."""
    saves = _saves()
    if saves is None or ranks.context().is_main:
        return
    key = _key(path)
    called = saves.latest.get(key)
    if called is None or called.done:
        return
    try:
        made = _wait(saves, key, called, path)
    except (dist.DistNetworkError, dist.DistStoreError):  # the store has ended with rank 0, and so has any save
        made = None
    saves.latest[key] = called._replace(done=True)
    if made is not None and made.modified is not None:
        with contextlib.suppress(OSError):  # reading says what is wrong
            os.listdir(path.resolve().parent)  # makes NFS drop what it has cached of the folder
            if path.stat().st_mtime < made.modified - timing.FILE_CLOCK_RESOLUTION:
                warn(
                    f"On rank {ranks.context().rank}, {path} is older than the file that rank 0 saved, so this node "
                    "may have its own copy. Save to a shared folder, or use load_checkpoint, which only rank 0 reads."
                )


def _wait(saves: _Saves, key: str, called: Save, path: Path) -> Save | None:
    start, rank, session = time.monotonic(), ranks.context().rank, ranks.session()
    is_watched = saves is _watched
    timeout = (session.timeout if session and is_watched else dist.default_pg_timeout).total_seconds()
    since = {**dict.fromkeys(_position(), -1), **called.position}  # a rank 0 that has a newer group is past too
    while True:
        # The position first: a save that came before it is then surely recorded.
        position = saves.get("position") or {}
        record = saves.get(key)
        made = Save(*record) if record and covers(Save(*record), called) else None
        if made is not None and made.done:
            return made
        if made is None and (_ENDED in position or is_past(position, since)):
            return None
        waited = time.monotonic() - start
        if made is None and not is_watched:
            if is_past(_of_all_ranks(_position()), since):  # the ranks have met since
                return None
            if waited > timing.UNWATCHED_SAVE_WAIT:
                warn(
                    f"Rank {rank} called save_checkpoint for {path}, but rank 0 did not in "
                    f"{timing.UNWATCHED_SAVE_WAIT:g} s, so this may load an older file. Save with collective=True, or "
                    "call safeddp.init()."
                )
                return None
        if waited > timeout:
            raise CheckpointError(
                f"Rank {rank} called save_checkpoint for {path} and now loads it, but in {timeout:g} s rank 0 has "
                "neither finished that save nor gone on to a collective. Save on all ranks with collective=True, or "
                "only on rank 0 with a barrier after it. If rank 0 is just slow, raise timeout=."
            )
        if not saves.store.check(["position wanted"]):
            saves.put("position wanted", True)
        time.sleep(min(timing.TICK, 0.005 + waited / 4))


@contextlib.contextmanager
def _posting_position(saves: _Saves) -> Iterator[None]:
    """Give rank 0's position to the ranks that ask. That takes a thread, since it may be blocked in a collective."""
    stopping = threading.Event()

    def run() -> None:
        while not stopping.wait(timing.TICK):
            with contextlib.suppress(RuntimeError, ValueError):  # the group is just being destroyed
                if saves.store.check(["position wanted"]):
                    saves.store.delete_key("position wanted")
                    saves.put("position", _position())

    saves.put("position", {})  # an earlier session may have ended in this group
    thread = start_thread("saves", run, "a load may wait until the timeout for a save that rank 0 does not make")
    try:
        yield
    finally:
        stopping.set()
        thread.join(timing.THREAD_JOIN)
        if not thread.is_alive():  # else the store does not answer
            saves.put("position", {_ENDED: 1})


@contextlib.contextmanager
def watching_group() -> Iterator[None]:
    """In this block, a load can learn that rank 0 of the current default group has gone on without saving."""
    global _watched
    _watched = _saves()
    try:
        with _posting_position(_watched) if _watched and dist.get_rank() == 0 else contextlib.nullcontext():
            yield
    finally:
        _watched = None
