"""`--steps`: cutting each pass over a loader short, so that equal lengths stay equal and unequal ones unequal."""

import contextlib
import itertools
import json
import os
import sys
import time
import traceback
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from safeddp.distributed import ranks
from safeddp.patching.patcher import Function, Patcher
from safeddp.rehearsal import findings
from safeddp.utils import timing
from safeddp.utils.messages import is_framework, user_line

LONGEST_WALK = 10**6  # batches of indices to skip, to reach the last


def cut_lengths(decided: Mapping[int, int], lengths: Collection[int], steps: int) -> dict[int, int]:
    """Add the number of steps for each of `lengths` to those that are `decided` already, giving each its own."""
    result = dict(decided)
    for length in sorted(set(lengths) - set(decided)):
        free = [each for each in range(1, min(length, steps + len(result)) + 1) if each not in result.values()]
        disorder = {each: sum((other < length) != (cut < each) for other, cut in result.items()) for each in free}
        result[length] = min(free, key=lambda each: (disorder[each], each < steps, abs(each - steps)), default=length)
    return result


@contextlib.contextmanager
def _opened(path: str) -> Iterator[dict[str, Any]]:
    while True:  # a folder is the lock, since TMPDIR may have no flock
        with contextlib.suppress(FileExistsError):
            os.mkdir(f"{path}.lock")
            break
        time.sleep(timing.POLL / 10)
    try:
        with open(path, "a+") as file:
            file.seek(0)
            content = json.loads(file.read() or '{"lengths": {}, "cuts": []}')
            yield content
            file.truncate(0)
            json.dump(content, file)
    finally:
        os.rmdir(f"{path}.lock")


class _SharedLengths:
    """What the ranks know of the loaders made at one place in the script. A file, since some ranks may make none."""

    def __init__(self, folder: str, steps: int, length: int) -> None:
        frames = traceback.walk_stack(sys._getframe())
        place = [(frame.f_code.co_filename, line) for frame, line in frames if not is_framework(frame)]
        self._path, self._steps = os.path.join(folder, f"loader-{zlib.crc32(repr(place).encode())}"), steps
        self._known: dict[int, int] = {}
        self.folder = folder
        with _opened(self._path) as content:
            content["lengths"][str(ranks.context().rank)] = length

    def steps(self, length: int) -> int:
        deadline = time.monotonic() + timing.PEER_LOADER_WAIT
        while length not in self._known:
            with _opened(self._path) as content:
                if len(content["lengths"]) >= ranks.world()[1]:
                    content.setdefault("decided_in", f"{self._path}-cuts")
                elif time.monotonic() > deadline:  # the other ranks may make theirs at another place
                    content.setdefault("decided_in", os.path.join(os.path.dirname(self._path), "other-cuts"))
            if "decided_in" not in content:
                time.sleep(timing.POLL)
                continue
            with _opened(content["decided_in"]) as decided:
                self._known = cut_lengths(dict(decided["cuts"]), [length, *content["lengths"].values()], self._steps)
                decided["cuts"] = list(self._known.items())
        return self._known[length]


class _Cut:
    """A loader's first batches of indices and its last, which may be smaller on some ranks."""

    def __init__(self, batches: Any, lengths: _SharedLengths) -> None:
        self._batches, self._lengths = batches, lengths

    def __len__(self) -> int:
        return self._lengths.steps(len(self._batches))

    def __iter__(self) -> Iterator[Any]:
        if len(self) < len(self._batches):
            findings.mark(self._lengths.folder, findings.CUT)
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
