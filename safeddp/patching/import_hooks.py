"""Acting on a module right after something else imports it."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher:
    """A finder that lets the others find the module, and only adds a step after it has run."""

    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self._name, self._action, self._searching = name, action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:  # a zip file's loader serves many modules
                    self._action(module)

            spec.loader.exec_module = execute_and_act
        return spec


@contextmanager
def after_import(name: str, action: Callable[[ModuleType], object]) -> Iterator[None]:
    """Call `action` on a module: now if it is loaded, or else as soon as it is."""
    if name in sys.modules:
        action(sys.modules[name])
        yield
        return
    watcher = _Watcher(name, action)
    sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        if watcher in sys.meta_path:
            sys.meta_path.remove(watcher)
