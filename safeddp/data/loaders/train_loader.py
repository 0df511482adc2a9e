"""`TrainLoader`: a DataLoader that seeds each sample, and tells its sampler's `Position` of each pass."""

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any

import torch
from monai.data import DataLoader, list_data_collate
from monai.utils import get_seed

from safeddp.data.loaders.position import Cursor, Plan, plan_in
from safeddp.data.loaders.samplers import TrainSampler
from safeddp.data.seeding.per_sample import SeededDataset, SeededIndices, show_real_dataset
from safeddp.data.workers.hooks import LoaderView, WorkerInit
from safeddp.distributed import collectives, ranks
from safeddp.errors import CheckpointError, SafeDDPError
from safeddp.model import progress
from safeddp.patching import protections
from safeddp.patching.dynamo import runs_eagerly
from safeddp.utils.messages import warn

_Prefetcher = Callable[[Iterator[Any]], Iterator[Any]]

_passes: "weakref.WeakSet[_Pass]" = weakref.WeakSet()


def batch_of_a_rank(total: object, world_size: int) -> int:
    if isinstance(total, bool) or not isinstance(total, Integral) or total < 1:
        raise SafeDDPError(f"total_batch_size must be a whole number from 1 up, but it is {total!r}.")
    if odd := int(total) % world_size:
        raise SafeDDPError(
            f"{world_size} ranks cannot divide total_batch_size={total}. Choose a multiple of {world_size}, such as "
            f"{int(total) - odd + world_size}, or another number of ranks."
        )
    return int(total) // world_size


