"""`SharedCacheDataset`: the ranks fill one cache between them, in memory or on disk."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from monai.data import CacheDataset
from monai.data.utils import pickle_hashing

from safeddp.data.cache import NAME, memory
from safeddp.data.cache.crops import advice, pipeline
from safeddp.data.cache.disk import filling
from safeddp.data.cache.disk.folder import Folder
from safeddp.data.cache.source import Source
from safeddp.data.cache.storage import Items
from safeddp.distributed import collectives, ranks
from safeddp.errors import SafeDDPError
from safeddp.system import limits, memfd
from safeddp.utils.messages import warn


class SharedCacheDataset(CacheDataset):
    """Collective. MONAI's `CacheDataset`, with its arguments and its items, but one copy for each node, or one on disk.

    If the first random transform crops, or resamples to a patch, a sample reads only its patches. Each item that is
    read is the reader's own, whatever `copy_cache` says. With `CacheDataset`, each rank keeps a whole copy:
    https://github.com/Project-MONAI/MONAI/issues/913

    Args:
        data: The whole list of cases, in the same order on every rank.
        transform: The same transforms on every rank. What comes before the first random one is cached.
        cache_dir: A folder for the cache, which may then exceed memory, and lasts between runs.
        cache_version: Any plain value. Changing it rebuilds the cache.

    The others are `CacheDataset`'s, such as `cache_rate` and `num_workers`. `runtime_cache` is refused.

    Example:
        dataset = safeddp.SharedCacheDataset(cases, transform, cache_dir="cache")
        loader = safeddp.train_loader(dataset, batch_size=2)
    """

    cache_dir: Path | None = None
    cache_version: object = None
    _cache: Any

    def __init__(
        self,
        data: Sequence[Any],
        transform: Any = None,
        cache_num: int = sys.maxsize,
        cache_rate: float = 1.0,
        num_workers: int | None = 1,
        progress: bool = True,
        copy_cache: bool = True,
        as_contiguous: bool = True,
        hash_as_key: bool = False,
        hash_func: Callable[..., bytes] = pickle_hashing,
        runtime_cache: Any = False,
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_version: object = None,
    ) -> None:
        if cache_dir is not None:
            if not isinstance(cache_dir, (str, os.PathLike)) or cache_dir == "":
                raise SafeDDPError(f"{NAME} needs a folder's path as cache_dir, or None, but got {cache_dir!r}.")
            self.cache_dir, self.cache_version = Path(cache_dir).expanduser().absolute(), cache_version
        copying, hashing = (True, as_contiguous), (hash_as_key, hash_func)  # whatever copy_cache says
        super().__init__(
            data, transform, cache_num, cache_rate, num_workers, progress, *copying, *hashing, runtime_cache
        )

    def set_data(self, data: Sequence[object]) -> None:
        """Collective. Replace the cases, and fill the cache again."""
        if self.runtime_cache not in (False, None):
            raise SafeDDPError(f"{NAME} is filled at once, by all ranks together. Leave runtime_cache out.")
        if isinstance(self._cache, Items) and self._cache.nbytes > limits.free_memory() / 2:
            self._cache, self._hash_keys, self.cache_num = [], [], 0  # the old cache makes room for the new
        before = dict(vars(self))
        try:
            super().set_data(data)
        except BaseException:
            vars(self).update(before)
            raise

    def _fill_cache(self, indices: Any = None) -> Any:
        is_on_disk = self.cache_dir is not None
        places, reasons = zip(*collectives.exchange(lambda: (is_on_disk, memfd.why_unavailable()), NAME), strict=True)
        rows = ("on disk" if each else "in memory" for each in places)
        collectives.require_same(rows, f"{NAME} needs a cache_dir on every rank, or on none.")
        if not is_on_disk and any(reasons):
            if ranks.world()[0] == 0:
                warn(f"{NAME} keeps a whole copy for each rank, because {next(filter(None, reasons))}")
            return super()._fill_cache(indices)
        source = Source(self, range(self.cache_num) if indices is None else indices, copies=is_on_disk)
        kinds = pipeline.kinds_of(self.transform)
        cache = (
            filling.fill(source, self.cache_dir, self.cache_version, kinds)
            if self.cache_dir
            else memory.fill(source, kinds)
        )
        limits.return_freed_memory()  # that of the transforms, on every rank
        if ranks.world()[0] == 0 and len(cache) and (text := advice.obstacle(self.transform, lambda: cache[0])):
            warn(text)
        return cache

    def _position_of(self, index: int) -> int | None:
        if not self.hash_as_key:
            return index if index % len(self) < self.cache_num else None
        keys, key = self._hash_keys, self.hash_func(self.data[index])
        return keys.index(key) if key in keys else None

    def _transform(self, index: int) -> Any:
        cache = self._cache
        if not isinstance(cache, (Items, Folder)) or (position := self._position_of(index)) is None:
            return super()._transform(index)
        sample = cache.sample(position, lambda: pipeline.cut_keys(self.transform))
        is_current = cache.kinds == pipeline.kinds_of(self.transform)  # it may have changed
        return pipeline.run(self.transform, sample if is_current else sample._replace(counts=None))
