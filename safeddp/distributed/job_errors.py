"""The one form in which the cause of a job's end travels: to the supervisor as a Failure, between nodes as JSON."""

import re
import time
import traceback
from typing import Any, NamedTuple

from safeddp.errors import DesyncError, LaunchError, SafeDDPError, WorkerError
from safeddp.utils import pickling

_OURS = ("safeddp.launcher.", "safeddp.session.", "safeddp.cli.")
_LOST_PEER = re.compile(
    r"gloo.*(Connection (closed|reset) by peer|Broken pipe|Socket closed)|ncclRemoteError|remote process exited"
)


class Failure(NamedTuple):
    time: float
    summary: str  # completes "Rank 1 ..."
    details: str = ""
    status: int = 1  # as a shell would give it
    verdict: SafeDDPError | None = None  # an error of the whole job, such as a desync, for which no rank is blamed
    exception: bytes = b""  # the rank's own, pickled. It goes through a pipe to the supervisor, never to another node.

    @classmethod
    def of_job(cls, error: SafeDDPError) -> "Failure":
        return cls(time.monotonic(), "ended the job", f"{type(error).__name__}: {error}", verdict=error)

    @property
    def lost_a_peer(self) -> bool:
        return _LOST_PEER.search(self.details) is not None

    def error(self, rank: int) -> SafeDDPError:
        """Return what the caller of `launch` gets."""
        if self.verdict is not None:
            return self.verdict
        error = WorkerError(f"Rank {rank} {self.summary}.\n\n{self.details}".rstrip(), rank)
        error._status, error.__cause__ = self.status, pickling.load_exception(self.exception)
        return error


def is_clean(error: BaseException | None) -> bool:
    return error is None or (isinstance(error, SystemExit) and error.code in (None, 0))


def failure_of(error: BaseException, stage: str = "") -> Failure:
    """Describe an exception of this rank, less the launcher's own frames."""
    if isinstance(error, DesyncError):
        return Failure.of_job(DesyncError(str(error)))
    when, frames = time.monotonic(), error.__traceback__
    while frames and frames.tb_next and str(frames.tb_frame.f_globals.get("__name__")).startswith(_OURS):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if isinstance(error, SystemExit):
        status = error.code if isinstance(error.code, int) and error.code else 1
        return Failure(when, f"called exit({error.code!r}){stage}", text, status)
    return Failure(when, f"raised {type(error).__name__}", text)


def encode(error: SafeDDPError) -> list[Any]:
    """Not a pickle, since nothing that is read from the network may run code."""
    return [type(error).__name__, str(error), getattr(error, "rank", None)]


def decode(fields: list[Any]) -> SafeDDPError:
    kind, text, rank = fields
    if kind == "WorkerError":
        return WorkerError(text, rank)
    return {"LaunchError": LaunchError, "DesyncError": DesyncError}.get(kind, SafeDDPError)(text)
