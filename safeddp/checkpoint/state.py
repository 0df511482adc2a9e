"""`save_checkpoint` and `load_checkpoint`."""

import os
import random
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from safeddp import ranks
from safeddp.checkpoint import swinunetr
from safeddp.checkpoint.reading import as_path, read
from safeddp.checkpoint.values import plain_state, storable
from safeddp.checkpoint.writing import write
from safeddp.errors import CheckpointError
from safeddp.messages import some
from safeddp.model.prepared import unwrap

OWN_ENTRY = "__safeddp__"
FORMAT_VERSION = 1


def _random_state() -> dict[str, Any]:
    device = ranks.context().device
    on_gpu = device.type == "cuda" and torch.cuda.is_initialized()
    name, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if on_gpu else None,
    }


def _restore_random_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    device = ranks.context().device
    if state["cuda"] is not None and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)


def save_checkpoint(path: str | os.PathLike[str], state: Mapping[str, Any], *, collective: bool = False) -> None:
    """Have rank 0 write `state` as one ordinary torch file, atomically. Other ranks return at once.

    `state` maps names to values or to objects that have `state_dict()`. With `collective=True` every rank must call,
    the file also holds each rank's random state, and a failure raises on all of them.
    """
    file = as_path(path)
    if not isinstance(state, Mapping) or OWN_ENTRY in state:
        raise CheckpointError(
            f"state must map names other than {OWN_ENTRY!r} to values, as in {{'model': model, 'epoch': 3}}."
        )
    own: dict[str, Any] = {"version": FORMAT_VERSION}

    def save() -> None:
        if ranks.context().is_main:
            write(file, storable({**state, OWN_ENTRY: own}, "state"))

    if collective:
        own["random"] = ranks.exchange(_random_state, "save_checkpoint()", CheckpointError)
        ranks.exchange(save, "save_checkpoint()", CheckpointError)
    else:
        save()


def load_checkpoint(
    path: str | os.PathLike[str], into: Mapping[str, Any] | None = None, *, collective: bool = True, trust: bool = False
) -> dict[str, Any]:
    """Collective. Return the file's content on the CPU, the same on every rank. Only rank 0 needs to see the file.

    `into` maps names in the file to the objects to restore. If one of them is a `train_loader`, the random state is
    restored too. No code from the file runs unless `trust=True`. `collective=False` is for one rank alone.
    """
    file = as_path(path)
    if not collective:
        return _restore(file, read(file, trust=trust), into or {})
    reads = ranks.world()[0] == 0
    content: Any = ranks.exchange(
        lambda: read(file, trust=trust) if reads else None, "load_checkpoint()", CheckpointError
    )[0]

    def restore() -> None:
        _restore(file, content, into or {})

    ranks.exchange(restore, "load_checkpoint()", CheckpointError)
    return content


def _restore_model(model: nn.Module, saved: Any, ours: bool) -> None:
    names = plain_state(model)[1]
    state: Any = OrderedDict((names.get(key, key), value) for key, value in saved.items())
    state._metadata = {names.get(key, key): value for key, value in getattr(saved, "_metadata", {}).items()}
    unwrap(model).load_state_dict(state)
    for path, layer in swinunetr.changed_layers(unwrap(model)).items():
        swinunetr.follow_record(layer, state, path, ours)


def _restore(file: Path, content: Any, into: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise CheckpointError(f"{file} holds a {type(content).__name__}, not a dict of named entries.")
    own = content.pop(OWN_ENTRY, {})
    if own.get("version", 1) > FORMAT_VERSION:
        raise CheckpointError(f"{file} has format {own['version']}, which needs a newer safeddp. Upgrade it.")
    into = {name: target for name, target in into.items() if target is not None}  # such as a scaler that is not used
    for name, target in into.items():
        if name not in content:
            raise CheckpointError(f"{file} has no entry {name!r}. It has: {some([repr(key) for key in content])}.")
        if not hasattr(target, "load_state_dict"):
            raise CheckpointError(f"into[{name!r}] has no load_state_dict(). Take that value from the returned dict.")
    for name, target in into.items():
        try:
            if isinstance(target, nn.Module):
                _restore_model(target, content[name], ours=bool(own))
            else:
                target.load_state_dict(content[name])
        except (RuntimeError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{name!r} in {file} does not fit this {type(target).__name__}: {error}") from error
    states, rank = own.get("random", ()), ranks.world()[0]
    if rank < len(states) and any(isinstance(target, torch.utils.data.DataLoader) for target in into.values()):
        _restore_random_state(states[rank])
    return content
