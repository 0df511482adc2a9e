"""Finding a command on PATH, and deciding whether this Python can run it."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

from safeddp.errors import LaunchError

_PYTHON = re.compile(r"(?:python|pypy)(\d+\.\d+)?[\d.]*t?")
# What pip and uv write where the interpreter's path is too long for a shebang, or has a space in it.
_TRAMPOLINE = re.compile(r"#!/bin/sh\n'''exec' (.+) \"\$0\" \"\$@\"")
_HEAD_BYTES = 8192


def interpreter_of(head: str) -> str | None:
    """Return the program that runs a file with this beginning: a path, or a bare name that PATH decides."""
    if not head.startswith("#!"):
        return None
    if trampoline := _TRAMPOLINE.match(head):
        # In a relocatable environment the shell computes the folder, which is the command's own.
        relative = re.search(r"\$\(dirname .*/'?([\w.]+)'?$", trampoline[1])
        return f"./{relative[1]}" if relative else " ".join(shlex.split(trampoline[1])[:1])
    words = head[2:].partition("\n")[0].split()
    if words and os.path.basename(words[0]) == "env":
        words = [word for word in words[1:] if not word.startswith("-") and "=" not in word]
    return words[0] if words else None


def is_python(program: str) -> bool:
    return _PYTHON.fullmatch(os.path.basename(program)) is not None


def shares_packages(interpreter: str) -> bool:
    """Tell whether this process imports the packages that were installed for `interpreter`."""
    version = sysconfig.get_python_version()
    named = _PYTHON.fullmatch(Path(interpreter).resolve().name)
    if named and named[1] not in (None, version):
        return False
    folder = Path(interpreter).parent.resolve()  # not the file itself, which every venv links to the same one
    packages = (folder.parent / "lib" / f"python{version}" / "site-packages").resolve()
    return folder == Path(sys.executable).parent.resolve() or packages in (Path(each).resolve() for each in sys.path)


def _head(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read(_HEAD_BYTES))
    except OSError as error:
        raise LaunchError(f"{path} cannot be read: {error.strerror}.") from None


def _not_python(path: str) -> LaunchError:
    if is_python(path):
        return LaunchError(f"{path} is Python itself. Name the script alone, without python.")
    return LaunchError(
        f"{path} is not a Python program, and safeddp works inside one. Name the Python script that it starts, or put "
        "safeddp before that script's name inside it."
    )


def refuse_other_languages(path: str) -> None:
    """Raise for a binary or a shell script. Like `python`, take any file that is valid Python, whatever its shebang."""
    head = _head(path)
    if head.startswith("\x7fELF"):
        raise _not_python(path)
    if not is_python(interpreter_of(head) or "python"):
        try:
            compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
        except (SyntaxError, ValueError):
            raise _not_python(path) from None


def find_command(name: str) -> str | None:
    """Return the path of a Python command on PATH, or None if there is no command of that name."""
    found = None if os.sep in name else shutil.which(name)
    if found is None:
        return None
    path = os.path.abspath(found)
    if name == "torchrun":
        raise LaunchError("torchrun's ranks would have no protection. Leave it out, and pass --nprocs with the script.")
    interpreter = interpreter_of(_head(path))
    if interpreter is None and name.endswith(".py"):
        return path
    if interpreter is None or not is_python(interpreter):
        raise _not_python(path)
    if os.sep in interpreter:  # a bare name, as after /usr/bin/env, ties it to no environment
        interpreter = os.path.normpath(Path(path).resolve().parent / interpreter)
        if not shares_packages(interpreter):
            raise LaunchError(
                f"{path} belongs to another Python environment: it runs with {interpreter}, and safeddp with "
                f"{sys.executable}. Install both in one environment, and put that first on PATH. To run the command "
                "with safeddp's Python and its packages anyway, give its full path."
            )
    return path
