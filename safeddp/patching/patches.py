"""Applying and undoing an entry of the table of protections."""

import atexit
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType
from typing import Any

from safeddp import ranks
from safeddp.patching.dynamo import runs_eagerly
from safeddp.patching.import_hooks import after_import
from safeddp.patching.registry import TABLE, disabled
from safeddp.utils.messages import warn

_applied: dict[str, ExitStack] = {}
_unavailable: dict[str, str] = {}  # the entries that cannot work here, and why


class Unavailable(Exception):
    """Raised by a change that cannot work on this system. Its text follows "because"."""


def apply(name: str, change: Callable[[], AbstractContextManager[Any]]) -> None:
    """Enter `change()` as the table's entry `name`, unless that is on already or switched off."""
    if name not in _applied and name not in _unavailable and name not in disabled():
        stack = ExitStack()
        if _enter(stack, name, change):
            _applied[name] = stack


def _enter(stack: ExitStack, name: str, change: Callable[[], AbstractContextManager[Any]]) -> bool:
    target = TABLE[name].target
    try:
        stack.enter_context(change())
    except (AttributeError, ImportError) as moved:
        report_unavailable(name, f"this version has moved a part of {target}: {moved}")
    except Unavailable as reason:
        report_unavailable(name, str(reason))
    return name not in _unavailable


def report_unavailable(name: str, reason: str) -> None:
    """Record that an entry does not work here. Each node's first rank says so, once."""
    place = ranks.assigned()
    if name not in _unavailable and (place is None or place.local_rank == 0):
        warn(f"The protection {name!r} is off, because {reason}")
    _unavailable.setdefault(name, reason)


def unavailable() -> dict[str, str]:
    return dict(_unavailable)


def apply_on_import(name: str, module: str, change: Callable[[Any], AbstractContextManager[Any]]) -> None:
    """Like `apply`, for `change(module)`, but wait for the script to import that: doing it here would take seconds."""

    @contextmanager
    def waiting() -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(after_import(module, lambda loaded: _enter(stack, name, lambda: change(loaded))))
            yield

    apply(name, (lambda: change(sys.modules[module])) if module in sys.modules else waiting)


def applied() -> list[str]:
    return list(_applied)


def undo(name: str) -> None:
    if name in _applied:
        _applied.pop(name).close()


@atexit.register  # left to Python's own teardown, the entries would be undone after the modules that they need are gone
def _undo_all_but(kept: Iterable[str] = ()) -> None:
    for name in reversed(applied()):
        if name not in kept:
            undo(name)


@contextmanager
def restoring() -> Iterator[None]:
    """On exit, undo the entries that were applied inside."""
    before, known = applied(), unavailable()
    try:
        yield
    finally:
        _undo_all_but(before)
        for name in _unavailable.keys() - known.keys():
            del _unavailable[name]


@contextmanager
def replaced(owner: Any, name: str, new: Any) -> Iterator[None]:
    """Put `new` in place of an attribute of a class or module."""
    old = inspect.getattr_static(owner, name)
    inherited = name not in vars(owner)
    _rebind(owner, name, old, new)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            _rebind(owner, name, new, old)


def _rebind(owner: Any, name: str, old: Any, new: Any) -> None:
    setattr(owner, name, new)
    if isinstance(owner, ModuleType):  # `from torch.distributed import init_process_group` made copies of the name
        for module in list(sys.modules.values()):
            if issubclass(type(module), ModuleType):
                namespace = object.__getattribute__(module, "__dict__")  # any other way would load a lazy module
                if namespace.get(name) is old:
                    namespace[name] = new


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send calls of a function or method to `wrapper(original, *args, **kwargs)`.

    The wrapper's own parameters are positional-only, and it spells the others as the target does.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    @runs_eagerly(callees_too=False)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return replaced(owner, name, call)


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables, and put back what they were."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def native_defaults(values: Mapping[str, str]) -> Iterator[None]:
    """Give C libraries a value for each unset variable. `os.environ` does not show it, so `setdefault` still works."""
    for name in values.keys() - os.environ.keys():
        os.putenv(name, values[name])
    try:
        yield
    finally:
        for name in values.keys() - os.environ.keys():
            os.unsetenv(name)
