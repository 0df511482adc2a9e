"""What a rank has measured, as plain data. `profile.json` holds the same fields."""

from dataclasses import dataclass, field
from typing import Any

COLUMNS = "data", "compute", "ranks", "validation", "saving"


@dataclass(frozen=True)
class Loading:
    """What the cases of a dataset cost."""

    seconds_per_case: float
    cpu_share: float  # the rest is waiting, as for a disk
    cacheable_share: float  # in transforms before the first random one
    transform_shares: dict[str, float]  # of the slowest
    slowest_cases: dict[str, float]  # in seconds


@dataclass(frozen=True)
class Loader:
    """The one that the rank trains on."""

    line: str
    workers: int
    restart_seconds: float  # of the wait for data, that for the first batch of new workers
    loading: Loading | None


@dataclass(frozen=True)
class SampledLine:
    """One of the user's lines, and shares of all sampled time."""

    line: str
    share: float
    waiting: float
    unexplained: float  # waiting, but not for a DataLoader, other ranks, a backward or a save


@dataclass(frozen=True)
class Figures:
    node: str
    cpus: int  # that are this rank's
    setup_seconds: float
    steps: int  # backwards
    saves: int
    seconds: dict[str, float]
    loader: Loader | None
    was_debugged: bool
    outside_seconds: float = 0  # of compute, outside forward, backward and the optimizer's step
    validation_data_seconds: float = 0  # of validation, the wait for its loader
    lines: list[SampledLine] = field(default_factory=list)
    input_sizes: list[int] = field(default_factory=list)  # the number of values at each of the first steps
    peak_gpu_bytes: int = 0

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Figures":
        loader = fields["loader"]
        loader = loader and Loader(**{**loader, "loading": loader["loading"] and Loading(**loader["loading"])})
        return cls(**{**fields, "loader": loader, "lines": [SampledLine(**each) for each in fields["lines"]]})

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def share(self, column: str) -> float:
        return self.seconds[column] / self.total if self.total else 0
