"""What the supervisor knows of one of its ranks."""

import subprocess
from typing import Any

from safeddp.errors import SafeDDPError
from safeddp.launcher import placement
from safeddp.launcher.spawn.channel import Inbox
from safeddp.launcher.spawn.failures import Outcome
from safeddp.launcher.spawn.output import Log
from safeddp.monitor.remote.store import StatusStore
from safeddp.utils import pickling
from safeddp.utils.messages import warn


class Rank:
    def __init__(self, place: placement.Placement, process: "subprocess.Popen[bytes]", log: Log) -> None:
        self.local_rank, self.process, self.log = place.local_rank, process, log
        self.outcome = Outcome(place.rank)
        self.board: StatusStore | None = None  # where other nodes hear of a failure
        self.over = False
        self.error: SafeDDPError | None = None  # one that the rank has put into words itself
        self._inbox = Inbox()
        self._result = b""
        self._unpicklable: str | None = None

    def receive(self, chunk: bytes) -> None:
        for kind, content in self._inbox.feed(chunk):
            if kind == "result":
                self._result, self.outcome.finished = content, True
            elif kind == "unpicklable":
                self._unpicklable, self.outcome.finished = content, True
            elif kind == "failed":
                self.outcome.failure = content
                self.log.write(f"{content.details}\n".encode(errors="replace"))
            elif kind == "abandoning":
                self.outcome.abandoning = content
                self.log.write(f"While leaving its group:\n{content.details}\n".encode(errors="replace"))
            elif kind == "renumbered":
                self.outcome.rank = self.log.rank = content
            elif kind == "board":
                self.board = content
            elif kind == "error":
                self.error = content
                self.log.write(f"{type(content).__name__}: {content}\n".encode(errors="replace"))

    def result(self) -> Any:
        problem = self._unpicklable
        if problem is None:
            try:
                return pickling.loads(self._result) if self._result else None
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
        warn(f"Rank {self.outcome.rank} finished, but its result cannot be pickled and is None: {problem}")
        return None
