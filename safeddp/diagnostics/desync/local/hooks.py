"""Seeing a process group's collectives: through torch's hook or, before 2.14, by wrapping the group's methods."""

import functools
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from safeddp.compat.torch_names import HAS_HOOKS
from safeddp.diagnostics.desync.local import flight_recorder
from safeddp.diagnostics.desync.local.recorder import Collective, History, bare
from safeddp.patching.dynamo import runs_eagerly
from safeddp.patching.patcher import Function, Patcher
from safeddp.utils.tree import tensors_in

_HOOK_ID = 0x5AFEDD9

# The tensors whose total size must be the same on every rank. Those of all_to_all, and the inputs of all_gather, may
# legally differ. Send and recv are left out, since only two ranks take part.
_COMPARED = {
    "all_reduce": "inputs",
    "broadcast": "inputs",
    "reduce": "inputs",
    "gather": "inputs",
    "reduce_scatter": "inputs",
    "all_gather": "outputs",
    "scatter": "outputs",
    "all_to_all": None,
    "barrier": None,
}
_OPERATIONS = {name.replace("_", ""): name for name in _COMPARED}


def _what(operation: str, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], root: int) -> Collective:
    shown = outputs if operation == "scatter" else inputs
    if not shown or operation == "barrier":
        return bare(operation)
    first, side = shown[0], _COMPARED[operation]
    if type(first) is not torch.Tensor and torch._C._is_torch_function_enabled():
        with torch._C.DisableTorchFunction():  # a MetaTensor would take microseconds for each attribute
            return _what(operation, inputs, outputs, root)
    size = 0
    for tensor in inputs if side == "inputs" else outputs if side else ():
        size += tensor.numel()
    return operation, first.dtype, size, root, first.shape


class NativeHistory(History):
    """Sees every collective, those of DDP's C++ reducer too."""

    def register(self) -> None:
        kinds = torch._C._distributed_c10d.HookOpName.__members__
        operations = {kind.value: _OPERATIONS.get(name.lower().replace("_", "")) for name, kind in kinds.items()}

        @runs_eagerly(callees_too=True)
        def hook(call: Any) -> None:
            operation, inputs = operations[call.name.value], call.input_tensors
            caller = sys._getframe().f_back
            if operation in ("all_reduce", "broadcast") and len(inputs) == 1 and type(inputs[0]) is torch.Tensor:
                shape = inputs[0].shape  # the commonest calls, without the call to _what
                self.begin((operation, inputs[0].dtype, shape.numel(), call.root, shape), caller)
            elif operation is not None:
                self.begin(_what(operation, inputs, call.output_tensors, call.root), caller)

        self.group.register_pre_hook(_HOOK_ID, hook)

    def close(self) -> None:
        self.group.unregister_pre_hook(_HOOK_ID)  # left in place, it crashes Python's exit
        super().close()


