"""A dataset's entries in one folder: which are missing, writing them, and reading them as a list."""

import copy
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from safeddp.data.cache.crops import voxels
from safeddp.data.cache.crops.voxels import Kinds
from safeddp.data.cache.digests import digest
from safeddp.data.cache.disk import entries
from safeddp.data.cache.disk.entries import Damaged
from safeddp.data.cache.disk.keys import Sources
from safeddp.data.cache.source import Source
from safeddp.data.cache.storage import with_own_pixdim
from safeddp.model.plain import to_tensor
from safeddp.system import pages
from safeddp.utils.messages import warn


class Folder:
    """A crop's counts of voxels are a file of their own, so that another crop can use the same entries."""

    def __init__(self, path: Path, source: Source, aliases: Sequence[int], kinds: Kinds | None) -> None:
        self.path, self.source, self.kinds, self._aliases = path, source, kinds, list(aliases)
        files = Sources()
        # One array, since a worker that touches Python objects copies their pages.
        self.names = np.array([files.name_of(source.case(each)) for each in range(len(source))], "S")
        self._counts_suffix = f".{digest(kinds)[:12]}.counts"
        self._has_warned = False

    def __len__(self) -> int:
        return len(self.names)

    def _files(self, position: int) -> tuple[str, str]:
        name = self.names[position].decode()
        return f"{name}.case", name + self._counts_suffix

    def missing(self) -> tuple[set[int], set[int]]:
        """Return the positions with no entry, and those with no counts. Listing the folder makes NFS look anew."""
        present = set(os.listdir(self.path)) if self.path.exists() else set()
        files = {self._files(position): position for position in range(len(self))}  # a case may be listed twice
        cases = {position for (case, _), position in files.items() if case not in present}
        return cases, {position for (_, counts), position in files.items() if self.kinds and counts not in present}

    def _store(self, position: int, item: object, replaces: bool) -> int:
        if not self.names[position].decode().endswith(Sources().state_of(self.source.case(position))):
            raise ValueError("its files have changed since the dataset was made. Make the dataset again")
        aliases = {key: number for number, key in enumerate(self._aliases)}
        return entries.write(self.path / self._files(position)[0], entries.encode(item, aliases), replaces)

    def _store_counts(self, position: int, item: object, replaces: bool) -> None:
        if self.kinds is not None:
            counts = entries.encode(voxels.count(self.kinds, item), {})
            entries.write(self.path / self._files(position)[1], counts, replaces)

    def complete(self, position: int) -> int:
        """Write what a case still lacks, since another job may be at work too. Return the space of a new entry."""
        case, counts = (self.path / name for name in self._files(position))
        if case.exists():
            if self.kinds is not None and not counts.exists():
                self._store_counts(position, self[position], replaces=False)
            return 0
        item = self.source.load(position)
        with self.source.naming_case(position, f"cached in {self.path}"):
            size = self._store(position, item, replaces=False)
            # From what is there, which may be another job's, whose processor rounds differently.
            self._store_counts(position, self[position] if self.kinds else None, replaces=True)
        return size

    def _replace(self, position: int, item: object) -> None:
        self._store(position, item, replaces=True)
        self._store_counts(position, item, replaces=True)

    def _mend(self, name: str, damage: Damaged, store: Callable[[], object]) -> None:
        try:
            store()
            outcome = "written again"
        except (OSError, ValueError) as error:
            outcome = f"computed at each use, since it cannot be written: {getattr(error, 'strerror', None) or error}"
        if not self._has_warned:
            self._has_warned = True
            warn(f"The cache's file {self.path / name} cannot be used: {damage}. It, and any other such, is {outcome}.")

    def _read(self, position: int) -> tuple[Any, bool]:
        """Return the item, and whether it is the one that was stored."""
        name = self._files(position)[0]
        try:
            return with_own_pixdim(entries.read(f"{self.path}/{name}", self._aliases)), True
        except Damaged as damage:
            item = self.source.load(position)
            self._mend(name, damage, lambda: self._replace(position, item))
            return with_own_pixdim(copy.deepcopy(item)), False  # it may share memory with the script's own list

    def __getitem__(self, position: int) -> Any:
        return self._read(position)[0]

    def __setitem__(self, position: int, item: object) -> None:
        """CacheDataset takes an item that is None for missing, so it computes that again and stores it here."""

    def with_counts(self, position: int) -> tuple[Any, np.ndarray | None]:
        name, (item, is_stored) = self._files(position)[1], self._read(position)
        if self.kinds is None or not is_stored:
            return item, None
        try:
            return item, entries.read(f"{self.path}/{name}")
        except Damaged as damage:
            self._mend(name, damage, lambda: self._store_counts(position, item, replaces=True))
            return item, None

    @cached_property
    def _may_write(self) -> bool:
        return os.access(self.path / self._files(0)[0], os.W_OK)

    def fetch(self, array: object) -> None:
        """Have the disk start on a part of a volume that is about to be read."""
        if isinstance(array, torch.Tensor) and (plain := to_tensor(array)).numel():
            size = plain.element_size()
            pages.prefetch(
                plain.data_ptr(), plain.shape, tuple(each * size for each in plain.stride()), size, self._may_write
            )
        elif isinstance(array, np.ndarray) and array.size:
            pages.prefetch(array.ctypes.data, array.shape, array.strides, array.itemsize, self._may_write)
