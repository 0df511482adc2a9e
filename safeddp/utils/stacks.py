"""Reading another thread's stack without holding its frames.

A held frame keeps its locals when its call returns, so they would be destroyed late and on the reader's thread. With
TorchScript's, that is a segfault: https://github.com/pytorch/pytorch/pull/160386

So only built-in iterators touch the frames, inside one call of `list`. That runs no bytecode, so it keeps the GIL.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import accumulate, chain, cycle, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class FrameCopy(NamedTuple):
    """Where a frame stood. It has a frame's names, so `traceback` takes it for one. Its code only has names."""

    f_code: CodeType
    f_lineno: int  # 0 where Python has none, as at the jump that ends a loop
    f_lasti: int
    f_globals: dict[str, Any]
    f_back: "FrameCopy | None"


Frame = FrameType | FrameCopy

# Reading `f_code` calls the audit hooks, and one in Python, as filelock's is, lets other threads run.
_READERS = partial(repr), partial(attrgetter(*FrameCopy._fields[1:-1]))


@lru_cache(4096)
def _code_like(described: str) -> CodeType:
    """Return a stand-in with the file and the name of a frame's code, from the end of the frame's repr."""
    filename, _, rest = described.rpartition(", line ")
    name = rest.partition(", code ")[2].removesuffix(">")
    # Not by literal_eval: on some Pythons, a second `ast.parse` at the same time makes the script's own fail.
    (path,) = compile(filename, "", "eval").co_consts
    return compile("", path, "exec").replace(co_name=name)


def outwards(frame: Frame | None) -> Iterator[Frame]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _lazily(function: Callable[[], T]) -> Iterator[T]:
    return starmap(function, [()])


def _all_at_once(values: Iterator[T]) -> list[T]:
    """Before Python 3.12, any allocation may start a collection, whose finalizers let other threads run.

    Inside `_current_frames` that can also deadlock: https://github.com/python/cpython/issues/106883
    """
    if not gc.isenabled():
        return list(values)
    return list(chain(filter(None, _lazily(gc.disable)), values, filter(None, _lazily(gc.enable))))


def thread_ids() -> list[int]:
    """Return the threads that are running Python code, also those that `threading` did not start."""
    return _all_at_once(chain.from_iterable(_lazily(sys._current_frames)))


def innermost_frame(thread: int) -> FrameCopy | None:
    """Return a copy of a thread's stack, or None if it runs no Python code."""
    innermost = map(methodcaller("get", thread), _lazily(sys._current_frames))
    frames = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))
    each_twice = chain.from_iterable(map(repeat, frames, repeat(2)))
    call: Callable[..., Any] = partial.__call__  # operator.call, which Python 3.10 lacks
    copy, read = None, _all_at_once(map(call, cycle(_READERS), each_twice))
    for text, (line, offset, names) in zip(read[-2::-2], read[::-2], strict=True):
        copy = FrameCopy(_code_like(text.partition(", file ")[2]), line or 0, offset, names, copy)
    return copy
