"""A digest of an object's content, which is the same in every process that built the object in the same way.

It names the entries of stored caches, and the folders of pipelines that hold only MONAI's transforms. So no change here
may alter a result. It does not follow code to its globals; `recipe` does.
"""

import argparse
import enum
import hashlib
import inspect
import logging
import os
import random
from collections.abc import Iterable, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from monai.data import ImageReader

from safeddp.utils.meta_tensors import as_bytes

ATOMS = (type(None), bool, int, float, complex, str, bytes, range, os.PathLike, np.generic, enum.Enum, torch.dtype)
# These differ between ranks by design, and do not decide what a deterministic transform returns.
IGNORED = (np.random.RandomState, np.random.Generator, random.Random, torch.Generator, torch.device, logging.Logger)
NAMESPACES = (argparse.Namespace, SimpleNamespace)
_MAX_DEPTH = 40


def digest(value: object) -> str:
    return _Walk().digest(value, 0).hex()


class _Walk:
    def __init__(self) -> None:
        self._known: dict[int, tuple[object, bytes]] = {}  # with the object, so that its id stays its own

    def digest(self, value: object, depth: int) -> bytes:
        if isinstance(value, ATOMS):
            return hashlib.sha256(repr(value).encode(errors="replace")).digest()
        if isinstance(value, IGNORED) or depth > _MAX_DEPTH:
            return b""
        if id(value) not in self._known:
            self._known[id(value)] = value, b""  # which ends a cycle
            if parts := list(self._parts(value, depth + 1)):
                whole = hashlib.sha256(b"".join([type(value).__qualname__.encode(), *parts]))
                self._known[id(value)] = value, whole.digest()
        return self._known[id(value)][1]

    def _parts(self, value: object, depth: int) -> Iterable[bytes]:
        def each_of(*items: object) -> list[bytes]:
            return [self.digest(item, depth) for item in items]

        if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_meta:
            plain = value.detach().as_subclass(torch.Tensor).cpu().resolve_conj()
            return each_of(value.dtype, value.shape, as_bytes(plain).numpy(), getattr(value, "meta", None))
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                return each_of(value.tolist())
            return [f"{value.dtype} {value.shape}".encode(), hashlib.sha256(value.tobytes()).digest()]
        if isinstance(value, (list, tuple)):
            return [b"sequence", *each_of(*value)]
        if isinstance(value, (set, frozenset)):
            return [b"set", *sorted(each_of(*value))]
        if isinstance(value, Mapping):
            # Left out with its key is what has no content to compare, such as a lock that is made on first use.
            pairs = (each_of(key, each) for key, each in value.items())
            return [b"mapping", *sorted(key + each for key, each in pairs if each)]
        if isinstance(value, NAMESPACES):
            return each_of(vars(value))
        if isinstance(value, (type, ModuleType)):
            return [value.__name__.encode()]
        if isinstance(value, MethodType):
            return each_of(value.__self__, value.__name__)
        if isinstance(value, CodeType):
            return each_of(value.co_name, value.co_code, value.co_consts, value.co_names)
        if isinstance(value, FunctionType):
            cells = [content_of(cell) for cell in value.__closure__ or ()]
            return each_of(value.__code__, value.__defaults__, value.__kwdefaults__, cells, {})
        if "__wrapped__" in dir(value) and isinstance(inner := inspect.unwrap(value), FunctionType):  # type: ignore[arg-type]
            return each_of([inner], None, [])
        state = options_of(value) if isinstance(value, ImageReader) else state_of(value)
        return [] if state is None else each_of(state, None, [])


def options_of(reader: ImageReader) -> dict[str, Any]:
    """Not all of its state, since a reader also remembers the last files that it read."""
    classes = type(reader).__mro__[:-1]
    options = {name for each in classes for name in inspect.signature(each).parameters}
    for each in classes:
        if "__init__" in vars(each) and not each.__module__.startswith("monai."):
            options.update(inspect.unwrap(vars(each)["__init__"]).__code__.co_names)
    return {name: each for name, each in vars(reader).items() if name in options}


def content_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not filled yet
        return None


def state_of(value: object) -> Any:
    """Return what pickle would keep of an object, or None for a handle such as a lock or a file."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # each kind of handle refuses in its own way
        return getattr(value, "__dict__", None) or None
    return reduced if isinstance(reduced, str) else [reduced[1:3], *(list(each or ()) for each in reduced[3:5])]
