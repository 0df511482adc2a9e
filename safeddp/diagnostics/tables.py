"""Lining up the notes that the ranks post about the same thing. It works on plain data, in bounded memory."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from safeddp.utils import timing

KEPT = 64  # for each check, tables that wait for a rank


@dataclass
class _Table:
    peers: set[int]
    values: dict[int, Any] = field(default_factory=dict)
    changed_at: float | None = None  # None once its values have been handed out


class Tables:
    def __init__(self, senders: Collection[int]) -> None:
        """`senders` are the ranks whose notes can arrive."""
        self._senders, self._finished = senders, set[int]()
        self._tables: dict[str, dict[str, _Table]] = {}  # by check and key

    def add(self, check: str, key: str, rank: int, value: object, peers: Collection[int] | None, now: float) -> None:
        tables = self._tables.setdefault(check, {})
        if key not in tables:
            tables[key] = _Table({each for each in peers or self._senders if each in self._senders})
        table = tables[key]
        table.values[rank], table.changed_at = value, table.changed_at or now

    def finish(self, rank: int) -> None:
        """That rank will post no more."""
        self._finished.add(rank)

    @property
    def are_waiting(self) -> bool:
        return any(self._tables.values())

    @property
    def all_finished(self) -> bool:
        return self._finished.issuperset(self._senders)

    def take_due(self, now: float) -> list[tuple[str, dict[int, Any]]]:
        """Return each table that is whole, or that has waited long enough. A later note makes it due again."""
        due = []
        for check, tables in self._tables.items():
            for key, table in list(tables.items()):
                is_closed = table.peers <= table.values.keys() | self._finished or len(tables) > KEPT
                if table.changed_at is not None and (is_closed or now > table.changed_at + timing.NOTE_GRACE):
                    table.changed_at = None
                    due.append((check, dict(sorted(table.values.items()))))
                if is_closed:
                    del tables[key]
        return due
