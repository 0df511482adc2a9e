"""Filling one cache in memory with all of a node's ranks."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from monai.data import CacheDataset

from safeddp.data.cache import NAME
from safeddp.data.cache.crops import voxels
from safeddp.data.cache.crops.voxels import Kinds
from safeddp.data.cache.digests import digest
from safeddp.data.cache.recipe import differences, recipe_of
from safeddp.data.cache.source import Source, cases_of, transforms_in
from safeddp.data.cache.storage import Items, Segment
from safeddp.data.loaders.case_lists import CaseList
from safeddp.distributed import collectives, ranks
from safeddp.distributed.teamwork import Team
from safeddp.errors import SafeDDPError
from safeddp.system import limits
from safeddp.system.descriptors import share_on_node
from safeddp.utils.messages import by_rank, name_ranks, warn

SAMPLE = 8  # items from which the cache's size is first estimated
MOST, ADVISED = 0.9, 0.75  # shares of the free memory; training needs some too


def _open_segments(dataset: CacheDataset, transforms: Mapping[int, Any]) -> dict[int, Segment]:
    """Return the segments of this node's ranks, having checked that those mean the same cache."""
    own, rank = Segment.create(), ranks.world()[0]
    peers = collectives.topology().peers(rank)
    files = share_on_node(own.file, rank, peers, lambda entry: collectives.exchange(lambda: entry, NAME))
    segments = {each: Segment(file) for each, file in files.items()}

    def describe() -> tuple[tuple[int, ...], str]:
        if len(segments) > 1 and rank == min(segments) and cases_of(dataset.data) is None:
            warn(f"{NAME} cannot check that a {type(dataset.data).__name__} is the same on all ranks. Pass a list.")
        kinds = [type(each).__name__ for each in transforms.values()]
        data = f"{len(dataset.data)} cases (hash {CaseList.of(dataset.data).in_order}), {dataset.cache_num} cached"
        return tuple(segments), f"{data}, {len(kinds)} transforms ({digest(kinds)[:8]})"

    # Nodes may differ, as when each has the files in a scratch folder of its own.
    nodes, layouts = zip(*collectives.exchange(describe, NAME), strict=True)
    if len(set(zip(nodes, layouts, strict=True))) > len(set(nodes)):
        raise SafeDDPError(
            f"{NAME} needs the same list, in the same order, and the same transforms on every rank.\n"
            f"{by_rank(enumerate(layouts))}\nSort it, and leave dividing and shuffling to train_loader."
        )
    if rank == 0 and len(set(nodes)) > collectives.topology().nodes:
        warn(
            f"{NAME} keeps more than one copy on a node, because its ranks cannot reach each other over a Unix "
            "socket. SAFEDDP_LOG=debug shows why."
        )
    return {each: segment for each, segment in segments.items() if nodes[each] == nodes[rank]}


def _with_same_recipe(
    dataset: CacheDataset, segments: dict[int, Segment], indices: Sequence[int]
) -> dict[int, Segment]:
    """Leave out the ranks that may compute other items. That is no error, since the difference may not matter."""
    rank, size = ranks.world()
    if size == 1:
        return segments
    values = recipe_of(dataset).values
    recipes = collectives.exchange(
        lambda: {"the list of cases": digest((cases_of(dataset.data), indices)), **values}, NAME
    )
    alike = {each: segment for each, segment in segments.items() if not differences(recipes[each], recipes[rank])}
    if len(alike) < len(segments) and rank == min(segments):
        others = segments.keys() - alike.keys()
        warn(
            f"{NAME} found that {differences(recipes[min(others)], recipes[rank])[0]} differs between rank {rank} and "
            f"{name_ranks(others)}, so each keeps a cache of its own. To share one, "
            "give every rank the same cases and the same transforms up to the first random one."
        )
    return alike


def require_room(count: int, size: int, wanted: int, cases: int, room: int) -> None:
    """Refuse a cache of `wanted` items that will not fit, as estimated from the first `count`."""
    needed = size / count * wanted
    if needed > MOST * room and (count >= min(SAMPLE, wanted) or size > room / 4):
        rate = ADVISED * room / (size / count * cases)
        digits = 1 - math.floor(math.log10(rate)) if rate else 0
        raise SafeDDPError(
            f"Caching {wanted} cases needs about {needed / 2**30:.3g} GiB, but this job has {room / 2**30:.3g} GiB of "
            f"memory left on the node. Pass cache_rate={math.floor(rate * 10**digits) / 10**digits:g}, or ask for more."
        )


def _fill_share(
    source: Source, share: list[int], segments: Mapping[int, Segment], kinds: Kinds | None, team: Team
) -> np.ndarray:
    """Return the start and length of each item in this rank's segment."""

    def load(position: int) -> tuple[object, np.ndarray | None]:
        item = source.load(position)
        return item, voxels.count(kinds, item) if kinds else None

    own, places = segments[ranks.world()[0]], np.zeros((len(share), 2), np.int64)
    aliases = {key: number for number, key in enumerate(transforms_in(source.dataset.transform, {}))}
    room = limits.free_memory() + sum(each.progress()[1] for each in segments.values())
    with contextlib.closing(source.map(load, share)) as items:
        for done, item in enumerate(items):
            with source.naming_case(share[done], "cached"):
                places[done] = own.put(item, aliases)
            if not team.advance():
                break
            count, total = map(sum, zip(*(each.progress() for each in segments.values()), strict=True))
            require_room(count, total, len(source), len(source.dataset.data), room)
    return places


def fill(source: Source, kinds: Kinds | None) -> Items:
    """Collective."""
    dataset, rank = source.dataset, ranks.world()[0]
    transforms = transforms_in(dataset.transform, {})
    segments = _with_same_recipe(dataset, _open_segments(dataset, transforms), source.indices)
    wanted = collectives.exchange(lambda: digest(kinds), NAME)
    if any(wanted[each] != wanted[rank] for each in segments):  # their crops differ, so no counts would suit all
        kinds = None
    # Shuffled, so that the first few tell the size of all, and no rank gets just the large ones.
    order = np.random.default_rng(0).permutation(len(source))
    shares = {each: order[turn :: len(segments)] for turn, each in enumerate(segments)}
    team = Team(NAME, len(shares[rank]), "Loading dataset" if dataset.progress else None)
    filled = team.run(lambda: _fill_share(source, shares[rank].tolist(), segments, kinds, team))
    places = np.empty((len(source), 3), np.int64)
    for turn, each in enumerate(segments):
        places[shares[each], 0], places[shares[each], 1:] = turn, filled[each]
    return Items(list(segments.values()), places, list(transforms), kinds)
