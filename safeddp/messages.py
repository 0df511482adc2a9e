"""The parts of a message: the user's own line, and readable lists."""

import linecache
import os
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from types import FrameType

from safeddp.errors import SafeDDPWarning

_LIBRARIES = {"safeddp", "torch", "monai", "ignite", "torchmetrics", "lightning", "pytorch_lightning", "tqdm"}
_LIBRARIES |= {"lightning_fabric", "lightning_utilities"}
_STDLIB = sysconfig.get_path("stdlib") + os.sep

listeners: list[Callable[[str, str], object]] = []  # each gets every warning's line and text, whatever the filters


@cache
def _is_library(module: str, filename: str) -> bool:
    if module.partition(".")[0] in _LIBRARIES or filename.startswith("<frozen"):
        return True
    return filename.startswith(_STDLIB) and "-packages" not in filename


def is_library(frame: FrameType) -> bool:
    return _is_library(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)


def is_library_file(filename: str) -> bool:
    """The same from a path alone, as in another process's traceback."""
    if filename.startswith(os.path.dirname(__file__) + os.sep) or filename == "<string>":
        return True
    return _is_library(filename.rpartition("-packages" + os.sep)[2].partition(os.sep)[0], filename)


def user_frame() -> FrameType:
    """Return the innermost frame of the user's own code, or the outermost frame if there is none."""
    frame = sys._getframe(1)
    while frame.f_back and is_library(frame):
        frame = frame.f_back
    return frame


def describe_line(filename: str, line: int, function: str) -> str:
    """Return e.g. `train.py:88 in validate    dice.aggregate()`."""
    source = linecache.getline(filename, line).strip()
    return f"{os.path.basename(filename)}:{line} in {function}    {source}".rstrip()


def user_line() -> str:
    """Describe the line of the user's code that led to this call."""
    frame = user_frame()
    return describe_line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def warner() -> Callable[[str], None]:
    """Return a function that warns at the user's current line, whenever and from whichever thread it is called."""
    frame = user_frame()
    registry = frame.f_globals.setdefault("__warningregistry__", {})
    place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "<unknown>"), registry
    function = frame.f_code.co_name

    def give(message: str) -> None:
        for listener in listeners:
            listener(describe_line(*place[:2], function), message)
        warnings.warn_explicit(message, SafeDDPWarning, *place)

    return give


def warn(message: str) -> None:
    """Warn at the user's line. Python's default filter shows the same text there once."""
    warner()(message)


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
    """Join the first few names, and count the rest."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
