"""Which backward passes DDP all-reduces: those through a prepared model's methods too, and a warning about the others.

DDP's reducer all-reduces the gradients of one backward after each `forward`. A method may make no graph, or only a
part of one, so the reducer is prepared later for it: when a backward that has reached the method's result produces its
first gradient.
Stock DDP all-reduces nothing for a method: https://github.com/pytorch/pytorch/issues/14616
"""

import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel

from safeddp.patching.dynamo import runs_eagerly

# What the next backward is: one that the reducer all-reduces, one that has begun so, or one under no_sync.
_Expected = Literal["due", "running", "local"] | None


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def weakly(method: Callable[..., None], *args: object) -> Callable[..., None]:
    """Return `method` as a hook that does not keep its object, and so a discarded model, alive."""
    return partial(_call_if_alive, weakref.WeakMethod(method), *args)


@runs_eagerly(callees_too=True)
def _call_if_alive(reference: "weakref.WeakMethod[Callable[..., None]]", *args: object) -> None:
    if (method := reference()) is not None:
        method(*args)


def when_reached(tensors: Sequence[Tensor], hook: Callable[[], None]) -> None:
    """Call `hook` once in each backward that reaches any of `tensors`."""
    torch.autograd.graph.register_multi_grad_hook(tensors, lambda _: hook(), mode="any")


def unfinished(ddp: Any) -> RuntimeError | None:
    """Return the reducer's complaint if it still waits for gradients."""
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError as error:
        return error.with_traceback(None)
    return None


def missing_indices(error: RuntimeError | None) -> list[int]:
    """Return the parameters that the reducer's complaint says it still waits for."""
    found = re.search(r"Parameter indices which did not receive grad for rank \d+:([\d ]+)", str(error))
    return [int(index) for index in found[1].split()] if found else []


class Running:
    """A backward that is under way. autograd calls it at the end, or drops it uncalled after an exception."""

    def __init__(self, among: "weakref.WeakSet[Running]", then: Callable[[], None] | None = None) -> None:
        self.task, self._among, self._then = torch._C._current_graph_task_id(), among, then
        among.add(self)
        after_backward(self)

    def __call__(self) -> None:
        self._among.discard(self)
        if self._then is not None:
            self._then()


