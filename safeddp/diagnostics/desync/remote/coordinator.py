"""Rank 0's comparison of all ranks' statuses. It works on plain data, in time that grows as the number of ranks."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from safeddp.diagnostics.desync import reports
from safeddp.diagnostics.desync.detection import Detector, GroupState, Place, RankState, Wait
from safeddp.diagnostics.desync.remote.status import Progress, Reply, Status
from safeddp.diagnostics.desync.reports import Call
from safeddp.distributed import job_errors
from safeddp.errors import DesyncError, SafeDDPError
from safeddp.utils import timing

_UNKNOWN = bytes(4)


class Question(NamedTuple):
    """Statuses hold only digests, so the ranks are asked for the calls and stacks that a report shows."""

    places: dict[int, Place]
    members: list[int] | None
    asked_at: float
    wait: Wait | None = None  # None where the ranks disagree


def _differences(members: Mapping[int, Progress]) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield each collective whose digest on some rank differs from that on the rank furthest ahead, with both."""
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
        self._detector = Detector(warn_after, timeout, notify, tick, lag=1)
        self._answer_time = timing.ANSWER_TICKS * tick
        self.question: Question | None = None
        self._agreed: dict[int, int] = {}
        self._doubts: dict[int, tuple[int, float]] = {}  # by group: a collective that some only counted, and since when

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
        agreed, whole = {}, {}
        for key, members in groups.items():
            first, begun = next(iter(members.values())), {rank: each.begun for rank, each in members.items()}
            index, named = first_difference(members), None if first.is_default else sorted(members)
            # A rank that has only stopped recording, with its group still up, may well make more collectives.
            ended = [(begun[rank], rank) for rank in members if statuses[rank].finished or statuses[rank].failure]
            if index is None and ended and min(ended)[0] < max(begun.values()):
                index, rank = min(ended)
                if failure := statuses[rank].failure:
                    return job_errors.decode(failure)
            if index is not None:
                self.question = Question(dict.fromkeys(members, (key, index)), named, now)
                return None
            if len(members) == first.size:
                agreed[key], whole[key] = self._compared(key, members, now), GroupState(begun, first.size, named)
        self._agreed = agreed
        states = {
            rank: RankState(each.beat, each.blocked, each.unfinished, each.left, each.paused, each.still)
            for rank, each in statuses.items()
        }
        for wait in self._detector.look(whole, states, now):
            if wait.is_due and not _is_reported_on_a_node(wait, statuses) and self._detector.claim(wait):
                self.question = Question(wait.places, wait.members, now, wait)
                break
        return None

    def _compared(self, key: int, members: dict[int, Progress], now: float) -> int:
        """Return how many collectives are settled. One in doubt is posted again until its ranks have looked it up."""
        known, since = self._doubts.get(key, (-1, -math.inf))
        if now < since + self._answer_time:
            return known
        doubts = (index for index, one, two in _differences(members) if index > known and _UNKNOWN in (one, two))
        if (index := min(doubts, default=None)) is None:
            return min(each.begun for each in members.values())
        self._doubts[key] = index, now
        return index

    def _conclude(self, question: Question, statuses: Mapping[int, Status], now: float) -> SafeDDPError | None:
        answers = {
            rank: answer
            for rank, place in question.places.items()
            if (answer := statuses[rank].answer) is not None and answer[:2] == place
        }
        expected = {rank for rank, place in question.places.items() if _can_answer(statuses[rank], *place)}
        if not expected <= answers.keys() and now < question.asked_at + self._answer_time:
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
        if question.wait is None:
            looping = [each.call for each in answers.values() if each.call and each.loops]
            index = next(iter(question.places.values()))[1]
            return DesyncError(reports.disagreement(calls, looping, index, question.members))
        running = [rank for rank in question.places if not statuses[rank].left]
        stacks = {rank: answers[rank].stack if rank in answers else "" for rank in running}
        return self._detector.report(question.wait, calls, stacks)


def _is_reported_on_a_node(wait: Wait, statuses: Mapping[int, Status]) -> bool:
    """Tell whether one node's own watchers see enough to report a wait, so that the coordinator keeps quiet."""
    waiting = {statuses[rank].node for rank in wait.waiting}
    others = {statuses[rank].node for rank in wait.places.keys() - set(wait.waiting)}
    if wait.kind == "lateness":
        return bool(waiting & others)
    return wait.kind == "stall" and len(waiting | others) == 1


def _can_answer(status: Status, key: int, index: int) -> bool:
    return not status.left or (key in status.groups and status.groups[key].begun > index)
