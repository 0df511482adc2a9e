"""What the command line sets, and wants to know, about a `launch` that the script itself calls."""

from collections.abc import Callable
from typing import Any

options: dict[str, Any] = {}  # from flags, which overrule the call's own
before_launch: Callable[[], Any] | None = None  # frees a task that was taken for a rank, to start its node's
before_rank: Callable[[], Any] | None = None  # pickled, and called in each new rank before all else
virtual_gpus = 0  # in a rehearsal, the node's; the ranks are on the CPU

# A script may catch the errors that these hear of.
on_wrong_gpu: Callable[[str, str], Any] | None = None
on_failure: Callable[[Exception], Any] | None = None

job_sizes: list[int] = []
inside_rank = False
