"""Keeping DDP's reducer attached to its parameters, and building it anew for other ones.

A cast or a move gives each parameter a new gradient accumulator, while the reducer's hooks stay on the old one. That
may happen on one rank only, so nothing here communicates unless it says so.
"""

import operator
import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState
from torch.nn.parallel import DistributedDataParallel

from safeddp.model.gradients import Gradients, weakly

# These communication hooks run the optimizer, for the buckets that they were set up with.
_STEPPING_HOOKS = ("ddp_zero_hook", "optimizer_overlap_hooks")


@contextmanager
def only_trainable(parameters: Iterable[Tensor], chosen: Collection[Tensor]) -> Iterator[None]:
    ids = set(map(id, chosen))
    flipped = [each for each in parameters if each.requires_grad != (id(each) in ids)]
    for parameter in flipped:
        parameter.requires_grad_(not parameter.requires_grad)
    try:
        yield
    finally:
        for parameter in flipped:
            parameter.requires_grad_(not parameter.requires_grad)


class Reducer:
    """One DDP's reducer, across rebuilds."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp: Any = weakref.proxy(ddp)
        self.gradients = Gradients(ddp)
        self.builtin_hook: object = None
        self.cast: list[nn.Parameter] = []  # those that now have another dtype or device than their bucket
        self._copied_hooks = len(getattr(ddp, "_comm_hooks", ()))  # a copy of a DDP lists them, and runs none
        # In these modes DDP has no reducer, goes around it, or casts the parameters itself at each step.
        self.is_used = "reducer" in vars(ddp) and not (ddp._use_python_reducer or ddp.mixed_precision)
        self._own_hooks = ExitStack()
        weakref.finalize(self, self._own_hooks.close).atexit = False
        self._follow(ddp._build_params_for_reducer()[0])
        self._order_is_due = False

    def _follow(self, parameters: list[nn.Parameter]) -> None:
        self.parameters, self.cast = parameters, []
        self._kinds = [(each.dtype, each.device) for each in parameters]
        self._plain = [each for each in parameters if type(each) is nn.Parameter and self.is_used]
        self._note_storages()
        self._views: list[tuple[nn.Parameter, Tensor, Tensor]] = []
        self._views_due = 3 * self.is_used  # DDP lays out its buckets anew after one step, or two with static_graph
        self.gradients.follow(parameters)
        self.name_parameters()

    def name_parameters(self) -> None:
        names = {id(each): name for name, each in self._ddp.module.named_parameters()}
        self.gradients.rename(names)
        present = [names[id(each)] for each in self.parameters if id(each) in names]
        self._ddp._reduced_names = [name for name in present if name not in self._ddp.parameters_to_ignore]

    def _note_storages(self) -> None:
        # An address may come back, and a strong reference would keep model.cpu() from freeing the GPU's memory.
        self._storages = [weakref.ref(each.untyped_storage()) for each in self._plain]

    def _registered_hooks(self) -> list[tuple[Any, object]]:
        return getattr(self._ddp, "_comm_hooks", [])[self._copied_hooks :]

    def _fixed_by(self) -> str | None:
        ddp = self._ddp
        if ddp.static_graph:
            return "static_graph"
        steps = any(getattr(hook, "__module__", "").endswith(_STEPPING_HOOKS) for hook, _ in self._registered_hooks())
        return "these options of DDP" if steps or not self.is_used or self.gradients.needs_forward else None

    def obstacle(self) -> str | None:
        """Return what keeps the reducer from taking other parameters."""
        if self._ddp.process_group.size() == 1:
            return "a group of one"
        return "Join" if self._ddp._join_config.enable else self._fixed_by()

    def reattach(self) -> None:
        """Hook the parameters that were cast or moved and are back."""
        # To ask for the accumulators themselves would take 30 times as long.
        now, then = map(Tensor.untyped_storage, self._plain), map(weakref.ref.__call__, self._storages)
        if not self.cast and all(map(operator.is_, now, then)):
            return
        self._note_storages()
        kinds = zip(self.parameters, self._kinds, strict=True)
        self.cast = [each for each, kind in kinds if (each.dtype, each.device) != kind]
        self._restore_views()
        if self.cast:
            return
        with only_trainable(self.parameters, self.parameters):
            replaced = self.gradients.follow_accumulators()
        if replaced and self._ddp.find_unused_parameters and not self._fixed_by():
            # The search for unused parameters knows the old accumulators. In this mode the buckets are never laid out
            # anew, so a new reducer has the same ones as the other ranks.
            self._build(self.parameters)
        else:
            for index, node in replaced.items():
                self._own_hooks.enter_context(node.register_hook(weakly(self._mark_ready, index)))

    def _mark_ready(self, index: int, *_: object) -> None:
        self._ddp.reducer._autograd_hook(index)

    def _restore_views(self) -> None:
        """With gradient_as_bucket_view, `.grad` is the reducer's own tensor, and a cast points it out of its bucket."""
        for parameter, view, place in self._views:
            has_left = (view.device, view.data_ptr()) != (place.device, place.data_ptr())
            if has_left and (parameter.dtype, parameter.device) == (place.dtype, place.device):
                if parameter.grad is view:
                    place.copy_(view.detach())
                view.data = place

    def note_views(self) -> None:
        """Call when the reducer has just made each gradient a view of its bucket."""
        if self._ddp.gradient_as_bucket_view:
            found = [(each, each.grad) for each in self.parameters]
            self._views = [
                (each, grad, grad.detach()) for each, grad in found if grad is not None and not grad.is_sparse
            ]

    @property
    def is_settled(self) -> bool:
        return not self._views_due

    def settle(self) -> None:
        """Collective. Call after each synchronized backward until `is_settled`."""
        # DDP would do this in the next forward, which one rank may run alone in the midst of training.
        if self._order_is_due and not self.obstacle() and self._ddp.reducer._rebuild_buckets():
            self._forget_buckets()
        self._order_is_due = False
        if self._views_due:
            self._views_due -= 1
            self.note_views()

    def rebuild(self, added: Collection[nn.Parameter] = ()) -> None:
        """All ranks must do this at the same step."""
        self._build([*self.parameters, *added])
        self._forget_buckets()
        self._order_is_due = True

    def _build(self, chosen: list[nn.Parameter]) -> None:
        ddp, hooks = self._ddp, self._registered_hooks()
        ddp.reducer._remove_autograd_hooks()
        self._own_hooks.close()
        with only_trainable(ddp.module.parameters(), chosen), ddp._building(), torch.inference_mode(False):
            parameters, are_sparse = ddp._build_params_for_reducer()
            self._follow(parameters)
            ddp._ddp_init_helper(parameters, are_sparse, dict(enumerate(self.gradients.names)), False)
        del ddp._comm_hooks[self._copied_hooks :]
        for hook, state in hooks:
            ddp.register_comm_hook(state, hook)
        if self.builtin_hook is not None:
            ddp._register_builtin_comm_hook(self.builtin_hook)
        self.note_views()
        if ddp.find_unused_parameters and not ddp.require_forward_param_sync:
            for index in range(len(parameters)):  # those that have a gradient from under no_sync count as used
                ddp.reducer._autograd_hook(index)

    def _forget_buckets(self) -> None:
        for _, state in self._registered_hooks():
            if isinstance(state, PowerSGDState):
                for by_bucket in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
                    by_bucket.clear()
