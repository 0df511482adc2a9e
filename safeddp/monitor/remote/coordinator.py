"""Rank 0's comparison of all ranks' statuses. It works on plain data, in time that grows as the number of ranks."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

from safeddp.errors import DesyncError, SafeDDPError
from safeddp.monitor import reports
from safeddp.monitor.local.journal import Call
from safeddp.monitor.local.stalls import StallClock
from safeddp.monitor.local.watcher import DEADLOCK_TICKS
from safeddp.monitor.remote import store
from safeddp.monitor.remote.status import Progress, Reply, Status

ANSWER_TICKS = 10
_UNKNOWN = bytes(4)


class Question(NamedTuple):
    """Statuses hold only digests, so the ranks are asked for the calls that a report shows."""

    topic: Literal["disagreement", "deadlock", "lateness", "timeout", "stall", "stall timeout"]
    places: dict[int, tuple[int, int]]  # by rank: the key and index
    members: list[int] | None
    asked_at: float
    seconds: float = 0


def _differences(members: Mapping[int, Progress]) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield each collective for which some rank's digest is another than that of the rank furthest ahead, with both."""
    ahead = max(members.values(), key=lambda each: (each.begun, len(each.digests)))
    for other in set(members.values()):
        start, stop = max(ahead.start, other.start), other.begun
        ours, theirs = (each.digests[4 * (start - each.start) :][: 4 * max(stop - start, 0)] for each in (ahead, other))
        for offset in range(0, len(ours), 4) if ours != theirs else ():
            if (one := ours[offset : offset + 4]) != (two := theirs[offset : offset + 4]):
                yield start + offset // 4, one, two


def first_difference(members: Mapping[int, Progress]) -> int | None:
    """Return the first collective that two ranks have recorded differently."""
    return min((index for index, one, two in _differences(members) if _UNKNOWN not in (one, two)), default=None)


