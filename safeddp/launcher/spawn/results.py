"""Packing what a worker returns, for a caller that has no process group."""

import copy
import copyreg
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from safeddp.model.prepared import unwrap
from safeddp.utils import pickling
from safeddp.utils.tree import children, with_children


def _same(value: object) -> object:
    return value


class _ResultPickler(pickling.ExceptionPickler):
    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, nn.Module) and (network := unwrap(obj)) is not obj:
            return _same, (network,)
        if isinstance(obj, nn.Module) and parametrize.is_parametrized(obj):  # torch refuses, as its class has no name
            return copyreg.__newobj__, (type(obj),), vars(obj)  # type: ignore[attr-defined]
        return super().reducer_override(obj)


def _checked(value: object) -> bytes:
    data = pickling.dumps(value, _ResultPickler)
    pickling.loads(data)  # some objects fail only here
    return data


def _pruned(value: Any, path: str, lost: list[str], around: tuple[int, ...]) -> object:
    """Return `value` with None in place of its innermost parts that cannot be pickled, and describe those in `lost`."""
    try:
        _checked(value)
        return value
    except Exception as error:
        problem, known = f"{path} ({type(error).__name__}: {error})", len(lost)
    around = (*around, id(value))
    try:
        if parts := children(value):
            inner = {
                key: _pruned(each, f"{path}[{key!r}]", lost, around) for key, each in parts if id(each) not in around
            }
            result = with_children(value, inner)
        elif vars(value) and not isinstance(value, torch.jit.ScriptModule):
            result = copy.copy(unwrap(value) if isinstance(value, nn.Module) else value)
            if result is value:  # a function or a class
                raise TypeError
            vars(result).update(_pruned(vars(result).copy(), path, lost, around))  # type: ignore[call-overload]
            for name, hooks in vars(result).items() if isinstance(result, nn.Module) else ():
                if name.endswith("_hooks") and isinstance(hooks, dict):
                    vars(result)[name] = type(hooks)(each for each in hooks.items() if each[1] is not None)
        else:
            raise TypeError
        _checked(result)
        return result
    except Exception:
        lost[known:] = [problem]
        return None


def pack(result: object) -> tuple[bytes, list[str]]:
    """Return the result, with each model taken from under DDP, and a text for each part that had to become None."""
    lost: list[str] = []
    try:
        return _checked(result), lost
    except Exception:
        return pickling.dumps(_pruned(result, "result", lost, ()), _ResultPickler), lost
