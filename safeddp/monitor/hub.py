"""Rank 0's comparison of all ranks' statuses. It works on plain data, in time that grows as the number of ranks."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from safeddp.errors import DesyncError, SafeDDPError
from safeddp.monitor import board, reports
from safeddp.monitor.journal import Call
from safeddp.monitor.statuses import Progress, Reply, Status
from safeddp.monitor.waits import DEADLOCK_TICKS

ANSWER_TICKS = 10
_UNKNOWN = bytes(4)


class Question(NamedTuple):
    """Statuses hold only digests, so the ranks are asked for the calls that a report shows."""

    topic: Literal["disagreement", "deadlock", "lateness", "timeout"]
    places: dict[int, tuple[int, int]]  # by rank: the key and index
    members: list[int] | None
    asked_at: float
    seconds: float = 0


def first_difference(members: Mapping[int, Progress]) -> int | None:
    """Return the first collective that some rank has recorded as another than the rank furthest ahead has."""
    ahead = max(members.values(), key=lambda each: (each.begun, len(each.digests)))
    found = []
    for other in set(members.values()):
        start, stop = max(ahead.start, other.start), other.begun
        ours, theirs = (each.digests[4 * (start - each.start) :][: 4 * max(stop - start, 0)] for each in (ahead, other))
        if ours != theirs:
            pairs = (
                (offset, ours[offset : offset + 4], theirs[offset : offset + 4]) for offset in range(0, len(ours), 4)
            )
            found += [start + offset // 4 for offset, one, two in pairs if one != two and _UNKNOWN not in (one, two)][
                :1
            ]
    return min(found, default=None)


class Hub:
    def __init__(self, tick: float, warn_after: float, timeout: Callable[[], float], notify: Callable[[str], None]):
        self._tick, self._warn_after, self._timeout, self._notify = tick, warn_after, timeout, notify
        self.question: Question | None = None
        self._agreed: dict[int, int] = {}
        self._since: dict[int, tuple[int, float]] = {}  # by group: the collective that some rank lacks, and since when
        self._asked_about: dict[int, int] = {}
        self._noticed: set[tuple[str, tuple[int, ...]]] = set()
        self._stuck: tuple[dict[int, tuple[int, int]], dict[int, int], float] = {}, {}, 0

    def reply(self, rank: int, status: Status) -> Reply:
        place = self.question.places.get(rank) if self.question else None
        return Reply([(key, self._agreed.get(key, 0)) for key in status.groups], list(place) if place else None)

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
                    return board.decode(failure)
            if index is not None:
                self.question = Question("disagreement", dict.fromkeys(members, (key, index)), _named(members), now)
                return None
            if _is_whole(members):
                agreed[key] = min(each.begun for each in members.values())
                self._look_for_lateness(key, members, statuses, now)
        self._agreed = agreed
        self._look_for_deadlock(groups, statuses, now)
        return None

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
        stacks = {rank: answers[rank].stack if rank in answers else "" for rank in question.places if rank not in calls}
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