class Gradients:
    """Follows the gradients of the parameters that one DDP holds."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp: Any = weakref.proxy(ddp)
        self.on_backward: Callable[[], None] = lambda: None  # before a backward's first gradient
        self.names: list[str] = []
        self._parameters: list[nn.Parameter] = []
        self._nodes: list[Node] = []
        self._expected: _Expected = None
        self._task = -1  # autograd's number for the latest backward
        self._arrived: dict[int, int] = {}  # by parameter: the last backward that went around the reducer
        self._backwards: weakref.WeakSet[Running] = weakref.WeakSet()
        self._at_methods: weakref.WeakSet[Running] = weakref.WeakSet()  # those that have come to a method's result
        self._local: set[int] = set()
        self._methods_running = 0
        self._has_methods = self._reduced_for_method = False
        self._hooks = ExitStack()
        weakref.finalize(self, self._hooks.close).atexit = False

    def follow(self, parameters: list[nn.Parameter]) -> None:
        """Start over for a new reducer. `parameters` are in its order."""
        self._hooks.close()
        self._parameters, self._nodes, self.names = parameters, [], [""] * len(parameters)
        self._expected = None
        self._arrived.clear()
        self._local.clear()
        self.follow_accumulators()

    def follow_accumulators(self) -> dict[int, Node]:
        """Return those that are new, by index."""
        with torch.inference_mode(False), torch.enable_grad():
            nodes = [torch.autograd.graph.get_gradient_edge(each).node for each in self._parameters]
        new = {index: node for index, node in enumerate(nodes) if not self._nodes or node is not self._nodes[index]}
        self._nodes = nodes
        # These run just before the reducer's own hooks. They must not keep a discarded wrapper alive.
        for index, node in new.items():
            self._hooks.enter_context(node.register_prehook(partial(_on_gradient, weakref.proxy(self), index)))
        return new

    def rename(self, names: dict[int, str]) -> None:
        """`names` are by id. A parameter that has left the model keeps its last one."""
        self.names = [names.get(id(each), old) for each, old in zip(self._parameters, self.names, strict=True)]

    @property
    def would_reduce(self) -> bool:
        """Tell whether the first gradient of a parameter that DDP holds would now begin a synchronized backward."""
        return self._expected == "due" or bool(self._methods_running or self._at_methods)

    def holds(self, parameters: Sequence[Tensor]) -> bool:
        return set(map(id, parameters)) <= set(map(id, self._parameters))

    def forward_ran(self) -> None:
        # DDP's static_graph and similar modes count backward passes in their own way.
        is_followed = self._ddp.require_backward_grad_sync and not self.needs_forward
        self._expected = "due" if is_followed else "local"

    @property
    def needs_forward(self) -> bool:
        """Tell whether DDP is in a mode in which only its own steps around `forward` prepare it."""
        ddp = self._ddp
        return bool(ddp.static_graph or ddp._use_python_reducer or ddp._delay_all_reduce_params)

    @contextmanager
    def inside_method(self) -> Iterator[None]:
        """A method may call `backward` itself."""
        syncs = self._ddp.require_backward_grad_sync
        self._has_methods = True
        self._methods_running += syncs
        if not syncs and self._expected != "due":
            self._expected = "local"
        try:
            yield
        finally:
            if syncs:
                self._methods_running -= 1
                self._leave_method()

    def reduce_backward_of(self, results: Sequence[Tensor]) -> None:
        if self._ddp.require_backward_grad_sync:
            # An in-place change to a view takes the view's own node out of the graph.
            bases = [each._base for each in results if each._base is not None and each._base.grad_fn]
            when_reached([*results, *bases], weakly(self._reach_method))

    def _leave_method(self) -> None:
        if self._reduced_for_method:
            self._reduced_for_method = False
            self._ddp._share_buffers()

    def _reach_method(self) -> None:
        task = Running(self._at_methods, self._leave_method).task
        # A layer that was applied to the method's result has its gradients already. With reentrant checkpointing they
        # came from a backward inside this one, which has a higher number, or from the one around it.
        outermost = min([task, *(each.task for each in self._backwards)])
        earlier = [index for index, each in self._arrived.items() if each >= outermost]
        if earlier and self._expected != "running":
            self._prepare_reducer()
            for index in earlier:
                # A search for unused parameters has dealt with those that are not in this backward's graph.
                if self._arrived[index] == task or not self._ddp.find_unused_parameters:
                    self._ddp.reducer._autograd_hook(index)
            self._arrived.clear()

    def _begin_backward(self) -> None:
        """With reentrant checkpointing, each segment is a backward of its own inside the script's."""
        if self._expected == "running":
            if unfinished(self._ddp):
                return
            self._expected = None
        if self._expected == "due":
            if self._has_methods and self._ddp.find_unused_parameters:  # forward's output is not all of the graph
                self._ddp.reducer.prepare_for_backward(self._used())
            self._expected = "running"
            self._local.clear()
        elif (self._methods_running or self._at_methods) and not self.needs_forward:
            self._prepare_reducer()
        elif not self._ddp.require_backward_grad_sync:
            self._expected = "local"
        if self._expected != "running":
            Running(self._backwards, self._end_backward)

    def _end_backward(self) -> None:
        if self._expected == "local" and not self._backwards and not self.needs_forward:
            self._expected = None  # no_sync excuses its own backward, and not the next

    def _used(self) -> list[Tensor]:
        """Return tensors from which the reducer can find the parameters that this backward reaches."""
        pairs = zip(self._parameters, self._nodes, strict=True)
        with torch.enable_grad():
            return [each.expand_as(each) for each, node in pairs if torch._C._will_engine_execute_node(node)]

    def _prepare_reducer(self) -> None:
        ddp = self._ddp
        syncs, ddp.require_backward_grad_sync = ddp.require_backward_grad_sync, True  # as it was at the method's call
        try:
            with torch.enable_grad():
                ddp._pre_forward(None)
        finally:
            ddp.require_backward_grad_sync = syncs
        ddp.require_forward_param_sync = True  # as after a forward outside no_sync
        ddp.reducer.prepare_for_backward(self._used() if ddp.find_unused_parameters else [])
        self._expected, self._reduced_for_method = "running", True
        self._local.clear()

    def take_local(self, stepped: Callable[[], set[int]]) -> list[str]:
        """Return, once, the names of those of the `stepped` parameters, by id, whose gradients went around DDP."""
        if self._expected == "local":
            self._expected = None
        if not self._local:
            return []
        ids, parameters = stepped(), self._parameters
        found = sorted(index for index in self._local if id(parameters[index]) in ids)
        self._local.difference_update(found)
        return [self.names[index] for index in found if parameters[index].grad is not None]

    def left_waiting(self, stepped: Callable[[], set[int]]) -> RuntimeError | None:
        """Return the reducer's complaint if a backward through a method has left out some parameters."""
        error = unfinished(self._ddp) if self._has_methods and self._expected == "running" else None
        return error if error and not stepped().isdisjoint(map(id, self._parameters)) else None


@runs_eagerly(callees_too=True)
def _on_gradient(gradients: Gradients, index: int, _: object) -> None:
    task = torch._C._current_graph_task_id()
    if task != gradients._task:
        gradients._task = task
        gradients.on_backward()
        gradients._begin_backward()
    if gradients._expected != "running":
        gradients._arrived[index] = task
        if gradients._expected is None:
            gradients._local.add(index)
