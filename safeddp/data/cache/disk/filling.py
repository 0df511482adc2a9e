"""Filling a cache's folder with all ranks of all nodes, whether or not they see the same folder."""

import contextlib
import os
import random
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from monai.transforms import Lambdad, LoadImaged, MapTransform

from safeddp.data.cache import NAME
from safeddp.data.cache.crops.voxels import Kinds
from safeddp.data.cache.digests import digest
from safeddp.data.cache.disk import keys
from safeddp.data.cache.disk.case_names import LENGTH, CaseNames
from safeddp.data.cache.disk.folder import Folder
from safeddp.data.cache.disk.trial import Trial, generators_restored, subfolders
from safeddp.data.cache.project import is_own
from safeddp.data.cache.recipe import Recipe, forget_calls, recipe_of
from safeddp.data.cache.source import Source
from safeddp.distributed import collectives, ranks
from safeddp.distributed.teamwork import Team
from safeddp.errors import SafeDDPError
from safeddp.system import limits, temporary
from safeddp.utils.messages import warn

SAMPLE = 8  # entries from which the cache's size is first estimated
T = TypeVar("T")


def _together(work: Callable[[], T]) -> list[T]:
    """Collective. Unlike `exchange`, it does not count towards the job's timeout."""
    return Team(NAME, 0).run(work)


def _is_writable(path: Path, problem: str | None) -> bool:
    """Raise if there is a `problem` and it is not."""
    try:
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
        (probe := temporary.beside(path / "probe")).touch()
        now = probe.stat().st_mtime  # the file server's clock
        probe.unlink()
    except OSError as error:
        if problem:
            raise SafeDDPError(
                f"{problem} cannot be written: {error.strerror}. "
                "Choose another cache_dir, or fill this one as its owner, with the same cases and transforms."
            ) from error
        return False
    temporary.remove_leftovers(path, now)
    return True


def _require_room(path: Path, sizes: list[int], missing: int, free: int) -> None:
    needed = sum(sizes) / len(sizes) * missing
    if needed > free and (len(sizes) >= min(SAMPLE, missing) or sum(sizes) > free / 4):
        raise SafeDDPError(
            f"Caching {missing} more cases needs about {needed / 2**30:.3g} GiB, but {path} had {free / 2**30:.3g} GiB "
            "free. Choose another cache_dir, lower cache_rate, or free some space. What is cached already stays."
        )


def _fill_share(folder: Folder, share: list[int], missing: int, team: Team) -> None:
    if not share:
        return
    # In an order of its own, so that the first few tell the size of all, and two jobs rarely take the same case.
    random.SystemRandom().shuffle(share)
    free, sizes = shutil.disk_usage(folder.paths[0]).free, []
    if folder.file_system == "tmpfs":  # which counts towards the job's memory
        free = min(free, limits.free_memory())
    with contextlib.closing(folder.source.map(folder.complete, share)) as written:
        for size in written:
            if size:
                sizes.append(size)
                _require_room(folder.paths[0], sizes, missing, free)
            if not team.advance():
                break


def _fill_round(folder: Folder, helpers: list[int], done: int) -> bool:
    """Divide what is missing among `helpers`. Return whether any rank found something to do."""
    cases: set[int] = set()
    lacking: set[int] = set()

    def look() -> bool:
        (found, counts), path = folder.missing(), folder.paths[0]
        cases.update(found)
        problem = f"{path} lacks {len(found)} of {len(folder)} cases, and" if found else None
        if (found or counts) and _is_writable(path, problem):
            lacking.update(found, counts)
            _is_writable(path.parent, None)  # which removes what a job left that was killed as it started a subfolder
        elif counts:
            folder.kinds = None
            if ranks.world()[0] == helpers[0]:
                warn(f"{path} is read-only and was filled for another crop, so each sample scans its volume.")
        return bool(lacking)

    if not any(collectives.exchange(look, NAME)):
        return False
    turn = helpers.index(ranks.world()[0])
    # By position in the whole list, since another job may make the ranks' listings differ.
    share = [each for each in lacking if each % len(helpers) == turn]
    team = Team(NAME, done + len(share), "Loading dataset" if folder.source.dataset.progress else None)
    team.advance(done)
    team.run(lambda: _fill_share(folder, share, len(cases), team))
    return True


