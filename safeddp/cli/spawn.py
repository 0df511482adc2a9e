"""How a script starts its ranks under the `safeddp` command: mp.spawn becomes `launch`."""

from collections.abc import Callable, Iterable
from concurrent import futures
from functools import partial

import torch

import safeddp
from safeddp.distributed import ranks
from safeddp.errors import LaunchError
from safeddp.patching.patcher import Function, Patcher


class _Running:
    """What `mp.spawn(join=False)` returns, as far as scripts use it."""

    def __init__(self, job: Callable[[], object]) -> None:
        self._future = futures.ThreadPoolExecutor(1).submit(job)

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        done = bool(futures.wait([self._future], timeout).done)
        if done:
            self._future.result()
        return done


def _start_processes(
    original: Function,
    /,
    fn: Callable[..., object],
    args: Iterable[object] = (),
    nprocs: int = 1,
    join: bool = True,
    *_: object,
    **__: object,
) -> _Running | None:
    if (session := ranks.session()) is not None and session.is_spawned:
        raise LaunchError("This script spawns its own ranks. Leave --nprocs out.")
    if nprocs == 0:
        raise LaunchError(
            "The script spawns 0 ranks, so nothing would run. It probably counts the GPUs, and none is visible. To "
            "try it without any, use: safeddp rehearse --gpus 2"
        )
    job = partial(safeddp.launch, fn, tuple(args), nprocs)
    if not join:
        return _Running(job)
    job()
    return None


def replace_spawn(patch: Patcher) -> None:
    patch.wrap(torch.multiprocessing, "start_processes", _start_processes)
