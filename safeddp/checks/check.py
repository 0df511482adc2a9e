"""The base of all checks: the events that one may handle, and how it has rank 0 compare what the ranks saw."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from safeddp.checks.events import Forward, Model, Optimization, Pass, Save
from safeddp.checks.observer import Observer
from safeddp.checks.speed.profile import Profile
from safeddp.findings import Finding
from safeddp.patching.patcher import Patcher
from safeddp.utils.messages import Line

Source = Callable[[Patcher, Observer], None]


class Job(Protocol):
    """What the timing and the stall notice need of the session."""

    warn_after: float
    wants_profile: bool
    has_real_speed: bool

    @property
    def cpus(self) -> int: ...

    @property
    def is_in_debugger(self) -> bool: ...

    @property
    def was_debugged(self) -> bool: ...

    @property
    def collectives_begun(self) -> int: ...

    @property
    def awaits_collective(self) -> bool: ...

    @property
    def has_lost_rank_zero(self) -> bool: ...

    def collective_counts(self) -> dict[str, int]: ...

    def keep_profile(self, profile: Profile) -> None: ...


class Runner(Protocol):
    observer: Observer
    job: Job

    @property
    def senders(self) -> Collection[int]: ...

    def add(self, check: "Check", patch: Patcher) -> None: ...

    def post(self, name: str, key: object, value: object, peers: Sequence[int] | None) -> None: ...

    def read_later(self, tensors: Sequence[Tensor], then: Callable[[list[np.ndarray]], None]) -> None: ...

    def report(self, finding: Finding, is_own: bool = False) -> None: ...


class Events:
    """All but `tick`, `optimizer_released` and those of passes come on the thread that trains, or in its backward."""

    def tick(self) -> None: ...

    def activity_changed(self) -> None: ...

    def pass_began(self, started: Pass, loader: DataLoader) -> None: ...

    def batch_wanted(self, started: Pass) -> None: ...

    def batch_taken(self, started: Pass, batch: object) -> None: ...

    def epoch_set(self, sampler: object) -> None: ...

    def model_found(self, model: Model) -> None: ...

    def forward_begins(self, forward: Forward, inputs: list[Tensor]) -> None: ...

    def loss_computed(self, loss: nn.Module, arguments: object, value: object) -> None: ...

    def backward_begins(self, losses: list[Tensor]) -> None: ...

    def backward_ended(self, reached: list[Forward]) -> None: ...

    def backward_failed(self, error: RuntimeError) -> None: ...

    def stepped(self, record: Optimization, optimizer: Optimizer) -> None: ...

    def step_skipped(self, record: Optimization) -> None: ...

    def optimizer_released(self, record: Optimization) -> None: ...

    def averager_built(self) -> None: ...

    def load_begins(self, module: nn.Module) -> None: ...

    def save_begins(self, save: Save) -> None: ...

    def job_ends(self) -> None: ...


class Check(Events):
    name: ClassVar[str]  # in the registry
    follows: ClassVar[tuple[Source, ...]]

    def __init__(self, runner: Runner) -> None:
        self.runner, self.observer = runner, runner.observer
        self.reset()

    @classmethod
    def install(cls, patch: Patcher, runner: Runner) -> None:
        runner.add(cls(runner), patch)

    def reset(self) -> None:
        """Forget all, as for a new process group."""

    def post(self, key: object, value: object, peers: Sequence[int] | None = None) -> None:
        """Have rank 0 `compare` the values that `peers`, or all ranks, post with this key. Both are plain data."""
        self.runner.post(self.name, key, value, peers)

    def compare(self, values: dict[int, Any]) -> None:
        """On rank 0, in any thread. A rank that is late, or that has posted nothing, is left out."""

    def report(
        self, text: str, line: Sequence[Any] | None, topic: str = "", is_own: bool = False, is_error: bool = False
    ) -> None:
        """By default, one finding is made for each of the user's lines."""
        place = Line(*line) if line else None
        self.runner.report(Finding(self.name, text, place, topic or repr(place), is_error), is_own)
