"""Inverting a transform that a copy of it applied, in a loader worker or in the process that called launch."""

import multiprocessing
import sys
from collections.abc import Mapping

from safeddp.distributed import ranks
from safeddp.patching.patcher import Function, Patcher


def match_copies_by_name(patch: Patcher) -> None:
    """MONAI knows a transform by its `id`. It accepts the class name only where the start method is "spawn".

    That holds under mp.spawn. It does not in a rank that `launch` has started, nor with Python 3.14's fork server.
    """
    module = sys.modules["monai.transforms.inverse"]
    keys = module.TraceKeys

    def check(original: Function, self: object, /, transform: Mapping[str, object]) -> None:
        is_spawned = (session := ranks.session()) is not None and session.is_spawned
        has_copies = is_spawned or multiprocessing.get_start_method(allow_none=True) == "forkserver"
        is_copy = has_copies and transform.get(keys.CLASS_NAME) == type(self).__name__
        original(self, {**transform, keys.ID: id(self)} if is_copy else transform)

    patch.wrap(module.TraceableTransform, "check_transforms_match", check)
