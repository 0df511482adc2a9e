"""The table of everything that safeddp changes in torch and MONAI, and the means to apply and undo an entry."""

import atexit
import difflib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType
from typing import Any, NamedTuple

from safeddp.compiling import runs_eagerly
from safeddp.errors import LaunchError
from safeddp.imports import after_import
from safeddp.messages import warn

DISABLE = "SAFEDDP_DISABLE"


class Entry(NamedTuple):
    target: str
    reason: str


TABLE = {
    "process_group": Entry(
        "`init_process_group`, `destroy_process_group`",
        "A script's own call joins the running group, where torch would refuse a second one.",
    ),
    "desync_monitor": Entry(
        "every process group's collectives, `new_group`, `destroy_process_group`",
        "Ranks that disagree end the job with a report, and a late rank earns a notice.",
    ),
    "job_watch": Entry(
        "`os._exit`, and SIGABRT in gloo ranks that span nodes",
        "Under torchrun, SLURM and MPI and across nodes, ranks hear of a desync, a failure or a loss elsewhere.",
    ),
    "model_check": Entry(
        "the constructor of DDP",
        "Models that differ between ranks are reported by parameter.",
    ),
    "own_gpu": Entry(
        "`cuda.set_device`, `accelerator.set_device_index`, `Module.cuda`, `Module.to`, DDP's `device_ids`",
        "Choosing another rank's GPU is an error at that line.",
    ),
    "collective_gpu": Entry(
        "the argument check of `torch.distributed`'s collectives",
        "Sending a tensor that is on another rank's GPU is an error at that line.",
    ),
    "thread_gpu": Entry(
        "`threading.Thread`",
        "A new thread starts on the rank's GPU, where CUDA would give it GPU 0.",
    ),
    "worker_gpu": Entry(
        "a DataLoader's spawned workers",
        "One that uses CUDA starts on the rank's GPU.",
    ),
    "load_location": Entry(
        "`torch.load` with no `map_location`",
        "Tensors saved from any GPU load on the rank's own device.",
    ),
    "plain_data": Entry(
        "the classes that `torch.load` allows with `weights_only`",
        "numpy values, `argparse.Namespace`, paths and MetaTensors load, with no code run.",
    ),
    "empty_load_warning": Entry(
        "`Module.load_state_dict`",
        "A call with `strict=False` that matches no key earns a warning.",
    ),
    "sync_batchnorm": Entry(
        "`SyncBatchNorm.convert_sync_batchnorm`, and `SyncBatchNorm` layers given to DDP",
        "They become safeddp's layers, which take MetaTensors and run on CPU too.",
    ),
    "loader_shutdown": Entry(
        "the clean-up of an abandoned DataLoader iterator",
        "It no longer holds an exception back for 5 s per busy worker.",
    ),
    "loader_seeds": Entry(
        "the start of each pass over a DataLoader",
        "MONAI's random transforms draw differently for each rank, worker and epoch.",
    ),
    "set_epoch_warning": Entry(
        "DataLoader iterators, `DistributedSampler.set_epoch`",
        "A shuffling sampler that repeats its order earns one warning.",
    ),
    "padding_warning": Entry(
        "DataLoader iterators, `autograd.backward`",
        "Evaluating through a sampler that pads earns one warning.",
    ),
    "metric_states": Entry(
        "torchmetrics' `Metric.sync`",
        "`compute()` is right with unequal and empty list states.",
    ),
    "ignite_rank": Entry(
        "Ignite's first look at the process group",
        "It is no longer a collective, so one rank may make it alone.",
    ),
    "batch_transport": Entry(
        "the way a DataLoader's workers send batches, and spawned ones receive the dataset",
        "It needs no descriptor per tensor and no `/dev/shm`.",
    ),
    "worker_deaths": Entry(
        "torch's errors about a dead loader worker",
        "They come at once, give the status, and say when it looks like the out-of-memory killer.",
    ),
    "thread_loader_errors": Entry(
        "MONAI's `ThreadBuffer`, and so `ThreadDataLoader`",
        "An error reaches the loop, where it used to end the epoch early.",
    ),
    "worker_signals": Entry(
        "SIGTERM and SIGUSR1 in a DataLoader's workers",
        "The workers live until their rank ends them, so that it can save first.",
    ),
    "stop_signals": Entry(
        "SIGTERM and SIGUSR1 in a rank, from its first `should_stop()`",
        "They make `should_stop()` true, and no longer end the process.",
    ),
    "descriptor_limit": Entry(
        "the soft limit on open files",
        "It is raised to the hard limit, which needs no sudo.",
    ),
}

