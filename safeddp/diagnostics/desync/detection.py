"""Finding late ranks, stalls and deadlocks in plain data.

Each rank runs a Detector on its node's journals, and rank 0's coordinator runs one on all ranks' statuses.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from safeddp.diagnostics.desync import reports
from safeddp.diagnostics.desync.reports import Call
from safeddp.errors import DesyncError
from safeddp.utils import timing

Place = tuple[int, int]  # a group's key, and the index of one of its collectives
NO_GROUP = -1  # the key of a stall in which the ranks stand still outside any collective


class GroupState(NamedTuple):
    begun: Mapping[int, int]  # how many collectives each member has begun, for the members in sight
    size: int
    members: list[int] | None  # None for the default group


class RankState(NamedTuple):
    beat: int  # grows by one a tick, while the rank's monitor runs
    blocked: Place | None = None  # the collective inside which it waits
    unfinished: Place | None = None  # one that it began long ago, and that has not finished
    left: bool = False
    paused: bool = False  # in a debugger
    still: float = 0  # seconds without progress, once they are too many


class Wait(NamedTuple):
    """Ranks that wait: for a member to begin a collective, for something that does not finish, or for each other."""

    kind: Literal["lateness", "stall", "deadlock"]
    places: dict[int, Place]  # for each rank that a report shows
    waiting: list[int]
    members: list[int] | None = None
    seconds: float = 0
    timeout: float = math.inf
    is_due: bool = True  # for a notice, or for the job's end

    @property
    def place(self) -> Place:
        return self.places[self.waiting[0]]


@dataclass
class _Clock:
    begun: int = -1  # by all members
    since: float = 0
    stalled: tuple[int, float] | None = None  # the unfinished collective, and when it was first heard of


def deadlocked(waits: Mapping[int, Collection[int]]) -> set[int]:
    """Return the ranks that can never go on. `waits` gives, for each blocked rank, those that it is waiting for."""
    stuck = {rank for rank, others in waits.items() if others}
    while free := {rank for rank in stuck if not stuck.issuperset(waits[rank])}:
        stuck -= free
    return stuck


def _lines(stacks: Mapping[int, str]) -> str:
    return repr(sorted(set(map(reports.line_in, stacks.values()))))


class Detector:
    def __init__(
        self, warn_after: float, timeout: Callable[[], float], notify: Callable[[str], None], tick: float, lag: int = 0
    ) -> None:
        """`lag` is by how many ticks the states may be older than those in a journal."""
        self._warn_after, self._timeout, self._notify = warn_after, timeout, notify
        self._tick, self._deadlock_ticks = tick, timing.DEADLOCK_TICKS + lag
        self._clocks: dict[tuple[str, int], _Clock] = defaultdict(_Clock)  # by the kind of wait, and the group
        self._stuck: tuple[dict[int, Place], dict[int, int], float] = {}, {}, 0  # where, at which beats, and since when
        self._claimed: dict[tuple[str, int], int] = {}
        self._noticed: set[str] = set()

    def pause(self, seconds: float) -> None:
        """Do not count time for which the job was suspended."""
        for clock in self._clocks.values():
            clock.since += seconds

    def look(self, groups: Mapping[int, GroupState], ranks: Mapping[int, RankState], now: float) -> list[Wait]:
        """Return the waits that there are now, a deadlock first."""
        if any(each.paused for each in ranks.values()):
            self._clocks.clear()
            return []
        found = [self._deadlock(groups, ranks, now)]
        for key, group in groups.items():
            found.append(self._stall(key, group, ranks, now) or self._lateness(key, group, ranks, now))
        waits = [wait for wait in found if wait is not None]
        return waits or self._standstill(ranks, now)

    def _standstill(self, ranks: Mapping[int, RankState], now: float) -> list[Wait]:
        still = {rank: each.still for rank, each in ranks.items() if not each.left}
        clock = self._clocks["stall", NO_GROUP]
        if not still or not all(still.values()):
            clock.stalled = None
            return []
        number, since = clock.stalled = clock.stalled or (int(now / self._tick), now)
        places, has_stacks = dict.fromkeys(ranks, (NO_GROUP, number)), now >= since + timing.STACK_LEAD / 2
        return [Wait("stall", places, sorted(still), seconds=min(still.values()), is_due=has_stacks)]

    def _wait(
        self, kind: Literal["lateness", "stall"], place: Place, group: GroupState, waiting: list[int], seconds: float
    ) -> Wait:
        timeout = self._timeout() if group.members is None else math.inf  # torch enforces a script's own group's
        is_due = seconds >= min(self._warn_after, timeout)
        return Wait(kind, dict.fromkeys(group.begun, place), sorted(waiting), group.members, seconds, timeout, is_due)

    def _stall(self, key: int, group: GroupState, ranks: Mapping[int, RankState], now: float) -> Wait | None:
        """It is timed from when the last member arrived."""
        begun, clock = min(group.begun.values()), self._clocks["stall", key]
        posted = {rank: ranks[rank].unfinished for rank in group.begun if not ranks[rank].left}
        waiting = {rank: at[1] for rank, at in posted.items() if at and at[0] == key and at[1] < begun}
        index = min(waiting.values(), default=None)
        if begun != clock.begun or (clock.stalled and clock.stalled[0] != index):
            clock.begun, clock.since, clock.stalled = begun, now, None
        if index is None:
            return None
        clock.stalled = clock.stalled or (index, now)
        wait = self._wait("stall", (key, index), group, list(waiting), now - clock.since)
        has_stacks = now >= clock.stalled[1] + timing.STACK_LEAD / 2
        return wait._replace(is_due=wait.is_due and has_stacks)

    def _lateness(self, key: int, group: GroupState, ranks: Mapping[int, RankState], now: float) -> Wait | None:
        index, clock = min(group.begun.values()), self._clocks["lateness", key]
        waiting = [rank for rank, count in group.begun.items() if count > index]
        if not waiting or any(ranks[rank].left for rank in group.begun):
            clock.begun = -1
            return None
        if clock.begun != index:
            clock.begun, clock.since = index, now
        return self._wait("lateness", (key, index), group, waiting, now - clock.since)

    def _deadlock(self, groups: Mapping[int, GroupState], ranks: Mapping[int, RankState], now: float) -> Wait | None:
        blocked = {rank: each.blocked for rank, each in ranks.items() if each.blocked and not each.left}
        awaited = {
            (key, index): frozenset(rank for rank, count in groups[key].begun.items() if count <= index)
            for key, index in set(blocked.values())
            if key in groups and len(groups[key].begun) == groups[key].size
        }
        stuck = deadlocked({rank: awaited.get(place, ()) for rank, place in blocked.items()})
        places = {rank: blocked[rank] for rank in stuck}
        known, beats, since = self._stuck
        if places != known:
            self._stuck = places, {rank: ranks[rank].beat for rank in stuck}, now
            return None
        is_current = all(ranks[rank].beat >= beats[rank] + self._deadlock_ticks for rank in stuck)
        has_lasted = now - since >= self._deadlock_ticks * self._tick
        return Wait("deadlock", places, sorted(stuck)) if stuck and is_current and has_lasted else None

    def claim(self, wait: Wait) -> bool:
        """Tell whether to report a wait now: once when it is due, and always when it ends the job."""
        if not wait.is_due or wait.kind == "deadlock" or wait.seconds >= wait.timeout:
            return wait.is_due
        key, index = wait.place
        is_new, self._claimed[wait.kind, key] = self._claimed.get((wait.kind, key)) != index, index
        return is_new

    def report(self, wait: Wait, calls: Mapping[int, Call], stacks: Mapping[int, str]) -> DesyncError | None:
        """Give a notice, or return the error that ends the job. `stacks` are those of the ranks that still run."""
        if wait.kind == "deadlock":
            return DesyncError(reports.deadlock(calls))
        is_over, where = wait.seconds >= wait.timeout, (wait.seconds, wait.place[1], wait.members)
        if wait.place[0] == NO_GROUP:
            text, topic = reports.standstill(stacks, wait.seconds), _lines(stacks)
        elif wait.kind == "stall":
            text = topic = reports.stall(calls, stacks, *where)
        elif calls and (late := {rank: stack for rank, stack in stacks.items() if rank not in calls}):
            text, topic = reports.lateness(calls, late, *where), f"{calls[min(calls)].line} {list(late)} {_lines(late)}"
        else:  # they have arrived meanwhile
            return None
        if is_over:
            return DesyncError(reports.timed_out(text, wait.timeout))
        # One notice for a wait that comes at each epoch, and one while the late rank moves among its lines.
        if self._noticed.isdisjoint(topics := {topic, f"{wait.kind} {wait.place}"}):
            self._noticed |= topics
            self._notify(text)
        return None
