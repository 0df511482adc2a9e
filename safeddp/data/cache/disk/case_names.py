"""The name of a case's entry: a digest of the case, and one of the files that it names. Any text may be a path."""

import os
import stat
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from safeddp.data.cache.digests import digest

LENGTH = 20
_SUBFOLDERS = 3  # levels, as in a patient's session, its modality and a series
# Formats that keep the voxels in a second file beside the one that a case names.
_COMPANIONS = {".hdr": [".img"], ".img": [".hdr"], ".mhd": [".raw", ".zraw"], ".nhdr": [".raw", ".raw.gz"]}


def _texts(case: object, depth: int = 6) -> Iterator[str]:
    inner: Iterable[object] = ()
    if isinstance(case, (str, os.PathLike)):
        yield os.fsdecode(case)
    elif isinstance(case, Mapping):
        inner = case.values()
    elif isinstance(case, (list, tuple, set)):
        inner = case
    elif isinstance(case, np.ndarray):
        inner = case.flat if case.dtype.kind in "OU" else ()
    elif type(case).__name__ == "Series":  # a row of a table
        inner = case  # type: ignore[assignment]
    else:
        slots = getattr(type(case), "__slots__", ())
        inner = [*getattr(case, "__dict__", {}).values(), *(getattr(case, name, None) for name in slots)]
    for each in inner if depth else ():
        yield from _texts(each, depth - 1)


def _stat(path: str) -> tuple[int, int] | str | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return "folder" if stat.S_ISDIR(found.st_mode) else (found.st_size, found.st_mtime_ns)


def _listing(folder: str, depth: int = 0, out: Path | None = None) -> list[tuple[str, object]]:
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return []
    found: list[tuple[str, object]] = []
    for name in names:
        if isinstance(state := _stat(path := os.path.join(folder, name)), tuple):
            found.append((name, state))
        elif state and depth and not name.startswith(".") and Path(path).resolve() != out:
            found += [(f"{name}/{inner}", each) for inner, each in _listing(path, depth - 1, out)]
    return found


def _described(path: str, state: object) -> object:
    stem, suffix = os.path.splitext(path)
    others = [_stat(stem + each) for each in _COMPANIONS.get(suffix, ())] if state else []
    return (os.path.abspath(path), state, others) if state else None


def _digest_of(described: Iterable[object], more: str = "") -> str:
    return digest(repr(sorted(map(repr, described))) + more)[:LENGTH]


class CaseNames:
    def __init__(self, loaded_keys: Collection[object], with_order: bool, out: Path | None = None) -> None:
        """A folder under one of the `loaded_keys` is read as a series. The project's code may use a case's order.

        With `out`, where the results go, a folder's other subfolders count too, since the project's code may read them.
        """
        self._loaded_keys, self._with_order, self._out = loaded_keys, with_order, out
        self._listings: dict[str, object] = {}
        self._uses: Counter[str] = Counter()
        self._misses: Counter[tuple[str, ...]] = Counter()
        self._last_listings: dict[str, object] = {}

    def name_of(self, case: object) -> str:
        return f"{digest(case)[:LENGTH]}-{self._state_of(case, is_again=False)}"

    def is_current(self, case: object, name: str) -> bool:
        return name.endswith(self._state_of(case, is_again=True)) or self.old_name_in({f"{name}.case"}, case) == name

    def _folder(self, path: str, is_again: bool) -> object:
        """One that many cases name is listed once, or the fill would be quadratic."""
        self._uses[path] += not is_again
        if path not in self._listings or (is_again and self._uses[path] == 1):
            listing = _listing(path, _SUBFOLDERS if self._out else 0, self._out)
            self._listings[path] = _described(path, listing and digest(repr(listing)))
        return self._listings[path]

    def _state_of(self, case: object, is_again: bool) -> str:
        texts = list(_texts(case))
        found = [(each, _stat(each)) for each in texts]
        folders = {each for each, state in found if state == "folder"}
        for _ in range(2):  # as in a root, a patient's folder in it, and a file in that
            joined = {os.path.join(each, text) for each in folders for text in texts if text.strip("./")}
            found += [(each, state) for each in joined - dict(found).keys() if (state := _stat(each))]
            folders = {each for each, state in found if state == "folder"}
        series = set(_texts([case.get(key) for key in self._loaded_keys] if isinstance(case, Mapping) else ()))

        def describe(path: str, state: object) -> object:
            if state != "folder":
                return _described(path, state)
            inside = os.path.join(os.path.abspath(path), "")
            has_named = any(os.path.abspath(each).startswith(inside) for each, exists in found if exists)
            return inside if has_named and path not in series else self._folder(path, is_again)

        order = repr(list(case)) if self._with_order and isinstance(case, Mapping) else ""
        return _digest_of((describe(*each) for each in found), order)

    def old_name_in(self, files: Collection[str], case: object) -> str | None:
        """Look for the name that 0.2.0 gave to a case that names a folder, whose whole listing it holds."""
        found = [(each, _stat(each)) for each in _texts(case)]
        folders = tuple(each for each, state in found if state == "folder")
        if self._with_order or not folders or self._misses[folders] > 2:  # each try costs a whole listing
            return None
        if tuple(self._last_listings) != tuple(dict.fromkeys(folders)):
            self._last_listings = {each: _listing(each) for each in folders}
        states = (_described(each, self._last_listings.get(each, state)) for each, state in found)
        name = f"{digest(case)[:LENGTH]}-{_digest_of(states)}"
        self._misses[folders] = 0 if f"{name}.case" in files else self._misses[folders] + 1
        return None if self._misses[folders] else name
