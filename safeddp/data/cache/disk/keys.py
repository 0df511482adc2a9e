"""The name of a pipeline's subfolder, which is a digest of its recipe, and the note there that lists the recipe."""

import contextlib
import hashlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import monai
from monai.data import CacheDataset
from monai.transforms import Compose

from safeddp.data.cache.crops.pipeline import first_random
from safeddp.data.cache.digests import digest
from safeddp.data.cache.disk.case_names import LENGTH
from safeddp.data.cache.recipe import Recipe, differences
from safeddp.data.cache.source import transforms_in
from safeddp.utils.messages import some

_NOTE = "recipe.txt"
_FEW_FILES, _SMALL_FILE = 64, 2**24


def cached_transforms(compose: Compose) -> dict[int, Any]:
    """Return them by id, with those inside them, in an order that the augmentation does not change."""
    return transforms_in(compose.transforms[: first_random(compose)], {})


def file_states(files: Mapping[str, str]) -> dict[str, str]:
    """Small files are known by their content, since a script may write its statistics anew at each start."""
    states = {}
    for place, path in files.items():
        with contextlib.suppress(OSError):
            found = os.stat(path)
            is_small = len(files) <= _FEW_FILES and found.st_size <= _SMALL_FILE
            content = Path(path).read_bytes() if is_small else repr((found.st_size, found.st_mtime_ns)).encode()
            states[f"the file that {place} names"] = hashlib.sha256(content).hexdigest()[:LENGTH]
    return states


def folder_name(dataset: CacheDataset, version: object, recipe: Recipe) -> str:
    if recipe.has_own_code:
        return f"v1-{digest(repr(recipe.values))[:LENGTH]}"
    # Stored caches have this name.
    compose: Any = dataset.transform
    options = {name: each for name, each in vars(compose).items() if name != "transforms"}
    no_code: list[object] = [[]] * (1 + len(cached_transforms(compose)))
    meta = monai.data.get_track_meta(), monai.config.USE_META_DICT
    settings = monai.__version__, *meta, dataset.as_contiguous, version
    return f"v1-{digest((compose.transforms[: first_random(compose)], options, no_code, settings))[:LENGTH]}"


def write_note(folder: Path, compose: Compose, version: object, recipe: Recipe) -> None:
    """Its head is for whoever has to decide which folder to delete, and the rest for `why_anew`."""
    names = [type(each).__name__ for each in compose.transforms[: first_random(compose)]]
    values = [f"{place} = {text}" for place, text in recipe.values.items()]
    lines = [f"MONAI {monai.__version__}", f"cache_version={version!r}", *names, "", *values, ""]
    (folder / _NOTE).write_text("\n".join(lines), encoding="utf-8", errors="replace")


def _read_note(folder: Path) -> dict[str, str]:
    lines = (folder / _NOTE).read_text(encoding="utf-8", errors="replace").partition("\n\n")[2].split("\n")
    return dict(each.rpartition(" = ")[::2] for each in lines if each)


def why_anew(older: list[Path], recipe: Recipe, cases: Collection[str]) -> str | None:
    """Say how the recipe differs from that of the nearest `older` subfolder that has some of these cases."""
    nearest: list[tuple[int, str]] = []
    for folder in older:
        with contextlib.suppress(OSError):
            old = _read_note(folder)
            places = differences(old, recipe.values) if old else []
            if places and any(name[:LENGTH] in cases for name in os.listdir(folder)):
                nearest.append((len(places), f"It differs from {folder.name} in {some(places, 3)}."))
    return min(nearest, key=lambda each: each[0])[1] if nearest else None
