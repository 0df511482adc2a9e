"""What the supervisor and a rank say to each other."""

import os
import pickle
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from safeddp.launcher.cluster.environments import Endpoint
from safeddp.launcher.placement import Placement, Settings

_LENGTH = struct.Struct("!Q")


@dataclass(frozen=True)
class RankSpec:
    """All that a rank is told, but for the worker and its arguments."""

    place: Placement
    settings: Settings
    endpoint: Endpoint | None  # of the meeting with other nodes' ranks
    folder: str  # private to the job, and removed after it
    preparation: dict[str, Any]  # for multiprocessing.spawn.prepare
    start_method: str | None
    report_fd: int
    tracker_fd: int
    descriptors: list[int]  # those that the arguments refer to
    before_rank: Callable[[], Any] | None


def crash_file(folder: str, local_rank: int) -> str:
    """Return where a rank's stack goes if it dies of a signal such as SIGSEGV."""
    return os.path.join(folder, f"crash-{local_rank}")


def send(fd: int, kind: str, content: Any) -> None:
    data = pickle.dumps((kind, content))
    with open(fd, "wb", closefd=False) as pipe:
        pipe.write(_LENGTH.pack(len(data)))
        pipe.write(data)


class Inbox:
    """Puts reports together from whatever has arrived, since a rank may die halfway through one."""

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
