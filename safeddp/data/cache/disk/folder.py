"""A dataset's entries in its subfolders: which are missing, writing them, and reading them as a list."""

import copy
import os
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from safeddp.data.cache.crops import voxels
from safeddp.data.cache.crops.voxels import Kinds
from safeddp.data.cache.digests import digest
from safeddp.data.cache.disk import entries
from safeddp.data.cache.disk.case_names import LENGTH, CaseNames
from safeddp.data.cache.disk.entries import Damaged
from safeddp.data.cache.disk.pieces import Pieces
from safeddp.data.cache.source import Source
from safeddp.data.cache.storage import Sample, with_own_pixdim
from safeddp.system import mounts, pages
from safeddp.utils.messages import warn
from safeddp.utils.meta_tensors import to_tensor


def listing(folder: Path) -> set[str]:
    """Listing a folder also makes NFS look anew."""
    try:
        return set(os.listdir(folder))
    except OSError:
        return set()


def _geometry(array: object) -> tuple[int, tuple[int, ...], tuple[int, ...], int] | None:
    if isinstance(array, torch.Tensor) and (plain := to_tensor(array)).numel():
        size = plain.element_size()
        return plain.data_ptr(), plain.shape, tuple(each * size for each in plain.stride()), size
    if isinstance(array, np.ndarray) and array.size:
        return array.ctypes.data, array.shape, array.strides, array.itemsize
    return None


