"""Matching the names in a checkpoint to a model's. Pure functions of names and shapes."""

import difflib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

WRAPPERS = ("module", "_orig_mod")
Shape = tuple[int, ...] | None  # None fits any, as for a lazy parameter or a module's extra state


class KeyMatch(NamedTuple):
    """One way to read a dict of tensors: drop a prefix from its names, or else add one."""

    dropped: str
    added: str
    sources: dict[str, str]  # for each of the model's names, the dict's
    fitting: int  # how many of those matter and have the right shape


def bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def shape_of(value: object) -> Shape:
    return tuple(value.shape) if isinstance(value, Tensor) else None


def is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"


def fits(found: Shape, wanted: Shape) -> bool:
    return wanted is None or found == wanted


def matters(name: str) -> bool:
    """Batch norm's step count is absent from older files, and torch does without it too."""
    return not name.endswith("num_batches_tracked")


class ModelNames:
    """A model's names and shapes, indexed once for all the dicts in a file."""

    def __init__(self, wanted: Mapping[str, Shape]) -> None:
        self._wanted = wanted
        self._by_bare: dict[str, list[str]] = defaultdict(list)
        self._by_suffix: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for name in wanted:
            parts = bare(name).split(".")
            self._by_bare[".".join(parts)].append(name)
            for cut in range(1, len(parts)):
                self._by_suffix[".".join(parts[cut:])].append((".".join(parts[:cut]), name))

    def _without_prefix(self, name: str) -> Iterator[tuple[str, str, bool]]:
        """Yield each prefix whose removal leaves one of the model's names, that name, and whether it is exact."""
        start, ending = len(name) + 1, ""
        for part in reversed(name.split(".")):
            start -= len(part) + 1
            if part not in WRAPPERS:
                ending = f"{part}.{ending}" if ending else part
                if ending not in self._by_bare and ending not in self._by_suffix:
                    return  # nor can a longer ending match
            if name[start:] in self._wanted:
                yield name[: max(start - 1, 0)], name[start:], True
            elif part not in WRAPPERS and len(self._by_bare.get(ending, ())) == 1:
                yield name[: max(start - 1, 0)], self._by_bare[ending][0], False

    def matches(self, found: Mapping[str, Shape]) -> list[KeyMatch]:
        """Return every match that covers at least one name."""
        ways: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for name in found:
            for dropped, target, exact in reversed(list(self._without_prefix(name))):
                if exact or target not in ways[dropped, ""]:
                    ways[dropped, ""][target] = name
        # A short name such as "weight" ends many of a model's, so adding a prefix must explain most of the dict.
        endings = {ending: name for name in found if (ending := bare(name)) in self._by_suffix}
        if 2 * len(endings) > len(found):
            for ending, name in endings.items():
                for added, target in self._by_suffix[ending]:
                    ways["", added][target] = name

        def fitting(sources: Mapping[str, str]) -> int:
            return sum(fits(found[sources[name]], self._wanted[name]) for name in sources if matters(name))

        return [
            KeyMatch(dropped, added, sources, fitting(sources))
            for (dropped, added), sources in ways.items()
            if not added or 2 * len(sources) > len(found)
        ]


def nearest(name: str, candidates: Collection[str]) -> str | None:
    ending = [each for each in candidates if each.endswith(name.rpartition(".")[2])] or list(candidates)
    return next(iter(difflib.get_close_matches(name, ending[:2000], 1, 0.5)), None)


def renaming(source: str, target: str) -> dict[str, str]:
    """Return the `rename` that turns one name into the other, by the parts in which they differ."""
    old, new = source.split("."), target.split(".")
    while len(old) > 1 and len(new) > 1 and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
    while len(old) > 1 and len(new) > 1 and old[0] == new[0]:
        old, new = old[1:], new[1:]
    return {".".join(old): ".".join(new)}
