"""Running a script or module in this process as `python` would, and giving it the flags that it expects."""

import argparse
import ast
import builtins
import importlib.machinery
import os
import pkgutil
import re
import runpy
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from safeddp.errors import LaunchError

_replaced_mains: list[ModuleType] = []  # kept, since their code is still running


class Script(NamedTuple):
    name: str
    is_module: bool
    arguments: list[str]

    def resolved(self) -> "Script":
        """Return the script with a command's name replaced by its path, having checked that it can run."""
        if self.is_module:
            top = self.name.partition(".")[0]  # looking further would run the package
            finders = (finder.find_spec(top, None) for finder in sys.meta_path)
            if not top or not (importlib.machinery.PathFinder.find_spec(top, [os.getcwd()]) or any(finders)):
                raise LaunchError(f"there is no module named {self.name!r}.")
            return self
        path = Path(self.name)
        # A folder with no __main__.py cannot be meant, and often has the name of its project's command.
        is_local = any(path.glob("__main__.py*")) if path.is_dir() else path.exists()
        command = None if is_local else shutil.which(self.name)
        name = os.path.abspath(command) if command else self.name
        if self.name == "torchrun" and not is_local:
            raise LaunchError("torchrun's ranks would have no protection. Leave it out, and pass --nprocs.")
        _require_python(name)
        return self._replace(name=name)

    def execute(self) -> None:
        main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={}, __cached__=None)
        _replaced_mains.append(sys.modules["__main__"])
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main  # a spawned process pickles under the second name
        sys.argv = [self.name, *self.arguments]
        run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
        if self.is_module:
            _look_first_in(os.getcwd())
            run_module(self.name)
        elif pkgutil.get_importer(self.name) is not None:  # a folder or zip file with a __main__.py
            _look_first_in(os.path.abspath(self.name))
            run_module("__main__", alter_argv=False)
        else:
            path = main.__file__ = os.path.abspath(self.name)
            main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
            _look_first_in(os.path.dirname(os.path.realpath(path)))
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))

    def flag_read_by_hand(self, flags: tuple[str, ...]) -> str | None:
        """Return the first of `flags` that a script without argparse spells out, as for click or sys.argv."""
        try:
            source = Path(self.name).read_bytes() if not self.is_module else b""
            texts = {each.value for each in ast.walk(ast.parse(source)) if isinstance(each, ast.Constant)}
        except (OSError, SyntaxError, ValueError):
            return None
        return None if b"add_argument" in source else next((each for each in flags if {each, f"{each}="} & texts), None)


def _require_python(name: str) -> None:
    """Like `python`, accept any file that is valid Python, whatever its shebang."""
    hint = " Name the script alone, without python." if os.path.basename(name).startswith("python") else ""
    try:
        os.stat(name)
        if os.path.isfile(name) and not name.endswith(".py") and pkgutil.get_importer(name) is None:  # nor a zip file
            source = Path(name).read_bytes()
            if not re.match(rb"#!.*python", source):  # or Python itself reports a typo
                compile(source, name, "exec", dont_inherit=True)
    except OSError as error:
        raise LaunchError(f"the script {name!r} cannot be read: {error.strerror}.{hint}") from None
    except (SyntaxError, ValueError) as error:
        hint = hint or " Name the Python script that it starts, or put safeddp before that script's name inside it."
        raise LaunchError(f"{name} is not a Python program: {error}.{hint}") from None


def _look_first_in(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        own = str(Path(__file__).parents[2])
        sys.path[0] = folder
        if own not in sys.path:  # safeddp was found in the folder that this has replaced, and the ranks need it
            sys.path.append(own)


def supply_flags(values: Mapping[tuple[str, ...], int], on_supplied: Callable[[str], Any] = id) -> None:
    """Give the script's argument parser each value, under whichever of its spellings that parser has."""
    original = argparse.ArgumentParser.parse_known_args

    def parse_known_args(parser: argparse.ArgumentParser, /, args: Any = None, namespace: object = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        if set(words) <= set(sys.argv):  # all of the command line, or what an earlier parser has left of it
            for spellings, value in values.items():
                flag = next((each for each in spellings if each in parser._option_string_actions), None)
                if flag and not any(word.partition("=")[0] in spellings for word in words):
                    if words == sys.argv[1:]:  # for the processes that import the script again
                        sys.argv.insert(1, f"{flag}={value}")
                    words.insert(0, f"{flag}={value}")
                    on_supplied(words[0])
        return original(parser, words, namespace)

    argparse.ArgumentParser.parse_known_args = parse_known_args  # type: ignore[method-assign, assignment]
