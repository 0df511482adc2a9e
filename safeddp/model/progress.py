"""Counting the training that a process has done, in a way that is equal on all ranks.

On several ranks a backward counts if it reaches the output of a DDP that spans them all, so Grad-CAM on one rank does
not. In a plain process any backward counts. Where no backward is seen, as with FSDP2, an optimizer step does.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from safeddp.distributed import ranks
from safeddp.patching.dynamo import runs_eagerly
from safeddp.patching.patcher import Function, Patcher
from safeddp.utils.tree import tensors_in


class Count(NamedTuple):
    """A step resets `backwards`, since ranks may need different numbers of micro-batches for one step."""

    steps: int = 0
    backwards: int = 0  # since the last step

    def after(self, is_step: bool) -> "Count":
        return Count(self.steps + (self.backwards > 0)) if is_step else Count(self.steps, self.backwards + 1)


class Listener(Protocol):
    def note_training(self, is_step: bool) -> None: ...


total = Count()  # a checkpoint restores it
is_stopping = False  # should_stop() has returned True
stop_signals: set[int] = set()  # that this rank has received; not an Event, whose lock a signal handler must not take
listeners: "weakref.WeakSet[Listener]" = weakref.WeakSet()
_shared_models: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()
_open_forwards = 0  # of those models; Lightning's manual optimization calls backward inside one
_was_reached = False  # the output of one, by the backward that is running


def note_model(ddp: DistributedDataParallel) -> None:
    """From now on, an optimizer of another model does not count, since one rank may step it alone."""
    if 1 < ddp.process_group.size() == ranks.world()[1]:
        _shared_models.add(ddp)


def _note(is_step: bool) -> None:
    global total
    total = total.after(is_step)
    for listener in list(listeners):
        listener.note_training(is_step)


@runs_eagerly(callees_too=True)
def _reach(_: object) -> None:
    global _was_reached
    _was_reached = True


@runs_eagerly(callees_too=False)
def watching(ddp: DistributedDataParallel, call: Callable[[], object]) -> object:
    """Run `ddp`'s forward or another of its model's methods, and have the backward of the result counted."""
    global _open_forwards
    if not torch.is_grad_enabled() or not 1 < ddp.process_group.size() == ranks.world()[1]:
        return call()
    _open_forwards += 1
    try:
        output = call()
    finally:
        _open_forwards -= 1
    _watch(ddp, output)
    return output


@runs_eagerly(callees_too=True)
def _watch(ddp: DistributedDataParallel, output: object) -> None:
    _shared_models.add(ddp)
    for node in filter(None, (each.grad_fn for each in tensors_in(output, within_objects=3))):
        node.register_prehook(_reach)


class _Counter:
    def __init__(self) -> None:
        self._is_in_backward, self._backwards = False, 0
        self._at_last_step: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._shared_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def _note_backward(self) -> None:
        self._backwards += 1
        _note(is_step=False)

    @runs_eagerly(callees_too=False)
    def backward(self, original: Function, /, *args: object, **kwargs: object) -> object:
        global _was_reached
        if torch.compiler.is_compiling() or self._is_in_backward:  # reentrant checkpointing nests them
            return original(*args, **kwargs)
        self._is_in_backward, _was_reached = True, False
        try:
            result = original(*args, **kwargs)
        finally:
            self._is_in_backward = False
        self._end_backward()
        return result

    @runs_eagerly(callees_too=True)
    def _end_backward(self) -> None:
        if _was_reached or _open_forwards or ranks.world()[1] == 1:
            self._note_backward()

    @runs_eagerly(callees_too=True)
    def step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling() or self._is_in_backward:
            return
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if _shared_models and optimizer not in self._shared_optimizers:
            shared = {id(each) for model in _shared_models for each in model.parameters()}
            if not any(id(each) in shared or hasattr(each, "placements") for each in parameters):  # or FSDP2's
                return  # it may run on one rank alone
            self._shared_optimizers.add(optimizer)
        had_no_backward = self._at_last_step.get(optimizer, 0) == self._backwards
        if had_no_backward and any(each.grad is not None for each in parameters):
            self._note_backward()
        self._at_last_step[optimizer] = self._backwards
        _note(is_step=True)


def count_training(patch: Patcher) -> None:
    @runs_eagerly(callees_too=False)
    def forward(original: Function, ddp: DistributedDataParallel, /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling():
            return original(ddp, *args, **kwargs)
        return watching(ddp, partial(original, ddp, *args, **kwargs))

    counter = _Counter()
    patch.wrap(DistributedDataParallel, "forward", forward)
    patch.wrap(torch.autograd, "backward", counter.backward)
    patch.enter_context(register_optimizer_step_post_hook(counter.step))
