"""What each case costs, and dividing cases by that."""

import bisect
import contextlib
import itertools
import math
import os
import random
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from safeddp.data.loaders.case_lists import case_at, names_in
from safeddp.distributed import collectives, ranks
from safeddp.errors import SafeDDPError

T = TypeVar("T")
Cost = Sequence[float] | Literal["files"] | None
_WINDOW = 16  # steps, within which cases are sorted; more would even the work little, and mix the cases less


def _bytes_in(name: str) -> int:
    """A folder is a series, as of DICOM."""
    with contextlib.suppress(OSError, ValueError):  # any text may be a path, and most are not
        if os.path.isdir(name):
            return sum(each.stat().st_size for each in os.scandir(name) if each.is_file())
        return os.path.getsize(name)
    return 0


def _checked(cost: Any, dataset: Any) -> list[float]:
    if isinstance(cost, str) and cost == "files":
        sizes: dict[str, int] = {}  # since many cases may name one folder
        names = (names_in(case_at(dataset, index)) for index in range(len(dataset) if ranks.world()[0] == 0 else 0))
        return [sum(sizes.get(name) or sizes.setdefault(name, _bytes_in(name)) for name in each) for each in names]
    try:
        costs = [] if isinstance(cost, (str, dict, set)) else [float(each) for each in cost]
    except (TypeError, ValueError, RuntimeError):
        costs = []
    if len(costs) != len(dataset):
        given = f"{len(costs)} numbers" if costs else f"{cost!r:.60}"
        raise SafeDDPError(
            f'cost must be "files" or one number for each of the {len(dataset)} cases, but it is {given}.'
        )
    for index, each in enumerate(costs):
        if not 0 <= each < math.inf:
            raise SafeDDPError(f"Each cost must be finite, and 0 or more, but cost[{index}] is {each}.")
    return costs


def agreed_costs(cost: Cost, dataset: Any, caller: str, needs_files: bool = True) -> list[float]:
    """Collective. Return rank 0's."""

    def own() -> list[float] | None:
        costs = _checked(cost, dataset)
        if needs_files and isinstance(cost, str) and costs and not any(costs):
            raise SafeDDPError('cost="files" finds no file that the cases name. Give one number for each case.')
        return costs if ranks.world()[0] == 0 else None

    return collectives.exchange(own, caller)[0] or []


def cuts_by_cost(costs: Sequence[float], parts: int) -> list[int]:
    """Return the `parts + 1` bounds of contiguous shares whose largest cost is least. The last ranks get none first."""
    sums = [0.0, *itertools.accumulate(costs if any(costs) else [1] * len(costs))]

    def cuts(limit: float) -> list[int]:
        found = [0]
        for later in reversed(range(parts)):
            furthest = bisect.bisect_right(sums, sums[found[-1]] + limit) - 1
            # This leaves a case for each later rank.
            found.append(min(furthest, max(len(costs) - later, found[-1] + 1)))
        return found

    low, high = 0.0, 2 * sums[-1]
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (low, middle) if cuts(middle)[-1] == len(costs) else (middle, high)
    return cuts(high)


@dataclass
class Steps:
    """Makes an epoch's draws into whole steps, which do not depend on the number of ranks."""

    size: int  # draws in one, on all ranks together
    drops_last: bool
    costs: Sequence[float] | None

    def rounded(self, draws: int) -> int:
        return self.size * (draws // self.size if self.drops_last else math.ceil(draws / self.size))

    def arrange(self, draws: Sequence[T], cases: Callable[[T], Sequence[int]], seed: int | None) -> list[T]:
        """Pad from the start, and bring draws of like cost into one step. With a `seed`, shuffle the steps."""
        found = [draws[position % len(draws)] for position in range(self.rounded(len(draws)))]
        if (costs := self.costs) is None:
            return found
        count = len(found) // self.size
        windows = max(round(count / _WINDOW), 2)  # one would give the same steps in each epoch
        bounds = [self.size * (count * each // windows) for each in range(windows + 1)]
        for start, stop in itertools.pairwise(bounds):
            found[start:stop] = sorted(found[start:stop], key=lambda draw: sum(costs[each] for each in cases(draw)))
        steps = [found[start : start + self.size] for start in range(0, len(found), self.size)]
        if seed is not None:
            draw = random.Random(seed).random  # the one method whose results Python keeps between its versions
            steps.sort(key=lambda _: draw())
        return [each for step in steps for each in step]

    def state(self) -> tuple[int, int] | None:
        """Return what a run must keep to resume in mid-epoch."""
        return None if self.costs is None else (self.size, zlib.crc32(repr(list(map(float, self.costs))).encode()))
