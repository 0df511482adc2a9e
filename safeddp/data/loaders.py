"""`train_loader` and `eval_loader`."""

import math
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import torch
from monai.data import DataLoader, list_data_collate
from monai.utils import get_seed
from torch.utils.data import IterableDataset

from safeddp import collectives, ranks
from safeddp.compat import cpython, torch_loaders, usable
from safeddp.data.samplers import EvalSampler, TrainSampler
from safeddp.data.seeding.paired import ambiguous_pair
from safeddp.data.seeding.per_sample import SeededDataset, SeededIndices, show_real_dataset
from safeddp.data.seeding.transforms import randomizables
from safeddp.data.workers.hooks import LoaderView, WorkerInit
from safeddp.errors import CheckpointError, SafeDDPError
from safeddp.utils.messages import by_rank, warn


class TrainLoader(DataLoader):
    """A MONAI DataLoader over this rank's share, which counts its own epochs and can be saved and restored."""

    sampler: TrainSampler
    _single_batches = 0  # passes in a row that stopped after one
    _is_read_ahead = False  # by a thread that the loop takes its batches from
    _told_of_thread = False
    _loop_thread: int | None = None
    seeds_samples = True  # so the protection loader_seeds leaves its workers' seeds alone

    def __init__(self, dataset: Any, **options: Any) -> None:
        # Not MONAI's, which would reseed the dataset's transforms: here each sample has a seed of its own.
        torch.utils.data.DataLoader.__init__(self, dataset, **{"collate_fn": list_data_collate, **options})
        self._loop_thread, self.seeds_samples = threading.get_ident(), usable(torch_loaders.SAMPLE_SEEDS)

    def _in_background(self) -> bool:
        return threading.get_ident() not in (self._loop_thread, threading.main_thread().ident)

    def _loads_in_background(self) -> bool:
        found = self._in_background()
        if found and not self._told_of_thread and self.sampler.rank == 0:
            self._told_of_thread = True
            warn(
                "This train_loader loads its samples in a background thread, which shares the global generators of "
                "torch, numpy and Python with the loop, so only MONAI's own are seeded for each sample. If a transform "
                "draws from the global ones, pass num_workers=1 or more to make its draws repeatable."
            )
        return found

    def _get_iterator(self) -> Any:
        stock = torch_loaders.get_iterator.of(torch.utils.data.DataLoader)
        if not self.seeds_samples:
            return stock(self)
        dataset = SeededDataset(self.dataset, get_seed(), None if self.num_workers else self._loads_in_background)
        indices = {torch_loaders.index_sampler.name: SeededIndices(torch_loaders.index_sampler.of(self), self.sampler)}
        return stock(LoaderView(self, dataset=dataset, worker_init_fn=WorkerInit(show_real_dataset, self), **indices))

    @property
    def epoch(self) -> int:
        """The epoch that the current or next pass belongs to, counted from 0."""
        return self.sampler.epoch

    def _batches_in_pass(self) -> int:
        sampler = self.sampler
        cases = math.ceil((len(self.dataset) - sampler.start) / sampler.num_replicas)  # type: ignore[arg-type]
        size = self.batch_size or 1
        return min(cases // size if self.drop_last else math.ceil(cases / size), len(self))  # a rehearsal cuts that

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self.pass_through(iter)

    def pass_through(self, prefetcher: Callable[[Iterator[Any]], Iterator[Any]]) -> Iterator[Any]:
        """Start a pass that counts a batch as done only once it has come out of `prefetcher`."""
        sampler = self.sampler
        self._single_batches = self._single_batches + 1 if sampler.handed_out == 1 else 0
        if 1 < sampler.handed_out == self._batches_in_pass():  # a counted loop never asks for the batch after the last
            sampler.set_epoch(sampler.epoch + 1)
        elif sampler.handed_out > 1 or self._single_batches > 1:  # one batch, once, was a peek
            warn(
                f"The last pass over this loader stopped early, so this one repeats epoch {self.epoch}'s order. "
                "To move on, call loader.sampler.set_epoch(epoch) before each pass."
            )
        sampler.handed_out = 0
        return _Pass(self, prefetcher(super().__iter__()))

    def state_dict(self) -> dict[str, int]:
        """Return where training stands, counted in cases so that it holds for any number of ranks."""
        sampler, length = self.sampler, len(self.dataset)  # type: ignore[arg-type]
        if self._is_read_ahead and sampler.handed_out and not self._in_background() and sampler.rank == 0:
            warn(
                "Another thread takes this loader's batches, so those that it has prefetched count as done, and a "
                "resumed run will skip them. Prefetch with num_workers, or with MONAI's ThreadBuffer(loader) under "
                "launch, init or setup_sharing()."
            )
        done = sampler.start + sampler.handed_out * (self.batch_size or 1) * sampler.num_replicas
        return {"seed": sampler.seed, "epoch": sampler.epoch, "done": min(done, length), "length": length}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass go on from `state`, without loading what was done."""
        sampler, length = self.sampler, len(self.dataset)  # type: ignore[arg-type]
        if state["done"] and state["length"] != length:
            raise CheckpointError(
                f"The loader was saved in the middle of an epoch over {state['length']} cases, but this dataset has "
                f"{length}. Use the same data, or leave the loader out of into= and call its sampler's set_epoch."
            )
        sampler.seed, sampler.epoch, sampler.start, sampler.handed_out = state["seed"], state["epoch"], state["done"], 0


class _Pass:
    """One pass over a TrainLoader."""

    def __init__(self, loader: TrainLoader, batches: Iterator[Any]) -> None:
        self._sampler, self._batches, self._length = loader.sampler, batches, loader._batches_in_pass()
        self._loader = loader
        self._epoch, self._count, self._looped = loader.epoch, 0, False

    def __del__(self) -> None:
        # next(iter(loader)) trained on nothing, so a checkpoint must not count it. A loop's first batch does count.
        if not self._looped and self._count == self._sampler.handed_out == 1 < self._length:
            self._sampler.handed_out = 0

    def __iter__(self) -> "_Pass":
        return self

    def __len__(self) -> int:
        return self._length

    def __next__(self) -> Any:
        current = self._sampler.epoch == self._epoch
        self._loader._is_read_ahead = self._loader._in_background()
        try:
            batch = next(self._batches)
        except StopIteration:
            if current:
                self._sampler.set_epoch(self._epoch + 1)
            raise
        if self._count == 0:
            self._looped = cpython.is_in_loop_header(sys._getframe(1))
        self._count += 1
        if current:
            self._sampler.handed_out = self._count
        return batch


def _length(dataset: object, caller: str) -> int:
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
        raise SafeDDPError(
            f"{caller}() divides the cases by index, so it needs a dataset with __len__ and __getitem__, but got a "
            f"{type(dataset).__name__}. Use a map-style dataset such as monai.data.Dataset."
        )
    return len(dataset)


def _refuse(options: Mapping[str, Any], names: tuple[str, ...], caller: str) -> None:
    for name in names:
        if options.get(name) not in (None, False):
            raise SafeDDPError(f"{caller}() chooses each rank's cases itself, so it takes no {name}. Leave it out.")


def _generator(seed: int, rank: int) -> torch.Generator:
    # Its own, since a DataLoader otherwise draws from torch's global generator, and MONAI's resets that one.
    return torch.Generator().manual_seed((seed + rank) % 2**64)


def _warn_of_options(dataset: object, options: Mapping[str, Any]) -> None:
    if not options.get("in_order", True) and options.get("num_workers", 0) > 1:
        warn(
            "in_order=False is ignored: train_loader() counts the cases that are done from the start of the epoch, so "
            "a resumed run would lose those that were overtaken. To hide slow cases, raise prefetch_factor."
        )
    if get_seed() is not None and (name := ambiguous_pair(randomizables(dataset), get_seed())):
        warn(
            f"Two pipelines of this dataset have a {name}, and both have set_determinism's seed, so they draw alike, "
            "as in torch's DataLoader. That suits an image and its label: give both one other seed with "
            "set_random_state() to end this warning. For independent views, give them different seeds."
        )


def train_loader(
    dataset: object, batch_size: int | None = 1, *, seed: int | None = None, **loader_kwargs: object
) -> TrainLoader:
    """Collective. Return a MONAI DataLoader over this rank's share of `dataset`.

    Every rank gets the same number of batches, padded with repeated cases where needed, and the order changes after
    each finished pass. A sample's augmentation depends only on the seed, the epoch and its index.

    Args:
        dataset: The whole map-style dataset, the same on every rank.
        batch_size: Cases in one rank's batch.
        seed: For the order and the augmentation. By default rank 0's `torch.initial_seed()`.
        loader_kwargs: Options of `DataLoader`, such as `num_workers`, but no sampler.

    Example:
        loader = safeddp.train_loader(dataset, batch_size=2, num_workers=4)
        for batch in loader: ...
    """
    rank, world_size = ranks.world()

    def describe() -> tuple[int, str]:
        _refuse(loader_kwargs, ("sampler", "batch_sampler"), "train_loader")
        length = _length(dataset, "train_loader")
        if length == 0:
            raise SafeDDPError("train_loader() got an empty dataset. Check the data list and its paths.")
        own_seed = torch.initial_seed() if seed is None else operator.index(seed)
        return own_seed, f"{length} cases, batch_size={batch_size}, drop_last={bool(loader_kwargs.get('drop_last'))}"

    seeds, layouts = zip(*collectives.exchange(describe, "train_loader()"), strict=True)
    if len(set(layouts)) > 1:
        raise SafeDDPError(
            f"train_loader() needs the whole dataset, with the same options, on every rank.\n"
            f"{by_rank(enumerate(layouts))}\nIt divides the cases itself, so do not partition them first."
        )
    sampler = TrainSampler(dataset, rank, world_size, loader_kwargs.pop("shuffle", True) is not False, seeds[0])
    options = {"generator": _generator(seeds[0], rank), **loader_kwargs, "sampler": sampler, "in_order": True}
    if rank == 0:
        _warn_of_options(dataset, loader_kwargs)
    loader = TrainLoader(dataset, batch_size=batch_size, **options)
    if len(loader) == 0:
        raise SafeDDPError(
            f"train_loader() has no batch: each rank gets {len(sampler)} cases, and drop_last drops a batch smaller "
            f"than {batch_size}. Lower batch_size, or leave drop_last out."
        )
    return loader


def eval_loader(dataset: Any, batch_size: int | None = 1, **loader_kwargs: Any) -> DataLoader:
    """Return a MONAI DataLoader over this rank's contiguous share, with no padding: each case is on one rank, once.

    Ranks may get different numbers of batches, or none, so keep collectives out of the loop.

    Args:
        dataset: The whole map-style dataset, the same on every rank.
        batch_size: Cases in one rank's batch.
        loader_kwargs: Options of `DataLoader`, but no sampler, `shuffle` or `drop_last`.

    Example:
        for batch in safeddp.eval_loader(dataset):
            dice_metric(model(batch["image"]) > 0, batch["label"].to(device))
    """
    _refuse(loader_kwargs, ("sampler", "batch_sampler", "shuffle", "drop_last"), "eval_loader")
    rank, world_size = ranks.world()
    _length(dataset, "eval_loader")
    share = EvalSampler(dataset, rank, world_size)
    options = {"generator": _generator(torch.initial_seed(), rank), **loader_kwargs, "sampler": share}
    return DataLoader(dataset, batch_size=batch_size, **options)
