"""Carrying the checks' notes to rank 0 with no collective: by mailbox on its node, and by the store from others."""

import json
import threading
from collections import deque
from collections.abc import Mapping
from typing import Any

from safeddp.diagnostics.desync.local.mailbox import Mailbox

_KEPT = 256  # while the store cannot be reached


class Notes:
    """One rank's end. Until it is given mailboxes or a store, only rank 0's own notes arrive."""

    def __init__(self, rank: int = 0) -> None:
        self.rank, self.senders = rank, {0}  # on rank 0, the ranks whose notes can arrive
        self.unsent: deque[str] = deque(maxlen=_KEPT)  # the status thread puts these in the store
        self.received: deque[tuple[int, Any]] = deque()
        self._mailboxes: Mapping[int, Mailbox] = {}
        self._writing = threading.Lock()

    def use_mailboxes(self, mailboxes: Mapping[int, Mailbox]) -> None:
        """They are those of rank 0's node, and this rank's is among them."""
        self._mailboxes = mailboxes
        self.senders.update(mailboxes)

    @property
    def mailboxes(self) -> int:
        return len(self._mailboxes)

    def post(self, note: object) -> None:
        """`note` is what JSON can hold. This never waits for another rank."""
        text = json.dumps(note, separators=(",", ":"))
        if self.rank == 0:
            self.received.append((0, json.loads(text)))  # in the same form as the others'
        elif self._mailboxes:
            with self._writing:
                self._mailboxes[self.rank].put(text)
        else:
            self.unsent.append(text)

    def take(self) -> list[tuple[int, Any]]:
        """On rank 0, return the notes that have arrived, each with its sender."""
        found = [self.received.popleft() for _ in range(len(self.received))]
        return found + [(rank, json.loads(text)) for rank, box in self._mailboxes.items() for text in box.take()]
