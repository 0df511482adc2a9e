"""Where a `train_loader` stands: its epoch, the seed of its next pass, and the point from which a checkpoint resumes.

A pass is one iteration over the loader. Its order depends on the seed, the epoch and the training done since that epoch
began. It never depends on earlier passes that did not finish, since one rank may make those alone, as a peek.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from safeddp.data.seeding.transforms import mix
from safeddp.errors import SafeDDPError
from safeddp.model import progress
from safeddp.model.progress import Count


class Plan(NamedTuple):
    """What decides a pass's batches."""

    seed: int
    epoch: int
    start: int = 0  # cases, on all ranks together, that were done before a restore


@dataclass(eq=False)
class Cursor:
    """How far one pass has come."""

    plan: Plan
    size: int  # cases of the whole pass, without padding
    batch_cases: int  # on all ranks together
    skipped: int  # batches before the plan's start
    length: int  # batches after it
    taken: int = 0
    trained: int = 0  # those that had been taken at the last backward
    is_open: bool = True
    peeks: int = 0  # the passes that came before it in its epoch of `epochs`
    is_spent: bool = False  # the loop that was saved had come to its end, although this pass had not


@dataclass
class Origin:
    """What the script last set or restored. `epochs` goes back to it, past any counting passes."""

    epoch: int = 0
    resume: Plan | None = None
    trained: Count = Count()  # noqa: RUF009
    was_given: bool = False
    has_trained_an_epoch: bool = False


