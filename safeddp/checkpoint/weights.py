"""`load_weights`: filling a model from the files that people have, or failing with the reason."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safeddp import patches, ranks
from safeddp.checkpoint import keys, swinunetr
from safeddp.checkpoint.reading import as_path, read
from safeddp.errors import CheckpointError
from safeddp.messages import some, warn
from safeddp.model.plain import require_module, to_tensor
from safeddp.model.prepared import unwrap

Rename = Mapping[str, str] | Callable[[str], str | None] | None


@dataclass(frozen=True)
class LoadReport:
    """Names of tensors: `loaded`, `missing` from the file, `unexpected` by the model, and `mismatched` in shape."""

    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    mismatched: list[str]


class _Candidate(NamedTuple):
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


def _entries(content: Mapping[Any, Any], path: str = "", depth: int = 4) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Yield each dict that holds tensors, with its dotted path."""
    if any(isinstance(value, Tensor) for value in content.values()):
        yield path, content
    for name, value in content.items():
        value = value.state_dict() if isinstance(value, nn.Module) else value  # a whole model, in a trusted file
        if isinstance(value, Mapping) and isinstance(name, str) and depth:
            yield from _entries(value, _dotted(path, name), depth - 1)


def _renamed(name: str, rename: Rename) -> str | None:
    if callable(rename):
        return rename(name)
    for old, new in (rename or {}).items():
        name = name.replace(old, new)
    return name


def _candidates(content: Mapping[Any, Any], wanted: Mapping[str, keys.Shape], rename: Rename) -> Iterator[_Candidate]:
    for path, entry in _entries(content):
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
            yield _Candidate(_dotted(path, reading.dropped), entry, tensors, originals, layout, reading)


def _is_weight(name: Any, value: Any) -> bool:
    return isinstance(name, str) and isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta


def _choose(candidates: list[_Candidate], key: str | None, content: Mapping[Any, Any]) -> _Candidate | None:
    if key is not None:
        stem = key.rstrip(".")
        named = [each for each in candidates if f"{each.key}.".startswith(f"{stem}.")]
        if not named and not any(f"{path}.".startswith(f"{stem}.") for path, _ in _entries(content)):
            known = sorted({each.key for each in candidates if each.reading.fitting}) or list(content)
            raise CheckpointError(
                f"The checkpoint has no weights under key={key!r}. It has: {some([*map(repr, known)])}."
            )
        candidates = named

    def merit(candidate: _Candidate) -> tuple[Any, ...]:
        reading = candidate.reading
        return reading.fitting, len(reading.sources), not reading.added, key is not None and candidate.key == stem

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


def _same(first: _Candidate, second: _Candidate) -> bool:
    ours, theirs = first.weights(), second.weights()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def _report(chosen: _Candidate, targets: Mapping[str, Tensor], wanted: Mapping[str, keys.Shape]) -> LoadReport:
    weights, used = chosen.weights(), {chosen.originals[name] for name in chosen.reading.sources.values()}
    fitting = [name for name in targets if name in weights and keys.fits(tuple(weights[name].shape), wanted[name])]
    filled = {id(targets[name]) for name in fitting}  # a tied tensor is filled through any one of its names
    left = [name for name in targets if id(targets[name]) not in filled]
    return LoadReport(
        loaded=[name for name in targets if id(targets[name]) in filled],
        missing=[name for name in left if name not in weights],
        unexpected=[name for name, value in chosen.entry.items() if isinstance(value, Tensor) and name not in used],
        mismatched=[name for name in left if name in weights],
    )


def _explain(left: list[str], weights: Mapping[str, Tensor], wanted: Mapping[str, keys.Shape], spare: list[str]) -> str:
    lines, renames = [], {}
    for name in left[:8]:
        if name in weights:
            lines.append(f"  {name}: {list(weights[name].shape)} in the file, {list(wanted[name] or ())} in the model")
        elif near := keys.nearest(name, spare):
            lines.append(f"  {name}: not in the file, whose nearest is {near}")
            renames.update(keys.renaming(near, name))
        else:
            lines.append(f"  {name}: not in the file")
    if len(left) > 8:
        lines.append(f"  and {len(left) - 8} more")
    if renames:
        lines.append(f"If those are the same tensors, pass rename={renames}.")
    return "\n".join(lines)


def _patterns_for(left: list[str], loaded: list[str]) -> list[str]:
    """Return the shortest patterns that cover what is left and nothing that loads."""
    taken = {name.rsplit(".", cut)[0] for name in loaded for cut in range(name.count(".") + 1)}
    stems = (
        next(stem for cut in range(name.count("."), -1, -1) if (stem := name.rsplit(".", cut)[0]) not in taken)
        for name in left
    )
    return list(dict.fromkeys(stem if stem in left else f"{stem}.*" for stem in stems))