def _helpers(wanted: str) -> list[list[int]]:
    """Collective. Return the ranks that want the same: all, those on this node, and this one."""
    rank, found = ranks.world()[0], collectives.exchange(lambda: wanted, NAME)
    alike = [each for each, theirs in enumerate(found) if theirs == wanted]
    return [alike, [each for each in collectives.topology().peers(rank) if each in alike], [rank]]


def _base_of(source: Source, root: Path, version: object, recipe: Recipe) -> Path:
    """Add the files that the transforms name to the recipe, but not those that they write, such as a log."""
    before = keys.file_states(recipe.files)
    recipe.values.update(before)
    name = keys.folder_name(source.dataset, version, recipe)
    if before and len(source) and not subfolders(root, name):
        with generators_restored():
            source.load(0)
        for place, _ in before.items() - keys.file_states(recipe.files).items():
            del recipe.values[place]
        name = keys.folder_name(source.dataset, version, recipe)
    return root / name


def _choose_subfolders(folder: Folder, base: Path, version: object, recipe: Recipe) -> int:
    """Collective. Where none matches, one rank starts one, which the others then try. Return the entries it wrote."""
    rank, root = ranks.world()[0], base.parent
    rounds = _helpers(digest([base, folder.names]))
    trial = Trial(folder, base, rounds[0].index(rank), len(rounds[0]))
    notes: dict[str, str] = {}

    def start() -> None:
        lack = f"{root} lacks {len(folder)} of {len(folder)} cases, and"
        older = [] if subfolders(root, base.name) else subfolders(root, "v1-")[:16]
        reason = keys.why_anew(older, recipe, {folder.name(each)[:LENGTH] for each in range(len(folder))})
        _is_writable(root, f"{trial.difference}. The folder" if trial.difference else f"{reason or ''} {lack}".strip())
        if reason:
            warn(f"{NAME} builds its cache anew, in {base}. {reason}")
        with trial.starting() as hidden:
            hidden.mkdir()
            keys.write_note(hidden, folder.source.dataset.transform, version, recipe)

    while True:
        chosen, marks = zip(*_together(lambda: (trial.search() if len(folder) else [base], trial.marks)), strict=True)
        trial.marks.update(*marks)
        if any(not trial.marks <= each for each in marks):  # a case has differed on some rank, so all try it
            continue
        if all(chosen):
            break
        # A folder that is local to each node, or to each container, is still not there after a round.
        first = next((each for each in (rounds.pop(0) if rounds else [rank]) if not chosen[each]), None)
        _together(start if rank == first else lambda: None)
    folder.use(chosen[rank])
    if trial.difference:
        notes["difference"] = f"{NAME} uses {chosen[rank][0]}, since {trial.difference}."
    if trial.unrepeatable:
        notes["unrepeatable"] = (
            f"{NAME} found that {trial.unrepeatable} changes each time that it is computed. The cache keeps one "
            "result for good, and cannot check it. If a transform is random, make it a RandomizableTransform."
        )
    earlier = collectives.exchange(lambda: list(notes), NAME)[:rank]
    for kind, text in notes.items():
        if not any(kind in each for each in earlier):
            warn(text)
    return trial.written


def fill(source: Source, root: Path, version: object, kinds: Kinds | None) -> Folder:
    """Collective."""
    recipe = recipe_of(source.dataset, version, has_trial=True)
    transforms = keys.cached_transforms(source.dataset.transform)
    readers = [each for each in transforms.values() if isinstance(each, (LoadImaged, Lambdad)) or is_own(type(each))]
    loaded = [key for each in readers if isinstance(each, MapTransform) for key in getattr(each, "keys", ())]
    made = []

    def describe() -> Path:
        names = CaseNames(loaded, recipe.has_own_code, root.resolve() if recipe.has_own_code else None)
        made.append(Folder(root, source, names, list(transforms), kinds))
        return _base_of(source, root, version, recipe)

    base = _together(describe)[ranks.world()[0]]
    (folder,) = made
    done = _choose_subfolders(folder, base, version, recipe)
    for helpers in _helpers(digest([folder.paths, folder.names, kinds])):
        if not _fill_round(folder, helpers, done):
            break
        done = 0
    forget_calls(source.dataset, version, recipe)
    for path in reversed(folder.paths):
        with contextlib.suppress(OSError):
            os.utime(path, (time.time(),) * 2)  # so that `ls -lt` shows which are in use, and they are tried first
    return folder
