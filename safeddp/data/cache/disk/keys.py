"""The names in the cache's folder. Each is a digest of what its content depends on, so nothing stale is ever found."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import monai
import numpy as np
from monai.transforms import Compose

from safeddp.data.cache.crops.pipeline import first_random
from safeddp.data.cache.digests import code_of, digest
from safeddp.data.cache.disk.entries import VERSION
from safeddp.data.cache.fingerprint import transforms_in

_LENGTH = 20
# Formats that keep the voxels in a second file beside the one that a case names.
_COMPANIONS = {".hdr": [".img"], ".img": [".hdr"], ".mhd": [".raw", ".zraw"], ".nhdr": [".raw", ".raw.gz"]}


def cached_transforms(compose: Compose) -> dict[int, Any]:
    """Return them by id, with those inside them, in an order that the augmentation does not change."""
    return transforms_in(compose.transforms[: first_random(compose)], {})


def folder_name(compose: Compose, as_contiguous: bool, version: object) -> str:
    options = {name: each for name, each in vars(compose).items() if name != "transforms"}
    classes = [type(each) for each in (compose, *cached_transforms(compose).values())]
    settings = monai.__version__, monai.data.get_track_meta(), monai.config.USE_META_DICT, as_contiguous, version
    recipe = compose.transforms[: first_random(compose)], options, list(map(code_of, classes)), settings
    return f"v{VERSION}-{digest(recipe)[:_LENGTH]}"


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
    else:
        slots = getattr(type(case), "__slots__", ())
        inner = [*getattr(case, "__dict__", {}).values(), *(getattr(case, name, None) for name in slots)]
    for each in inner if depth else ():
        yield from _texts(each, depth - 1)


class Sources:
    """What the files that cases name are like now. Any text in a case may be a path."""

    def __init__(self) -> None:
        self._known: dict[str, object] = {}

    def _state(self, path: str, looks_inside: bool = True) -> object:
        try:
            found = os.stat(path)
            if not stat.S_ISDIR(found.st_mode):
                return found.st_size, found.st_mtime_ns
            names = sorted(os.listdir(path)) if looks_inside else []  # as of a DICOM series
        except (OSError, ValueError):
            return None
        return [(name, state) for name in names if (state := self._state(os.path.join(path, name), False))]

    def _describe(self, text: str) -> object:
        if text not in self._known:
            stem, suffix = os.path.splitext(text)
            state = self._state(text)
            others = [self._state(stem + each) for each in _COMPANIONS.get(suffix, ())]
            self._known[text] = (os.path.abspath(text), state, others) if state else None
        return self._known[text]

    def name_of(self, case: object) -> str:
        return f"{digest(case)[:_LENGTH]}-{self.state_of(case)}"

    def state_of(self, case: object) -> str:
        return digest(repr(sorted(map(repr, map(self._describe, _texts(case))))))[:_LENGTH]


def describe_recipe(folder: Path, compose: Compose, version: object) -> None:
    """Leave a note for whoever has to decide which folder to delete."""
    names = [type(each).__name__ for each in compose.transforms[: first_random(compose)]]
    lines = [f"MONAI {monai.__version__}", f"cache_version={version!r}", *names, ""]
    (folder / "recipe.txt").write_text("\n".join(lines), encoding="utf-8")
