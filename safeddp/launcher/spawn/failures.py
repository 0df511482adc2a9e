"""Telling the rank that failed first from its victims."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from safeddp.distributed.job_errors import Failure
from safeddp.errors import DesyncError, SafeDDPError
from safeddp.system.limits import blame_for_sigkill
from safeddp.utils import timing
from safeddp.utils.messages import name_ranks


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
    if worded := next((failure.verdict for failure, _ in failures if failure.verdict), None):
        return worded
    causes = [pair for pair in failures if not pair[0].lost_a_peer]
    causes = causes or [(each.abandoning, each.rank) for each in outcomes if each.abandoning and not each.finished]
    causes = [pair for pair in causes if not pair[0].lost_a_peer]
    failure, rank = min(causes or failures, key=lambda pair: pair[0].time)
    if "SIGABRT" in failure.summary and now < failure.time + timing.BLAME_GRACE:
        return None  # gloo aborts on a message of the wrong size, and then a peer can tell why
    if not causes:
        if now < failure.time + timing.BLAME_GRACE:
            return None
        finished = [each.rank for each in outcomes if each.finished]
        if finished:
            return DesyncError(
                f"{name_ranks(finished)} returned while rank {rank} waited in a collective. Every rank must make the "
                f"same collective calls in the same order.\n\n{failure.details}"
            )
    return failure.error(rank)
