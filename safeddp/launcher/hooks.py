"""What the command line sets, and wants to know, about a `launch` that the script itself calls."""

from collections.abc import Callable
from typing import Any

before_rank: Callable[[], Any] | None = None  # pickled, and called in each new rank before all else
virtual_gpus = 0  # in a rehearsal, the node's; the ranks are on the CPU
on_wrong_gpu: Callable[[str, str], Any] | None = None  # gets the line and the text, since a script may catch the error

jobs_begun = 0
inside_rank = False
