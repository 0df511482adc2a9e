"""What a rank posts for rank 0 to compare, and what it gets back. Both are small, whatever the size of the job."""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from safeddp.diagnostics.desync.detection import Place
from safeddp.diagnostics.desync.local.journal import DEPTH
from safeddp.diagnostics.desync.local.recorder import History
from safeddp.diagnostics.desync.reports import Call

OVERLAP = 16  # collectives posted again, since before torch 2.14 the latest may be filled in afterwards


class Progress(NamedTuple):
    """One rank's latest collectives in one group."""

    size: int  # of the group
    is_default: bool
    begun: int
    digests: bytes  # four bytes for each of the latest, all zero where it is not known

    @property
    def start(self) -> int:
        return self.begun - len(self.digests) // 4


class Answer(NamedTuple):
    key: int
    position: int
    call: Call | None
    loops: bool  # the same line made the collective before
    stack: str


class Status(NamedTuple):
    beat: int
    node: int  # the lowest of the ranks that see each other's journals
    groups: dict[int, Progress]
    blocked: Place | None = None
    unfinished: Place | None = None
    answer: Answer | None = None
    lost_a_peer: bool = False
    left: bool = False
    finished: bool = False
    failure: list[Any] | None = None  # the error with which it left
    saw_closing: bool = False
    paused: bool = False
    still: float = 0

    def dumps(self) -> str:
        groups = [[key, *each[:3], base64.b64encode(each.digests).decode()] for key, each in self.groups.items()]
        return json.dumps([*self[:2], groups, *self[3:]], separators=(",", ":"))

    @classmethod
    def loads(cls, text: str | bytes) -> "Status":
        beat, node, rows, blocked, unfinished, answer, *rest = json.loads(text)
        groups = {row[0]: Progress(row[1], row[2], row[3], base64.b64decode(row[4])) for row in rows}
        if answer is not None:
            answer = Answer(*answer)
            call = answer.call and Call(*answer.call)
            answer = answer._replace(call=call and call._replace(shape=tuple(call.shape)))
        return cls(beat, node, groups, blocked and tuple(blocked), unfinished and tuple(unfinished), answer, *rest)


class Reply(NamedTuple):
    agreed: list[tuple[int, int]]  # for each of the rank's groups, its key and how many collectives have been compared
    question: list[int] | None = None  # the key and index of a collective to describe
    closing: str | None = None  # rank 0's last status, once it is leaving
    doubted: Sequence[int] = ()  # groups whose next collective some ranks have only counted, and must look up


def progress_of(histories: Iterable[History], agreed: Mapping[int, int]) -> dict[int, Progress]:
    result = {}
    for history in histories:
        count = history.count
        start = min(max(agreed.get(history.key, 0) - OVERLAP, count - DEPTH, 0), count)
        digests = history.recorder.journal.digests(history.key, start, count)
        result[history.key] = Progress(len(history.members), history.is_default, count, digests)
    return result
