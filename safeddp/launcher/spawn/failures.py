"""Telling the rank that failed first from its victims."""

import re
import signal
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from safeddp.errors import DesyncError, SafeDDPError, WorkerError
from safeddp.system.limits import blame_for_sigkill
from safeddp.utils.messages import name_ranks

# A dying rank's sockets close a moment before the kernel reports its death.
GRACE_SECONDS = 0.5

_OURS = ("safeddp.launcher.", "safeddp.cli.")
_LOST_PEER = re.compile(
    r"gloo.*(Connection (closed|reset) by peer|Broken pipe|Socket closed)|ncclRemoteError|remote process exited"
)


class Failure(NamedTuple):
    time: float
    summary: str  # completes "Rank 1 ..."
    details: str = ""
    status: int = 1  # as a shell would give it

    @property
    def lost_a_peer(self) -> bool:
        return _LOST_PEER.search(self.details) is not None

    def error(self, rank: int) -> WorkerError:
        error = WorkerError(f"Rank {rank} {self.summary}.\n\n{self.details}".rstrip(), rank)
        error._status = self.status
        return error


def failure_of(error: BaseException, stage: str = "") -> Failure:
    when, frames = time.monotonic(), error.__traceback__
    while frames and frames.tb_next and str(frames.tb_frame.f_globals.get("__name__")).startswith(_OURS):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if isinstance(error, SystemExit):
        status = error.code if isinstance(error.code, int) and error.code else 1
        return Failure(when, f"called exit({error.code!r}){stage}", text, status)
    return Failure(when, f"raised {type(error).__name__}", text)


@dataclass
class Outcome:
    """What is known of one rank so far."""

    rank: int
    finished: bool = False
    failure: Failure | None = None
    abandoning: Failure | None = None  # an exception that was in flight when the script destroyed its group


def describe_death(code: int, oom_killer_ran: bool) -> str:
    if code >= 0:
        return f"exited with status {code}, with no Python exception"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    if name == "SIGKILL":
        return f"was killed {blame_for_sigkill(oom_killer_ran)}"
    if name == "SIGBUS":
        return "crashed with SIGBUS, which often means that /dev/shm is full or a mapped file was overwritten"
    return f"crashed with {name}" if name in ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGILL") else f"was killed by {name}"


def verdict(outcomes: Sequence[Outcome], now: float) -> SafeDDPError | None:
    """Return the error that ends the job, or None while there is none or its cause may yet show."""
    failures = [(each.failure, each.rank) for each in outcomes if each.failure]
    if not failures:
        return None
    causes = [pair for pair in failures if not pair[0].lost_a_peer]
    causes = causes or [(each.abandoning, each.rank) for each in outcomes if each.abandoning and not each.finished]
    causes = [pair for pair in causes if not pair[0].lost_a_peer]
    failure, rank = min(causes or failures)
    if "SIGABRT" in failure.summary and now < failure.time + GRACE_SECONDS:
        return None  # gloo aborts on a message of the wrong size, and then a peer can tell why
    if not causes:
        if now < failure.time + GRACE_SECONDS:
            return None
        finished = [each.rank for each in outcomes if each.finished]
        if finished:
            return DesyncError(
                f"{name_ranks(finished)} returned while rank {rank} waited in a collective. Every rank must make the "
                f"same collective calls in the same order.\n\n{failure.details}"
            )
    return failure.error(rank)
