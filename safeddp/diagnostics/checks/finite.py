"""Checking that weights and running statistics stay finite, and naming the rank, step and cases of the first NaN."""

import math
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import unserializable_hook

from safeddp.diagnostics import probes, sources
from safeddp.diagnostics.check import Check
from safeddp.diagnostics.checks.names import files_in, files_of, name_of
from safeddp.diagnostics.events import Forward, Model, Optimization, Pass
from safeddp.diagnostics.runner import Checks
from safeddp.distributed import ranks
from safeddp.patching.dynamo import runs_eagerly
from safeddp.utils.messages import Line, by_rank, calling_line, name_ranks, some

_READ_TOGETHER = 32  # backwards and steps, since each reading costs a copy and an event
Key = tuple[str, object]  # a kind of value, and which one
Judge = Callable[[dict[Key, np.ndarray]], None]  # of the values that are not finite
_REMEDIES = {  # in the order in which a step computes them
    "input": "Check those cases and their transforms, as for a division by a range of zero.",
    "loss": "Look for an empty label, a logarithm or division at zero, or an overflow in float16.",
    "gradient": "The loss was finite, so look for a sqrt, norm or logarithm at zero, or float16 with no GradScaler.",
    "result": "No loss or gradient was seen to be so first. Lower the learning rate, keep the weights in float32, and "
    "check what was loaded into them.",
}


class Origin(NamedTuple):
    """The first value that was not finite on one rank."""

    step: int
    line: Line | None
    synced_backwards: float = math.inf  # of the model, before it; this orders the ranks
    stage: str = "result"
    cases: str = ""
    what: str = ""  # the parameter or statistic that it reached


def explain(origins: dict[int, Origin]) -> tuple[str, Line | None]:
    order = {rank: (each.synced_backwards, list(_REMEDIES).index(each.stage)) for rank, each in origins.items()}
    began = {rank: each for rank, each in origins.items() if order[rank] == min(order.values())}
    first = began[min(began)]
    rows = by_rank((rank, f"its {each.stage} was not finite{each.cases}") for rank, each in began.items())
    problem = f"{first.what} turned NaN or infinite at optimizer step {first.step}. It began on {name_ranks(began)}."
    return f"{problem}\n{rows}\n{_REMEDIES[first.stage]}", first.line


class _Inputs(NamedTuple):
    files: list[str]
    tensors: "list[weakref.ref[Tensor]]"
    sums: list[Tensor]


def _sums(inputs: Iterable[object], device_type: str) -> list[Tensor]:
    """Only a whole input shows a single bad voxel."""
    tensors = map(probes.plain, filter(probes.is_readable, inputs))
    wanted = (each for each in tensors if each.device.type == device_type and each.is_floating_point())
    return [each.data.sum(dtype=torch.float32) for each in wanted]