_applied: dict[str, ExitStack] = {}


def disabled(names: Iterable[str] | str = ()) -> frozenset[str]:
    """Return `names` together with those in SAFEDDP_DISABLE, having checked that the table has them."""
    given = names if isinstance(names, str) else ",".join(map(str, names))
    found = set()
    for source, text in (("disable", given), (DISABLE, os.environ.get(DISABLE, ""))):
        for name in text.replace(",", " ").split():
            if name not in TABLE:
                guess = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, TABLE, 1))
                raise LaunchError(f"{source} names {name!r}, which is unknown.{guess} Choose from: {', '.join(TABLE)}.")
            found.add(name)
    return frozenset(found)


def disabling(names: Iterable[str]) -> dict[str, str]:
    """Return the environment that switches `names` off, in child processes too."""
    return {DISABLE: ",".join(sorted(names))} if names else {}


def apply(name: str, change: Callable[[], AbstractContextManager[Any]]) -> None:
    """Enter `change()` as the table's entry `name`, unless that is on already or switched off."""
    if name not in _applied and name not in disabled():
        stack = ExitStack()
        if _enter(stack, name, change):
            _applied[name] = stack


def _enter(stack: ExitStack, name: str, change: Callable[[], AbstractContextManager[Any]]) -> bool:
    target = TABLE[name].target
    try:
        stack.enter_context(change())
    except (AttributeError, ImportError) as moved:
        warn(f"The protection {name!r} is off, because this version has moved a part of {target}: {moved}")
        return False
    return True


def apply_on_import(name: str, module: str, change: Callable[[Any], AbstractContextManager[Any]]) -> None:
    """Like `apply`, for `change(module)`, but wait for the script to import that: doing it here would take seconds."""

    @contextmanager
    def waiting() -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(after_import(module, lambda loaded: _enter(stack, name, lambda: change(loaded))))
            yield

    apply(name, (lambda: change(sys.modules[module])) if module in sys.modules else waiting)


def applied() -> list[str]:
    return list(_applied)


def undo(name: str) -> None:
    if name in _applied:
        _applied.pop(name).close()


@atexit.register  # left to Python's own teardown, the entries would be undone after the modules that they need are gone
def _undo_all_but(kept: Iterable[str] = ()) -> None:
    for name in reversed(applied()):
        if name not in kept:
            undo(name)


@contextmanager
def restoring() -> Iterator[None]:
    """On exit, undo the entries that were applied inside."""
    before = applied()
    try:
        yield
    finally:
        _undo_all_but(before)


@contextmanager
def replaced(owner: Any, name: str, new: Any) -> Iterator[None]:
    """Put `new` in place of an attribute of a class or module."""
    old = inspect.getattr_static(owner, name)
    inherited = name not in vars(owner)
    _rebind(owner, name, old, new)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            _rebind(owner, name, new, old)


def _rebind(owner: Any, name: str, old: Any, new: Any) -> None:
    setattr(owner, name, new)
    if isinstance(owner, ModuleType):  # `from torch.distributed import init_process_group` made copies of the name
        for module in list(sys.modules.values()):
            if issubclass(type(module), ModuleType):
                namespace = object.__getattribute__(module, "__dict__")  # any other way would load a lazy module
                if namespace.get(name) is old:
                    namespace[name] = new


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send calls of a function or method to `wrapper(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    @runs_eagerly(callees_too=False)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return replaced(owner, name, call)


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables, and put back what they were."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
