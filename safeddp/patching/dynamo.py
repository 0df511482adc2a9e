"""Keeping safeddp's own code out of torch.compile's graphs, without the seconds that importing the compiler takes."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., object])


def runs_eagerly(*, callees_too: bool) -> Callable[[F], F]:
    """Mark a function that compilation must not start at. Unlike a graph break, fullgraph=True allows this."""

    def mark(function: F) -> F:
        frames: Any = torch._C._dynamo.eval_frame
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(
            function.__code__, frames._FrameExecStrategy(skip, skip if callees_too else default)
        )
        return function

    return mark


def graph_break(function: F) -> F:
    """Return `function` in a form that torch.compile calls and does not trace."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function
