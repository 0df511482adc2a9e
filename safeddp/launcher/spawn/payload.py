"""The worker and its arguments: checking them in the caller, and packing them for the ranks."""

import inspect
import linecache
import os
import sys
from collections.abc import Callable
from multiprocessing import context as mp_context
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from safeddp.errors import LaunchError
from safeddp.utils import pickling
from safeddp.utils.messages import warn

COPIED_FROM_GPU = (
    "main_worker or args holds a CUDA tensor. Each rank gets a copy on its own GPU, where mp.spawn would share the "
    "original, so what a rank writes into it reaches nobody else. Return results from main_worker, and pass CPU "
    "tensors to end this warning."
)


class Payload(NamedTuple):
    data: bytes
    descriptors: list[int]  # which each rank must inherit


def check_worker(worker: object, args: object) -> None:
    if not callable(worker):
        raise LaunchError(f"main_worker must be a function, but it is {worker!r:.80}. Pass it without calling it.")
    if not isinstance(args, (tuple, list)):
        raise LaunchError(f"args must be a tuple, but it is a {type(args).__name__}. Write args=(args,), with a comma.")
    name = getattr(worker, "__name__", type(worker).__name__)
    if inspect.iscoroutinefunction(worker) or inspect.isgeneratorfunction(worker):
        raise LaunchError(f"{name} is async or yields, so calling it runs nothing. Pass a plain function.")


class _Inherited(NamedTuple):
    fd: int

    def detach(self) -> int:
        return os.dup(self.fd)  # the caller closes it, and two views of one tensor both ask


class _Spawning:
    """Tells multiprocessing that a child is being started, without which its queues and locks refuse to be pickled."""

    DupFd = _Inherited

    def __init__(self) -> None:
        self.descriptors: list[int] = []

    def duplicate_for_child(self, fd: int) -> int:
        self.descriptors.append(fd)
        return fd


class _Cells:
    """Pickled last, it gives a rank the names and source lines of what came before it from a notebook's cells.

    Plain pickle looks a class up by name, and tracebacks read the lines.
    """

    def __init__(self) -> None:
        self._names: dict[str, Any] = {}
        self._lines: dict[str, list[str]] = {}

    def add(self, definition: Any) -> None:
        name = definition.__qualname__
        if getattr(sys.modules["__main__"], name, None) is definition:
            self._names[name] = definition
        if inspect.isfunction(definition):
            self._lines[definition.__code__.co_filename] = linecache.getlines(definition.__code__.co_filename)

    def reduce(self) -> Any:
        return _install_cells, (self._names, self._lines)


def _install_cells(names: dict[str, Any], lines: dict[str, list[str]]) -> None:
    vars(sys.modules["__main__"]).update(names)
    linecache.cache.update({name: (sum(map(len, text)), None, text, name) for name, text in lines.items()})


class _PayloadPickler(pickling.Pickler):
    """Shares what the user shared, and copies the rest.

    mp.spawn shares every tensor. A dataset then costs a descriptor per tensor, and CPU ranks all step one model.
    """

    cells: "_Cells | None" = None
    has_warned = False

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, _Cells):
            return (self.cells or obj).reduce()
        if pickling.is_from_cell(obj):
            self.cells = self.cells or _Cells()
            self.cells.add(obj)
        reduce = ForkingPickler._extra_reducers.get(type(obj))  # type: ignore[attr-defined]
        if isinstance(obj, torch.Tensor):
            if obj.is_cuda and not self.has_warned:
                self.has_warned = True
                warn(COPIED_FROM_GPU)
            if obj.device.type != "cpu" or obj.layout != torch.strided or not _is_shared(obj):
                return NotImplemented
            return _rebuild_shared, (bytes(ForkingPickler.dumps(obj)),)
        if reduce is not None and not type(obj).__module__.startswith("torch") and not inspect.isroutine(obj):
            return reduce(obj)
        return super().reducer_override(obj)


def _is_shared(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and tensor.is_shared()


def _rebuild_shared(data: bytes) -> Any:
    return ForkingPickler.loads(data)


def pack(worker: Callable[..., object], args: tuple[object, ...]) -> Payload:
    for value in args:  # scripts for mp.spawn pass a tensor for the ranks to write their results into
        if type(value) is torch.Tensor and value.layout == torch.strided and not value.requires_grad:
            value.share_memory_()
    spawning = _Spawning()
    mp_context.set_spawning_popen(spawning)  # type: ignore[arg-type]
    try:
        return Payload(pickling.dumps((worker, args, _Cells()), _PayloadPickler), spawning.descriptors)
    except Exception as error:
        raise LaunchError(
            f"main_worker or args cannot be pickled, so it cannot reach the ranks: {error}. "
            "Create that object inside the worker, and pass only what it is made from, such as a path."
        ) from error
    finally:
        mp_context.set_spawning_popen(None)
