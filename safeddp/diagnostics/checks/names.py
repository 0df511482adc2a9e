"""Naming an optimizer's parameters, and a batch's cases."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence

from torch import Tensor

from safeddp.diagnostics.observer import Observer
from safeddp.utils.tree import children


def names_outside_ddp(parameters: Sequence[Tensor], observer: Observer) -> dict[int, str]:
    """Return a name for each, by id, such as `UncertaintyLoss.log_variance`. Equal lists get equal names."""
    owners = list(observer.modules.values()) if parameters else []
    known = {
        id(each): f"{type(owner).__name__}.{name}"
        for owner in owners
        for name, each in owner.named_parameters(recurse=False)
    }
    names, counts = {}, Counter[str]()
    for each in parameters:
        name = known.get(id(each), f"a tensor of shape {list(each.shape)}")
        counts[name] += 1
        names[id(each)] = name if counts[name] == 1 else f"{name} (number {counts[name]})"
    return names


def name_of(identity: object, observer: Observer) -> str:
    """Describe the parameter with this id, which may be gone."""
    inside = [name for model in observer.models() for name, each in model.named_parameters() if id(each) == identity]
    stepped = [each for record in observer.optimizations for each in record.parameters if id(each) == identity]
    names = inside or list(names_outside_ddp(stepped[:1], observer).values())
    return f"the parameter {names[0]}" if names else "a parameter"


def _names(values: Iterable[object]) -> list[str]:
    for each in values:
        names = [each] if isinstance(each, (str, os.PathLike)) else each
        if isinstance(names, (list, tuple)) and names and isinstance(names[0], (str, os.PathLike)):
            return list(names[:64])
    return []


def files_of(values: Iterable[object]) -> list[str]:
    """Return the names that MONAI's metadata gives the cases of MetaTensors, or that it is itself."""
    metas = [getattr(each, "meta", each) for each in values]
    return _names([each.get("filename_or_obj") for each in metas if isinstance(each, dict)])


def files_in(batch: object) -> list[str]:
    fields = [each for _, each in children(batch)[:32]]
    return files_of([batch, *fields]) or _names(fields)
