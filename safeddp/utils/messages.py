"""The parts of a message: the user's own line, and readable lists."""

import itertools
import linecache
import os
import re
import sys
import sysconfig
import traceback
import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

from safeddp.errors import SafeDDPWarning
from safeddp.utils.stacks import Frame, outwards

_FRAMEWORKS = {"safeddp", "torch", "monai", "ignite", "torchmetrics", "lightning", "pytorch_lightning", "tqdm"}
_FRAMEWORKS |= {"lightning_fabric", "lightning_utilities"}
_COMMAND_LINE_TOOLS = {"absl", "click", "fire", "hydra", "jsonargparse", "typer"}  # they only call the program
_GENERATED = ("<string>", "<eval_with_key>")  # as by eval, python -c and torch.fx
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_SAFEDDP = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/.]+)")


class Line(NamedTuple):
    filename: str
    number: int
    function: str


@cache
def _installed_package(filename: str) -> str | None:
    found = _INSTALLED.match(filename)
    return found[1] if found else None


def _is_console_script(filename: str) -> bool:
    """Tell whether this is the stub that an installer writes for a command, which only calls its entry point."""
    if filename.endswith(".py") or filename.startswith("<"):
        return False
    source = "".join(linecache.getlines(filename))
    return bool(re.search(r"sys\.exit\(.+\(\)\)\s*\Z", source)) and not re.search(r"^(def|class) ", source, re.M)


@cache
def is_framework_code(module: str, filename: str) -> bool:
    """Tell whether code belongs to Python, safeddp, torch, or a framework on torch such as MONAI."""
    if module.partition(".")[0] in _FRAMEWORKS or filename.startswith(("<frozen", _SAFEDDP)):
        return True
    return filename.startswith(_STDLIB) and "-packages" not in filename


def is_framework(frame: FrameType) -> bool:
    return is_framework_code(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)


@cache
def _is_library(module: str, filename: str) -> bool:
    package = _installed_package(filename) or ""
    if is_framework_code(module, filename) or package in _FRAMEWORKS or package in _COMMAND_LINE_TOOLS:
        return True
    return filename.startswith(_GENERATED) or _is_console_script(filename)


def is_library(frame: Frame) -> bool:
    """Tell whether a frame is neither the user's nor part of an installed training program."""
    return _is_library(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)


def _index_to_show(stack: Sequence[tuple[str, str]]) -> int | None:
    """Choose the frame to show from each one's module and file, innermost first.

    It is the user's innermost, or else the innermost of the program being run, which is the outermost package.
    """
    for index, (module, filename) in enumerate(stack):
        if not _is_library(module, filename) and _installed_package(filename) is None:
            return index
    packages = [_installed_package(filename) for _, filename in stack]
    programs = [each for each in packages if each not in (None, "safeddp", "torch", *_COMMAND_LINE_TOOLS)]
    return packages.index(programs[-1]) if programs else None


def describe_line(filename: str, line: int, function: str) -> str:
    """Return e.g. `train.py:88 in validate    dice.aggregate()`, and say so if the file is an installed one."""
    source, package = linecache.getline(filename, line).strip(), _installed_package(filename)
    owner = f" (installed package {package})" if package else ""
    return f"{os.path.basename(filename)}{f':{line}' if line else ''} in {function}{owner}    {source}".rstrip()


def describe_stack(stack: Sequence[Line]) -> str:
    """Describe the line that `user_line` would choose from a traceback's, which are outermost first."""
    index = users_index([line.filename for line in stack])
    return "" if index is None else describe_line(*stack[index])


def line_of(frame: Frame | None) -> str:
    """The same for a stack, from its innermost frame."""
    frames = list(outwards(frame))[::-1]
    if frame is None or (index := users_index([each.f_code.co_filename for each in frames])) is None:
        return ""
    code = frames[index].f_code
    return describe_line(code.co_filename, frames[index].f_lineno, code.co_name + handler_within(frames[index], frame))


def users_index(filenames: Sequence[str]) -> int | None:
    """Return which of a traceback's frames that is."""
    index = _index_to_show([("", each) for each in reversed(filenames)])
    return None if index is None else len(filenames) - 1 - index


def _calling_frame() -> tuple[FrameType, bool]:
    """Return the frame to show and True, or else the outermost frame and False."""
    frames: list[Any] = list(outwards(sys._getframe(1)))
    index = _index_to_show([(each.f_globals.get("__name__", ""), each.f_code.co_filename) for each in frames])
    return frames[-1 if index is None else index], index is not None


def is_handler_file(filename: str) -> bool:
    return "/monai/handlers/" in filename or "/ignite/handlers/" in filename


def handler_within(users: Frame, innermost: Frame) -> str:
    """Name an engine's handler that runs between two frames, since the user's line is then only `trainer.run()`."""
    between = itertools.takewhile(lambda each: each is not users, outwards(innermost))
    frames = [each for each in between if is_handler_file(each.f_code.co_filename)]
    if not frames:
        return ""
    handler = getattr(frames[-1], "f_locals", {}).get("self")  # a copy of a frame has no locals
    return f", through {frames[-1].f_globals.get('__name__') if handler is None else type(handler).__name__}"


def calling_line() -> Line | None:
    """Return the line of the user's code, or of the installed program, that led to this call."""
    frame, found = _calling_frame()
    if not found:
        return None
    return Line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name + handler_within(frame, sys._getframe()))


def user_line() -> str:
    """Describe `calling_line`. Empty if there is none."""
    line = calling_line()
    return describe_line(*line) if line else ""


def call_site() -> str:
    """Return a name for all of the user's lines that led to this call, which is the same on every rank."""
    lines = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("safeddp.launcher."):
            break  # what is around launch differs between a rank that it starts and one that runs in its task
        if not is_library(frame):
            lines.append((frame.f_code.co_name, line))
    return str(zlib.crc32(repr(lines).encode()))


warning_listeners: list[Callable[[str, Line, bool], None]] = []  # which the script's filters do not affect


def emit_warning(message: str, line: Line, is_users: bool, namespace: dict[str, Any]) -> None:
    """Every warning of safeddp's goes through here. `namespace` holds the globals of that line's module."""
    for listener in warning_listeners:
        listener(message, line, is_users)
    module, registry = namespace.get("__name__", "<unknown>"), namespace.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, SafeDDPWarning, line.filename, line.number, module, registry)


def warn(message: str) -> None:
    """Warn at the user's line. Python's default filter shows the same text there once."""
    frame, found = _calling_frame()
    emit_warning(message, Line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name), found, frame.f_globals)


def name_ranks(ranks: Iterable[int]) -> str:
    """Return e.g. `rank 2` or `ranks 0, 2-5`."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def by_rank(texts: Iterable[tuple[int, str]]) -> str:
    """Return one indented line for each distinct text, led by the ranks that it holds for."""
    groups: dict[str, list[int]] = {}
    for rank, text in texts:
        groups.setdefault(text, []).append(rank)
    rows = [(name_ranks(ranks), text) for text, ranks in groups.items()]
    width = max(len(who) for who, _ in rows)
    return "\n".join(f"  {who:<{width}}   {text}" for who, text in rows)


def some(names: Sequence[str], limit: int = 8) -> str:
    """List the first few names, and count the rest."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
