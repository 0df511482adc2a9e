"""Averaging the gradients of a model that changes after `prepare`: unfrozen, cast, or given a new head.

Stock DDP all-reduces those of the parameters that were trainable when it was built, and says nothing of the others.

A forward may run on one rank alone, and so may a backward outside the reducer. So unfrozen parameters are added
at the end of a synchronized backward: their first gradients are averaged by hand, and the reducer is built anew.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from safeddp.distributed import ranks
from safeddp.errors import SafeDDPError
from safeddp.model.gradients import Running, after_backward, missing_indices, unfinished, weakly, when_reached
from safeddp.model.reducer import Reducer
from safeddp.patching.dynamo import runs_eagerly
from safeddp.utils.messages import some, user_line, warn

_PREPARE_AGAIN = "model = safeddp.prepare(safeddp.unwrap(model))"


class _Contents:
    """A model's layers and parameters, in a form that is much quicker to compare than `named_parameters()`."""

    def __init__(self, model: nn.Module) -> None:
        tables = [table for each in model.modules() for table in (each._modules, each._parameters)]
        self._views = [table.values() for table in tables if isinstance(table, dict) and table]
        self._values = list(itertools.chain.from_iterable(self._views))

    def have_changed(self) -> bool:
        values = list(itertools.chain.from_iterable(self._views))
        return len(values) != len(self._values) or not all(map(operator.is_, values, self._values))


