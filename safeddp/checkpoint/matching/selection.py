"""Finding, among a checkpoint's entries and prefixes, the weights that are meant."""

import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from safeddp.checkpoint import sharding, swinunetr
from safeddp.checkpoint.matching import keys
from safeddp.errors import CheckpointError
from safeddp.utils.messages import some
from safeddp.utils.meta_tensors import to_tensor

Rename = Mapping[str, str] | Callable[[str], str | None] | None
_NESTS = Mapping, nn.Module  # a whole model, in a trusted file
_SEARCH_DEPTH = 4  # of dicts below the top one
_MOST_KEYS = 1_000_000  # dicts that share their values let a small file stand for endless work


class Candidate(NamedTuple):
    """One dict in the checkpoint, with one way to match its keys."""

    key: str
    entry: Mapping[Any, Any]
    values: dict[str, Any]  # the dict's tensors and extra state, after renaming
    originals: dict[str, str]  # the names that they had before
    layout: swinunetr.Layout | None
    match: keys.KeyMatch

    def weights(self) -> dict[str, Any]:
        return {target: self.values[name] for target, name in self.match.sources.items()}


def some_keys(names: Collection[object]) -> str:
    return some([repr(name[:200]) if isinstance(name, str) else reprlib.repr(name) for name in names])


def _dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))


def entries(content: Mapping[Any, Any]) -> list[tuple[str, Mapping[Any, Any]]]:
    """Return each dict that holds tensors or extra state, with its dotted path."""
    found, searched = [], 0
    waiting: list[tuple[Any, str, tuple[int, ...]]] = [(content, "", (id(content),))]  # with the ids of those above
    while waiting:
        entry, path, above = waiting.pop()
        entry = entry.state_dict() if isinstance(entry, nn.Module) else entry
        names = [name for name, value in entry.items() if isinstance(name, str) and may_be_state(name, value)]
        inner = {name: each for name, each in entry.items() if isinstance(name, str) and isinstance(each, _NESTS)}
        searched += len(entry)
        if searched > _MOST_KEYS:
            raise CheckpointError(
                f"The checkpoint has more than {_MOST_KEYS:,} keys, counting a shared dict each time it occurs. Read "
                "the file with load_checkpoint, and give load_weights only the dict that holds the weights."
            )
        if names:
            found.append((path, entry))
        for name, value in reversed(inner.items()):
            if id(value) not in above and len(above) <= _SEARCH_DEPTH:
                waiting.append((value, _dotted(path, name), (*above, id(value))))
    return found


def may_be_state(name: str, value: object) -> bool:
    return isinstance(value, Tensor) or name.endswith("_extra_state")


def _renamed(name: str, rename: Rename) -> str | None:
    if callable(rename):
        return rename(name)
    for old, new in (rename or {}).items():
        name = name.replace(old, new)
    return name


def _candidates(
    content: Mapping[Any, Any], wanted: Mapping[str, keys.Shape], others: Collection[str], rename: Rename
) -> Iterator[Candidate]:
    model_names, is_swin = keys.ModelNames(wanted), swinunetr.has_encoder(wanted)
    endings = tuple({name.rpartition(".")[2] for name in others})
    for path, entry in entries(content):
        names = {name: _renamed(name, rename) for name, each in entry.items() if _is_usable(name, each, endings)}
        layout = swinunetr.layout_of([name for name in names.values() if name]) if is_swin else None
        if layout is not None:
            names = {original: name and layout.rename(name) for original, name in names.items()}
        originals = {name: original for original, name in names.items() if name}
        if len(originals) < sum(map(bool, names.values())):
            twins = [original for original, name in names.items() if name and originals[name] != original]
            raise CheckpointError(f"rename= gives {twins[0]!r} the same name as {originals[names[twins[0]] or '']!r}.")
        values = {name: entry[original] for name, original in originals.items()}
        for match in model_names.matches({name: keys.shape_of(each) for name, each in values.items()}):
            yield Candidate(_dotted(path, match.dropped), entry, values, originals, layout, match)


def _is_usable(name: object, value: object, other_endings: tuple[str, ...]) -> bool:
    if not isinstance(name, str):
        return False
    if isinstance(value, Tensor):
        return value.layout == torch.strided and not value.is_meta
    return name.endswith(other_endings)


def choose(
    content: Mapping[Any, Any],
    wanted: Mapping[str, keys.Shape],
    others: Collection[str],
    key: str | None,
    rename: Rename,
) -> Candidate | None:
    """Try each entry and key prefix, and return the one that matches the most tensors, or None if no name matches.

    Two that fit equally well are an error. `others` are those of the model's names whose values need not be tensors.
    """
    candidates = list(_candidates(content, wanted, others, rename))
    if key is not None:
        stem = key.rstrip(".")
        named = [each for each in candidates if f"{each.key}.".startswith(f"{stem}.")]
        if not named and not any(f"{path}.".startswith(f"{stem}.") for path, _ in entries(content)):
            known = sorted({each.key for each in candidates if each.match.fitting}) or list(content)
            raise CheckpointError(f"The checkpoint has no weights under key={key!r}. It has: {some_keys(known)}.")
        candidates = named

    def merit(candidate: Candidate) -> tuple[Any, ...]:
        match = candidate.match
        return (
            match.fitting,
            sum(map(keys.matters, match.sources)),
            not match.added,
            key is not None and candidate.key == stem,
        )

    top = max(map(merit, candidates), default=None)
    best = [each for each in candidates if merit(each) == top]
    if not best or not best[0].match.fitting:
        return best[0] if best else None
    compared: set[tuple[int, int]] = set()
    if any(not _same(best[0], other, wanted, compared) for other in best[1:]):
        if best[0].match.added:
            parts = some([repr(each.match.added) for each in best])
            raise CheckpointError(f"The weights fit several parts of the model: {parts}. Pass that part as the model.")
        choices = " or ".join(f"key={each.key!r}" for each in best[:8])
        raise CheckpointError(
            f"The checkpoint holds {len(best)} sets of weights that fit equally well. Pass {choices}."
        )
    return best[0]


def _same(
    first: Candidate, second: Candidate, wanted: Mapping[str, keys.Shape], compared: set[tuple[int, int]]
) -> bool:
    ours, theirs = first.weights(), second.weights()
    # Only what loads is compared: with a stride of 0, a tensor of another shape may have any size.
    return ours.keys() == theirs.keys() and all(
        _equal(ours[name], theirs[name], compared)
        for name in ours
        if any(keys.fits(keys.shape_of(each[name]), wanted[name]) for each in (ours, theirs))
    )


def _equal(one: Any, other: Any, compared: set[tuple[int, int]]) -> bool:
    """`compared` has the ids of earlier pairs, so that shared containers are compared once."""
    if one is other or (id(one), id(other)) in compared:
        return True
    compared.add((id(one), id(other)))
    if sharding.is_dtensor(one) or sharding.is_dtensor(other):  # comparing them would communicate
        return False
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return torch.equal(to_tensor(one), to_tensor(other))
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_equal(one[key], other[key], compared) for key in one)
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        return len(one) == len(other) and all(_equal(a, b, compared) for a, b in zip(one, other, strict=True))
    return type(one) is type(other) and bool(
        np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other
    )