class Coordinator:
    def __init__(self, tick: float, warn_after: float, timeout: Callable[[], float], notify: Callable[[str], None]):
        self._tick, self._warn_after, self._timeout, self._notify = tick, warn_after, timeout, notify
        self.question: Question | None = None
        self._agreed: dict[int, int] = {}
        self._since: dict[int, tuple[int, float]] = {}  # by group: the collective that some rank lacks, and since when
        self._doubts: dict[int, tuple[int, float]] = {}  # by group: a collective that some only counted, and since when
        self._clocks: dict[int, StallClock] = defaultdict(StallClock)
        self._asked_about: dict[int, int] = {}
        self._noticed: set[tuple[str, tuple[int, ...]]] = set()
        self._stuck: tuple[dict[int, tuple[int, int]], dict[int, int], float] = {}, {}, 0

    def reply(self, rank: int, status: Status) -> Reply:
        place = self.question.places.get(rank) if self.question else None
        agreed = [(key, self._agreed.get(key, 0)) for key in status.groups]
        doubted = [key for key, index in agreed if self._doubts.get(key, (None,))[0] == index]
        return Reply(agreed, list(place) if place else None, doubted=doubted)

    def look(self, statuses: Mapping[int, Status], now: float) -> SafeDDPError | None:
        """Take in one round of statuses, and return the error that ends the job, if there is one."""
        if self.question is not None:
            return self._conclude(self.question, statuses, now)
        groups: dict[int, dict[int, Progress]] = defaultdict(dict)
        for rank, status in statuses.items():
            for key, progress in status.groups.items():
                groups[key][rank] = progress
        agreed = {}
        for key, members in groups.items():
            index, furthest = first_difference(members), max(each.begun for each in members.values())
            leavers = [(each.begun, rank) for rank, each in members.items() if _has_ended(statuses[rank])]
            if index is None and leavers and min(leavers)[0] < furthest:
                index, rank = min(leavers)
                if failure := statuses[rank].failure:
                    return store.decode(failure)
            if index is not None:
                self.question = Question("disagreement", dict.fromkeys(members, (key, index)), _named(members), now)
                return None
            if _is_whole(members):
                agreed[key] = self._compared(key, members, now)
                if not self._look_for_stall(key, members, statuses, now):
                    self._look_for_lateness(key, members, statuses, now)
        self._agreed = agreed
        self._look_for_deadlock(groups, statuses, now)
        return None

    def _compared(self, key: int, members: dict[int, Progress], now: float) -> int:
        """Return how many collectives are settled. One in doubt is posted again until its ranks have looked it up."""
        known, since = self._doubts.get(key, (-1, -math.inf))
        if now < since + ANSWER_TICKS * self._tick:
            return known
        doubts = (index for index, one, two in _differences(members) if index > known and _UNKNOWN in (one, two))
        if (index := min(doubts, default=None)) is None:
            return min(each.begun for each in members.values())
        self._doubts[key] = index, now
        return index

    def _look_for_stall(
        self, key: int, members: dict[int, Progress], statuses: Mapping[int, Status], now: float
    ) -> bool:
        """Return whether some rank waits for a collective that all have begun."""
        begun, posted = min(each.begun for each in members.values()), (statuses[rank] for rank in members)
        unfinished = [at[1] for each in posted if (at := each.unfinished) and at[0] == key and not each.left]
        timeout = self._timeout() if _named(members) is None else math.inf
        stall = self._clocks[key].look(begun, unfinished, now, self._warn_after, timeout)
        if stall is not None and len({statuses[rank].node for rank in members}) > 1:  # one node speaks for itself
            places = dict.fromkeys(members, (key, stall.position))
            self.question = Question(stall.topic, places, _named(members), now, stall.seconds)
        return any(index < begun for index in unfinished)

    def _look_for_lateness(
        self, key: int, members: dict[int, Progress], statuses: Mapping[int, Status], now: float
    ) -> None:
        index = min(each.begun for each in members.values())
        late = {statuses[rank].node for rank, each in members.items() if each.begun == index}
        waiting = {statuses[rank].node for rank, each in members.items() if each.begun > index}
        if not waiting or any(statuses[rank].left for rank in members):
            self._since.pop(key, None)
            return
        if self._since.get(key, (None,))[0] != index:
            self._since[key] = index, now
        if late & waiting:  # a node that has both kinds of rank speaks for itself
            return
        seconds, places = now - self._since[key][1], dict.fromkeys(members, (key, index))
        if _named(members) is None and seconds >= self._timeout():
            self.question = Question("timeout", places, None, now, seconds)
        elif seconds >= self._warn_after and self._asked_about.get(key) != index:
            self._asked_about[key] = index
            self.question = Question("lateness", places, _named(members), now, seconds)

    def _look_for_deadlock(
        self, groups: Mapping[int, dict[int, Progress]], statuses: Mapping[int, Status], now: float
    ) -> None:
        blocked = {rank: each.blocked for rank, each in statuses.items() if each.blocked and not each.left}
        awaited = {
            (key, index): frozenset(rank for rank, each in groups[key].items() if each.begun <= index)
            for key, index in set(blocked.values())
            if key in groups and _is_whole(groups[key])
        }
        stuck = reports.deadlocked({rank: awaited.get(place, frozenset()) for rank, place in blocked.items()})
        places = {rank: blocked[rank] for rank in stuck}
        known, beats, since = self._stuck
        if places != known:
            self._stuck = places, {rank: statuses[rank].beat for rank in stuck}, now
            return
        is_current = all(statuses[rank].beat >= beats[rank] + DEADLOCK_TICKS for rank in stuck)
        if stuck and is_current and now - since >= DEADLOCK_TICKS * self._tick:
            self.question = Question("deadlock", places, None, now)

    def _conclude(self, question: Question, statuses: Mapping[int, Status], now: float) -> SafeDDPError | None:
        answers = {
            rank: answer
            for rank, place in question.places.items()
            if (answer := statuses[rank].answer) is not None and answer[:2] == place
        }
        expected = {rank for rank, place in question.places.items() if _has_answer(statuses[rank], *place)}
        if not expected <= answers.keys() and now < question.asked_at + ANSWER_TICKS * self._tick:
            return None
        self.question = None
        calls: dict[int, Call] = {}
        for rank, (key, index) in question.places.items():
            progress = statuses[rank].groups.get(key)
            if rank in answers and (call := answers[rank].call) is not None:
                calls[rank] = call
            elif progress is not None and progress.begun > index:
                calls[rank] = reports.UNRECORDED
            elif statuses[rank].finished:
                calls[rank] = reports.RETURNED
        index = next(iter(question.places.values()))[1]
        if question.topic == "deadlock":
            return DesyncError(reports.deadlock(calls))
        if question.topic == "disagreement":
            looping = [each.call for each in answers.values() if each.call and each.loops]
            return DesyncError(reports.disagreement(calls, looping, index, question.members))
        stacks = {rank: answers[rank].stack if rank in answers else "" for rank in question.places}
        if question.topic in ("stall", "stall timeout"):
            stacks = {rank: stack for rank, stack in stacks.items() if not statuses[rank].left}
            report = reports.stall(calls, stacks, question.seconds, index, question.members)
            if question.topic == "stall timeout":
                return DesyncError(reports.timed_out(report, self._timeout()))
            self._notify(report)
            return None
        stacks = {rank: stack for rank, stack in stacks.items() if rank not in calls}
        if not stacks or not calls:  # they have come meanwhile
            return None
        report = reports.lateness(calls, stacks, question.seconds, index, question.members)
        if question.topic == "timeout":
            return DesyncError(reports.timed_out(report, self._timeout()))
        topic = calls[min(calls)].line, tuple(stacks)
        if topic not in self._noticed:
            self._noticed.add(topic)
            self._notify(report)
        return None


def _has_ended(status: Status) -> bool:
    """A rank that has only stopped recording, with its group still up, may well make more collectives."""
    return status.finished or status.failure is not None


def _has_answer(status: Status, key: int, index: int) -> bool:
    return not status.left or (key in status.groups and status.groups[key].begun > index)


def _is_whole(members: Mapping[int, Progress]) -> bool:
    return len(members) == next(iter(members.values())).size


def _named(members: Mapping[int, Progress]) -> list[int] | None:
    return None if next(iter(members.values())).is_default else sorted(members)
