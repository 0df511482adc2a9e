"""What the supervisor and a rank say to each other."""

import os
import pickle
import signal
import struct
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from safeddp.distributed.job_errors import Failure, failure_of
from safeddp.errors import LaunchError
from safeddp.launcher.output import records
from safeddp.session.endpoints import Endpoint
from safeddp.session.options import Options
from safeddp.session.placement import Placement
from safeddp.utils import pickling, timing
from safeddp.utils.logging import log

_LENGTH = struct.Struct("!Q")


@dataclass(frozen=True)
class RankSpec:
    """All that a rank is told, but for the worker and its arguments."""

    place: Placement
    options: Options
    endpoint: Endpoint | None  # of the rendezvous with other nodes' ranks
    folder: str  # private to the job, and removed after it
    preparation: dict[str, Any]  # for multiprocessing.spawn.prepare
    start_method: str | None
    logging: records.Setup
    terminal_fd: int | None
    report_fd: int
    tracker_fd: int
    descriptors: list[int]  # those that the arguments refer to


def crash_file(folder: str, local_rank: int) -> str:
    """Return where a rank's stack goes if it dies of a signal such as SIGSEGV."""
    return os.path.join(folder, f"crash-{local_rank}")


class SupervisorPipe:
    """A rank's end of the pipe that its supervisor reads."""

    def __init__(self, fd: int) -> None:
        self._fd, self.is_importing = fd, False
        self._writing = threading.RLock()  # the monitor's and the checks' threads tell too

    def tell(self, kind: str, content: object) -> None:
        data = pickle.dumps((kind, content))
        with self._writing, open(self._fd, "wb", closefd=False) as pipe:
            pipe.write(_LENGTH.pack(len(data)))
            pipe.write(data)

    def refuse(self, reason: str) -> NoReturn:
        """End the job with a LaunchError in the caller. Raising it here would let the script's own `except` hide it."""
        self.end_job(Failure.of_job(LaunchError(reason)))

    def end_job(self, cause: Failure | BaseException) -> NoReturn:
        """Report, then wait to be killed: while this rank's sockets stay open, no peer fails because of it."""
        if isinstance(cause, BaseException):
            failure = failure_of(cause, " while importing the script" if self.is_importing else "")
            cause = failure._replace(exception=pickling.dump_exception(cause))
        try:
            log.debug("telling the supervisor that this rank %s", cause.summary)
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
        finally:
            self.tell("failed", cause)
            time.sleep(timing.KILL_WAIT)
            os.killpg(os.getpid(), signal.SIGKILL)
            os._exit(1)


class Inbox:
    """The supervisor's end. It puts messages together from chunks, since a rank may die halfway through one."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> Iterator[tuple[str, Any]]:
        self._buffer += chunk
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                return
            yield pickle.loads(self._buffer[_LENGTH.size : end])
            del self._buffer[:end]
