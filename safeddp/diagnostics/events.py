"""What the observer knows of the script's models, optimizers, passes and saves."""

import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Subset

from safeddp.data.loaders.case_lists import case_at, names_in
from safeddp.diagnostics import probes
from safeddp.model.gradients import missing_indices, unfinished
from safeddp.model.prepared import Distributed
from safeddp.utils.messages import Line

PERIOD = 100  # steps between two comparisons, once the first few have passed
Activity = Literal["compute", "data", "ranks", "saving"]  # of the thread that trains; the middle two are waits
Share = Literal["training", "evaluation"] | None  # what all ranks divide a dataset for; only eval_loader tells


def period_of(step: int) -> tuple[int, int]:
    """Return a value that changes at steps 1, 2, 4 and so on to 128, and at every 100th."""
    return min(step, 128).bit_length(), step // PERIOD


class Model:
    """One DistributedDataParallel."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.ddp: Callable[[], Any] = weakref.ref(ddp)
        self.peers: list[int] = sorted(dist.get_process_group_ranks(ddp.process_group))
        self.key = ""  # the same on those ranks
        self._first_reduced = {
            name: id(each)
            for name, each in ddp.module.named_parameters()
            if each.requires_grad and name not in ddp.parameters_to_ignore
        }
        self.backwards = 0  # that have reached the output of one of its forwards
        self.synced_backwards = 0  # those of them outside no_sync; equal on all ranks
        self.is_uneven = False  # it has run under Join
        self.is_local = False  # it is trained by local SGD
        self.states: dict[str, Any] = {}  # by check; kept here, since it is still needed after the DDP is freed

    @property
    def is_shared(self) -> bool:
        return len(self.peers) > 1

    def reduced_parameters(self) -> dict[str, int]:
        """Return the ids of the parameters whose gradients it all-reduces, by name and in its own order."""
        if not isinstance(ddp := self.ddp(), Distributed):
            return self._first_reduced
        present = dict(self.named_parameters())
        return {name: id(present.get(name)) for name in ddp._reduced_names}

    def without_gradient(self) -> list[str]:
        """Return the parameters for whose gradients the last backward has left DDP waiting."""
        ddp, names = self.ddp(), list(self.reduced_parameters())
        if ddp is None or "reducer" not in vars(ddp) or ddp.find_unused_parameters:
            return []
        return [names[index] for index in missing_indices(unfinished(ddp)) if index < len(names)]

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        ddp = self.ddp()
        return [] if ddp is None else list(ddp.module.named_parameters())


@dataclass
class Forward:
    model: Model
    is_synced: bool  # its backward all-reduces the gradients
    is_training: bool
    batch_size: int | None  # of its first input
    awaits_backward: bool = True


@dataclass(eq=False)
class Optimization:
    """One optimizer. It is the optimizer's attribute, so a check can sample the weights when that is freed."""

    on_release: Callable[["Optimization"], None] | None = None
    parameters: list[Tensor] = field(default_factory=list)
    model: Model | None = None  # the DDP that has some of them, or else the one that trains beside them
    is_beside: bool = False
    layout: object = None  # from which those three were found
    steps: int = 0  # with those that GradScaler skipped
    skipped: int = 0
    clock: int = 0  # the model's synced_backwards, at the last step
    idle: int = 0  # steps since the last synchronized backward
    period: object = None
    is_due: bool = False  # for a comparison
    line: Line | None = None  # of the last step that was due
    canary: tuple[Tensor, Tensor] | None = None  # a parameter, and a snapshot of it after the last step
    scaler: Any = None

    def samples(self) -> list[tuple[Tensor, Tensor]]:
        return [(each, probes.sample(each)) for each in self.parameters if probes.is_readable(each)]

    def __del__(self) -> None:
        if self.on_release is not None:
            self.on_release(self)

    def __reduce__(self) -> tuple[object, ...]:
        return OrderedDict, ()  # for an optimizer that saves all its attributes; weights_only allows this class


def innermost(dataset: Any) -> Any:
    """Return the dataset that loads the cases, beneath subsets and train_loader's seeding."""
    while isinstance(dataset, Subset) or type(dataset).__module__ == "safeddp.data.seeding.per_sample":
        dataset = dataset.dataset
    return dataset


@dataclass(eq=False)
class IterationStats:
    """Counters for one iteration over a DataLoader. It refers to none of the script's objects, so it may be kept."""

    line: Line | None = None
    dataset_id: int = 0
    workers: int = 0
    starts_workers: bool = False
    first_backward: int = 0  # the observer's count, when it began
    requests: int = 0  # for its iterator, and then for batches
    rounds: int = 0  # backwards that came after such a request
    is_of_eval_loader: bool = False
    trains: bool = False
    is_over: bool = False


@dataclass(eq=False)
class Pass:
    """One iteration over a DataLoader."""

    dataset: Any
    sampler: Any  # the one that divides the cases among ranks, if any
    share: Share
    line: Line | None
    site: str
    stats: IterationStats
    batches: int = 0  # taken so far
    draws: int = 0  # from the sampler, which workers keep ahead of the batches
    drawn: "deque[Any]" = field(default_factory=lambda: deque(maxlen=1024))  # the latest of those

    def indices_of(self, batch: int) -> list[int]:
        """Return the cases of a recent or a coming batch, if the sampler has given numbers."""
        ahead = self.draws - batch
        drawn: Any = self.drawn[-ahead] if 0 < ahead <= len(self.drawn) else None
        drawn = getattr(drawn, "indices", drawn) if isinstance(drawn, tuple) else drawn  # train_loader adds a seed
        return [int(each) for each in (drawn if isinstance(drawn, list) else [drawn]) if hasattr(each, "__index__")]

    def cases_of(self, batch: int, limit: int | None = None) -> list[str]:
        """Name those cases."""
        indices = self.indices_of(batch)[:limit]
        try:
            return [next(iter(names_in(case_at(self.dataset, each))), f"index {each}") for each in indices]
        except Exception:  # a dataset's own indices may mean anything
            return [f"index {each}" for each in indices]


class Save(NamedTuple):
    file: Path
    state: object
    kind: Literal["torch.save", "rank 0", "collective"]
