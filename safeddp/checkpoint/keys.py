"""Matching the names in a checkpoint to a model's. Pure functions of names and shapes."""

import difflib
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

WRAPPERS = ("module", "_orig_mod")
Shape = tuple[int, ...] | None  # None fits any, as for a lazy parameter


class Reading(NamedTuple):
    """One way to read a dict of tensors: drop a prefix from its names, or else add one."""

    dropped: str
    added: str
    sources: dict[str, str]  # for each of the model's names, the dict's
    fitting: int  # how many of those matter and have the right shape


def bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def fits(found: Shape, wanted: Shape) -> bool:
    return wanted is None or found == wanted


def matters(name: str) -> bool:
    """Batch norm's step count is absent from older files, and torch does without it too."""
    return not name.endswith("num_batches_tracked")


def readings(found: Mapping[str, Shape], wanted: Mapping[str, Shape]) -> list[Reading]:
    """Return every reading that matches at least one name."""
    by_bare: dict[str, list[str]] = defaultdict(list)
    by_suffix: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for name in wanted:
        parts = bare(name).split(".")
        by_bare[".".join(parts)].append(name)
        for cut in range(1, len(parts)):
            by_suffix[".".join(parts[cut:])].append((".".join(parts[:cut]), name))

    ways: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name in found:
        parts = name.split(".")
        for cut in range(len(parts)):
            dropped, rest = ".".join(parts[:cut]), ".".join(parts[cut:])
            if rest in wanted:
                ways[dropped, ""][rest] = name
            elif parts[cut] not in WRAPPERS and len(by_bare.get(bare(rest), ())) == 1:
                ways[dropped, ""].setdefault(by_bare[bare(rest)][0], name)
        for added, target in by_suffix.get(bare(name), ()):
            ways["", added][target] = name

    return [
        Reading(
            dropped, added, sources, sum(fits(found[sources[name]], wanted[name]) for name in sources if matters(name))
        )
        for (dropped, added), sources in ways.items()
        # A short name such as "weight" ends many of a model's, so adding a prefix must explain most of the dict.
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
