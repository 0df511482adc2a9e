"""`--steps`: shortening each iteration over a loader, so that equal lengths stay equal and unequal ones unequal."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from safeddp.distributed import ranks
from safeddp.patching.patcher import Function, Patcher
from safeddp.rehearsal import findings
from safeddp.utils import timing
from safeddp.utils.messages import call_site, user_line

LONGEST_WALK = 10**6  # batches of indices to skip, to reach the last


def _first_value(path: Path, value: str) -> str:
    """Return the value that any process gave first. A symlink is created atomically, also where flock is missing."""
    with contextlib.suppress(FileExistsError):
        path.symlink_to(value)
    return os.readlink(path)


def cut_length(folder: Path, length: int, steps: int) -> int:
    """Claim a number of steps for a loader's length. Equal lengths get the same number, and others a different one."""
    first = min(steps, length)
    choices = itertools.chain(range(first, length + 1), range(first - 1, 0, -1))
    return next((each for each in choices if _first_value(folder / f"cut-{each}", str(length)) == str(length)), length)


class _SharedLengths:
    """The lengths of the loaders made at one place in the script. They are in files, since some ranks may make none."""

    def __init__(self, folder: str, steps: int, length: int) -> None:
        self._folder, self._steps = Path(folder, f"loader-{call_site()}"), steps
        self._folder.mkdir(exist_ok=True)
        (self._folder / f"rank-{ranks.context().rank}-{length}").touch()
        self._known: dict[int, int] = {}

    def steps(self, length: int) -> int:
        deadline = time.monotonic() + timing.PEER_LOADER_WAIT
        while length not in self._known:
            found = [path.name.split("-") for path in self._folder.glob("rank-*")]
            has_all = len({rank for _, rank, _ in found}) >= ranks.world()[1]
            if has_all or time.monotonic() > deadline or (self._folder / "claims").is_symlink():
                # Ranks that make their loaders at different places claim in the parent folder, which all places share.
                claims = self._folder / _first_value(self._folder / "claims", "." if has_all else "..")
                for each in sorted({length, *(int(other) for _, _, other in found)}):  # so the longer stays the longer
                    self._known[each] = cut_length(claims, each, self._steps)
            else:
                time.sleep(timing.POLL)
        return self._known[length]


class _Cut:
    """A loader's first batches of indices and its last, which may be smaller on some ranks."""

    def __init__(self, batches: Any, lengths: _SharedLengths) -> None:
        self._batches, self._lengths = batches, lengths

    def __len__(self) -> int:
        return self._lengths.steps(len(self._batches))

    def __iter__(self) -> Iterator[Any]:
        if len(self._batches) > LONGEST_WALK:
            yield from itertools.islice(self._batches, len(self))
            return
        batches = list(itertools.islice(self._batches, LONGEST_WALK))
        yield from batches[: len(self) - 1]
        yield from batches[max(len(self), 1) - 1 :][-1:]


def cut_passes(patch: Patcher, folder: str, steps: int) -> None:
    whole = DataLoader._index_sampler.fget  # type: ignore[attr-defined]

    def length_of(loader: DataLoader) -> int | None:
        with contextlib.suppress(TypeError, NotImplementedError):
            if not isinstance(loader.dataset, IterableDataset):
                return len(whole(loader))
        text = "This loader's length is unknown, so --steps leaves it whole: a cut could hide uneven ranks."
        findings.record(folder, "note", user_line(), text)
        return None

    def init(original: Function, loader: DataLoader, /, *args: object, **kwargs: object) -> None:
        original(loader, *args, **kwargs)
        if (length := length_of(loader)) is not None:
            loader._safeddp_lengths = _SharedLengths(folder, steps, length)

    def index_sampler(loader: DataLoader) -> Any:
        lengths = getattr(loader, "_safeddp_lengths", None)
        # Asked again, since some loaders put an endless sampler in place once they are made.
        return whole(loader) if lengths is None or length_of(loader) is None else _Cut(whole(loader), lengths)

    patch.wrap(DataLoader, "__init__", init)
    patch.replace(torch.utils.data.DataLoader, "_index_sampler", property(index_sampler))