class TrainLoader(DataLoader):
    """A MONAI DataLoader over this rank's share, which counts its own epochs and can be saved and restored."""

    sampler: TrainSampler
    _is_read_ahead = False  # by a thread that the loop takes its batches from
    _told_of_thread = False
    _loop_thread: int | None = None
    _restores = 0
    _passed_since_restore = False
    _has_finished_epochs = False
    _saved_after_leaving: int | None = None  # the epoch whose pass had been left early when its state was taken
    _is_numbered = False  # the loop over the next pass starts its count from `batches_done`
    may_pair_by_chance = False  # it shuffles by the default seed, as another loader may
    total_batch_size: int | None = None
    seeds_samples = True  # so the protection loader_seeds leaves its workers' seeds alone

    def __init__(self, dataset: Any, **options: Any) -> None:
        # Not MONAI's, which would reseed the dataset's transforms: here each sample has a seed of its own.
        torch.utils.data.DataLoader.__init__(self, dataset, **{"collate_fn": list_data_collate, **options})
        self._loop_thread = threading.get_ident()

    def follow_group(self) -> None:
        """Collective. Take this rank's share of a group that came up after the loader was made."""
        if self.total_batch_size is not None:
            size = batch_of_a_rank(self.total_batch_size, ranks.world()[1])
            vars(self)["batch_size"] = self.batch_sampler.batch_size = size  # type: ignore[union-attr]
        if (steps := self.sampler.steps) is not None:
            steps.size = (self.batch_size or 1) * ranks.world()[1]
            steps.costs = collectives.exchange(lambda: steps.costs, "the loader's set-up")[0]
            self.sampler.refresh()
        self.sampler.follow_group()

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
        stock = torch.utils.data.DataLoader._get_iterator
        dataset = SeededDataset(self.dataset, get_seed(), None if self.num_workers else self._loads_in_background)
        indices = {"_index_sampler": SeededIndices(self._index_sampler, self.sampler)}
        return stock(LoaderView(self, dataset=dataset, worker_init_fn=WorkerInit(show_real_dataset, self), **indices))  # type: ignore[arg-type]

    @property
    def epoch(self) -> int:
        """The epoch that the current or next pass belongs to, counted from 0."""
        self.sampler.is_epoch_read = True
        return self.sampler.epoch

    def _batches_in(self, cases: int) -> int:
        share, size = math.ceil(cases / self.sampler.num_replicas), self.batch_size or 1
        return share // size if self.drop_last else math.ceil(share / size)

    def _cursor_for(self, plan: Plan) -> Cursor:
        size = self.sampler.size(plan)
        length = self._batches_in(size - plan.start)
        skipped = self._batches_in(size) - length
        if len(self) < self._batches_in(self.sampler.size()):  # a rehearsal cuts each pass
            length = min(length, len(self))
        return Cursor(plan, size, (self.batch_size or 1) * self.sampler.num_replicas, skipped, length)

    @property
    def batches_done(self) -> int:
        """How many of this pass's batches are behind this rank, restored ones included. 0 once the pass has ended."""
        sampler, self._is_numbered = self.sampler, True
        if sampler.is_in_epochs:  # the loop is next, or the script skips its peeks by this number
            sampler.peeks_due = 0
        cursor = sampler.open_cursor() or (self._cursor_for(sampler.resume) if sampler.resume else None)
        return cursor.skipped + cursor.taken if cursor else 0

    def epochs(self, n: int) -> Iterator[int]:
        """Yield the epochs from the restored position, or 0, up to `n`. A later call goes on where this one stopped.

        A pass that does not train, as to count classes, changes nothing.

        Example:
            for epoch in loader.epochs(100):
                for batch in loader: ...
        """
        if not isinstance(n, Integral) or n < 0:
            raise SafeDDPError(f"epochs() needs a whole number of epochs, 0 or more, but got {n!r}.")
        sampler = self.sampler
        was_short = sampler.missed_cases and not sampler.is_held
        sampler.hold()
        if was_short and sampler.resume and sampler.rank == 0:
            warn(
                f"A pass between the restore and epochs() took only the rest of epoch {sampler.epoch}, as one that "
                "trains would. If it should see all cases, as to count classes, make it before load_checkpoint()."
            )
        if self._has_finished_epochs and sampler.epoch >= n > 0 and sampler.rank == 0:
            warn(
                f"epochs({n}) yields nothing, since this loader has come to epoch {sampler.epoch} already. Ask for "
                "more, or start over with loader.sampler.set_epoch(0)."
            )
        return self._epochs(n)

    def _epochs(self, n: int) -> Iterator[int]:
        sampler = self.sampler
        sampler.is_waiting = False
        while (epoch := sampler.epoch) < n:
            restores, sampler.is_in_epochs, self._saved_after_leaving = self._restores, True, None
            yield epoch
            if restores != self._restores and not self._passed_since_restore:  # the script has just rolled back
                continue
            if self._saved_after_leaving == epoch and sampler.rank == 0:
                warn(
                    "This loader was saved after its pass had been left early, and then training went on to the next "
                    "epoch. A run that resumes from there would go back into the epoch that was left. If you leave "
                    "each pass early, call loader.sampler.set_epoch(epoch + 1) just before you save."
                )
            if (following := (epoch if restores == self._restores else sampler.epoch) + 1) != sampler.epoch:
                sampler.move_to(following)
            self._has_finished_epochs = True
        sampler.is_in_epochs = False

    @runs_eagerly(callees_too=True)
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self.pass_through(iter)

    def pass_through(self, prefetcher: _Prefetcher) -> Iterator[Any]:
        """Start a pass that counts a batch as taken only once it has come out of `prefetcher`."""
        protections.apply("training_count", progress.count_training)  # a loader may outlive its session, or be a copy
        last = self.sampler.cursor
        if last is not None and last.trained == last.length and not self.sampler.is_held:
            self.sampler.finish(last)  # a counted loop never asks past the last batch
        return _Pass(self, prefetcher)

    def _start_batches(self) -> Iterator[Any]:
        self.sampler.refresh()
        self._passed_since_restore = True
        cursor = self.sampler.open_cursor()
        is_nested = cursor is not None and cursor.taken < cursor.length
        # Persistent workers serve one pass at a time.
        return self._get_iterator() if is_nested and self.persistent_workers else super().__iter__()

    def state_dict(self) -> dict[str, Any]:
        """Return where training stands, counted in cases so that it holds for any number of ranks."""
        sampler = self.sampler
        plan, size = sampler.resume_point() or (sampler.resume, sampler.size(sampler.resume))
        if self._is_read_ahead and sampler.open_cursor() and not self._in_background() and sampler.rank == 0:
            warn(
                "Another thread takes this loader's batches, so those that it has prefetched count as done, and a "
                "resumed run will skip them. Prefetch with num_workers, or with MONAI's ThreadBuffer(loader) under "
                "launch, init or setup_sharing()."
            )
        is_left = sampler.cursor is not None and not sampler.cursor.is_open
        self._saved_after_leaving = sampler.epoch if is_left else None
        optional = {"peeks": self.peeks_by_rank(), "steps": sampler.steps and sampler.steps.state()}
        return {**sampler.state(plan), "length": size, **{key: each for key, each in optional.items() if each}}

    def peeks_by_rank(self) -> dict[int, int]:
        """The only part of the state that differs between ranks. It matters at a pass's last step."""
        cursor = self.sampler.cursor
        if cursor is None or cursor.trained < cursor.length or cursor.plan.seed != self.sampler.seed:
            return {}
        return {self.sampler.rank: cursor.peeks} if cursor.peeks else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, without loading what was done."""
        plan, steps = plan_in(state), self.sampler.steps and self.sampler.steps.state()
        if plan and tuple(state.get("steps", ())) != (steps or ()):
            raise CheckpointError(
                "The loader was saved in the middle of an epoch with other costs, or with costs and another total "
                "batch size, so cases would be missed or repeated. Use the same cost= and total_batch_size=, or leave "
                "the loader out of into= and call its sampler's set_epoch."
            )
        if plan and state["length"] != (length := self.sampler.size(plan)):
            raise CheckpointError(
                f"The loader was saved in the middle of an epoch over {state['length']} cases, but this dataset has "
                f"{length}. Use the same data, sampler and total_batch_size, or leave the loader out of into= and call "
                "its sampler's set_epoch."
            )
        self.sampler.restore(state)
        self._restores += 1
        self._passed_since_restore = self._has_finished_epochs = self._is_numbered = False


class _Pass:
    """One iteration over a TrainLoader."""

    def __init__(self, loader: TrainLoader, prefetcher: _Prefetcher) -> None:
        self._loader, self._sampler, self._prefetcher = loader, loader.sampler, prefetcher
        self._start()
        _passes.add(self)

    def _start(self) -> None:
        loader = self._loader
        self._batches = self._prefetcher(loader._start_batches())
        self._cursor, self._moves = loader._cursor_for(self._sampler.next_plan()), self._sampler.moves
        self._cursor.is_spent, loader._is_numbered = loader._is_numbered, False

    def _warn_of_pairs(self) -> None:
        def order(of: _Pass) -> list[int]:
            return list(itertools.islice(of._sampler.order(of._cursor.plan), 8))

        in_step = [each for each in _passes if each._loader is not self._loader and each._cursor.taken == 2]
        others = [each for each in in_step if each._loader.may_pair_by_chance and each._cursor.is_open]
        if others and len(order(self)) == 8 and order(self) in map(order, others) and self._sampler.rank == 0:
            self._loader.may_pair_by_chance = False
            warn(
                "Two train_loaders in one loop have the same default seed, so they pair the same cases in every epoch. "
                "For unpaired data, give each a seed= of its own. If you mean it, give both the same seed=."
            )

    def __del__(self) -> None:
        if "_cursor" in vars(self):  # or else it failed to start
            self._sampler.drop(self._cursor)

    def __iter__(self) -> "_Pass":
        return self

    def __len__(self) -> int:
        return self._cursor.length

    @runs_eagerly(callees_too=True)
    def __next__(self) -> Any:
        loader, sampler = self._loader, self._sampler
        loader._is_read_ahead = loader._in_background()
        was_moved = self._cursor.is_open and not self._cursor.taken and self._moves != sampler.moves
        if was_moved and self._cursor.plan != sampler.next_plan():  # Lightning sets the epoch after iter()
            self._batches = iter(())  # so that its workers end before the next ones start
            self._start()
        try:
            batch = next(self._batches)
        except StopIteration:
            for each in _passes if not self._cursor.length else ():  # a zip() that was saved at its last step
                each._cursor.is_spent = True
            sampler.finish(self._cursor, loader._is_read_ahead)
            raise
        sampler.note_batch(self._cursor)
        if loader.may_pair_by_chance and self._cursor.taken == 2:
            self._warn_of_pairs()
        return batch