class Finite(Check):
    """One NaN soon reaches everything, so a rank reports only its first."""

    name, follows = "finite_check", (sources.passes, sources.forwards, sources.backwards, sources.steps)

    def __init__(self, runner: Checks) -> None:
        self._unhooks: list[weakref.finalize[[], object]] = []
        super().__init__(runner)

    def reset(self) -> None:
        while self._unhooks:
            self._unhooks.pop()()
        self._entries: list[tuple[Judge, dict[Key, Tensor]]] = []  # that wait to be read
        self._forwards: dict[Model, _Inputs] = {}  # since the last backward
        self._batch_files: list[str] = []
        self._inputs_have_files = False
        self._line: Line | None = None  # of a backward
        self._steps = 0
        self._newest_files: list[str] = []
        # Of the backward that is running:
        self._probes: dict[Key, Tensor] = {}
        self._cases: tuple[str, list[str]] = "", []
        self._probed: list[Model] = []  # those that have a running statistic
        self._is_urgent = False  # its loss is known to be bad, and the script may end for that
        # Of the values that have been read:
        self._suspect: Origin | None = None  # the first bad backward of the current step
        self._bad_statistics: dict[Model, Origin] = {}
        self._has_stepped = self._has_reported = False

    def model_found(self, model: Model) -> None:
        @unserializable_hook
        @runs_eagerly(callees_too=True)
        def note(gradient: Tensor) -> None:
            if not torch.compiler.is_compiling() and self.observer.backwards_running:
                self.observer.safely(self.observer.run_for, self, self._note_gradient, model.key, gradient)

        # This sees the rank's own gradient, before DDP all-reduces it.
        if (first := probes.canary(each for _, each in model.named_parameters())) is not None:
            unhook = weakref.finalize(model.ddp(), first.register_hook(note).remove)
            unhook.atexit = False
            self._unhooks = [*(each for each in self._unhooks if each.alive), unhook]
        for path, layer in model.ddp().module.named_modules():  # the last layer gets a NaN from any earlier one
            if "running_var" in dict(layer.named_buffers(recurse=False)):
                model.states[self.name] = f"{path}.running_var".lstrip("."), weakref.ref(layer)

    def _note_gradient(self, key: str, gradient: Tensor | None) -> None:
        if probes.is_readable(gradient):
            self._probes["gradient", key] = probes.snapshot(gradient)  # a CUDA graph takes its own tensors back

    def batch_taken(self, started: Pass, batch: object) -> None:
        is_in_step = threading.current_thread() is threading.main_thread()  # another thread prefetches
        files = files_in(batch) if is_in_step and not self._inputs_have_files else []
        is_ahead = started.batches > started.stats.rounds + 1  # so the step may be on the batch before
        self._batch_files, self._newest_files = [*self._newest_files * is_ahead, *files], files

    def forward_begins(self, forward: Forward, inputs: list[Tensor]) -> None:
        files, is_on_cpu = files_of(inputs), forward.model.ddp().device_type == "cpu"
        self._inputs_have_files = bool(files)
        # On the CPU they are looked at only after a bad loss. A GPU's loss is known too late for that.
        self._forwards[forward.model] = _Inputs(
            files, list(map(weakref.ref, inputs)), [] if is_on_cpu else _sums(inputs, "cuda")
        )

    def backward_begins(self, losses: list[Tensor]) -> None:
        forwards, self._forwards, self._probes = self._forwards, {}, {}
        files = next((each.files for each in forwards.values() if each.files), [])
        self._cases = (", in the cases ", files) if files else (", and its last batch had ", self._batch_files)
        sums = [total for each in forwards.values() for total in each.sums]
        with torch._C.DisableTorchFunctionSubclass():
            loss = losses[0] if losses and losses[0].numel() == 1 and losses[0].is_floating_point() else None
            is_on_cpu = loss is not None and loss.is_cpu
            self._is_urgent = loss is not None and is_on_cpu and not math.isfinite(loss.item())
            if loss is not None and (self._is_urgent or not is_on_cpu) and probes.is_readable(loss):
                self._probes["loss", 0] = loss.data.clone()
        if self._is_urgent:
            sums += _sums([found() for each in forwards.values() for found in each.tensors], "cpu")
        self._probes.update({("input", index): total for index, total in enumerate(sums)})
        self._probed = [model for model in forwards if self.name in model.states]
        for model in self._probed:
            if probes.is_readable(variance := getattr(model.states[self.name][1](), "running_var", None)):
                self._probes["statistic", model.key] = probes.snapshot(variance)

    def backward_ended(self, reached: list[Forward]) -> None:
        # The count from before this backward, so that all micro-batches of a step have the same.
        count = min([each.model.synced_backwards - each.is_synced for each in reached], default=0)
        if self._probed and self.observer.backwards.bit_count() == 1:
            self._line = calling_line()
        judge = partial(self._judge_backward, Origin(self._steps + 1, self._line), count, self._cases, self._probed)
        self._add(judge, self._probes, self._is_urgent)

    def _judge_backward(
        self, origin: Origin, count: int, cases: tuple[str, list[str]], models: list[Model], bad: dict[Key, np.ndarray]
    ) -> None:
        if self._has_stepped:
            self._suspect, self._has_stepped = None, False
        kinds = {kind for kind, _ in bad}
        if "loss" not in kinds:  # an input alone may hold NaN on purpose, as for a missing label
            kinds.discard("input")
        if stage := next(filter(kinds.__contains__, _REMEDIES), None):
            names = list(dict.fromkeys(map(str, cases[1])))
            origin = origin._replace(synced_backwards=count, stage=stage, cases=cases[0] + some(names) if names else "")
            self._suspect = self._suspect or origin
        for model in models:
            earlier = self._bad_statistics.pop(model, None)
            if ("statistic", model.key) in bad and earlier:  # once may be undone by DDP's broadcast of the buffers
                self._confirm(earlier, model)
            elif ("statistic", model.key) in bad:
                self._bad_statistics[model] = origin._replace(
                    what=f"the running statistic {model.states[self.name][0]}"
                )

    def stepped(self, record: Optimization, optimizer: Optimizer) -> None:
        self._steps = record.steps
        if record.canary is None:
            return
        found: dict[Key, Tensor] = {("parameter", id(record.canary[0])): record.canary[1]}
        if record.is_due:
            found.update({("parameter", id(each)): values for each, values in record.samples() if each.requires_grad})
        judge = partial(self._judge_step, record.steps, record.line, None if record.is_beside else record.model)
        self._add(judge, found, record.is_due or self._is_urgent)

    def step_skipped(self, record: Optimization) -> None:
        self._steps = record.steps
        self._add(partial(self._judge_step, record.steps, None, None), {})

    def _judge_step(self, step: int, line: Line | None, model: Model | None, bad: dict[Key, np.ndarray]) -> None:
        self._has_stepped = True
        spoilt = [key for key, values in bad.items() if not (values < np.inf).all()]  # -inf alone may be a mask
        if spoilt and not self._has_reported:
            origin = self._suspect or Origin(step, line)
            self._confirm(origin._replace(step=step, line=line, what=name_of(spoilt[0][1], self.observer)), model)

    def job_ends(self) -> None:
        def judge(_: object) -> None:
            for model, origin in self._bad_statistics.items():
                if ranks.world()[0] == model.peers[0]:  # DDP broadcasts this rank's buffers, so nothing undoes it
                    self._confirm(origin, model)

        self._add(judge, {}, is_urgent=True)

    def _add(self, judge: Judge, found: dict[Key, Tensor], is_urgent: bool = False) -> None:
        self._entries.append((judge, found))
        if is_urgent or len(self._entries) >= _READ_TOGETHER:
            entries, self._entries = self._entries, []
            layout = [(judge, list(found)) for judge, found in entries]
            tensors = [each for _, found in entries for each in found.values()]
            self.runner.read_later(self, tensors, partial(_go_through, layout))

    def _confirm(self, origin: Origin, model: Model | None) -> None:
        if self._has_reported:
            return
        self._has_reported = True
        if model is not None and model.is_shared:
            self.post(model.key, origin, model.peers)
        else:
            self.report(*explain({ranks.world()[0]: origin}), is_own=True)

    def compare(self, values: dict[int, Any]) -> None:
        self.report(*explain({rank: Origin(*each) for rank, each in values.items()}))


def _go_through(layout: list[tuple[Judge, list[Key]]], values: list[np.ndarray]) -> None:
    is_fine, remaining = not values or np.isfinite(np.concatenate(values)).all(), iter(values)
    for judge, keys in layout:
        pairs = () if is_fine else zip(keys, remaining, strict=False)
        judge({key: each for key, each in pairs if not np.isfinite(each).all()})
