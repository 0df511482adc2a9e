"""`load_weights`: filling a model from a file, or failing with the reason."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from safeddp import ranks
from safeddp.checkpoint.reading import as_path, read
from safeddp.errors import CheckpointError
from safeddp.messages import some
from safeddp.model.prepared import unwrap

_WRAPPERS = ("module", "_orig_mod")


@dataclass(frozen=True)
class LoadReport:
    """Names of tensors: `loaded`, `missing` from the file, `unexpected` by the model, and `mismatched` in shape."""

    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    mismatched: list[str]


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _renamed(name: str, rename: Mapping[str, str] | Callable[[str], str] | None) -> str:
    if callable(rename):
        return rename(name)
    for old, new in (rename or {}).items():
        name = name.replace(old, new)
    return name


def load_weights(
    model: nn.Module,
    source: str | os.PathLike[str] | Mapping[str, Any],
    *,
    key: str | None = None,
    rename: Mapping[str, str] | Callable[[str], str] | None = None,
    allow_missing: Iterable[str] = (),
) -> LoadReport:
    """Fill `model` from a file or a loaded checkpoint. Never communicates. After an error the model is unchanged.

    Args:
        key: The entry that holds the weights, where the file has several.
        rename: Parts of the file's names and what to put for them, or a function from the file's name to the model's.
        allow_missing: Glob patterns for the model's tensors that may stay as they are.
    """
    model = unwrap(model)
    content = source if isinstance(source, Mapping) else read(as_path(source))
    if not isinstance(content, Mapping) or (key is not None and key not in content):
        raise CheckpointError(f"The checkpoint has no entry {key!r}." if key else "The checkpoint is not a dict.")
    targets = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    names = {_bare(name): name for name in targets}

    def reading(entry: Any) -> dict[str, torch.Tensor]:
        items = entry.items() if isinstance(entry, Mapping) else ()
        found = {_renamed(str(name), rename): value for name, value in items if isinstance(value, torch.Tensor)}
        return {name if name in targets else names.get(_bare(name), name): value for name, value in found.items()}

    entries = {key: content[key]} if key is not None else {None: content, **content}
    readings = {name: reading(entry) for name, entry in entries.items()}
    scores = {name: len(each.keys() & targets.keys()) for name, each in readings.items()}
    best = [name for name, score in scores.items() if score == max(scores.values())]
    if scores[best[0]] and len(best) > 1:
        raise CheckpointError(f"The entries {some(list(map(repr, best)))} fit equally well. Choose one with key=.")
    weights = readings[best[0]]
    mismatched = [name for name in targets if name in weights and weights[name].shape != targets[name].shape]
    report = LoadReport(
        loaded=[name for name in targets if name in weights and name not in mismatched],
        missing=[name for name in targets if name not in weights],
        unexpected=[name for name in weights if name not in targets],
        mismatched=mismatched,
    )
    if not report.loaded:
        raise CheckpointError(f"No tensor in the checkpoint fits the model, whose first are {some(list(targets), 3)}.")
    patterns = [allow_missing] if isinstance(allow_missing, str) else list(allow_missing)
    left = [name for name in report.missing + mismatched if not any(fnmatchcase(name, each) for each in patterns)]
    if left:
        raise CheckpointError(
            f"These tensors are missing from the checkpoint or have another shape: {some(left)}. Map their names with "
            "rename=, or list them in allow_missing= to keep them as they are."
        )
    model.load_state_dict({name: weights[name] for name in report.loaded}, strict=False)
    if ranks.context().is_main:
        print(f"safeddp: loaded {len(report.loaded)} of {len(targets)} tensors")
    return report
