"""Which code is the user's own project, and what a function of it reads from outside itself."""

import contextlib
import dis
import functools
import importlib.metadata
import importlib.util
import inspect
import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from safeddp.data.cache.digests import content_of
from safeddp.utils.messages import is_framework_code

# Known by name, since containers have them as source trees or build them in place.
_LIBRARIES = {"numpy", "scipy", "pandas", "sklearn", "skimage", "nibabel", "pydicom", "itk", "SimpleITK", "PIL", "cv2"}
_LIBRARIES |= {"torchvision", "cupy", "cucim", *sys.builtin_module_names}
_MISSING = object()


def library_version(module: str) -> str | None:
    """Return None for the project's own code, and "" for Python's, torch's, MONAI's and the like."""
    package = module.partition(".")[0]
    if package in _LIBRARIES or is_framework_code(package, ""):
        return ""
    try:
        spec = None if package in ("__main__", "__mp_main__") else importlib.util.find_spec(package)
    except (ValueError, ImportError):  # a module that was made by hand
        return None
    place = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
    if not place:
        return None
    return "" if place == "frozen" or is_framework_code("", place) else _released(package, os.path.dirname(place))


@functools.cache
def _released(package: str, folder: str) -> str | None:
    """Return its version if it came from an index. One from a folder or a repository changes under one version."""
    for each in importlib.metadata.distributions(path=[folder]):
        if re.search(rf"^{re.escape(package)}[/.]", each.read_text("RECORD") or "", re.M):
            is_from_conda = "conda" in (each.read_text("INSTALLER") or "")
            return each.version if is_from_conda or not each.read_text("direct_url.json") else None
    return None


def is_own(value: type | ModuleType) -> bool:
    return library_version(value.__name__ if isinstance(value, ModuleType) else str(value.__module__)) is None


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from with_nested(each)


def words_in(code: CodeType) -> set[str]:
    """Return the names by which it may read an option: as an attribute, a key or an argument."""
    words: set[object] = set()
    for each in with_nested(code):
        words.update(each.co_names, each.co_varnames[: each.co_argcount + each.co_kwonlyargcount])
        for constant in each.co_consts:
            words.update(constant if isinstance(constant, (tuple, frozenset)) else [constant])
    return {each for each in words if isinstance(each, str)}


def _look_up(value: Any, name: str) -> object:
    """Return an attribute that is plain data, or else _MISSING: a method or a property may read any other."""
    if isinstance(value, ModuleType):
        return vars(value).get(name, _MISSING) if is_own(value) else _MISSING
    found = inspect.getattr_static(value, name, _MISSING)
    is_field = type(found).__name__ in ("member_descriptor", "_tuplegetter")
    if is_field or (found is _MISSING and isinstance(value, Mapping) and name in value):  # as in OmegaConf
        return getattr(value, name)
    return _MISSING if hasattr(type(found), "__get__") else found


def _follow(name: str, value: Any, after: list[dis.Instruction]) -> tuple[str, object]:
    """Go from `args` to `args.a_max` or `args["a_max"]`, as far as each step can read nothing else."""
    with contextlib.suppress(Exception):  # the look-up fails, which the function may expect
        for step, following in itertools.pairwise(after):
            is_key = step.opname == "LOAD_CONST" and (following.opname == "BINARY_SUBSCR" or following.argrepr == "[]")
            if is_key and isinstance(value, Mapping) and not is_own(type(value)) and step.argval in value:
                return _follow(f"{name}[{step.argval!r}]", value[step.argval], after[after.index(following) + 1 :])
            if step.opname not in ("LOAD_ATTR", "LOAD_METHOD") or (found := _look_up(value, step.argval)) is _MISSING:
                break
            name, value = f"{name}.{step.argval}", found
    return name, value


def _imported(function: FunctionType, name: str, level: int, members: tuple[str, ...]) -> Iterator[tuple[str, object]]:
    """A module of the project is imported now, as the function would. Otherwise the key would change once it has."""
    if level or library_version(name) is None:
        with contextlib.suppress(Exception):  # the function may expect that
            module = __import__(name, function.__globals__, None, members, level)
            if not members:  # by its name, since others may or may not have imported the rest of its package
                yield f"import {name}", sys.modules[name]
            for each in members:
                yield f"{name}.{each}", getattr(module, each)


def reads(function: FunctionType) -> dict[str, object]:
    """Return the globals, the enclosing variables and the imports that a function uses.

    An object that it hands on, or whose methods it calls, is returned whole.
    """
    cells = dict(zip(function.__code__.co_freevars, map(content_of, function.__closure__ or ()), strict=True))
    cells.pop("__class__", None)  # for super()
    found: dict[str, object] = {}
    for code in with_nested(function.__code__):
        steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            scope = cells if "DEREF" in step.opname else function.__globals__
            if re.fullmatch(r"LOAD_(.*DEREF|.*GLOBALS?|NAME)", step.opname):
                if step.argval in scope:
                    found.update([_follow(step.argval, scope[step.argval], steps[index + 1 : index + 13])])
                elif step.argval in ("globals", "eval", "exec") and scope is not cells:
                    found.update((name, each) for name, each in scope.items() if not name.startswith("_"))
            elif step.opname == "IMPORT_NAME":
                found.update(_imported(function, step.argval, steps[index - 2].argval, steps[index - 1].argval or ()))
    return found
