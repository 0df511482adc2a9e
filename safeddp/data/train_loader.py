"""`TrainLoader`: seeding its samples, and keeping its position through passes, epochs and restores."""

import itertools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any

import torch
from monai.data import DataLoader, list_data_collate
from monai.utils import first, get_seed

from safeddp.compat import cpython, torch_loaders, usable
from safeddp.data.samplers import TrainSampler
from safeddp.data.seeding.per_sample import SeededDataset, SeededIndices, show_real_dataset
from safeddp.data.workers.hooks import LoaderView, WorkerInit
from safeddp.errors import CheckpointError, SafeDDPError
from safeddp.patching.dynamo import runs_eagerly
from safeddp.utils.messages import warn

_Prefetcher = Callable[[Iterator[Any]], Iterator[Any]]

# The pass that owns each loader's position. Not an attribute, since a loader can be pickled.
_owners: "weakref.WeakKeyDictionary[TrainLoader, weakref.ref[_Pass]]" = weakref.WeakKeyDictionary()


class TrainLoader(DataLoader):
    """A MONAI DataLoader over this rank's share, which counts its own epochs and can be saved and restored."""

    sampler: TrainSampler
    _single_batches = 0  # passes in a row that stopped after one
    _is_read_ahead = False  # by a thread that the loop takes its batches from
    _told_of_thread = False
    _loop_thread: int | None = None
    _restores = 0
    _passed_since_restore = False
    _missed_cases = False  # a pass after a restore took only the rest of the epoch
    _has_finished_epochs = False
    _may_count = True  # False before and after the loop over `epochs`
    _saved_after_leaving: int | None = None  # the epoch whose pass had been left early when its state was taken
    _call_site: tuple[int, int] | None = None  # the frame and instruction that began the latest pass
    may_pair_by_chance = False  # it shuffles by the default seed, as another loader may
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

    def _batches_after(self, start: int) -> int:
        cases = math.ceil((self.sampler.size() - start) / self.sampler.num_replicas)
        size = self.batch_size or 1
        return cases // size if self.drop_last else math.ceil(cases / size)

    def _batches_in_pass(self, start: int) -> int:
        return min(self._batches_after(start), len(self))  # a rehearsal cuts that

    @property
    def batches_done(self) -> int:
        """How many of this epoch's batches are behind this rank, restored ones included. 0 once its pass has ended."""
        sampler = self.sampler
        if sampler.is_over:
            return 0
        return self._batches_after(0) - self._batches_after(sampler.start) + sampler.handed_out

    def epochs(self, n: int) -> Iterator[int]:
        """Yield the epochs from the restored position, or 0, up to `n`. A later call goes on where this one stopped.

        Only each epoch's first pass moves the position. Any other is whole and changes nothing.

        Example:
            for epoch in loader.epochs(100):
                for batch in loader: ...
        """
        if not isinstance(n, Integral) or n < 0:
            raise SafeDDPError(f"epochs() needs a whole number of epochs, 0 or more, but got {n!r}.")
        sampler = self.sampler
        epoch, start = self._position() if sampler.is_held else sampler.origin
        if self._missed_cases and not sampler.is_held and start and sampler.rank == 0:
            warn(
                f"A pass between the restore and epochs() took only the rest of epoch {epoch}, as one that trains "
                "would. If it should see all cases, as to count classes, make it before load_checkpoint()."
            )
        if self._has_finished_epochs and epoch >= n > 0 and sampler.rank == 0:
            warn(
                f"epochs({n}) yields nothing, since this loader has come to epoch {epoch} already. Ask for more, or "
                "start over with loader.sampler.set_epoch(0)."
            )
        sampler.move_to(epoch, start)
        sampler.is_held, self._may_count = True, False
        return self._epochs(n)

    def _epochs(self, n: int) -> Iterator[int]:
        sampler = self.sampler
        while (epoch := sampler.epoch) < n:
            restores, self._may_count, self._saved_after_leaving = self._restores, True, None
            yield epoch
            if restores != self._restores and not self._passed_since_restore:  # the script has just rolled back
                continue
            if self._saved_after_leaving == epoch and sampler.rank == 0:
                warn(
                    "This loader was saved after its pass had been left early, and then training went on to the next "
                    "epoch. A run that resumes from there would go back into the epoch that was left. If you leave "
                    "each pass early, call loader.sampler.set_epoch(epoch + 1) just before you save."
                )
            sampler.move_to((epoch if restores == self._restores else sampler.epoch) + 1)
            self._has_finished_epochs = True
        self._may_count = False

    @runs_eagerly(callees_too=True)
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        caller = sys._getframe(1)
        self._call_site = id(caller), caller.f_lasti
        return self.pass_through(iter, is_peek=caller.f_code is first.__code__)

    def _owner(self) -> "_Pass | None":
        return _owners[self]() if self in _owners else None

    def _running_owner(self) -> "_Pass | None":
        owner = self._owner()
        return owner if owner is not None and owner.is_in_loop and owner.counts and not self.sampler.is_over else None

    def _next_pass_counts(self) -> bool:
        sampler = self.sampler
        if sampler.is_held:
            is_taken = sampler.is_over or sampler.handed_out > 1 or (sampler.handed_out and self._running_owner())
            return self._may_count and not is_taken  # one batch was a peek
        self._single_batches = self._single_batches + 1 if sampler.handed_out == 1 else 0
        if 1 < sampler.handed_out == self._batches_in_pass(sampler.start):  # a counted loop never asks for more
            sampler.move_to(sampler.epoch + 1)
        elif sampler.handed_out > 1 or self._single_batches > 1:  # one batch, once, was a peek
            warn(
                f"The last pass over this loader stopped early, so this one repeats epoch {self.epoch}'s order. "
                "To move on, loop with `for epoch in loader.epochs(n)`, or call loader.sampler.set_epoch(epoch)."
            )
        return True

    def pass_through(self, prefetcher: _Prefetcher, is_peek: bool = False) -> Iterator[Any]:
        """Start a pass that counts a batch as done only once it has come out of `prefetcher`."""
        sampler, counts = self.sampler, not is_peek and self._next_pass_counts()
        sampler.is_whole = not counts
        if not counts:
            # Persistent workers serve one pass at a time.
            batches = self._get_iterator() if self._running_owner() else super().__iter__()
            return _Pass(self, prefetcher(batches))
        started = _Pass(self, self._begin(prefetcher), prefetcher)
        _owners[self] = weakref.ref(started)
        return started

    def _begin(self, prefetcher: _Prefetcher) -> Iterator[Any]:
        self.sampler.refresh()
        self.sampler.handed_out, self._passed_since_restore = 0, True
        return prefetcher(super().__iter__())

    def _end_pass(self) -> None:
        sampler = self.sampler
        self._missed_cases |= sampler.start > 0
        if sampler.is_held:
            sampler.is_over = True
        else:
            sampler.move_to(sampler.epoch + 1)

    def _position(self) -> tuple[int, int]:
        sampler = self.sampler
        if sampler.is_over:
            return sampler.epoch + 1, 0
        done = sampler.start + sampler.handed_out * (self.batch_size or 1) * sampler.num_replicas
        return sampler.epoch, min(done, sampler.size())

    def state_dict(self) -> dict[str, int]:
        """Return where training stands, counted in cases so that it holds for any number of ranks."""
        sampler = self.sampler
        if self._is_read_ahead and sampler.handed_out and not self._in_background() and sampler.rank == 0:
            warn(
                "Another thread takes this loader's batches, so those that it has prefetched count as done, and a "
                "resumed run will skip them. Prefetch with num_workers, or with MONAI's ThreadBuffer(loader) under "
                "launch, init or setup_sharing()."
            )
        epoch, done = self._position()
        is_left = sampler.handed_out and not sampler.is_over and self._owner() is None
        self._saved_after_leaving = epoch if is_left else None
        return {"seed": sampler.seed, "epoch": epoch, "done": done, "length": sampler.size()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass go on from `state`, without loading what was done."""
        sampler = self.sampler
        if state["done"] and state["length"] != (length := sampler.size_of(state["seed"], state["epoch"])):
            raise CheckpointError(
                f"The loader was saved in the middle of an epoch over {state['length']} cases, but this dataset has "
                f"{length}. Use the same data and sampler, or leave the loader out of into= and call its sampler's "
                "set_epoch."
            )
        sampler.seed, sampler.origin = state["seed"], (state["epoch"], state["done"])
        sampler.move_to(*sampler.origin)
        self._restores += 1
        self._passed_since_restore = self._missed_cases = self._has_finished_epochs = False


class _Pass:
    """One pass over a TrainLoader. Only one that moves the position is given its `prefetcher`."""

    def __init__(self, loader: TrainLoader, batches: Iterator[Any], prefetcher: _Prefetcher | None = None) -> None:
        self._loader, self._sampler, self._prefetcher = loader, loader.sampler, prefetcher
        self._call_site, loader._call_site = loader._call_site, None
        self.is_in_loop = False
        self._take(batches)

    def _take(self, batches: Iterator[Any]) -> None:
        sampler = self._sampler
        self._batches, self._began_at = batches, (sampler.epoch, sampler.start)
        self._length, self._count = self._loader._batches_in_pass(sampler.skipped), 0
        self._epoch = sampler.epoch if self._prefetcher else None

    def _follow_set_epoch(self) -> None:
        """Begin again if the epoch was set after iter(), as Lightning does when it resumes."""
        sampler = self._sampler
        is_moved = self._began_at != sampler.origin == (sampler.epoch, sampler.start)
        if is_moved and self._prefetcher and self._loader._owner() is self:
            self._batches = iter(())  # so that its workers end before the next ones start
            self._take(self._loader._begin(self._prefetcher))

    def _zipped(self) -> list["_Pass"]:
        """Return the other loaders' passes that the same call began, as zip() does."""
        others = (each() for each in list(_owners.values())) if self._call_site and self.counts else ()
        alive = [each for each in others if each is not None and each is not self and each.counts]
        return [each for each in alive if each._call_site == self._call_site]

    def _warn_of_pairs(self) -> None:
        def order(of: _Pass) -> list[int]:
            return list(itertools.islice(of._sampler, 8))

        others = [each for each in self._zipped() if each._loader.may_pair_by_chance]
        self._loader.may_pair_by_chance = False
        if others and len(order(self)) == 8 and order(self) in map(order, others) and self._sampler.rank == 0:
            warn(
                "Two train_loaders in one loop have the same default seed, so they pair the same cases in every epoch. "
                "For unpaired data, give each a seed= of its own. If you mean it, give both the same seed=."
            )

    @property
    def counts(self) -> bool:
        return self._epoch == self._sampler.epoch

    def __del__(self) -> None:
        # next(iter(loader)) trained on nothing, so a checkpoint must not count it. A loop's first batch does count.
        is_one = self.counts and not self.is_in_loop and self._count == self._sampler.handed_out == 1
        if is_one and (self._length > 1 or (self._sampler.is_held and self._sampler.start)):
            self._sampler.handed_out = 0

    def __iter__(self) -> "_Pass":
        return self

    def __len__(self) -> int:
        return self._length

    @runs_eagerly(callees_too=True)
    def __next__(self) -> Any:
        self._loader._is_read_ahead = self._loader._in_background()
        if self._count == 0:
            self.is_in_loop = cpython.is_in_loop_header(sys._getframe(1))
            self._follow_set_epoch()
            if self._loader.may_pair_by_chance and self._zipped():
                self._warn_of_pairs()
        counts = self.counts
        try:
            batch = next(self._batches)
        except StopIteration:
            # After a restore at an epoch's very end, a peek must leave the empty pass to the loop that trains.
            if counts and (self._count or self.is_in_loop or not self._sampler.is_held):
                # zip() stops at the first that ends, and never asks the others.
                for each in (self, *(each for each in self._zipped() if each._count == each._length)):
                    each._loader._end_pass()
            raise
        self._count += 1
        if counts:
            self._sampler.handed_out = self._count
        return batch
