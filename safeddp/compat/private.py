"""A private name as data: where it is, and what stops working if a new version moves it."""

import importlib
import sys
from functools import cache, cached_property
from types import CodeType
from typing import Any

from safeddp.errors import SafeDDPError
from safeddp.utils.messages import warn

NAMES: list["Private"] = []


class Moved(SafeDDPError):
    """A private name is not where it was."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.reason = f"this version has moved {path.replace(':', '.')}"  # follows "because"

    def __str__(self) -> str:
        return f"This cannot work here, because {self.reason}. `safeddp doctor` shows the supported versions."


class Private:
    """`path` is like "module:Class._name". `users` are the protections and features that need it.

    Every use checks, once, that the name exists. So a moved name is never set, or read with a default, in silence.
    """

    def __init__(self, path: str, *users: str, when: bool = True) -> None:
        self.path, self.module, self.users = path, path.partition(":")[0], users if when else ()
        NAMES.append(self)

    def locate(self) -> tuple[Any, str]:
        """Return the owner and the name, as `Patcher.wrap` takes them."""
        *parents, name = self.path.partition(":")[2].split(".")
        try:
            owner = sys.modules.get(self.module) or importlib.import_module(self.module)
            for parent in parents:
                owner = getattr(owner, parent)
        except (AttributeError, ImportError):
            raise Moved(self.path) from None
        if not hasattr(owner, name) and not _is_used_by(owner, name):
            raise Moved(self.path)
        return owner, name

    @cached_property
    def name(self) -> str:
        return self.locate()[1]

    @cached_property
    def value(self) -> Any:
        return getattr(*self.locate())

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.value(*args, **kwargs)

    def of(self, instance: object, *default: object) -> Any:
        return getattr(instance, self.name, *default)

    def set(self, instance: object, value: object) -> None:
        setattr(instance, self.name, value)


def _is_used_by(owner: object, name: str) -> bool:
    """Tell whether the code that defined a class uses a name. What only instances have is not on the class itself."""
    return any(name in _names_in_module(base.__module__) for base in getattr(owner, "__mro__", ()))


@cache
def _names_in_module(module: str) -> set[str]:
    """Read from its file, since another library may have replaced the methods."""
    loader = getattr(sys.modules.get(module), "__loader__", None)
    codes = [loader.get_code(module)] if loader and hasattr(loader, "get_code") else []
    names: set[str] = set()
    while codes:
        if isinstance(code := codes.pop(), CodeType):
            names.update(code.co_names, code.co_varnames)
            codes += code.co_consts
    return names


def require(user: str) -> None:
    """Raise Moved unless all names that `user` needs exist."""
    for private in NAMES:
        if user in private.users:
            private.locate()


@cache
def usable(feature: str) -> bool:
    """For a feature that training can do without: tell whether its names exist, and warn once if not."""
    try:
        require(feature)
    except Moved as moved:
        warn(f"{feature} is off, because {moved.reason}. `safeddp doctor` shows the supported versions.")
        return False
    return True
