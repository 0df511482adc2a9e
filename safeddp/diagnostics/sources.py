"""The patches through which the observer sees the script. Each is installed once, for all checks that follow it."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from safeddp.diagnostics.desync.local.hooks import operation_of
from safeddp.diagnostics.events import IterationStats, Save
from safeddp.diagnostics.observer import Observer
from safeddp.distributed import ranks
from safeddp.model import wrapper
from safeddp.patching.dynamo import runs_eagerly
from safeddp.patching.import_hooks import after_import
from safeddp.patching.patcher import Function, Patcher
from safeddp.utils.messages import calling_line

_PASS = "_safeddp_pass"
_starting = threading.local()  # the pass whose iterator this thread is making, which may prefetch already


def passes(patch: Patcher, observer: Observer) -> None:
    @runs_eagerly(callees_too=True)
    def begin(original: Function, loader: DataLoader, /) -> object:
        started = _starting.started = observer.safely(observer.new_pass, loader)
        try:
            iterator = original(loader) if started is None else observer.fetch(started.stats, original, loader)
        finally:
            _starting.started = None
        if isinstance(iterator, _BaseDataLoaderIter):
            setattr(iterator, _PASS, started)
            if started is not None:
                observer.safely(observer.emit, "pass_began", started, loader)
        return iterator

    @runs_eagerly(callees_too=True)
    def take(original: Function, iterator: object, /) -> object:
        if (started := vars(iterator).get(_PASS)) is None:
            return original(iterator)
        observer.safely(observer.emit, "batch_wanted", started)
        observer.after_event()
        observer.requests[thread := threading.get_ident()] = started, iterator
        try:
            batch = observer.fetch(started.stats, original, iterator)
        finally:
            observer.requests.pop(thread, None)
        observer.safely(observer.note_batch, started, batch)
        return batch

    patch.wrap(DataLoader, "__iter__", begin)
    patch.wrap(_BaseDataLoaderIter, "__next__", take)


def buffers(patch: Patcher, observer: Observer) -> None:
    """With MONAI's ThreadBuffer or ThreadDataLoader, the loop waits for the buffer and not for the loader."""

    @runs_eagerly(callees_too=True)
    def iterate(original: Function, buffer: Any, /) -> Iterator[object]:
        started = getattr(buffer.src, _PASS, None)
        stats = started.stats if started else observer.safely(observer.new_stats, buffer.src, calling_line())
        stats = stats or IterationStats()
        with contextlib.closing(original(buffer)) as batches, contextlib.suppress(StopIteration):
            while True:
                yield observer.fetch(stats, next, batches)

    inner = patch.enter_context(Patcher())  # beneath the protections, since one returns a pass that must see the loop
    module = "monai.data.thread_buffer"
    patch.enter_context(after_import(module, lambda loaded: inner.wrap(loaded.ThreadBuffer, "__iter__", iterate)))


def evaluations(patch: Patcher, observer: Observer) -> None:
    def evaluate(original: Function, module: nn.Module, /) -> object:
        result = original(module)
        if not torch.compiler.is_compiling():
            observer.safely(observer.note_eval)
        return result

    patch.wrap(nn.Module, "eval", evaluate)


def waits(patch: Patcher, observer: Observer) -> None:
    @runs_eagerly(callees_too=True)
    def wait(original: Function, /, *args: object, **kwargs: object) -> object:
        if observer.waits >= observer.most_waits or torch.compiler.is_compiling():
            return original(*args, **kwargs)
        if not observer.safely(observer.begin, "ranks"):
            return original(*args, **kwargs)
        observer.waits += 1
        try:
            return original(*args, **kwargs)
        finally:
            observer.end()

    patch.replace(observer, "follows_waits", True)
    patch.wrap(dist.Work, "wait", wait)
    patch.wrap(DistributedDataParallel, "_distributed_broadcast_coalesced", wait)  # DDP's buffers, for which C++ waits
    if ranks.context().device.type == "cuda":  # NCCL runs a blocking call on the caller's stream, with no `wait`
        for name in filter(operation_of, list(vars(dist.ProcessGroup))):
            patch.wrap(dist.ProcessGroup, name, wait)


def indices(patch: Patcher, observer: Observer) -> None:
    def next_index(original: Function, iterator: object, /) -> object:
        drawn = original(iterator)
        if (started := getattr(_starting, "started", None) or vars(iterator).get(_PASS)) is not None:
            started.drawn.append(drawn)
            started.draws += 1
        return drawn

    patch.wrap(_BaseDataLoaderIter, "_next_index", next_index)


def epochs(patch: Patcher, observer: Observer) -> None:
    def set_epoch(original: Function, sampler: DistributedSampler, /, epoch: int) -> None:
        observer.safely(observer.emit, "epoch_set", sampler)
        original(sampler, epoch)

    patch.wrap(DistributedSampler, "set_epoch", set_epoch)


