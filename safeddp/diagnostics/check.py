"""The base of the checks, the profiler and the stall notice: the events, and having rank 0 compare the ranks."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from safeddp.diagnostics.events import Forward, Model, Optimization, Pass, Save
from safeddp.diagnostics.runner import Checks, Source
from safeddp.distributed.findings import Finding
from safeddp.patching.patcher import Patcher
from safeddp.utils.messages import Line


class Listener:
    """Events come on the training thread or in its backward, except `optimizer_released` and passes'."""

    name: ClassVar[str]  # of its protection
    follows: ClassVar[tuple[Source, ...]]

    def __init__(self, runner: Checks) -> None:
        self.runner, self.observer = runner, runner.observer
        self.reset()

    @classmethod
    def install(cls, patch: Patcher, runner: Checks) -> None:
        cls(runner).subscribe(patch)

    def subscribe(self, patch: Patcher) -> None:
        events = [name for name, default in vars(Listener).items() if getattr(type(self), name) is not default]
        self.runner.add(self, events, patch)

    def reset(self) -> None:
        """Forget all, as for a new process group."""

    def post(self, key: object, value: object, peers: Sequence[int] | None = None) -> None:
        """Have rank 0 `compare` the values that `peers`, or all ranks, post with this key. Both are plain data."""
        self.runner.post(self.name, key, value, peers)

    def compare(self, values: dict[int, Any]) -> None:
        """On rank 0, in any thread. A rank that is late, or that has posted nothing, is left out."""

    def profile_wanted(self) -> None: ...

    def activity_changed(self) -> None: ...

    def pass_began(self, started: Pass, loader: DataLoader) -> None: ...

    def batch_wanted(self, started: Pass) -> None: ...

    def batch_taken(self, started: Pass, batch: object) -> None: ...

    def batch_received(self, batch: object) -> None:
        """Unlike `batch_taken`, it comes when the loop gets the batch, also through a ThreadBuffer."""

    def epoch_set(self, sampler: object) -> None: ...

    def model_found(self, model: Model) -> None: ...

    def forward_begins(self, forward: Forward, inputs: list[Tensor]) -> None: ...

    def forward_failed(self, model: Model, error: RuntimeError) -> None: ...

    def loss_computed(self, loss: nn.Module, arguments: object, value: object) -> None: ...

    def backward_begins(self, losses: list[Tensor]) -> None: ...

    def backward_ended(self, reached: list[Forward]) -> None: ...

    def backward_failed(self, error: RuntimeError) -> None: ...

    def step_begins(self) -> None: ...

    def stepped(self, record: Optimization, optimizer: Optimizer) -> None: ...

    def step_skipped(self, record: Optimization) -> None: ...

    def optimizer_released(self, record: Optimization) -> None: ...

    def averager_built(self) -> None: ...

    def load_begins(self, module: nn.Module) -> None: ...

    def save_begins(self, save: Save) -> None: ...

    def job_fails(self, error: BaseException) -> None: ...

    def job_ends(self) -> None: ...


class Check(Listener):
    """A listener that makes findings."""

    def report(
        self, text: str, line: Sequence[Any] | None, topic: str = "", is_own: bool = False, is_error: bool = False
    ) -> None:
        """By default, one finding is made for each of the user's lines."""
        place = Line(*line) if line else None
        self.runner.report(Finding(self.name, text, place, topic or repr(place), is_error), is_own)
