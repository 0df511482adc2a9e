"""Filling a cache's folder with all ranks of all nodes, whether or not they see the same folder."""

import contextlib
import os
import random
import shutil
import time
from pathlib import Path

from safeddp import collectives, ranks
from safeddp.data.cache.crops.voxels import Kinds
from safeddp.data.cache.digests import digest
from safeddp.data.cache.disk import keys
from safeddp.data.cache.disk.folder import Folder
from safeddp.data.cache.source import Source
from safeddp.data.cache.teamwork import NAME, Team
from safeddp.errors import SafeDDPError
from safeddp.system import temporary
from safeddp.utils.messages import warn

SAMPLE = 8  # entries from which the cache's size is first estimated


def _is_writable(folder: Folder, version: object, missing_cases: int) -> bool:
    """Raise if entries are missing and it is not."""
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        (probe := temporary.beside(folder.path / "probe")).touch()
        now = probe.stat().st_mtime  # the file server's clock
        probe.unlink()
    except OSError as error:
        if missing_cases:
            raise SafeDDPError(
                f"{folder.path} lacks {missing_cases} of {len(folder)} cases, and cannot be written: {error.strerror}. "
                "Choose another cache_dir, or fill this one as its owner, with the same cases and transforms."
            ) from error
        return False
    temporary.remove_leftovers(folder.path, now)
    with contextlib.suppress(OSError):  # it may be another user's
        keys.describe_recipe(folder.path, folder.source.dataset.transform, version)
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
    free, sizes = shutil.disk_usage(folder.path).free, []
    with contextlib.closing(folder.source.map(folder.complete, share)) as written:
        for size in written:
            if size:
                sizes.append(size)
                _require_room(folder.path, sizes, missing, free)
            if not team.advance():
                break


def _fill_round(folder: Folder, version: object, helpers: list[int]) -> bool:
    """Divide what is missing among `helpers`. Return whether any rank found something to do."""
    cases: set[int] = set()
    lacking: set[int] = set()

    def look() -> bool:
        found, counts = folder.missing()
        cases.update(found)
        if (found or counts) and _is_writable(folder, version, len(found)):
            lacking.update(found, counts)
        elif counts:
            folder.kinds = None
            if ranks.world()[0] == helpers[0]:
                warn(f"{folder.path} is read-only and was filled for another crop, so each sample scans its volume.")
        return bool(lacking)

    if not any(collectives.exchange(look, NAME)):
        return False
    turn = helpers.index(ranks.world()[0])
    # By position in the whole list, since another job may make the ranks' listings differ.
    share = [each for each in lacking if each % len(helpers) == turn]
    team = Team(len(share), folder.source.dataset.progress)
    team.run(lambda: _fill_share(folder, share, len(cases), team))
    return True


def fill(source: Source, root: Path, version: object, kinds: Kinds | None) -> Folder:
    """Collective."""
    dataset, made, rank = source.dataset, [], ranks.world()[0]

    def describe() -> str:
        path = root / keys.folder_name(dataset.transform, dataset.as_contiguous, version)
        made.append(Folder(path, source, list(keys.cached_transforms(dataset.transform)), kinds))
        return digest([path, made[0].names, kinds])

    wanted = collectives.exchange(describe, NAME)
    alike = [each for each, theirs in enumerate(wanted) if theirs == wanted[rank]]
    on_node = [each for each in collectives.topology().peers(rank) if each in alike]
    # A folder that is local to each node, or to each container, still lacks the others' shares after a round.
    for helpers in alike, on_node, [rank]:
        if not _fill_round(made[0], version, helpers):
            break
    with contextlib.suppress(OSError):
        os.utime(made[0].path, (time.time(),) * 2)  # so that `ls -lt` shows which folders are still in use
    return made[0]
