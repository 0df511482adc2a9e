"""Finding the subfolders that hold what the transforms give now, by computing some of their cases again.

No key sees everything, so one key may have several subfolders: `KEY`, `KEY-2` and so on. A job reads and writes only
those that it has started, or in which it has reproduced an entry. So a subfolder appears with its first entries in it.
"""

import contextlib
import itertools
import os
import random
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from monai.transforms import Randomizable

from safeddp.data.cache.disk.comparing import differences
from safeddp.data.cache.disk.entries import Damaged
from safeddp.data.cache.disk.folder import Folder, listing
from safeddp.errors import SafeDDPError
from safeddp.system import temporary
from safeddp.utils.generators import globals_restored

FEW = 3  # cases that a job tries, unless it has several ranks, and that a new subfolder starts with
MOST_VARIANTS = 8
_REPEATS = 6  # since a random transform may often give the same result twice
_MARK = ".differs"  # an empty file: this case has told the subfolder from another, so every trial takes it


@contextlib.contextmanager
def generators_restored() -> Iterator[None]:
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    shared = Randomizable.R.get_state()
    with globals_restored(), torch.random.fork_rng(gpus):
        try:
            yield
        finally:
            Randomizable.R.set_state(shared)


def subfolders(root: Path, prefix: str) -> list[Path]:
    """Return them with the one that was used last in front."""
    times = {}
    for name in listing(root):
        with contextlib.suppress(OSError):
            times.update({root / name: (root / name).stat().st_mtime_ns} if name.startswith(prefix) else {})
    return sorted(times, key=times.__getitem__, reverse=True)


class Trial:
    """One rank's search. It takes the `turn`-th of `turns` shares of the cases."""

    def __init__(self, folder: Folder, base: Path, turn: int, turns: int) -> None:
        self._folder, self._base, self._turn, self._turns = folder, base, turn, turns
        self.marks: set[str] = set()  # the names of cases that have differed, here or on another rank
        self.difference: str | None = None
        self.unrepeatable: str | None = None
        self._tried: dict[Path, dict[int, bool]] = {}
        self._started: Path | None = None
        self._taken: set[Path] = set()
        self._variants = self.written = 0

    def _matches(self, path: Path, position: int) -> bool | None:
        source, name = self._folder.source, self._folder.name(position)
        try:
            stored = self._folder.stored(path, position)
        except Damaged:
            return None
        fresh = source.load(position)
        places = list(differences(stored, fresh))
        for _ in range(1 if name in self.marks else _REPEATS):
            if places and (varying := list(differences(fresh, source.load(position)))):
                self.unrepeatable = f"{varying[0]} of case {source.indices[position]}"
                places = [each for each in places if each not in varying]
        if places:
            self.marks.add(name)
            self.difference = self.difference or (
                f"{places[0]} of case {source.indices[position]} in {path} is not what the transforms give now, so "
                "something has changed that the cache's key does not see"
            )
        return not places

    def _passes(self, path: Path, held: list[int]) -> bool:
        tried = self._tried.setdefault(path, {})
        marked = [each for each in held if self._folder.name(each) in self.marks] if self.marks else []
        others = list(set(held) - set(marked))
        others = sorted(others)[self._turn :: self._turns] or others
        random.SystemRandom().shuffle(others)  # other ones at each run, whatever the script's seed is
        wanted = 0 if tried else FEW if self._turns == 1 else 1
        for position in [*marked, *others]:
            if not all(tried.values()) or (position not in marked and not wanted):
                break
            if position not in tried and (matches := self._matches(path, position)) is not None:
                tried[position], wanted = matches, wanted - (position not in marked)
        return all(tried.values())

    def search(self) -> list[Path]:
        """Return the subfolders to use, the one for new entries first."""
        names = {each: listing(each) for each in subfolders(self._base.parent, self._base.name)}
        marks = [{name.removesuffix(_MARK) for name in each if name.endswith(_MARK)} for each in names.values()]
        self.marks.update(*marks)
        self._taken.update(names)
        self._variants = 1 + sum(map(bool, marks))
        chosen, needed = [], set(range(len(self._folder)))
        with generators_restored():
            for path in sorted(names, key=lambda each: each != self._started):
                held = self._folder.held_in(names[path])
                if path == self._started or (not needed.isdisjoint(held) and self._passes(path, held)):
                    chosen.append(path)
                    needed.difference_update(held)
        return chosen

    @contextlib.contextmanager
    def starting(self) -> Iterator[Path]:
        """Yield a hidden folder, which then gets the first entries, and the next name if that is still free."""
        if self.difference and self._variants >= MOST_VARIANTS:
            raise SafeDDPError(
                f"{self.difference}. That has now happened {self._variants} times. If the transforms differ from run "
                "to run, as by a set's order or the time, mend that. If you vary a setting, pass it as cache_version."
            )
        folder, hidden = self._folder, temporary.beside(self._base)
        names = (self._base.with_name(f"{self._base.name}-{number}") for number in itertools.count(2))
        path = next(each for each in itertools.chain([self._base], names) if each not in self._taken)
        self._taken.add(path)
        try:
            yield hidden
            folder.use([hidden])
            marked = [each for each in range(len(folder)) if folder.name(each) in self.marks]
            drawn = random.SystemRandom().sample(range(len(folder)), min(FEW, len(folder)))
            first = {folder.name(each): each for each in marked + drawn}
            list(folder.source.map(folder.complete, list(first.values())))
            for each in marked:
                (hidden / f"{folder.name(each)}{_MARK}").touch()
            try:
                os.rename(hidden, path)
                self._started, self.written = path, len(first)
            except OSError:
                if not listing(path):
                    raise
        finally:
            shutil.rmtree(hidden, ignore_errors=True)
