"""A digest of an object's content, which is the same in every process that built the object in the same way."""

import argparse
import enum
import functools
import hashlib
import inspect
import logging
import os
import random
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from monai.data import ImageReader

from safeddp.utils.messages import is_library_file

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, os.PathLike, np.generic, enum.Enum, torch.dtype)
# These differ between ranks by design, and do not decide what a deterministic transform returns.
_IGNORED = (np.random.RandomState, np.random.Generator, random.Random, torch.Generator, torch.device, logging.Logger)
_MAX_DEPTH = 40
_CALLED_UNNAMED, _CONSTRUCTORS = ("__call__", "__getitem__", "__getattr__"), ("__init__", "__post_init__")


def digest(value: object) -> str:
    return _Walk().digest(value, frozenset(), 0).hex()


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):  # as in getattr(args, "name")
            yield constant


def _functions_in(member: object) -> list[FunctionType]:
    """Return the functions behind a class's member, which may be decorated, static or a property."""
    if isinstance(member, (property, functools.cached_property, functools.partialmethod)):
        member = member.fget if isinstance(member, property) else member.func
    layers = [member, inspect.unwrap(member)] if "__wrapped__" in dir(member) else [member]  # type: ignore[arg-type]
    return [each for each in layers if isinstance(each, FunctionType)]


def _own_methods(kind: type) -> list[FunctionType]:
    """Return the methods that the script gave a class. Unlike a library's, they may read its globals."""
    own = (each for each in kind.__mro__ if each.__module__.partition(".")[0] not in ("monai", "torch", "builtins"))
    return [method for each in own for member in vars(each).values() for method in _functions_in(member)]


def code_of(kind: type) -> list[CodeType]:
    """Return the code of a class's methods, also if an installed package has it, but for MONAI's and torch's."""
    return [each.__code__ for each in _own_methods(kind)]


def _is_data(value: object) -> bool:
    kinds = *_ATOMS, Sequence, Set, Mapping, np.ndarray, torch.Tensor, argparse.Namespace, SimpleNamespace, re.Pattern
    return isinstance(value, kinds) or type(value).__module__.partition(".")[0] in ("monai", "pandas")


def _is_the_scripts(value: type | ModuleType) -> bool:
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    path = getattr(module, "__file__", None)
    if path is None:
        return getattr(module, "__name__", "") == "__main__"  # a notebook
    return not is_library_file(path) and "-packages" not in path


def _is_the_scripts_code(function: FunctionType) -> bool:
    return not is_library_file(function.__code__.co_filename) and "-packages" not in function.__code__.co_filename


def _settings_of(value: object) -> SimpleNamespace:
    """Return the data and code that can be reached through one of the script's modules, classes or objects."""
    classes = (value if isinstance(value, type) else type(value)).__mro__
    owners = [*filter(_is_the_scripts, reversed(classes)), value]
    found = {name: each for owner in owners for name, each in getattr(owner, "__dict__", {}).items()}
    found = {name: (_functions_in(each) or [each])[-1] for name, each in found.items()}
    special = (*_CALLED_UNNAMED, *_CONSTRUCTORS) if isinstance(value, type) else _CALLED_UNNAMED
    reached = {name: each for name, each in found.items() if name in special or not name.startswith("__")}
    return SimpleNamespace(**{name: each for name, each in reached.items() if _is_setting(each)})


def _is_setting(value: object) -> bool:
    return _is_data(value) or callable(value) or _is_the_scripts(type(value))


def _globals_of(function: FunctionType) -> dict[str, Any]:
    """Return the data, the settings and the neighbouring functions that a function of the script names."""
    if not _is_the_scripts_code(function):
        return {}
    found = {}
    for name in function.__globals__.keys() & _names_in(function.__code__):
        value = function.__globals__[name]
        if _is_data(value) or callable(value):
            found[name] = value
        elif _is_the_scripts(value if isinstance(value, ModuleType) else type(value)):
            found[name] = _settings_of(value)
    return found