class MethodHistory(History):
    """Sees the collectives that Python starts. Those from C++ are only counted, until they stall or are disputed."""

    open: ClassVar[dict[dist.ProcessGroup, "MethodHistory"]] = {}

    def register(self) -> None:
        self._sequence_number = self.group._get_sequence_number_for_group  # type: ignore[attr-defined]
        self._seen = self._sequence_number()
        self._lock = threading.RLock()
        # The index and sequence number of each counted call. Kept after later calls, since NCCL runs past a mismatch.
        self._unrecorded: deque[tuple[int, int]] = deque(maxlen=256)
        self._passed = 0  # collectives that all of the node's ranks have begun, and that need no second look
        self._reading = threading.Lock()
        self.open[self.group] = self

    def _count(self) -> None:
        new = self._sequence_number() - self._seen
        if new:
            self._unrecorded.extend((self.count + each, self._seen + each + 1) for each in range(new))
            self.advance(new)
            self._seen += new

    def catch_up(self, *, look_closer: bool = False) -> None:
        if self._lock.acquire(blocking=False):  # if not, `call` has counted already, and may block for long
            try:
                self._count()
            finally:
                self._lock.release()
        is_wanted = self._unrecorded and (look_closer or self._is_disputed())
        if is_wanted and self._reading.acquire(blocking=False):  # if not, it is under way, perhaps in this thread
            try:
                self._read_flight_recorder()
            finally:
                self._reading.release()

    def _is_disputed(self) -> bool:
        """Tell whether Python on another rank started a collective that C++ started here."""
        start, self._passed = self._passed, min(self.counts().values())
        indices = [index for index, _ in self._unrecorded.copy()]
        return self.doubted in indices or any(self.peer_has_record(index) for index in indices if index >= start)

    @runs_eagerly(callees_too=True)
    def begin_own(self, operation: str) -> None:
        with self._lock:
            self._count()
            self.begin(bare(operation), sys._getframe())

    def call(self, operation: str | None, method: Function, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        with self._lock:
            self._count()
            if operation is not None:
                what = _what(operation, *_arguments(operation, [*args, *kwargs.values()]))
                self.begin(what, sys._getframe())
            try:
                return method(self.group, *args, **kwargs)
            finally:  # gloo counts sends and receives too, and a second backend's collectives are not counted at all
                moved = self._sequence_number() - self._seen
                self._seen += moved if operation is None else min(moved, 1)

    def _read_flight_recorder(self) -> None:
        entries = {each.number: each for each in flight_recorder.entries(self.group)}
        newest = max(entries, default=0)  # one that is counted may not be in the recorder yet
        while self._unrecorded and self._unrecorded[0][1] <= newest:
            index, number = self._unrecorded.popleft()
            entry = entries.get(number)
            # Only DDP's gradients: the recorder names no root, and splits other operations in its own way.
            if entry and entry.operation == "all_reduce" and len(entry.shapes) == 1:
                dtype, shape = getattr(torch, entry.dtypes[0].lower(), None), tuple(entry.shapes[0])
                if isinstance(dtype, torch.dtype):
                    self.fill_in(index, ("all_reduce", dtype, math.prod(shape), -1, shape))
            elif entry and entry.operation == "broadcast":
                self.expect(index, "broadcast")

    def close(self) -> None:
        del self.open[self.group], self._sequence_number
        super().close()


def _arguments(operation: str, args: list[Any]) -> tuple[list[torch.Tensor], list[torch.Tensor], int]:
    """Return the inputs, outputs and root among the arguments of a ProcessGroup method."""
    first, second = (tensors_in(args[position]) if position < len(args) else [] for position in range(2))
    root = -1
    if operation in ("broadcast", "reduce", "gather", "scatter"):
        root = next((getattr(each, "rootRank", each) for each in args if _names_root(each)), 0)
    return (first, [], root) if operation in ("all_reduce", "broadcast", "reduce") else (second, first, root)


def _names_root(argument: object) -> bool:
    return isinstance(argument, int) or hasattr(argument, "rootRank")


def operation_of(method: str) -> str | None:
    """Return the kind of collective that a function or method of this name makes, if any."""
    words = method.replace("_", "")
    return next(
        (_OPERATIONS[each] for each in sorted(_OPERATIONS, key=len, reverse=True) if words.startswith(each)), None
    )


def choose_hook(patch: Patcher) -> type[History]:
    """Return the kind of history that this torch allows. Call it before the first group is made."""
    if HAS_HOOKS:
        return NativeHistory

    @runs_eagerly(callees_too=True)
    def route(
        operation: str | None, method: Function, group: dist.ProcessGroup, /, *args: object, **kwargs: object
    ) -> Any:
        history = MethodHistory.open.get(group)
        return method(group, *args, **kwargs) if history is None else history.call(operation, method, args, kwargs)

    if not any(name in os.environ for name in ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")):
        patch.set_env({"TORCH_FR_BUFFER_SIZE": str(flight_recorder.SIZE)})
    for name in list(vars(dist.ProcessGroup)):
        operation = operation_of(name)
        if operation or name in ("send", "recv", "recv_anysource", "monitored_barrier"):
            patch.wrap(dist.ProcessGroup, name, functools.partial(route, operation))
    return MethodHistory