def forwards(patch: Patcher, observer: Observer) -> None:
    def build(original: Function, ddp: DistributedDataParallel, /, *args: object, **kwargs: object) -> None:
        original(ddp, *args, **kwargs)
        observer.safely(observer.model_of, ddp)

    @runs_eagerly(callees_too=False)
    def run(original: Function, ddp: DistributedDataParallel, /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling():
            return original(ddp, *args, **kwargs)
        forward = observer.safely(observer.begin_forward, ddp, _arguments(args, kwargs))
        try:
            output = original(ddp, *args, **kwargs)
        except RuntimeError as error:
            if forward is not None:
                observer.safely(observer.emit, "forward_failed", forward.model, error)
            raise
        finally:
            observer.open_forward = None
        if forward is not None:
            observer.safely(observer.end_forward, forward, output)
        return output

    patch.wrap(DistributedDataParallel, "__init__", build)
    patch.wrap(DistributedDataParallel, "forward", run)
    wrapper.method_handlers.append(run)  # for the model's other methods
    patch.callback(wrapper.method_handlers.remove, run)


@runs_eagerly(callees_too=True)
def _arguments(args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    is_method = len(args) == 1 and isinstance(args[0], partial)
    return (args[0].args, args[0].keywords) if is_method else (args, kwargs)  # type: ignore[attr-defined]


def backwards(patch: Patcher, observer: Observer) -> None:
    @runs_eagerly(callees_too=False)
    def backward(original: Function, /, tensors: object, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or observer.backwards_running:  # reentrant checkpointing nests them
            return original(tensors, *args, **kwargs)
        observer.safely(observer.begin_backward, tensors)
        observer.backwards_running += 1
        try:
            result = original(tensors, *args, **kwargs)
        except RuntimeError as error:
            observer.safely(observer.emit, "backward_failed", error)
            raise
        finally:
            observer.leave_backward()
        observer.safely(observer.end_backward)
        observer.after_event()
        return result

    patch.wrap(torch.autograd, "backward", backward)


def _is_inside_a_step() -> bool:
    """ZeRO, for one, steps an optimizer of its own first. A count of open steps would not survive an exception."""
    wrapper = sys._getframe(2)  # torch's, which calls the hooks
    frame = wrapper.f_back
    while frame is not None and frame.f_code is not wrapper.f_code:
        frame = frame.f_back
    return frame is not None


def steps(patch: Patcher, observer: Observer) -> None:
    @runs_eagerly(callees_too=True)
    def before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
        if not torch.compiler.is_compiling():
            observer.safely(observer.emit, "step_begins")

    @runs_eagerly(callees_too=True)
    def after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
        # Inside backward, an optimizer for each parameter steps before DDP has finished.
        if not (torch.compiler.is_compiling() or observer.backwards_running or _is_inside_a_step()):
            observer.safely(observer.note_step, optimizer)
            observer.after_event()

    @runs_eagerly(callees_too=False)
    def scaled_step(original: Function, scaler: Any, /, optimizer: object, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling():
            return original(scaler, optimizer, *args, **kwargs)
        before = observer.safely(observer.begin_scaled_step, scaler, optimizer)
        result = original(scaler, optimizer, *args, **kwargs)
        if before is not None:
            observer.safely(observer.end_scaled_step, *before)
        return result

    @runs_eagerly(callees_too=True)
    def note_module(module: nn.Module, name: str, parameter: object) -> None:
        if not torch.compiler.is_compiling():
            observer.modules[id(module)] = module  # to name a parameter that no DDP has

    patch.enter_context(register_optimizer_step_pre_hook(before_step))
    patch.enter_context(register_optimizer_step_post_hook(after_step))
    patch.enter_context(register_module_parameter_registration_hook(note_module))
    patch.wrap(torch.amp.GradScaler, "step", scaled_step)


def loads(patch: Patcher, observer: Observer) -> None:
    def load_state_dict(original: Function, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        observer.safely(observer.emit, "load_begins", module)
        return original(module, *args, **kwargs)

    patch.wrap(nn.Module, "load_state_dict", load_state_dict)


def averagers(patch: Patcher, observer: Observer) -> None:
    def build(original: Function, averager: object, /, *args: object, **kwargs: object) -> None:
        observer.safely(observer.emit, "averager_built")
        original(averager, *args, **kwargs)

    module = "torch.distributed.algorithms.model_averaging.averagers"
    patch.enter_context(after_import(module, lambda loaded: patch.wrap(loaded.ModelAverager, "__init__", build)))


def saves(patch: Patcher, observer: Observer) -> None:
    def save(original: Function, /, obj: object, f: object, *args: object, **kwargs: object) -> object:
        path = f if isinstance(f, (str, os.PathLike)) else getattr(f, "name", None)
        if not isinstance(path, (str, os.PathLike)):
            # Lightning saves to a buffer first. So does pickling, of a tensor or for a collective, which is no save.
            is_checkpoint = isinstance(obj, dict) and "pickle_module" not in kwargs
            with observer.doing("saving") if is_checkpoint else contextlib.nullcontext():
                return original(obj, f, *args, **kwargs)
        with observer.saving(Save(Path(os.fsdecode(path)), obj, "torch.save")):
            return original(obj, f, *args, **kwargs)

    patch.wrap(torch, "save", save)


def losses(patch: Patcher, observer: Observer) -> None:
    def call(original: Function, loss: nn.Module, /, *args: object, **kwargs: object) -> object:
        value = original(loss, *args, **kwargs)
        if not torch.compiler.is_compiling():
            observer.safely(observer.emit, "loss_computed", loss, (args, kwargs), value)
        return value

    patch.wrap(torch.nn.modules.loss._Loss, "__call__", call)