class Changes:
    """Keeps the set of parameters that one DDP all-reduces up to date. The set only grows."""

    def __init__(self, ddp: DistributedDataParallel, never_used: tuple[str, ...]) -> None:
        """`never_used` are the prefixes of parameters that stay out."""
        self._ddp: Any = weakref.proxy(ddp)
        self.reducer = Reducer(ddp)
        self.reducer.gradients.on_backward = weakly(self._begin_backward)
        self._contents = _Contents(ddp.module)
        self._known = dict(ddp.module.named_parameters())
        held, ignored = set(map(id, self.reducer.parameters)), ddp.parameters_to_ignore
        self._outside = [
            each
            for name, each in self._known.items()
            if id(each) not in held and name not in ignored and not name.startswith(never_used)
        ]
        self._gone: list[str] = []
        self._replacements: dict[str, nn.Parameter] = {}  # new parameters, while known ones are gone
        self._has_grown = False
        self._were_frozen: set[int] = set()  # ids, in a forward since the last synchronized backward
        self._hooked: set[int] = set()
        self._reported: set[int] = set()
        self._hooks = ExitStack()
        weakref.finalize(self, self._hooks.close).atexit = False
        # Of the backward that is under way:
        self._running: weakref.WeakSet[Running] = weakref.WeakSet()
        self._ready_times: list[int] = []
        self._is_due = False  # a parameter outside the reducer got a gradient where DDP would all-reduce one

    @runs_eagerly(callees_too=True)
    def before_call(self) -> None:
        if self._contents.have_changed():
            self._look_for_replacements()
        self.reducer.reattach()
        if self._hook_outsiders() or self._has_grown:
            self._were_frozen.update(id(each) for each in self.reducer.parameters if not each.requires_grad)

    @runs_eagerly(callees_too=True)
    def follow_cast(self) -> None:
        """Call where a model that is cast, and in training mode, is about to be trained so."""
        if self.reducer.cast and self._ddp.module.training and not self.reducer.obstacle():
            self.reducer.rebuild()

    @runs_eagerly(callees_too=True)
    def after_call(self, results: Callable[[], Sequence[Tensor]]) -> None:
        # With reentrant checkpointing, the first gradient may come from a backward inside the script's.
        if self._has_work():
            when_reached(results(), weakly(self._begin_backward))

    def _has_work(self) -> bool:
        return self._hook_outsiders() or self._has_grown or not self.reducer.is_settled

    def _hook_outsiders(self) -> bool:
        """Tell whether there are trainable ones. They may be the only parameters that a backward reaches."""
        trainable = [each for each in (*self._outside, *self._replacements.values()) if each.requires_grad]
        for parameter in trainable:
            if id(parameter) not in self._hooked:
                self._hooked.add(id(parameter))
                self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(weakly(self._on_outsider)))
        return bool(trainable)

    def _on_outsider(self, _: Tensor) -> None:
        self._begin_backward()
        self._is_due |= self._ddp.module.training and self.reducer.gradients.would_reduce

    def _unhook_outsiders(self) -> None:
        self._hooks.close()
        self._hooked.clear()

    def _look_for_replacements(self) -> None:
        model = self._ddp.module
        self._contents, now = _Contents(model), dict(model.named_parameters())
        present, known = set(map(id, now.values())), set(map(id, self._known.values()))
        self._gone = [name for name, each in self._known.items() if id(each) not in present]
        self._replacements = {
            name: each
            for name, each in now.items()
            if self._gone and id(each) not in known and name not in self._ddp.parameters_to_ignore
            if isinstance(each, nn.Parameter)  # functional_call puts plain tensors in their places
        }
        self._unhook_outsiders()
        self.reducer.name_parameters()

    def _refuse_replacements(self, stepped: Callable[[], set[int]] | None = None) -> None:
        if self._contents.have_changed():  # it may have been put back
            self._look_for_replacements()
        names = [name for name, each in self._replacements.items() if _has_gradient(each)]
        if names and stepped is not None:
            ids = stepped()
            names = [name for name in names if id(self._replacements[name]) in ids]
        if names and self._ddp.process_group.size() > 1:
            raise SafeDDPError(
                f"On rank {ranks.world()[0]}, {some(self._gone, 4)} left the model after prepare(), and DDP does not "
                f"know the new {some(names, 4)}, so each rank would train its own.\n  {user_line()}\n"
                f"After replacing a layer, call {_PREPARE_AGAIN}, and give the optimizer the new parameters."
            )

    def _begin_backward(self) -> None:
        if not self._running and self._has_work():
            self._ready_times, self._is_due = self._times(), False
            Running(self._running, partial(after_backward, self._end_backward))  # so, after the reducer's callback

    def _times(self) -> list[int]:
        """Return when each gradient was last handed in. Lightning prepares the reducer itself, so only this tells."""
        return self._ddp.reducer.get_backward_stats() if self.reducer.is_used else []

    @runs_eagerly(callees_too=True)
    def _end_backward(self) -> None:
        ddp = self._ddp
        was_reduced = self._times() != self._ready_times or (ddp.static_graph and ddp.require_forward_param_sync)
        if not was_reduced and not self._is_due:
            return
        if self._replacements and ddp.module.training:
            self._refuse_replacements()
        indices = missing_indices(unfinished(ddp)) if was_reduced and self.reducer.is_used else []
        missing = {index: self.reducer.parameters[index] for index in indices}
        if not missing:
            self._finish([], was_reduced)
        elif (self._has_grown or any(map(_has_gradient, self._outside))) and all(map(self._is_idle, missing.values())):
            without_gradient = [each for each in missing.values() if each.grad is None]
            for index in missing:
                ddp.reducer._autograd_hook(index)
            after_backward(partial(self._finish, without_gradient, was_reduced))

    def _is_idle(self, parameter: nn.Parameter) -> bool:
        return not parameter.requires_grad or id(parameter) in self._were_frozen

    @runs_eagerly(callees_too=True)
    def _finish(self, without_gradient: list[nn.Parameter], was_reduced: bool) -> None:
        self._were_frozen.clear()
        if was_reduced:
            self.reducer.settle()
        for parameter in without_gradient:
            parameter.grad = None  # the reducer has left zeros, on which weight decay and momentum would act
        # Without the search for unused parameters, one that is never used must stay out.
        searches = self._ddp.find_unused_parameters
        unfrozen = [each for each in self._outside if each.requires_grad and (searches or each.grad is not None)]
        if unfrozen and not self.reducer.obstacle():
            _average(unfrozen, self._ddp.process_group, may_be_unused=searches)
            self.reducer.rebuild(unfrozen)
            ids = set(map(id, unfrozen))
            self._outside, self._has_grown = [each for each in self._outside if id(each) not in ids], True
            self._unhook_outsiders()

    def check_step(self, stepped: Callable[[], set[int]]) -> None:
        """Warn about gradients that DDP did not all-reduce."""
        ddp = self._ddp
        if self._replacements:
            self._refuse_replacements(stepped)
        found = {id(each) for each in (*self._outside, *self.reducer.cast) if _has_gradient(each)} - self._reported
        if found and ddp.require_forward_param_sync and ddp.process_group.size() > 1 and (found := found & stepped()):
            self._reported |= found
            names = [name for name, each in self._known.items() if id(each) in found]
            obstacle = self.reducer.obstacle()
            warn(
                f"This step's gradients are not averaged for {some(names, 4)}, unfrozen or cast after prepare(). "
                + (f"With {obstacle}, DDP cannot follow such a change. " if obstacle else "")
                + "Unless the script averages them itself, each rank trains its own model. After the change, call "
                f"{_PREPARE_AGAIN}."
            )


def _has_gradient(parameter: nn.Parameter) -> bool:
    return parameter.requires_grad and parameter.grad is not None


@torch.no_grad()
def _average(parameters: list[nn.Parameter], group: dist.ProcessGroup, may_be_unused: bool) -> None:
    if may_be_unused:
        users = torch.tensor([int(each.grad is not None) for each in parameters], device=parameters[0].device)
        dist.all_reduce(users, group=group)
        parameters = list(itertools.compress(parameters, users.tolist()))
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        share = parameter.grad / group.size()
        share = share if share.is_sparse else share.contiguous()
        dist.all_reduce(share, group=group)
        parameter.grad.copy_(share)
