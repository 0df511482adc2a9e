"""What NCCL needs that gloo does not: a GPU for each barrier, a safe timeout, and a way out after a failure."""

import inspect
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from safeddp import ranks
from safeddp.monitor.local.flight_recorder import is_idle, nccl_backend
from safeddp.patching import patches

ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
ABORT_THEN_EXIT, EXIT = "1", "3"
IDLE_SECONDS = 2  # for calls that were queued just before the exception


def barriers_on_own_gpu() -> AbstractContextManager[None]:
    """Before any other collective, torch guesses a barrier's GPU from the global rank."""
    device, signature = ranks.context().device, inspect.signature(dist.barrier)

    def barrier(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if device.type == "cuda":
            given = signature.bind(*args, **kwargs).arguments
            group = given.get("group") or dist.group.WORLD
            # A group with gloo beside NCCL waits on the CPU.
            on_gpu = isinstance(group, dist.ProcessGroup) and dist.get_backend(group) in ("nccl", "cuda:nccl")
            if on_gpu and given.get("device_ids") is None:
                return original(**{**given, "device_ids": [device.index]})
        return original(*args, **kwargs)

    return patches.wrapped(dist, "barrier", barrier)


@contextmanager
def timeouts_end_the_rank() -> Iterator[None]:
    """torchrun asks torch to abort NCCL before it ends a rank. That frees the main thread, with wrong data."""

    def make_group(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        mode = os.environ.get(ERROR_HANDLING, os.environ.get(ERROR_HANDLING.removeprefix("TORCH_")))
        with patches.environment({ERROR_HANDLING: EXIT} if mode == ABORT_THEN_EXIT else {}):
            return original(*args, **kwargs)

    with (
        patches.wrapped(distributed_c10d, "_new_process_group_helper", make_group),
        patches.wrapped(distributed_c10d, "split_group", make_group),
    ):
        yield


class Teardown:
    """Destroying an NCCL group waits for the node's other ranks, which a rank with an exception must not do.

    Aborting at once would be wrong too: the script may yet handle the exception, and read what a call was computing.
    So the group leaves torch's tables, and stays connected until the outcome is known.
    """

    def __init__(self) -> None:
        self._groups: list[dist.ProcessGroup] = []

    def postponed(self) -> AbstractContextManager[None]:
        def shutdown(original: Callable[..., None], group: dist.ProcessGroup, /) -> None:
            if nccl_backend(group) is None:
                original(group)
            else:
                self._groups.append(group)

        return patches.wrapped(dist.ProcessGroup, "shutdown", shutdown)

    def abort_idle(self) -> None:
        """That loses nothing, and frees the peers that are destroying the same groups while the job goes on."""
        deadline = time.monotonic() + IDLE_SECONDS
        while not all(map(is_idle, self._groups)) and time.monotonic() < deadline:
            time.sleep(0.05)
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
            backend._group_start()  # as one call, since one group's abort may wait for another's kernel
            for group in groups:
                group.abort()
            backend._group_end()
