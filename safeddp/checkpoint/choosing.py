"""Finding, among a checkpoint's entries and prefixes, the weights that are meant."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safeddp.checkpoint import keys, swinunetr
from safeddp.errors import CheckpointError
from safeddp.messages import some
from safeddp.model.plain import to_tensor

Rename = Mapping[str, str] | Callable[[str], str | None] | None


class Candidate(NamedTuple):
    """One reading of one dict in the checkpoint."""

    key: str
    entry: Mapping[Any, Any]
    tensors: dict[str, Tensor]  # the dict's, after renaming
    originals: dict[str, str]  # the names that they had before
    layout: swinunetr.Layout | None
    reading: keys.Reading

    def weights(self) -> dict[str, Tensor]:
        return {target: self.tensors[name] for target, name in self.reading.sources.items()}


def _dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))


def entries(content: Mapping[Any, Any], path: str = "", depth: int = 4) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Yield each dict that holds tensors, with its dotted path."""
    if any(isinstance(value, Tensor) for value in content.values()):
        yield path, content
    for name, value in content.items():
        value = value.state_dict() if isinstance(value, nn.Module) else value  # a whole model, in a trusted file
        if isinstance(value, Mapping) and isinstance(name, str) and depth:
            yield from entries(value, _dotted(path, name), depth - 1)


def _renamed(name: str, rename: Rename) -> str | None:
    if callable(rename):
        return rename(name)
    for old, new in (rename or {}).items():
        name = name.replace(old, new)
    return name


def _candidates(content: Mapping[Any, Any], wanted: Mapping[str, keys.Shape], rename: Rename) -> Iterator[Candidate]:
    for path, entry in entries(content):
        names = {name: _renamed(name, rename) for name, each in entry.items() if _is_weight(name, each)}
        layout = swinunetr.layout_of([name for name in names.values() if name], wanted)
        if layout is not None:
            names = {original: name and layout.rename(name) for original, name in names.items()}
        originals = {name: original for original, name in names.items() if name}
        if len(originals) < sum(map(bool, names.values())):
            twins = [original for original, name in names.items() if name and originals[name] != original]
            raise CheckpointError(f"rename= gives {twins[0]!r} the same name as {originals[names[twins[0]] or '']!r}.")
        tensors = {name: to_tensor(entry[original]) for name, original in originals.items()}
        for reading in keys.readings({name: tuple(each.shape) for name, each in tensors.items()}, wanted):
            yield Candidate(_dotted(path, reading.dropped), entry, tensors, originals, layout, reading)


def _is_weight(name: Any, value: Any) -> bool:
    return isinstance(name, str) and isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta


def choose(
    content: Mapping[Any, Any], wanted: Mapping[str, keys.Shape], key: str | None, rename: Rename
) -> Candidate | None:
    """Return the reading that fits best, or None if no name matches. Two that fit equally well are an error."""
    candidates = list(_candidates(content, wanted, rename))
    if key is not None:
        stem = key.rstrip(".")
        named = [each for each in candidates if f"{each.key}.".startswith(f"{stem}.")]
        if not named and not any(f"{path}.".startswith(f"{stem}.") for path, _ in entries(content)):
            known = sorted({each.key for each in candidates if each.reading.fitting}) or list(content)
            raise CheckpointError(
                f"The checkpoint has no weights under key={key!r}. It has: {some([*map(repr, known)])}."
            )
        candidates = named

    def merit(candidate: Candidate) -> tuple[Any, ...]:
        reading = candidate.reading
        return (
            reading.fitting,
            sum(map(keys.matters, reading.sources)),
            not reading.added,
            key is not None and candidate.key == stem,
        )

    top = max(map(merit, candidates), default=None)
    best = [each for each in candidates if merit(each) == top]
    if not best or not best[0].reading.fitting:
        return best[0] if best else None
    if any(not _same(best[0], other) for other in best[1:]):
        if best[0].reading.added:
            parts = some([repr(each.reading.added) for each in best])
            raise CheckpointError(f"The weights fit several parts of the model: {parts}. Pass that part as the model.")
        choices = " or ".join(f"key={each.key!r}" for each in best[:8])
        raise CheckpointError(
            f"The checkpoint holds {len(best)} sets of weights that fit equally well. Pass {choices}."
        )
    return best[0]


def _same(first: Candidate, second: Candidate) -> bool:
    ours, theirs = first.weights(), second.weights()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
