"""The notes that a rank sends with each status, until rank 0's reply says that it has them."""

import itertools
import threading
from collections import deque

_KEPT = 256  # while rank 0 cannot be reached
_SENT_AT_ONCE = 32


class Outbox:
    def __init__(self) -> None:
        self._notes: deque[tuple[int, str]] = deque(maxlen=_KEPT)
        self._numbers, self._lock = itertools.count(1), threading.Lock()

    def put(self, note: str) -> None:
        with self._lock:
            self._notes.append((next(self._numbers), note))

    def after(self, received: int) -> list[tuple[int, str]]:
        """Forget the notes up to that number, and return the next ones with theirs."""
        with self._lock:
            while self._notes and self._notes[0][0] <= received:
                self._notes.popleft()
            return list(itertools.islice(self._notes, _SENT_AT_ONCE))