class Position:
    """The part of `TrainSampler` that follows the training."""

    seed: int
    epoch: int
    rank: int
    highest_of_all = 0  # the highest epoch that any loader of this process has trained in

    def __init__(self) -> None:
        self.origin = Origin()
        self.trained = Count()  # since this epoch began
        self.highest = -1  # the highest epoch that was trained in with this seed
        self.has_trained = False  # until then a batch is done once it is taken, as in a loop with no backward
        self.unmixed_seed: int | None = None
        self.resume: Plan | None = None
        self.is_held = False  # by `epochs` or Lightning, so that a finished pass does not advance the epoch
        self.is_waiting = False  # `epochs` was called, and has not yet yielded
        self.is_in_epochs = False
        self.is_over = False  # a pass has finished in this epoch of `epochs`
        self.missed_cases = False  # a pass that did not train took only the rest of a restored epoch
        self.is_epoch_read = False  # as by `range(loader.epoch, n)`, a loop that counts finished passes
        self.moves = 0
        self._forget_passes()
        progress.listeners.add(self)

    def _forget_passes(self) -> None:
        self.cursor: Cursor | None = None  # the pass that was last trained on while it was open
        self.fresh: dict[Cursor, None] = {}  # open passes that have given a batch since the last backward
        self._has_resumed = False
        self._cycled: tuple[threading.Thread, Plan] | None = None
        self._begins_late = False
        # A run that was saved at a pass's last step resumes with an empty pass, which a peek must not use up.
        self._passes = 0  # that have given a batch in this epoch of `epochs`
        self.peeks_due = 0  # as many as the saved run made on this rank

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "cursor": None, "fresh": {}, "_cycled": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        progress.listeners.add(self)

    def mix_in(self, trained: Count) -> None:
        """Change a default seed, with which an earlier loader may have been trained on."""
        if any(trained):
            self.seed, self.unmixed_seed = mix(self.seed, *trained), self.seed

    def move_to(self, epoch: int, resume: Plan | None = None, trained: Count = Count()) -> None:  # noqa: B008
        self.epoch, self.resume, self.trained, self.is_over = epoch, resume, trained, False
        self.moves, self.unmixed_seed = self.moves + 1, None
        self._forget_passes()

    def _reseed(self) -> None:
        self.seed, self.highest = mix(self.seed, "again"), -1

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. Going back to one that was trained in gives new orders."""
        if epoch != self.epoch:
            if self.unmixed_seed is not None and epoch > Position.highest_of_all:
                self.seed = self.unmixed_seed  # the epochs go on from an earlier loader's, so nothing can repeat
            elif epoch <= self.highest:
                self._reseed()
            self.move_to(epoch)
        self.origin = Origin(epoch, self.resume, self.trained, was_given=True)

    def hold(self) -> None:
        """Begin a loop over `epochs`."""
        if not self.is_held:
            if self.origin.has_trained_an_epoch:
                self._reseed()
            due = self.peeks_due
            self.move_to(self.origin.epoch, self.origin.resume, self.origin.trained)
            self.peeks_due = due if self.resume else 0
        elif self.is_epoch_done():
            self.move_to(self.epoch + 1)
        self.is_held = self.is_waiting = True

    def next_plan(self) -> Plan:
        if self.resume is not None and not self.is_waiting:
            return self.resume._replace(start=0) if self._passes < self.peeks_due else self.resume
        # A thread that cycles through the loader runs ahead of the training by a different amount on each rank.
        if self._cycled is not None and self._cycled[0] is threading.current_thread():
            return Plan(mix(*self._cycled[1][:2]), self.epoch)
        is_first = self._begins_late or not any(self.trained)
        return Plan(self.seed if is_first else mix(self.seed, self.epoch, *self.trained), self.epoch)

    def note_batch(self, cursor: Cursor) -> None:
        cursor.taken += 1
        self.fresh[cursor] = None
        if cursor.taken == 1 and self.is_in_epochs:
            cursor.peeks, self._passes = self._passes, self._passes + 1
        if not self.has_trained and cursor.taken > 1:  # one batch is a peek
            self.cursor = cursor
        self._has_resumed |= cursor.plan == self.resume
        if self._begins_late and cursor.plan.epoch == self.epoch:
            self.trained, self._begins_late = Count(), False

    def _is_due_peek(self, cursor: Cursor) -> bool:
        return self.resume is not None and cursor.taken > 0 and cursor.peeks < self.peeks_due

    def note_training(self, is_step: bool) -> None:
        self.trained, self.origin.trained = self.trained.after(is_step), self.origin.trained.after(is_step)
        if is_step:
            return
        if not self.has_trained:
            self.has_trained, self.cursor = True, None
        self.highest = max(self.highest, self.epoch)
        if self.fresh or self.origin.was_given:  # and not for a loader that only waits for the garbage collector
            Position.highest_of_all = max(Position.highest_of_all, self.epoch if self.fresh else self.origin.epoch)
        if any(map(self._is_due_peek, self.fresh)):
            raise SafeDDPError(
                f"This run was saved at the last step of epoch {self.epoch}, in which the script first read from the "
                "loader without training. It has not done so now, and would train that epoch again. Repeat the peek, "
                f"or call loader.sampler.set_epoch({self.epoch + 1}) after the load."
            )
        if self._has_resumed:
            self.resume = self.origin.resume = None
        fresh, self.fresh = list(self.fresh), {}
        if fresh:
            self.cursor = self.cursor if self.cursor in fresh else fresh[-1]  # a peek in the loop does not take over
            self.cursor.trained, self.is_over = self.cursor.taken, False

    def drop(self, cursor: Cursor) -> None:
        """The loop has let go of the pass. zip() and counted loops do so without asking past its last batch."""
        is_used_up = cursor.trained == cursor.length or (not cursor.trained and cursor.taken == cursor.length > 1)
        if cursor.is_open and is_used_up:
            self.finish(cursor)
        elif cursor.is_open and cursor.plan == self.resume and (cursor.is_spent or not cursor.taken):
            self.resume = self.resume if self._is_left_to_stop(cursor) else None
        cursor.is_open = False
        self.fresh.pop(cursor, None)

    def finish(self, cursor: Cursor, in_background: bool = False) -> None:
        was_open, cursor.is_open = cursor.is_open, False
        self.fresh.pop(cursor, None)
        if not was_open or self.is_waiting or self._is_due_peek(cursor):
            return
        if self.cursor is cursor:
            self.cursor = None
        if cursor.plan == self.resume and not (cursor.length and self.has_trained):
            self.resume = None
        if cursor.plan.epoch != self.epoch or (self.cursor is not None and (self.is_held or self.cursor.is_open)):
            return
        if self.is_held:
            self.is_over = self.is_in_epochs
            self._cycled = (threading.current_thread(), cursor.plan) if in_background else None
        else:
            self.origin.has_trained_an_epoch |= cursor.trained > 0
            self.missed_cases |= cursor.plan.start > 0 and not cursor.trained
            self.move_to(self.epoch + 1)
            self._begins_late = in_background  # the last batches are still to be trained on

    def is_epoch_done(self) -> bool:
        return self.is_over and self.resume is None and (any(self.trained) or not self.has_trained)

    def open_cursor(self) -> Cursor | None:
        """Return the pass that the loop is in."""
        return self.cursor if self.cursor is not None and self.cursor.is_open else next(reversed(self.fresh), None)

    def _is_left_to_stop(self, cursor: Cursor) -> bool:
        """Tell whether leaving this pass ends the run. Where nothing counts epochs, it is how the loop ends a pass."""
        has_epochs = cursor.plan.seed == self.seed and (self.epoch > 0 or self.origin.was_given)
        return self.is_held or has_epochs or progress.is_stopping

    def resume_point(self) -> tuple[Plan, int] | None:
        """Return the pass that a checkpoint goes on with, and its size, unless it starts a new one."""
        cursor = self.cursor or (None if self.has_trained else self.open_cursor())
        if cursor is None:
            return None
        is_first = cursor.plan.seed == self.seed
        goes_on = cursor.is_open or not self.has_trained or (is_first and self.is_epoch_read)
        if not (goes_on or self._is_left_to_stop(cursor)):
            return None
        done = cursor.plan.start + (cursor.trained or cursor.taken) * cursor.batch_cases
        return cursor.plan._replace(start=min(done, cursor.size)), cursor.size

    def state(self, plan: Plan | None) -> dict[str, Any]:
        """`plan` is that of the pass to go on with. A key is left out where it has its default."""
        is_done = plan is None and self.is_epoch_done()
        state: dict[str, Any] = {"seed": self.seed, "epoch": self.epoch + is_done, "done": plan.start if plan else 0}
        if plan is not None and plan[:2] != (self.seed, self.epoch):
            state["pass"] = plan[:2]
        if self.has_trained:
            trained = Count() if is_done or self._begins_late else self.trained
            state.update(trained=tuple(trained), trained_in_all=tuple(progress.total), highest_epoch=self.highest)
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        self.seed, self.highest, self.missed_cases = state["seed"], state.get("highest_epoch", -1), False
        self.has_trained = "trained" in state
        progress.total = Count(*state.get("trained_in_all", progress.total))
        self.move_to(state["epoch"], plan_in(state), Count(*state.get("trained", ())))
        self.origin = Origin(self.epoch, self.resume, self.trained)
        self.peeks_due = state.get("peeks", {}).get(self.rank, 0)


def plan_in(state: Mapping[str, Any]) -> Plan | None:
    seed, epoch = state.get("pass", (state["seed"], state["epoch"]))
    return Plan(seed, epoch, state["done"]) if state["done"] else None
