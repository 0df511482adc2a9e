"""`SharedCacheDataset`: a node's ranks fill one cache between them."""

import collections
import contextlib
import errno
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from monai.data import CacheDataset
from monai.transforms import RandomizableTrait, Transform
from tqdm import tqdm

from safeddp import ranks
from safeddp.data.cache.digests import digest
from safeddp.data.cache.fingerprint import fingerprint, listed, sketch, transforms_in
from safeddp.data.cache.storage import FillProgress, Items, Segment
from safeddp.errors import SafeDDPError
from safeddp.system import limits, memfd, network
from safeddp.utils.messages import by_rank, name_ranks, warn

DOING = "SharedCacheDataset()"
SAMPLE = 8  # items from which the cache's size is first foreseen
MOST, ADVISED = 0.9, 0.75  # shares of the free memory; training needs some too


class SharedCacheDataset(CacheDataset):
    """Collective. MONAI's `CacheDataset`, with its arguments and its items, but one copy for each node.

    Give every rank the whole list and the same transforms. Each item that is read is the reader's own, whatever
    `copy_cache` says.
    """

    def set_data(self, data: Sequence[Any]) -> None:
        """Collective."""
        if self.runtime_cache not in (False, None):
            raise SafeDDPError(f"{DOING} is filled at once, by all ranks together. Leave runtime_cache out.")
        if isinstance(self._cache, Items) and self._cache.nbytes > limits.free_memory() / 2:
            self._cache, self._hash_keys, self.cache_num = [], [], 0  # the old cache makes room for the new
        before = dict(vars(self))
        try:
            super().set_data(data)
        except BaseException:
            vars(self).update(before)
            raise
        self.copy_cache = not isinstance(self._cache, Items)  # reading those copies already

    def _fill_cache(self, indices: Any = None) -> Any:
        reasons = ranks.exchange(memfd.why_unavailable, DOING)
        if any(reasons):
            if ranks.world()[0] == 0:
                warn(f"{DOING} keeps a whole copy for each rank, because {next(filter(None, reasons))}")
            return super()._fill_cache(indices)
        indices = list(range(self.cache_num)) if indices is None else indices
        transforms = transforms_in(self.transform, {})
        segments = self._those_that_cache_alike(self._meet(transforms), indices)
        rank = ranks.world()[0]
        # Shuffled, so that the first few tell the size of all, and no rank gets just the large ones.
        order = np.random.default_rng(0).permutation(len(indices))
        shares = {each: order[turn :: len(segments)] for turn, each in enumerate(segments)}
        hidden = not (self.progress and indices) or rank != min(segments)
        with tqdm(total=len(indices), desc="Loading dataset", disable=hidden) as bar:
            own = [indices[each] for each in shares[rank]]
            filled = ranks.exchange(lambda: self._fill(own, segments, transforms, bar), DOING)
            bar.update(len(indices) - bar.n)
        limits.return_freed_memory()  # that of the transforms, on every rank
        places = np.empty((len(indices), 3), np.int64)
        for turn, each in enumerate(segments):
            places[shares[each], 0], places[shares[each], 1:] = turn, filled[each]
        return Items(list(segments.values()), places, list(transforms))

    def _meet(self, transforms: Mapping[int, Any]) -> dict[int, Segment]:
        """Return the segments of this node's ranks, having checked that those mean the same cache."""
        own, rank = Segment.create(), ranks.world()[0]
        addresses, hosts = zip(*ranks.exchange(lambda: (own.address, network.node_identity()), DOING), strict=True)
        found = {each: own if each == rank else Segment.find(address) for each, address in enumerate(addresses)}
        segments = {each: segment for each, segment in found.items() if segment is not None}

        def describe() -> tuple[tuple[int, ...], str]:
            cases = listed(self.data) if len(segments) > 1 else []
            if cases is None and rank == min(segments):
                warn(f"{DOING} cannot check that a {type(self.data).__name__} is the same on all ranks. Pass a list.")
            kinds = [type(each).__name__ for each in transforms.values()]
            data = f"{len(self.data)} cases (fingerprint {fingerprint(cases)}), {self.cache_num} cached"
            return tuple(segments), f"{data}, {len(kinds)} transforms ({fingerprint(kinds)})"

        # Nodes may differ, as when each has the files in a scratch folder of its own.
        nodes, layouts = zip(*ranks.exchange(describe, DOING), strict=True)
        if len(set(zip(nodes, layouts, strict=True))) > len(set(nodes)):
            raise SafeDDPError(
                f"{DOING} needs the same list, in the same order, and the same transforms on every rank.\n"
                f"{by_rank(enumerate(layouts))}\nSort it, and leave dividing and shuffling to train_loader."
            )
        if rank == 0 and len(set(nodes)) > len(set(hosts)):
            warn(
                f"{DOING} keeps more than one copy on a node, because its ranks cannot open each other's memory "
                "through /proc, as in separate containers."
            )
        return {each: segment for each, segment in segments.items() if nodes[each] == nodes[rank]}

    def _recipe(self, indices: Sequence[int]) -> dict[str, str]:
        """Return a digest of each thing that the cached items depend on."""
        compose: Any = self.transform
        end = compose.get_index_of_first(
            lambda each: isinstance(each, RandomizableTrait) or not isinstance(each, Transform)
        )
        parts = {"the cases": listed(self.data), "as_contiguous or the cached cases": (self.as_contiguous, indices)}
        parts["the Compose's options"] = {name: each for name, each in vars(compose).items() if name != "transforms"}
        for number, each in enumerate(compose.transforms[:end], 1):
            parts[f"the options of transform {number} ({type(each).__name__})"] = each
        return {name: digest(each) for name, each in parts.items()}

    def _those_that_cache_alike(self, segments: dict[int, Segment], indices: Sequence[int]) -> dict[int, Segment]:
        """Ranks that may compute other items keep their own. They are not refused, since the difference may be idle."""
        rank = ranks.world()[0]
        recipes = ranks.exchange(lambda: self._recipe(indices) if len(segments) > 1 else {}, DOING)
        alike = {each: segment for each, segment in segments.items() if recipes[each] == recipes[rank]}
        if len(alike) < len(segments) and rank == min(segments):
            others = segments.keys() - alike.keys()
            what = next(name for name, own in recipes[rank].items() if recipes[min(others)].get(name) != own)
            warn(
                f"{DOING} found that {what} differ between rank {rank} and {name_ranks(others)}, so each keeps a cache "
                "of its own. To share one, give every rank the same cases and the same transforms up to the first "
                "random one."
            )
        return alike

    def _load(self, index: int) -> Any:
        with self._naming(index, "loaded"):
            return self._load_cache_item(index)

    @contextlib.contextmanager
    def _naming(self, index: int, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__ is not None:  # MONAI's own says only which transform it was applying
                cause = cause.__cause__
            cases = listed(self.data)
            case = "" if cases is None else f" ({sketch(cases[index])!r:.500})"
            hint = " `ulimit -f` holds for shared memory too." * (getattr(cause, "errno", 0) == errno.EFBIG)
            raise SafeDDPError(f"Case {index}{case} cannot be {verb}: {type(cause).__name__}: {cause}{hint}") from error

    def _fill(
        self, indices: list[int], segments: Mapping[int, Segment], transforms: Mapping[int, Any], bar: Any
    ) -> Any:
        own, places = segments[ranks.world()[0]], np.zeros((len(indices), 2), np.int64)
        aliases = {key: position for position, key in enumerate(transforms)}
        room = limits.free_memory() + sum(each.progress().size for each in segments.values())
        try:
            with contextlib.closing(_ahead(self._load, indices, self.num_workers or limits.usable_cpus())) as items:
                for done, item in enumerate(items):
                    with self._naming(indices[done], "cached"):
                        *places[done], size = own.put(item, aliases)
                    own.set_progress(FillProgress(done + 1, size))
                    count, total, failed = map(sum, zip(*(each.progress() for each in segments.values()), strict=True))
                    if failed:  # that rank says why
                        break
                    bar.update(count - bar.n)
                    require_room(count, total, self.cache_num, len(self.data), room)
        except BaseException:
            own.set_progress(FillProgress(failed=True))
            raise
        return places


def require_room(count: int, size: int, wanted: int, cases: int, room: int) -> None:
    """Refuse a cache of `wanted` items that will not fit, as foreseen from the first `count`."""
    needed = size / count * wanted
    if needed > MOST * room and (count >= min(SAMPLE, wanted) or size > room / 4):
        rate = ADVISED * room / (size / count * cases)
        digits = 1 - math.floor(math.log10(rate)) if rate else 0
        raise SafeDDPError(
            f"Caching {wanted} cases needs about {needed / 2**30:.3g} GiB, but this job has {room / 2**30:.3g} GiB of "
            f"memory left on the node. Pass cache_rate={math.floor(rate * 10**digits) / 10**digits:g}, or ask for more."
        )


def _ahead(load: Callable[[int], Any], indices: list[int], threads: int) -> Any:
    """Yield `load` of each index. Unlike a pool's map, it holds no more results than there are threads."""
    if threads == 1:
        yield from map(load, indices)
        return
    with ThreadPoolExecutor(threads) as pool:
        submitted = (pool.submit(load, index) for index in indices)
        running = collections.deque(itertools.islice(submitted, threads))
        while running:
            running.extend(itertools.islice(submitted, 1))
            yield running.popleft().result()
