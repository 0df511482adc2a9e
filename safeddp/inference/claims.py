"""Which case a rank takes next, and loading it."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from safeddp.distributed import ranks
from safeddp.distributed.teamwork import Team
from safeddp.model import progress

_FEW = 3  # failures with no success, after which the cheapest case is tried


class Claims:
    """Hands out the cases in `order`, through counters in the job's store."""

    def __init__(self, team: Team, order: Sequence[int], cheapest: int | None) -> None:
        """If the first few fail and so does the `cheapest`, the fault is not in the cases, and the job ends early."""
        self._team, self._store, self._order, self._cheapest = team, team.store, order, cheapest
        self._wants_cheapest = self._has_succeeded = False

    def go_on(self) -> bool:
        if progress.stop_signals:
            self._team.stop()
        return self._team.goes_on()

    def __iter__(self) -> Iterator[int]:
        position, size = ranks.world()  # each rank's first case is fixed, so that none takes two while another has none
        while position < len(self._order) and self.go_on():
            if (index := self._order[position]) != self._cheapest or self._take_cheapest():
                yield index
            if self._wants_cheapest and self._cheapest is not None and self._take_cheapest():
                yield self._cheapest
            position = size + self._store.add("next", 1) - 1

    def _take_cheapest(self) -> bool:
        self._wants_cheapest = False
        return self._store.add("cheapest", 1) == 1

    def note(self, index: int, has_failed: bool) -> None:
        if not (has_failed or self._has_succeeded):
            self._has_succeeded = bool(self._store.add("succeeded", 1))
        if has_failed:
            count = self._store.add("failed", 1)
            has_cheapest_failed = self._store.add("cheapest failed", int(index == self._cheapest))
            self._wants_cheapest = count >= _FEW and not self._store.add("succeeded", 0)
            if self._wants_cheapest and has_cheapest_failed:
                self._team.stop()
        self._team.advance()


def _as_it_is(case: object) -> object:
    return case


class _Loader:
    """Loads the one case that it is given, so that no worker runs ahead of the claims."""

    def __init__(self, dataset: Any, has_worker: bool) -> None:
        self._dataset, self._has_worker, self._index = dataset, has_worker, [0]
        self._loader: DataLoader | None = None

    def start(self, index: int) -> Callable[[], object]:
        """Return a function that waits for the case."""
        if self._loader is None:
            workers: Any = {"num_workers": 1, "persistent_workers": True} if self._has_worker else {}
            generator = torch.Generator().manual_seed((torch.initial_seed() + index) % 2**64)  # so not the global one
            self._loader = DataLoader(
                self._dataset, None, sampler=self._index, collate_fn=_as_it_is, generator=generator, **workers
            )
        self._index[0] = index
        cases = iter(self._loader)

        def wait() -> object:
            try:
                return next(cases)
            except Exception:
                self._loader = None  # its worker may have died
                raise

        return wait


def _now(wait: Callable[[], object]) -> Callable[[], object]:
    """Wait now, and keep a failure for the caller."""
    try:
        outcome = [wait()]
    except Exception as error:
        failure = error

        def fail() -> object:
            raise failure

        return fail
    return outcome.pop


def loaded(dataset: Any, claims: Claims, num_workers: int) -> Iterator[tuple[int, Callable[[], object]]]:
    """Yield each claimed index, and a function that returns its case. Workers load one case ahead."""
    loaders = [_Loader(dataset, num_workers > 0) for _ in range(2 if num_workers > 1 else 1)]
    started = ((index, loader.start(index)) for index, loader in zip(claims, itertools.cycle(loaders), strict=False))
    ahead: deque[tuple[int, Callable[[], object]]] = deque()
    for index, wait in iter(lambda: ahead.popleft() if ahead else next(started, None), None):
        if num_workers == 1:  # its one worker must first be free
            wait = _now(wait)
        ahead.extend(itertools.islice(started, int(num_workers > 0)))
        if not claims.go_on():
            return
        yield index, wait