def _read_by(names: frozenset[str], attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes that code with those names can reach, also through the methods among them."""
    found = {name: each for name, each in attributes.items() if not names or name in names or name.startswith("__")}
    more = {name for each in found.values() if isinstance(each, FunctionType) for name in _names_in(each.__code__)}
    return found if not names or more <= names else _read_by(names | more, attributes)


class _Walk:
    def __init__(self) -> None:
        self._known: dict[tuple[int, frozenset[str]], tuple[object, bytes]] = {}  # the object, so its id stays its own
        self._open: set[int] = set()

    def digest(self, value: object, names: frozenset[str], depth: int) -> bytes:
        """`names` are the attributes that the surrounding code reads. Empty, any may be read."""
        if isinstance(value, _ATOMS):
            return hashlib.sha256(repr(value).encode(errors="replace")).digest()
        if isinstance(value, _IGNORED) or id(value) in self._open or depth > _MAX_DEPTH:
            return b""
        if (id(value), names) not in self._known:
            self._open.add(id(value))
            parts = list(self._parts(value, names, depth + 1))
            self._open.remove(id(value))
            whole = hashlib.sha256(b"".join([type(value).__qualname__.encode(), *parts])).digest()
            self._known[id(value), names] = value, whole if parts else b""
        return self._known[id(value), names][1]

    def _parts(self, value: object, names: frozenset[str], depth: int) -> Iterable[bytes]:
        def each_of(*items: object) -> list[bytes]:
            return [self.digest(item, names, depth) for item in items]

        if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_meta:
            plain = value.detach().as_subclass(torch.Tensor).cpu().reshape(-1).contiguous().resolve_conj()
            return each_of(value.dtype, value.shape, plain.view(torch.uint8).numpy(), getattr(value, "meta", None))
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
        if isinstance(value, (argparse.Namespace, SimpleNamespace)):  # a script's `args` holds its rank too
            return each_of(_read_by(names, vars(value)))
        if isinstance(value, (type, ModuleType)):
            is_own = isinstance(value, type) and _is_the_scripts(value)
            return [value.__name__.encode(), *(each_of(_settings_of(value)) if is_own else ())]
        if isinstance(value, MethodType):
            names |= {value.__name__} if isinstance(value.__self__, type) else set()
            return each_of(value.__self__, value.__name__)
        if isinstance(value, CodeType):
            return each_of(value.co_name, value.co_code, value.co_consts, value.co_names)
        if isinstance(value, FunctionType):
            used = _globals_of(value)
            functions = [value, *(each for each in used.values() if isinstance(each, FunctionType))]
            names |= {name for each in functions for name in _names_in(each.__code__)}
            cells = [_content_of(cell) for cell in value.__closure__ or ()]
            return each_of(value.__code__, value.__defaults__, value.__kwdefaults__, cells, used)
        methods = _own_methods(type(value))
        names |= {name for method in methods for name in _names_in(method.__code__)}
        state = _functions_in(value) or (_options_of(value) if isinstance(value, ImageReader) else _state_of(value))
        # The methods' own globals come with them, and so do the class attributes that any of them reads.
        shared = _settings_of(type(value)) if methods else None
        return [] if state is None else each_of(state, shared, [each for each in methods if _is_the_scripts_code(each)])


def _options_of(reader: ImageReader) -> dict[str, Any]:
    """Not all of its state, since a reader also remembers the last files that it read."""
    made = (each.__code__ for each in _own_methods(type(reader)) if each.__name__ == "__init__")
    options = {name for code in made for name in _names_in(code)}
    options.update(name for each in type(reader).__mro__[:-1] for name in inspect.signature(each).parameters)
    return {name: each for name, each in vars(reader).items() if name in options}


def _content_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not filled yet
        return None


def _state_of(value: object) -> Any:
    """Return what pickle would keep of an object, or None for a handle such as a lock or a file."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # each kind of handle refuses in its own way
        return getattr(value, "__dict__", None) or None
    return reduced if isinstance(reduced, str) else [reduced[1:3], *(list(each or ()) for each in reduced[3:5])]
