"""Keeping safeddp's own code out of torch.compile's graphs, without the seconds that importing the compiler takes."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def runs_eagerly(*, callees_too: bool) -> Callable[[F], F]:
    """Mark a function that compilation must not start at. Unlike a graph break, fullgraph=True allows this."""

    def mark(function: F) -> F:
        with contextlib.suppress(AttributeError, ImportError):  # unmarked, it costs a graph break and no more
            from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

            callees = _FrameAction.SKIP if callees_too else _FrameAction.DEFAULT
            set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, callees))
        return function

    return mark


def graph_break(function: F) -> F:
    """Return `function` in a form that torch.compile calls and does not trace."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function
