"""`load_weights`: filling a model from the files that people have, or failing with the reason."""

import copy
import os
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from safeddp.checkpoint import pending, sharding, swinunetr
from safeddp.checkpoint.matching import keys
from safeddp.checkpoint.matching.hints import explain, patterns_for
from safeddp.checkpoint.matching.selection import Candidate, Rename, choose, entries, may_be_state
from safeddp.checkpoint.reading import as_path, read
from safeddp.checkpoint.state import OWN_ENTRY
from safeddp.checkpoint.values import metadata_of
from safeddp.distributed import ranks
from safeddp.errors import CheckpointError
from safeddp.model.plain import require_module
from safeddp.model.prepared import dead_cross_attention, unwrap
from safeddp.patching.patcher import Function, Patcher
from safeddp.utils.messages import some, warn
from safeddp.utils.meta_tensors import to_tensor


@dataclass(frozen=True)
class LoadReport:
    """State dict keys: `loaded`, `missing` from the file, `unexpected` by the model, and `mismatched` in shape."""

    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    mismatched: list[str]


def _is_other_state(name: str, value: object) -> bool:
    """Tell whether a layer takes this entry in its own way, so that any value may fit."""
    return keys.is_extra_state(name) or not isinstance(value, Tensor)


def _report(chosen: Candidate, targets: Mapping[str, Any], wanted: Mapping[str, keys.Shape]) -> LoadReport:
    weights, used = chosen.weights(), {chosen.originals[name] for name in chosen.match.sources.values()}
    fitting = [name for name in targets if name in weights and keys.fits(keys.shape_of(weights[name]), wanted[name])]
    # A tied tensor is filled through any one of its names.
    identity = {name: name if _is_other_state(name, each) else id(each) for name, each in targets.items()}
    filled = {identity[name] for name in fitting}
    left = [name for name in targets if identity[name] not in filled]
    state = [name for name, each in chosen.entry.items() if isinstance(name, str) and may_be_state(name, each)]
    return LoadReport(
        loaded=[name for name in targets if identity[name] in filled],
        missing=[name for name in left if name not in weights],
        unexpected=[name for name in state if name not in used],
        mismatched=[name for name in left if name in weights],
    )


def _versions(chosen: Candidate) -> dict[str, dict[str, int]]:
    """Return the layers' versions that the file records, by the model's paths. Some layers read their state by them."""
    recorded, versions = metadata_of(chosen.entry), {}
    for target, source in chosen.match.sources.items():
        ours, theirs = target.split("."), chosen.originals[source].split(".")
        while ours and theirs and ours.pop() == theirs.pop():
            record = recorded.get(".".join(theirs))
            if isinstance(record, Mapping) and isinstance(record.get("version"), int):
                versions[".".join(ours)] = {"version": record["version"]}
    return versions