def load_weights(
    model: nn.Module,
    source: str | os.PathLike[str] | Mapping[str, Any],
    *,
    key: str | None = None,
    rename: Rename = None,
    allow_missing: Iterable[str] = (),
    legacy_patch_merging: bool | None = None,
    trust: bool = False,
) -> LoadReport:
    """Fill `model` from a file or a loaded checkpoint. Never communicates. After an error the model is unchanged.

    Args:
        key: The entry or prefix that holds the weights, where the file has several, such as "state_dict.ema".
        rename: Parts of the file's names and what to put for them, or a function from the file's name to the model's.
        allow_missing: Glob patterns for the model's tensors that may stay as they are.
        legacy_patch_merging: Make SwinUNETR merge patches as it did up to MONAI 1.4, which older weights were trained
            with. By default that is done only for weights that record it.
        trust: Let the file run code.
    """
    require_module(model, "load_weights")
    model = unwrap(model)
    origin = "the checkpoint" if isinstance(source, Mapping) else str(as_path(source))
    content = source if isinstance(source, Mapping) else read(as_path(source), trust=trust, mapped=True)
    content = content.state_dict() if isinstance(content, nn.Module) else content
    if not isinstance(content, Mapping):
        raise CheckpointError(f"{origin} holds a {type(content).__name__}, not a dict of weights.")
    targets = {name: each for name, each in model.state_dict(keep_vars=True).items() if isinstance(each, Tensor)}
    if any(each.is_meta for each in targets.values()):
        raise CheckpointError("The model is on the meta device, which holds no values. Call model.to_empty() first.")
    if legacy_patch_merging and not swinunetr.changed_layers(model):
        raise CheckpointError("legacy_patch_merging=True, but this model has no 3D PatchMerging. Leave it out.")
    wanted = {name: None if nn.parameter.is_lazy(each) else tuple(each.shape) for name, each in targets.items()}

    chosen = _choose(list(_candidates(content, wanted, rename)), key, content)
    if chosen is None or not chosen.reading.fitting:
        spare = [name for _, entry in _entries(content) for name in entry if isinstance(name, str)]
        details = _explain(list(targets), chosen.weights() if chosen else {}, wanted, spare)
        raise CheckpointError(f"No tensor in {origin} fits the model.\n{details}")
    report, weights = _report(chosen, targets, wanted), chosen.weights()
    patterns = [allow_missing] if isinstance(allow_missing, str) else list(allow_missing)

    def may_stay(name: str) -> bool:
        known = name.endswith("num_batches_tracked") or (chosen.layout is not None and chosen.layout.lacks(name))
        return known or any(fnmatchcase(form, each) for each in patterns for form in (name, keys.bare(name)))

    left = [name for name in report.mismatched + report.missing if not may_stay(name)]
    if left:
        raise CheckpointError(
            f"{len(left)} of the model's {len(targets)} tensors cannot be loaded from {origin}.\n"
            f"{_explain(left, weights, wanted, report.unexpected)}\n"
            f"To keep them as they are, pass allow_missing={_patterns_for(left, report.loaded)}."
        )

    model.load_state_dict({name: weights[name] for name in report.loaded if name in weights}, strict=False)
    _settle_patch_merging(model, chosen, legacy_patch_merging)
    if ranks.context().is_main:
        print(_summary(model, report, targets, origin))
    return report


def _settle_patch_merging(model: nn.Module, chosen: _Candidate, asked: bool | None) -> None:
    if asked is not None or swinunetr.records_legacy_merging(chosen.entry):
        swinunetr.set_legacy_merging(model, asked is not False)
        return
    changed = any(not isinstance(layer, swinunetr.LegacyPatchMerging) for layer in swinunetr.changed_layers(model))
    if changed and chosen.layout is not None and ranks.context().is_main:
        warn(
            f"These weights have the layout of {chosen.layout.name}, which was trained before MONAI 1.5 changed "
            "PatchMerging, so they now compute other features. Pass legacy_patch_merging=True to get the old "
            "behaviour, which the fine-tuned weights then need too, or False to keep the new one."
        )


def _summary(model: nn.Module, report: LoadReport, targets: Mapping[str, Tensor], origin: str) -> str:
    filled = {id(targets[name]) for name in report.loaded}
    sizes = [(each.numel(), id(each) in filled) for each in model.parameters() if not nn.parameter.is_lazy(each)]
    share = sum(size for size, loaded in sizes if loaded) / max(sum(size for size, _ in sizes), 1)
    left = report.missing + report.mismatched
    rest = f"; left as they were: {some(_patterns_for(left, report.loaded), 12)}" if left else ""
    percent = min(share * 100, 99.9 if share < 1 else 100)  # never rounded up to all
    count = f"{len(report.loaded)} of {len(targets)} tensors"
    return f"safeddp: loaded {count} ({percent:.1f}% of the parameters) from {origin}{rest}"


def empty_loads_warn() -> AbstractContextManager[None]:
    def load_state_dict(original: Any, model: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(model, state_dict, *args, **kwargs)
        if result.missing_keys and len(result.unexpected_keys) >= len(state_dict) and ranks.context().is_main:
            warn(
                f"NOTHING WAS LOADED: none of the {len(state_dict)} keys given to load_state_dict(strict=False) is the "
                f"model's. The first are {some(list(map(str, state_dict)), 2) or 'absent'}, and the model's are "
                f"{some(result.missing_keys, 2)}. safeddp.load_weights(model, path) matches the names, or says why not."
            )
        return result

    return patches.wrapped(nn.Module, "load_state_dict", load_state_dict)
