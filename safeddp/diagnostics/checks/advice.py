"""Adding the cause and the remedy to errors of torch's that name neither."""

import re
import sys
import traceback

import torch

from safeddp.diagnostics import probes, sources
from safeddp.diagnostics.check import Check
from safeddp.diagnostics.checks.names import files_in
from safeddp.diagnostics.events import Model, Pass
from safeddp.distributed import ranks
from safeddp.model.gradients import missing_indices
from safeddp.model.prepared import no_gradient_advice
from safeddp.utils.messages import some

_IN_WINDOWS = (
    "Have sliding_window_inference keep its output on the CPU, with device='cpu' and sw_device=context().device, or "
    "lower sw_batch_size."
)
_IN_EVALUATION = "Evaluate under torch.no_grad() and autocast, and a large volume through sliding_window_inference."
_IN_TRAINING = (
    "Use smaller patches, or a smaller batch with safeddp.accumulate, or autocast, or activation checkpointing, such "
    "as SwinUNETR's use_checkpoint=True. More GPUs do not help, since each holds the whole model and its own batch."
)


def _add(error: BaseException, advice: str) -> None:
    text = f"safeddp: on rank {ranks.context().rank}, {advice}"
    error.args = (f"{error}\n\n{text}",)
    if error is getattr(sys, "last_value", None):  # Python has printed it already
        print(text, file=sys.stderr, flush=True)


class MarkedTwice(Check):
    """https://github.com/pytorch/pytorch/issues/24005"""

    name, follows = "marked_twice_advice", (sources.forwards, sources.backwards)

    def backward_failed(self, error: RuntimeError) -> None:
        if "mark a variable ready only once" not in (text := str(error)):
            return
        index, models = re.search(r"Parameter at index (\d+)", text), self.observer.models()
        names = list(models[0].reduced_parameters()) if len(models) == 1 else []  # else the index could be any one's
        which = names[int(index[1])] if index and int(index[1]) < len(names) else "a parameter"
        _add(
            error,
            f"{which} got its gradient twice in one step, or after DDP had taken it for unused. If the model uses "
            "torch.utils.checkpoint, pass use_reentrant=False to it. If a loss uses the model's parameters outside "
            "forward, leave find_unused_parameters off or move that use into forward. If every step has the same "
            "graph, static_graph=True also works.",
        )


class ErrorAdvice(Check):
    """For a parameter with no gradient under the script's own DDP, and for a GPU that is out of memory."""

    name = "error_advice"
    follows = sources.passes, sources.indices, sources.buffers, sources.forwards, sources.evaluations

    def reset(self) -> None:
        self._cases: list[str] = []
        self._shapes: list[torch.Size] = []

    def forward_failed(self, model: Model, error: RuntimeError) -> None:
        if missing_indices(error) and (names := model.without_gradient()):
            _add(error, no_gradient_advice(names, "DDP is made", "DistributedDataParallel"))

    def batch_received(self, batch: object) -> None:
        self._cases = files_in(batch)
        with torch._C.DisableTorchFunctionSubclass():
            self._shapes = [each.shape for each in probes.first_tensors(batch, 1) if not each.is_nested]

    def batch_taken(self, started: Pass, batch: object) -> None:
        if not self._cases and self._shapes and started.stats is self.observer.iteration:
            self._cases = started.cases_of(started.batches - 1, limit=4)

    def job_fails(self, error: BaseException) -> None:
        if not isinstance(error, torch.OutOfMemoryError):
            return
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        modules = [each for frame in frames if isinstance(each := frame.f_locals.get("self"), torch.nn.Module)]
        evaluates = not modules[0].training if modules else self.observer.validates
        remedy = _IN_EVALUATION if evaluates else _IN_TRAINING
        remedy = _IN_WINDOWS if any(each.f_code.co_name == "sliding_window_inference" for each in frames) else remedy
        if self.observer.iteration is None or self.observer.iteration.is_over:  # so that batch is done with
            self.reset()
        cases = f" had {some(list(dict.fromkeys(map(str, self._cases))), 4)}, and" if self._cases else ""
        batch = f" Its latest batch{cases} was of shape {list(self._shapes[0])}." if self._shapes else ""
        _add(error, f"the GPU ran out of memory.{batch} {remedy}")
