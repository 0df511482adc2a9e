"""What the supervisor knows of one of its ranks."""

import subprocess

from safeddp.diagnostics.desync.remote.store import StatusStore
from safeddp.diagnostics.profiler.profile import Profile
from safeddp.distributed.findings import Finding
from safeddp.launcher.output.relay import Log, Relay
from safeddp.launcher.spawn.channel import Inbox
from safeddp.launcher.spawn.failures import Outcome
from safeddp.session import placement
from safeddp.utils import pickling
from safeddp.utils.messages import some, warn


class RankProcess:
    def __init__(
        self, place: placement.Placement, process: "subprocess.Popen[bytes]", log: Log, relays: list[Relay]
    ) -> None:
        self.local_rank, self.process, self.log, self.relays = place.local_rank, process, log, relays
        self.outcome = Outcome(place.rank)
        self.status_store: StatusStore | None = None  # where the other nodes hear of a failure
        self.over = self.calls_should_stop = self.is_at_prompt = self.has_prompted = False
        self.profile: Profile | None = None
        self.findings: list[Finding] = []
        self._inbox = Inbox()
        self._result = b""
        self._lost: list[str] = []  # parts of the result

    def receive(self, chunk: bytes) -> None:
        for kind, content in self._inbox.feed(chunk):
            if kind == "result":
                (self._result, self._lost), self.outcome.finished = content, True
            elif kind == "failed":
                if self.outcome.failure is None or self.outcome.failure.verdict is None:  # the monitor's comes first
                    self.outcome.failure = content
                self.log.write(f"{content.details}\n".encode(errors="replace"))
            elif kind == "abandoning":
                self.outcome.abandoning = content
                self.log.write(f"While leaving its group:\n{content.details}\n".encode(errors="replace"))
            elif kind == "renumbered":
                self.outcome.rank = self.log.rank = content
            elif kind == "calls_should_stop":
                self.calls_should_stop = True
            elif kind == "finding":
                self.findings.append(content)
            elif kind == "profile":
                self.profile = content
            elif kind == "prompt":
                self.is_at_prompt, self.has_prompted = content, True
            elif kind == "status_store":
                self.status_store = content

    def result(self) -> object:
        try:
            result, lost = pickling.loads(self._result) if self._result else None, self._lost
        except Exception as error:
            result, lost = None, [f"result ({type(error).__name__}: {error})"]
        if lost:
            warn(f"Rank {self.outcome.rank} finished, but None stands for what cannot be pickled: {some(lost, 4)}")
        return result