class Folder:
    """A crop's counts of voxels are a file of their own, so that another crop can use the same entries."""

    def __init__(
        self, root: Path, source: Source, namer: CaseNames, aliases: Sequence[int], kinds: Kinds | None
    ) -> None:
        self.source, self.kinds, self._namer, self._aliases = source, kinds, namer, list(aliases)
        # One array, since a worker that touches Python objects copies their pages.
        self.names = np.array([namer.name_of(source.case(each)) for each in range(len(source))], "S")
        self._counts_suffix = f".{digest(kinds)[:12]}.counts"
        self._has_warned = False
        self.use([root])

    def use(self, paths: list[Path]) -> None:
        """New entries go into the first. `missing` finds those that another has."""
        self.paths, self._homes = paths, np.zeros(len(self), np.uint16)
        self.file_system = mounts.file_system_of(paths[0])

    def __len__(self) -> int:
        return len(self.names)

    def name(self, position: int) -> str:
        return str(self.names[position].decode())

    def _files(self, position: int) -> tuple[str, str]:
        stem = f"{self.paths[self._homes[position]]}/{self.name(position)}"
        return f"{stem}.case", stem + self._counts_suffix

    def held_in(self, files: Collection[str]) -> list[int]:
        cases, held = {each[:LENGTH] for each in files}, []
        for position in range(len(self)):
            name = self.name(position)
            if f"{name}.case" not in files and name[:LENGTH] in cases:
                name = self._namer.old_name_in(files, self.source.case(position)) or name
            if f"{name}.case" in files:
                self.names[position] = name
                held.append(position)
        return held

    def missing(self) -> tuple[set[int], set[int]]:
        """Return the positions with no entry, and those with no counts."""
        lists = list(map(listing, self.paths))
        names, cases, counts = list(map(self.name, range(len(self)))), {}, {}  # by name: a case may be listed twice
        for position, name in enumerate(names):
            home = next((number for number, files in enumerate(lists) if f"{name}.case" in files), None)
            self._homes[position] = home or 0
            if home is None:
                cases[name] = position
            if self.kinds and name + self._counts_suffix not in lists[home or 0]:
                counts[name] = position
        return set(cases.values()), set(counts.values())

    def _store(self, position: int, item: object, replaces: bool) -> int:
        if not self._namer.is_current(self.source.case(position), self.name(position)):
            raise ValueError("its files have changed since the dataset was made. Make the dataset again")
        entry = entries.encode(item, {key: number for number, key in enumerate(self._aliases)})
        return entries.write(Path(self._files(position)[0]), entry, replaces, self.file_system)

    def _store_counts(self, position: int, item: object, replaces: bool) -> None:
        if self.kinds is not None:
            counts = entries.encode(voxels.count(self.kinds, item), {})
            entries.write(Path(self._files(position)[1]), counts, replaces, self.file_system)

    def complete(self, position: int) -> int:
        """Write what a case still lacks, since another job may be at work too. Return the space of a new entry."""
        case, counts = self._files(position)
        if os.path.exists(case):
            if self.kinds is not None and not os.path.exists(counts):
                self._store_counts(position, self[position], replaces=False)
            return 0
        item = self.source.load(position)
        with self.source.naming_case(position, f"cached in {self.paths[0].parent}"):
            size = self._store(position, item, replaces=False)
            # From what is there, which may be another job's, whose processor rounds differently.
            self._store_counts(position, self[position] if self.kinds else None, replaces=True)
        return size

    def _replace(self, position: int, item: object) -> None:
        self._store(position, item, replaces=os.path.exists(self._files(position)[0]))
        self._store_counts(position, item, replaces=True)

    def _mend(self, file: str, damage: Damaged, store: Callable[[], object]) -> None:
        try:
            store()
            outcome = "written again"
        except (OSError, ValueError) as error:
            outcome = f"computed at each use, since it cannot be written: {getattr(error, 'strerror', None) or error}"
        if not self._has_warned:
            self._has_warned = True
            warn(f"The cache's file {file} cannot be used: {damage}. It, and any other such, is {outcome}.")

    def stored(self, path: Path, position: int) -> Any:
        return entries.read(f"{path}/{self.name(position)}.case", self._aliases, self.file_system)

    def _read(self, position: int, pieces: Pieces | None = None) -> tuple[Any, bool]:
        """Return the item, and whether it is the one that was stored."""
        file = self._files(position)[0]
        try:
            return with_own_pixdim(entries.read(file, self._aliases, self.file_system, pieces)), True
        except Damaged as damage:
            item = self.source.load(position)
            self._mend(file, damage, lambda: self._replace(position, item))
            return with_own_pixdim(copy.deepcopy(item)), False  # it may share memory with a transform

    def __getitem__(self, position: int) -> Any:
        return self._read(position)[0]

    def _counts(self, position: int, whole_item: Callable[[], object]) -> Any:
        file = self._files(position)[1]
        try:
            return entries.read(file, (), self.file_system) if self.kinds else None
        except Damaged as damage:
            self._mend(file, damage, lambda: self._store_counts(position, whole_item(), replaces=True))
            return None

    def sample(self, position: int, cut_keys: Callable[[], Collection[object]]) -> Sample:
        """`cut_keys` returns the keys whose volumes need be read only where `fetch` is asked for them."""
        pieces = Pieces(() if self.file_system in entries.LOCAL else cut_keys())
        item, is_stored = self._read(position, pieces)
        counts = self._counts(position, lambda: self[position]) if is_stored else None
        if not (is_stored and pieces.blocks):
            is_mapped = is_stored and self.file_system in entries.LOCAL
            return Sample(item, counts, self._prefetch, again=(lambda: self[position]) if is_mapped else None)
        volumes = {key: item[key] for key in pieces.keys if isinstance(item.get(key), torch.Tensor)}

        def fetch(array: object) -> None:
            try:
                if geometry := _geometry(array):
                    pieces.fetch(*geometry)
            except (OSError, EOFError):  # another node has deleted or replaced the file
                pieces.blocks.clear()
                whole = self[position]
                for key, volume in volumes.items():
                    to_tensor(volume).detach().copy_(to_tensor(whole[key]))

        return Sample(item, counts, fetch, tuple(volumes))

    @cached_property
    def _may_write(self) -> bool:
        return os.access(self._files(0)[0], os.W_OK)

    def _prefetch(self, array: object) -> None:
        """Have the disk start on a part of a volume that is about to be read."""
        if geometry := _geometry(array):
            pages.prefetch(*geometry, self._may_write)
