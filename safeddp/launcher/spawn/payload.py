"""The worker and its arguments: checking them in the caller, and packing them for the ranks."""

import inspect
import linecache
import os
import sys
from collections.abc import Callable
from multiprocessing import context as mp_context
from multiprocessing.reduction import ForkingPickler
from types import CodeType
from typing import Any, NamedTuple

import torch

from safeddp.errors import LaunchError
from safeddp.utils import pickling
from safeddp.utils.messages import warn

MISSING_GUARD = (
    "launch() runs when the script is imported, and every rank imports the script again. Put the call, and whatever "
    "else should run once, under\n    if __name__ == '__main__':"
)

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
    try:
        signature = inspect.signature(worker, follow_wrapped=False)  # a decorator may supply arguments itself
    except ValueError:
        return
    try:
        signature.bind(0, *args)
    except TypeError as error:
        raise LaunchError(
            f"{name}{signature} cannot take the local rank and the {len(args)} value(s) in args: {error}. "
            f"Each rank calls {name}(local_rank, *args); change its parameters or args."
        ) from None


def check_main_guard() -> None:
    """Refuse a script that plainly has no guard. The ranks find the other cases, but run its top level to do so."""
    if not pickling.main_origin():
        return
    main, frame = vars(sys.modules["__main__"]), inspect.currentframe()
    while frame is not None:
        if frame.f_globals is main and frame.f_code.co_name == "<module>" and not _may_guard(frame.f_code):
            raise LaunchError(f"{frame.f_code.co_filename}:{frame.f_lineno}: {MISSING_GUARD}")
        frame = frame.f_back


def _may_guard(code: CodeType) -> bool:
    constants = code.co_consts
    if any(isinstance(each, str) and each in ("__main__", "__mp_main__", "MainProcess") for each in constants):
        return True
    return any(_may_guard(each) for each in constants if isinstance(each, CodeType))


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
        parts = {"main_worker": worker, **{f"args[{index}]": value for index, value in enumerate(args)}}
        raise LaunchError(
            f"{_unpicklable_part(parts) or 'args'} cannot be pickled, so it cannot reach the ranks: {error}. "
            "Create it inside the worker, and pass only what that takes, such as a path."
        ) from error
    finally:
        mp_context.set_spawning_popen(None)


def _unpicklable_part(parts: dict[str, Any], depth: int = 4) -> str | None:
    """Name the innermost part that cannot be pickled, such as `args[0].writer`."""
    for name, value in parts.items():
        try:
            pickling.dumps(value, _PayloadPickler)
        except Exception:
            if isinstance(value, (dict, list, tuple)):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                inner = {f"{name}[{key!r}]": each for key, each in items}
            else:
                inner = {f"{name}.{key}": each for key, each in getattr(value, "__dict__", {}).items()}
            return (_unpicklable_part(inner, depth - 1) if depth else None) or f"{name} ({type(value).__name__})"
    return None
