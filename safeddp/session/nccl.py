"""What NCCL needs that gloo does not: a GPU for each barrier, a safe timeout, and a way out after a failure."""

import inspect
import os
import time
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from safeddp.compat.torch_names import nccl_backend
from safeddp.diagnostics.desync.local.flight_recorder import is_idle
from safeddp.distributed import ranks
from safeddp.patching.patcher import Function, Patcher
from safeddp.utils import timing

ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
ABORT_THEN_EXIT, EXIT = "1", "3"


def bind_barriers(patch: Patcher) -> None:
    """Before any other collective, torch guesses a barrier's GPU from the global rank.

    https://github.com/pytorch/pytorch/issues/15051
    """
    device, signature = ranks.context().device, inspect.signature(dist.barrier)

    def barrier(original: Function, /, *args: object, **kwargs: object) -> Any:
        if device.type == "cuda":
            given = signature.bind(*args, **kwargs).arguments
            group = given.get("group") or dist.group.WORLD
            # A group with gloo beside NCCL waits on the CPU.
            on_gpu = isinstance(group, dist.ProcessGroup) and dist.get_backend(group) in ("nccl", "cuda:nccl")
            if on_gpu and given.get("device_ids") is None:
                return original(**{**given, "device_ids": [device.index]})
        return original(*args, **kwargs)

    patch.wrap(dist, "barrier", barrier)


def exit_on_timeout(patch: Patcher) -> None:
    """torchrun asks torch to abort NCCL before it ends a rank. That frees the main thread, with wrong data."""

    def make_group(original: Function, /, *args: object, **kwargs: object) -> Any:
        mode = os.environ.get(ERROR_HANDLING, os.environ.get(ERROR_HANDLING.removeprefix("TORCH_")))
        with Patcher() as meanwhile:
            meanwhile.set_env({ERROR_HANDLING: EXIT} if mode == ABORT_THEN_EXIT else {})
            return original(*args, **kwargs)

    patch.wrap(dist.distributed_c10d, "_new_process_group_helper", make_group)
    patch.wrap(distributed_c10d, "split_group", make_group)


class Teardown:
    """Destroying an NCCL group waits for the node's other ranks, which a rank with an exception must not do.

    Aborting at once would be wrong too: the script may yet handle the exception, and read what a call was computing.
    So the group leaves torch's tables, and stays connected until the outcome is known.
    https://github.com/pytorch/pytorch/issues/196968
    """

    def __init__(self) -> None:
        self._groups: list[dist.ProcessGroup] = []

    def postponed(self) -> Patcher:
        def shutdown(original: Function, group: dist.ProcessGroup, /) -> None:
            if nccl_backend(group) is None:
                original(group)
            else:
                self._groups.append(group)

        patch = Patcher()
        patch.wrap(dist.ProcessGroup, "shutdown", shutdown)
        return patch

    def abort_idle(self) -> None:
        """Abort the groups with no call in flight. That loses nothing, and frees peers that are destroying them."""
        deadline = time.monotonic() + timing.NCCL_IDLE_WAIT
        while not all(map(is_idle, self._groups)) and time.monotonic() < deadline:
            time.sleep(timing.POLL)
        for group in [each for each in self._groups if is_idle(each)]:
            self._groups.remove(group)
            group.abort()

    def finish(self) -> None:
        while self._groups:
            self._groups.pop(0).shutdown()

    def abort(self) -> None:
        groups, self._groups = self._groups, []
        if groups:
            backend = nccl_backend(groups[0])
            backend._group_start()  # type: ignore[union-attr]  # as one call: one abort may wait for another's kernel
            for group in groups:
                group.abort()
            backend._group_end()  # type: ignore[union-attr]
