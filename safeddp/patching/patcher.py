"""Changing attributes of other libraries' classes and modules, reversibly."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any, TypeAlias

from safeddp.patching.dynamo import runs_eagerly

Function: TypeAlias = Callable[..., Any]  # of another library, so its signature may differ between versions


def _pass_through(original: Function, /, *args: object, **kwargs: object) -> object:
    return original(*args, **kwargs)


class _Target:
    """A function that is patched once: `dispatch` takes its place, and calls its handlers, the highest order first."""

    def __init__(self, original: Function) -> None:
        self.handlers: list[tuple[int, Function]] = []
        self.original, self.restore = original, ExitStack()
        self.outermost: tuple[Function, Function] = _pass_through, original  # a handler, and the rest of the chain

        @functools.wraps(original)
        @runs_eagerly(callees_too=False)
        def dispatch(*args: object, **kwargs: object) -> object:
            handler, inner = self.outermost
            return handler(inner, *args, **kwargs)

        self.dispatch = dispatch
        _targets[id(dispatch)] = self
        self.restore.callback(_targets.pop, id(dispatch))

    def _link(self, handler: Function, inner: Function) -> Function:
        @functools.wraps(self.original)  # so that a handler can read the original's signature
        @runs_eagerly(callees_too=False)
        def call(*args: object, **kwargs: object) -> object:
            return handler(inner, *args, **kwargs)

        return call

    def set_handlers(self, handlers: list[tuple[int, Function]]) -> None:
        self.handlers, inner = sorted(handlers, key=lambda each: each[0]), self.original
        for _, handler in self.handlers[:-1]:
            inner = self._link(handler, inner)
        self.outermost = self.handlers[-1][1] if handlers else _pass_through, inner
        if not handlers:
            self.restore.close()


_targets: dict[int, _Target] = {}  # by the id of `dispatch`, whose own attributes functools.wraps would copy


def without_later_handlers(function: Function) -> Function:
    """Return a function as it behaves now, whatever handlers it gets afterwards."""
    target = _targets.get(id(function))
    return function if target is None else functools.partial(target.outermost[0], target.outermost[1])


class Patcher(ExitStack):
    """Makes changes, and undoes them in reverse when it is closed.

    Where several patchers wrap one function, the one with the highest `order` is called first.
    """

    def __init__(self, order: int = -1) -> None:
        super().__init__()
        self._order = order

    def replace(self, owner: object, name: str, new: object) -> None:
        """Put `new` in place of an attribute of a class or module."""
        old = inspect.getattr_static(owner, name)
        if name in vars(owner):
            self.callback(_rebind, owner, name, new, old)
        else:  # it is inherited
            self.callback(delattr, owner, name)
        _rebind(owner, name, old, new)

    def wrap(self, owner: object, name: str, handler: Function) -> None:
        """Send calls of a function or method to `handler(original, *args, **kwargs)`.

        The handler's own parameters are positional-only, and it spells the others as the function does.
        """
        target = _targets.get(id(vars(owner).get(name)))
        if target is None:
            target = _Target(getattr(owner, name))
            target.restore.enter_context(Patcher()).replace(owner, name, target.dispatch)
        entry = self._order, handler
        target.set_handlers([*target.handlers, entry])
        self.callback(lambda: target.set_handlers([each for each in target.handlers if each is not entry]))

    def set_env(self, values: Mapping[str, str]) -> None:
        for name, value in values.items():
            if name in os.environ:
                self.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                self.callback(os.environ.pop, name, None)
            os.environ[name] = value

    def set_native_defaults(self, values: Mapping[str, str]) -> None:
        """Give C libraries a value for each unset variable. `os.environ` hides it, so `setdefault` still works."""
        for name in values.keys() - os.environ.keys():
            os.putenv(name, values[name])
            self.callback(lambda name: None if name in os.environ else os.unsetenv(name), name)


def _rebind(owner: object, name: str, old: object, new: object) -> None:
    setattr(owner, name, new)
    if isinstance(owner, ModuleType):  # `from torch.distributed import init_process_group` made copies of the name
        modules = [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]
        for namespace in map(vars(ModuleType)["__dict__"].__get__, modules):  # any other way would load a lazy module
            if name in namespace and namespace[name] is old:
                namespace[name] = new
