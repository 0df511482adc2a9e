"""Keeping safeddp's own code out of torch.compile's graphs, without the seconds that importing the compiler takes."""

from collections.abc import Callable
from typing import TypeVar

import torch

from safeddp.compat import torch_core, usable

F = TypeVar("F", bound=Callable[..., object])


def runs_eagerly(*, callees_too: bool) -> Callable[[F], F]:
    """Mark a function that compilation must not start at. Unlike a graph break, fullgraph=True allows this."""

    def mark(function: F) -> F:
        if usable(torch_core.COMPILE_MARKS):  # unmarked, it costs a graph break and no more
            action = torch_core.frame_action.value
            strategy = torch_core.frame_strategy(action.SKIP, action.SKIP if callees_too else action.DEFAULT)
            torch_core.set_frame_strategy(function.__code__, strategy)
        return function

    return mark


def graph_break(function: F) -> F:
    """Return `function` in a form that torch.compile calls and does not trace."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function
