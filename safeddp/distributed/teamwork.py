"""Work that the ranks share out: one progress bar, an early stop if one fails, and a wait that nothing times."""

import secrets
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist
from tqdm import tqdm

from safeddp.distributed import collectives, ranks

T = TypeVar("T")


class Team:
    """Counters in the job's store. Making one is collective."""

    def __init__(self, operation: str, total: int, title: str | None = None, done: int = 0) -> None:
        """`total` is this rank's own share of the work. With no `title` there is no bar."""
        (rank, size), self._operation, self._done = ranks.world(), operation, done
        totals, tokens = zip(*collectives.exchange(lambda: (total, secrets.token_hex(8)), operation), strict=True)
        store = dist.distributed_c10d._get_default_store() if size > 1 else dist.HashStore()
        self.store = dist.PrefixStore(f"safeddp/team/{tokens[0]}", store)
        is_hidden = not (title and rank == 0 and any(totals))
        self._bar = tqdm(total=done + sum(totals), initial=done, desc=title, disable=is_hidden)

    def advance(self, count: int = 1) -> bool:
        """Return whether to go on."""
        self._bar.update(self._done + self.store.add("done", count) - self._bar.n)
        return self.goes_on()

    def goes_on(self) -> bool:
        return not self.store.add("stopped", 0)

    def stop(self) -> None:
        self.store.add("stopped", 1)

    def run(self, work: Callable[[], T]) -> list[T]:
        """Return every rank's result. A failure on any raises on all."""

        def then_wait() -> T:
            try:
                result = work()
            except Exception:  # an interrupt waits for nobody
                self.stop()
                self._wait()
                raise
            self._wait()
            return result

        with self._bar:
            return collectives.exchange(then_wait, self._operation)

    def _wait(self) -> None:
        collectives.untimed_barrier(self.store, "arrived", lambda: self.advance(0))
        self.advance(0)
