"""What loading a case costs, by transform. Under `profile`, loader workers send that to their rank through a pipe."""

import contextlib
import inspect
import json
import multiprocessing
import os
import select
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from safeddp.data.loaders.case_lists import case_at, names_in
from safeddp.data.workers.hooks import LoaderView, WorkerInit, has_thread_workers
from safeddp.diagnostics.events import innermost
from safeddp.diagnostics.profiler.figures import Loading
from safeddp.patching.import_hooks import after_import
from safeddp.patching.patcher import Function, Patcher

_DATASETS = 16  # whose figures are kept
_SLOWEST = 3


class _Sample(threading.local):
    """The case that this thread is loading."""

    transforms: "Counter[str] | None" = None
    inner = cacheable = 0.0  # the seconds in transforms so far, and in those before the first random one
    has_drawn = False


class _Timer:
    """Times the items of some datasets in this process. One that a fork has inherited does nothing."""

    def __init__(self, patch: Patcher, pipe: Connection) -> None:
        self._patch, self._pipe, self._sample = patch, pipe, _Sample()
        self._pid = os.getpid()
        self._keys: dict[int, int] = {}  # by id, what the rank calls each dataset
        self._classes: set[type] = set()
        module = "monai.transforms.transform"
        patch.enter_context(after_import(module, lambda loaded: patch.wrap(loaded, "apply_transform", self._apply)))

    def add(self, dataset: object, key: int) -> None:
        self._keys = {**dict(list(self._keys.items())[-_DATASETS:]), id(dataset): key}
        kind = type(dataset)
        loads = inspect.isfunction(getattr(kind, "__getitem__", None))  # unlike a list or a tensor
        if loads and kind not in self._classes and not isinstance(dataset, IterableDataset):
            self._classes.add(kind)
            self._patch.wrap(kind, "__getitem__", self._load)

    def _load(self, original: Function, dataset: object, /, *args: Any, **kwargs: object) -> object:
        sample, key = self._sample, self._keys.get(id(dataset)) if self._pid == os.getpid() else None
        if key is None or sample.transforms is not None or not (args and hasattr(args[0], "__index__")):
            return original(dataset, *args, **kwargs)
        sample.transforms, sample.inner, sample.cacheable, sample.has_drawn = Counter(), 0, 0, False
        start, cpu_start = time.perf_counter(), time.process_time() if get_worker_info() else time.thread_time()
        try:
            item = original(dataset, *args, **kwargs)
        finally:
            transforms, sample.transforms = sample.transforms, None
        seconds = time.perf_counter() - start
        cpu = (time.process_time() if get_worker_info() else time.thread_time()) - cpu_start
        with contextlib.suppress(Exception):  # a full pipe, or a case with no name, only costs this one measurement
            name = next(iter(names_in(case_at(dataset, int(args[0])))), f"index {int(args[0])}")
            line = json.dumps([key, name[-200:], seconds, cpu, sample.cacheable, transforms.most_common(30)]) + "\n"
            if len(line) <= select.PIPE_BUF:  # up to which a write is whole or fails
                os.write(self._pipe.fileno(), line.encode())
        return item

    def _apply(self, original: Function, /, transform: object, *args: object, **kwargs: object) -> object:
        sample = self._sample
        if sample.transforms is None:
            return original(transform, *args, **kwargs)
        monai = sys.modules["monai.transforms"]
        is_repeatable = isinstance(transform, monai.Transform) and not isinstance(transform, monai.RandomizableTrait)
        sample.has_drawn |= not (is_repeatable or type(transform) is monai.Compose)  # as CacheDataset decides
        start, before = time.perf_counter(), sample.inner
        result = original(transform, *args, **kwargs)
        own = time.perf_counter() - start - (sample.inner - before)
        sample.transforms[getattr(transform, "__name__", type(transform).__name__)] += own  # type: ignore[assignment]
        sample.inner, sample.cacheable = sample.inner + own, sample.cacheable + own * (not sample.has_drawn)
        return result


def _time_worker(pipe: Connection, key: int) -> None:
    info: Any = get_worker_info()
    _Timer(Patcher(), pipe).add(innermost(info.dataset), key)  # for the worker's life


@dataclass
class _Totals:
    cases: int = 0
    seconds: float = 0
    cpu: float = 0
    cacheable: float = 0
    transforms: "Counter[str]" = field(default_factory=Counter)
    slowest: dict[str, float] = field(default_factory=dict)

    def add(self, name: str, seconds: float, cpu: float, cacheable: float, transforms: list[Any]) -> None:
        self.cases, self.seconds = self.cases + 1, self.seconds + seconds
        self.cpu, self.cacheable = self.cpu + cpu, self.cacheable + cacheable
        self.transforms.update(dict(transforms))
        # By its latest time, so that one which was only the first of a cold worker drops out again.
        ranked = sorted({**self.slowest, name: seconds}.items(), key=lambda each: -each[1])
        self.slowest = dict(ranked[: 4 * _SLOWEST])


class Samples:
    """A rank's end. It changes nothing until `watch` is first called."""

    def __init__(self, patch: Patcher) -> None:
        self._patch = patch
        self._timer: _Timer | None = None
        self._totals: dict[int, _Totals] = {}
        self._reader: Connection | None = None
        self._unread = b""

    def _pipe(self) -> Connection:
        if self._reader is None:
            self._reader, self._writer = multiprocessing.Pipe(duplex=False)
            for end in (self._reader, self._writer):
                os.set_blocking(self._patch.enter_context(end).fileno(), False)
        return self._writer

    def watch(self, loader: DataLoader) -> None:
        """For a loader that loads in this process."""
        if not loader.num_workers or has_thread_workers(loader):
            self._timer = self._timer or _Timer(self._patch, self._pipe())
            self._timer.add(innermost(loader.dataset), id(innermost(loader.dataset)))

    def view_for_workers(self, loader: Any) -> object:
        if has_thread_workers(loader):
            return loader
        step = partial(_time_worker, self._pipe(), id(innermost(loader.dataset)))
        return LoaderView(loader, worker_init_fn=WorkerInit(step, loader))

    def collect(self) -> None:
        if self._reader is None:
            return
        with contextlib.suppress(BlockingIOError):
            *lines, self._unread = (self._unread + os.read(self._reader.fileno(), 1 << 20)).split(b"\n")
            for key, *figures in map(json.loads, lines):
                if key not in self._totals:
                    self._totals = {**dict(list(self._totals.items())[-_DATASETS:]), key: _Totals()}
                self._totals[key].add(*figures)

    def of(self, key: int) -> Loading | None:
        if (totals := self._totals.get(key)) is None or not totals.seconds:
            return None
        shares = {name: seconds / totals.seconds for name, seconds in totals.transforms.most_common(_SLOWEST)}
        slowest = dict(list(totals.slowest.items())[:_SLOWEST])
        whole = totals.seconds
        return Loading(whole / totals.cases, min(totals.cpu / whole, 1), totals.cacheable / whole, shares, slowest)
