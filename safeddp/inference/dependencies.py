"""Digests of what a run's results depend on: models, files and plain values."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform
from torch import nn

from safeddp.data.cache.digests import ATOMS, NAMESPACES, digest
from safeddp.errors import SafeDDPError
from safeddp.model.prepared import unwrap


def _of_file(path: Path) -> str:
    found = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            found.update(chunk)
    return found.hexdigest()


def _of_folder(folder: Path, out: Path) -> str:
    """By its files' sizes and times, since it may hold a whole data set."""
    files = (each for each in folder.resolve().rglob("*") if each.is_file() and not each.is_relative_to(out))
    return digest(
        {str(each.relative_to(folder.resolve())): (each.stat().st_size, each.stat().st_mtime) for each in files}
    )


def _weights_of(value: Any, seen: set[int]) -> list[Any]:
    """Also those of models in a plain list or dict, which `state_dict` leaves out."""
    if not isinstance(value, (nn.Module, list, tuple, dict)) or id(value) in seen:
        return []
    seen.add(id(value))
    if not isinstance(value, nn.Module):
        parts = value.values() if isinstance(value, dict) else value
        return [weight for part in parts for weight in _weights_of(part, seen)]
    seen.update(map(id, value.modules()))
    others = [part for module in value.modules() for part in vars(module).values()]
    return [*value.state_dict().values(), *(weight for part in others for weight in _weights_of(part, seen))]


def digests_of(value: Any, out: Path, name: str = "depends_on") -> dict[str, str]:
    """Return one for each part, by its name. `out` is left out of folders."""
    if isinstance(value, nn.Module):
        if not (weights := _weights_of(unwrap(value), set())):
            raise SafeDDPError(f"{name} has no weights that can be read, as a frozen model has none. Give its file.")
        return {name: digest(weights)}
    if isinstance(value, torch.device):  # each rank has its own
        return {}
    if isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.exists(value)):
        if (path := Path(value)).resolve() == out:
            return {}
        if not path.exists():
            raise SafeDDPError(f"{name} is the file {path}, which does not exist.")
        return {name: _of_folder(path, out) if path.is_dir() else _of_file(path)}
    if isinstance(value, str) and Path(value).absolute() == out:  # which is still to be made
        return {}
    if isinstance(value, (*ATOMS, torch.Tensor, np.ndarray, set, frozenset, Transform)):
        return {name: digest(value)}
    if isinstance(value, NAMESPACES) or (dataclasses.is_dataclass(value) and hasattr(value, "__dict__")):
        value = vars(value)
    if not isinstance(value, (Mapping, list, tuple)):
        raise SafeDDPError(
            f"depends_on takes models, transforms, files and plain values, but {name} is a {type(value).__name__}. "
            "Give the models, files or options that it is made from."
        )
    parts = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {at: each for key, part in parts for at, each in digests_of(part, out, f"{name}[{key!r}]").items()}