def _fill(model: nn.Module, chosen: Candidate, loaded: list[str], targets: Mapping[str, Any], origin: str) -> None:
    weights = chosen.weights()
    state: Any = OrderedDict((name, weights[name]) for name in loaded if name in weights)
    state._metadata = _versions(chosen)
    others = {name for name in state if _is_other_state(name, targets[name])}
    for name, value in state.items():
        if name in others:
            value = copy.deepcopy(value)  # a layer keeps it, and the file is mapped
        else:
            if not sharding.is_dtensor(targets[name]):
                sharding.require_whole(value, origin)
            value = to_tensor(value)
        state[name] = sharding.shard_like(value, targets[name])
    if not others:
        model.load_state_dict(state, strict=False)
        return
    before = model.state_dict()  # a layer may reject its extra state when other layers are filled already
    for name, value in before.items():
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            before[name] = value.clone() if name in others or sharding.is_dtensor(value) else value.to("cpu", copy=True)
        elif type(value) in (dict, list):
            before[name] = copy.copy(value)
    try:
        model.load_state_dict(state, strict=False)
    except Exception as error:
        model.load_state_dict(before, strict=False)
        raise CheckpointError(
            f"The model rejects the state in {origin}: {type(error).__name__}: {error}\nTo do without "
            f"{some(sorted(others), 3)}, have a rename= function return None for it, and put it in allow_missing=."
        ) from error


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
    """Fill `model` from a file or a loaded checkpoint. Not collective. After an error the model is unchanged.

    If this rank has called `save_checkpoint` for that file, it first waits for rank 0 to write it.

    Args:
        model: The network, prepared or not.
        source: The path of a torch or safetensors file, or a checkpoint that is loaded already.
        key: The entry or prefix that holds the weights, where the file has several, such as "state_dict.ema".
        rename: Parts of the file's names and what to put for them, or a function from the file's name to the model's.
        allow_missing: Glob patterns for the model's tensors that may stay as they are.
        legacy_patch_merging: Make SwinUNETR merge patches as it did up to MONAI 1.4, which older weights were trained
            with. By default that is done only for weights that record it.
        trust: Let the file run code.

    Example:
        report = safeddp.load_weights(model, "model_swinvit.pt", legacy_patch_merging=True)
        print(report.missing)
    """
    require_module(model, "load_weights")
    model = unwrap(model)
    sharding.require_supported(model, "The model")
    if isinstance(source, Mapping):
        origin, content = "the checkpoint", source
    else:
        file = as_path(source)
        pending.wait_for_save(file)
        origin, content = str(file), read(file, trust=trust, mapped=True)
    content = content.state_dict() if isinstance(content, nn.Module) else content
    if not isinstance(content, Mapping):
        raise CheckpointError(f"{origin} holds a {type(content).__name__}, not a dict of weights.")
    if OWN_ENTRY in content:
        sharding.require_whole(content, origin)
    targets = model.state_dict(keep_vars=True)
    for name, each in targets.items():
        sharding.require_supported(each, f"The model's {name}")
    if any(isinstance(each, Tensor) and each.is_meta for each in targets.values()):
        raise CheckpointError("The model is on the meta device, which holds no values. Call model.to_empty() first.")
    if legacy_patch_merging and not swinunetr.changed_layers(model):
        raise CheckpointError("legacy_patch_merging=True, but this model has no 3D PatchMerging. Leave it out.")
    others = {name for name, each in targets.items() if _is_other_state(name, each)}
    wanted = {
        name: None if name in others or nn.parameter.is_lazy(each) else tuple(each.shape)
        for name, each in targets.items()
    }

    chosen = choose(content, wanted, others, key, rename)
    if chosen is None or not chosen.match.fitting:
        spare = {name: entry[name] for _, entry in entries(content) for name in entry if isinstance(name, str)}
        details = explain(list(targets), chosen.weights() if chosen else {}, wanted, spare)
        raise CheckpointError(f"No tensor in {origin} fits the model.\n{details}")
    report, weights = _report(chosen, targets, wanted), chosen.weights()
    patterns = [allow_missing] if isinstance(allow_missing, str) else list(allow_missing)
    dead = dead_cross_attention(model)

    def may_stay(name: str) -> bool:
        known = not keys.matters(name) or name.startswith(dead) or (chosen.layout and chosen.layout.lacks(name))
        return bool(known) or any(fnmatchcase(form, each) for each in patterns for form in (name, keys.bare(name)))

    left = [name for name in report.mismatched + report.missing if not may_stay(name)]
    if left:
        spare = {name: chosen.entry[name] for name in report.unexpected}
        raise CheckpointError(
            f"{len(left)} of the model's {len(targets)} tensors cannot be loaded from {origin}.\n"
            f"{explain(left, weights, wanted, spare)}\n"
            f"To keep them as they are, pass allow_missing={patterns_for(left, report.loaded)}."
        )

    _fill(model, chosen, report.loaded, targets, origin)
    _settle_patch_merging(model, chosen, legacy_patch_merging, ours=OWN_ENTRY in content)
    if ranks.context().is_main:
        print(_summary(model, report, targets, f"{origin}, under {chosen.key!r}" if chosen.key else origin))
    return report


def _settle_patch_merging(model: nn.Module, chosen: Candidate, asked: bool | None, ours: bool) -> None:
    layers = swinunetr.changed_layers(model)
    for path, layer in layers.items():
        source = chosen.match.sources.get(f"{path}.reduction.weight".lstrip("."))
        if asked is not None:
            swinunetr.set_legacy(layer, asked)
        elif source is not None:
            swinunetr.follow_record(layer, chosen.entry, chosen.originals[source].rsplit(".", 2)[0], ours)
    changed = asked is None and any(not isinstance(layer, swinunetr.LegacyPatchMerging) for layer in layers.values())
    if changed and chosen.layout is not None and ranks.context().is_main:
        warn(
            f"These weights have the layout of {chosen.layout.name}, which was trained before MONAI 1.5 changed "
            "PatchMerging, so they now compute other features. Pass legacy_patch_merging=True to get the old "
            "behaviour, which the fine-tuned weights then need too, or False to keep the new one."
        )


def _summary(model: nn.Module, report: LoadReport, targets: Mapping[str, Any], origin: str) -> str:
    filled = {id(targets[name]) for name in report.loaded}
    sizes = [(each.numel(), id(each) in filled) for each in model.parameters() if not nn.parameter.is_lazy(each)]
    share = sum(size for size, loaded in sizes if loaded) / max(sum(size for size, _ in sizes), 1)
    left = report.missing + report.mismatched
    rest = f"; left as they were: {some(patterns_for(left, report.loaded), 12)}" if left else ""
    if report.unexpected:  # as when the file is of a deeper network
        rest += f"; {len(report.unexpected)} of the file's unused: {some(report.unexpected, 3)}"
    percent = min(share * 100, 99.9 if share < 1 else 100)  # never rounded up to all
    count = f"{len(report.loaded)} of {len(targets)} tensors"
    return f"safeddp: loaded {count} ({percent:.1f}% of the parameters) from {origin}{rest}"


def warn_of_empty_loads(patch: Patcher) -> None:
    """torch gives no sign of those: https://github.com/pytorch/pytorch/issues/9530"""

    def load_state_dict(original: Function, model: nn.Module, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(model, state_dict, *args, **kwargs)
        if result.missing_keys and len(result.unexpected_keys) >= len(state_dict) and ranks.context().is_main:
            warn(
                f"NOTHING WAS LOADED: none of the {len(state_dict)} keys given to load_state_dict(strict=False) is the "
                f"model's. The first are {some(list(map(str, state_dict)), 2) or 'absent'}, and the model's are "
                f"{some(result.missing_keys, 2)}. safeddp.load_weights(model, path) matches the names, or says why not."
            )
        return result

    patch.wrap(nn.Module, "load_state_dict", load_state_dict)
