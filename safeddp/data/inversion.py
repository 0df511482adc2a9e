"""Inverting a transform that a copy of it applied, in a loader worker or in the process that called launch."""

import multiprocessing
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from safeddp.patching import patches


def copies_may_invert(module: Any, was_spawned: bool = False) -> AbstractContextManager[None]:
    """MONAI knows a transform by its address. It accepts the class name only where the start method is "spawn".

    That holds under mp.spawn. It does not in a rank that `launch` has started, nor with Python 3.14's fork server.
    """
    keys = module.TraceKeys

    def check(original: Any, self: Any, /, transform: Mapping[str, Any]) -> None:
        has_copies = was_spawned or multiprocessing.get_start_method(allow_none=True) == "forkserver"
        is_copy = has_copies and transform.get(keys.CLASS_NAME) == type(self).__name__
        original(self, {**transform, keys.ID: id(self)} if is_copy else transform)

    return patches.wrapped(module.TraceableTransform, "check_transforms_match", check)
