"""The ranks' work on one cache: one progress bar, an early stop if one fails, and a wait that nothing times."""

import secrets
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist
from tqdm import tqdm

from safeddp.distributed import collectives, ranks

NAME = "SharedCacheDataset()"
T = TypeVar("T")


class Team:
    """Counters in the job's store. Making one is collective."""

    def __init__(self, total: int, shows_bar: bool) -> None:
        """`total` is this rank's own share of the work."""
        rank, size = ranks.world()
        totals, tokens = zip(*collectives.exchange(lambda: (total, secrets.token_hex(8)), NAME), strict=True)
        store = dist.distributed_c10d._get_default_store() if size > 1 else dist.HashStore()
        self._store = dist.PrefixStore(f"safeddp/cache/{tokens[0]}", store)
        is_hidden = not (shows_bar and rank == 0 and any(totals))
        self._bar = tqdm(total=sum(totals), desc="Loading dataset", disable=is_hidden)

    def advance(self, count: int = 1) -> bool:
        """Return whether to go on."""
        self._bar.update(self._store.add("done", count) - self._bar.n)
        return not self._store.add("failed", 0)

    def run(self, work: Callable[[], T]) -> list[T]:
        """Return every rank's result. A failure on any raises on all."""

        def then_wait() -> T:
            try:
                result = work()
            except Exception:  # an interrupt waits for nobody
                self._store.add("failed", 1)
                self._wait()
                raise
            self._wait()
            return result

        with self._bar:
            return collectives.exchange(then_wait, NAME)

    def _wait(self) -> None:
        collectives.untimed_barrier(self._store, "arrived", lambda: self.advance(0))
        self.advance(0)
