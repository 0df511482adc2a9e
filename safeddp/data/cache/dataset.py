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

from safeddp import collectives, ranks
from safeddp.compat import libraries, usable
from safeddp.compat.torch_loaders import SHARED_CACHE
from safeddp.data.cache.digests import digest
from safeddp.data.cache.fingerprint import cases_of, fingerprint, summarize_case, transforms_in
from safeddp.data.cache.storage import FillProgress, Items, Segment
from safeddp.errors import SafeDDPError
from safeddp.system import limits, memfd
from safeddp.system.descriptors import share_on_node
from safeddp.utils.messages import by_rank, name_ranks, warn

NAME = "SharedCacheDataset()"
SAMPLE = 8  # items from which the cache's size is first estimated
MOST, ADVISED = 0.9, 0.75  # shares of the free memory; training needs some too


class SharedCacheDataset(CacheDataset):
    """Collective. MONAI's `CacheDataset`, with its arguments and its items, but one copy for each node.

    Each item that is read is the reader's own, whatever `copy_cache` says. With `CacheDataset`, each rank keeps a whole
    copy: https://github.com/Project-MONAI/MONAI/issues/913

    Args:
        data: The whole list of cases, in the same order on every rank.
        transform: The same transforms on every rank. What comes before the first random one is cached.
        options: The others of `CacheDataset`, such as `cache_rate` and `num_workers`, but not `runtime_cache`.

    Example:
        dataset = safeddp.SharedCacheDataset(cases, transform, cache_rate=0.5)
        loader = safeddp.train_loader(dataset, batch_size=2)
    """

    def set_data(self, data: Sequence[object]) -> None:
        """Collective. Replace the cases, and fill the cache again."""
        if self.runtime_cache not in (False, None):
            raise SafeDDPError(f"{NAME} is filled at once, by all ranks together. Leave runtime_cache out.")
        if not usable(SHARED_CACHE):
            super().set_data(data)
            return
        cached = libraries.cached_items
        if isinstance(cached.of(self), Items) and cached.of(self).nbytes > limits.free_memory() / 2:
            # The old cache makes room for the new.
            vars(self).update({cached.name: [], libraries.cache_keys.name: []}, cache_num=0)
        before = dict(vars(self))
        try:
            super().set_data(data)
        except BaseException:
            vars(self).update(before)
            raise
        self.copy_cache = not isinstance(cached.of(self), Items)  # reading those copies already

    def _fill_cache(self, indices: Any = None) -> Any:
        reasons = collectives.exchange(memfd.why_unavailable, NAME)
        if any(reasons) or not usable(SHARED_CACHE):
            if any(reasons) and ranks.world()[0] == 0:
                warn(f"{NAME} keeps a whole copy for each rank, because {next(filter(None, reasons))}")
            return super()._fill_cache(indices)
        indices = list(range(self.cache_num)) if indices is None else indices
        transforms = transforms_in(self.transform, {})
        segments = self._with_same_recipe(self._open_segments(transforms), indices)
        rank = ranks.world()[0]
        # Shuffled, so that the first few tell the size of all, and no rank gets just the large ones.
        order = np.random.default_rng(0).permutation(len(indices))
        shares = {each: order[turn :: len(segments)] for turn, each in enumerate(segments)}
        hidden = not (self.progress and indices) or rank != min(segments)
        with tqdm(total=len(indices), desc="Loading dataset", disable=hidden) as bar:
            own = [indices[each] for each in shares[rank]]
            filled = collectives.exchange(lambda: self._fill(own, segments, transforms, bar), NAME)
            bar.update(len(indices) - bar.n)
        limits.return_freed_memory()  # that of the transforms, on every rank
        places = np.empty((len(indices), 3), np.int64)
        for turn, each in enumerate(segments):
            places[shares[each], 0], places[shares[each], 1:] = turn, filled[each]
        return Items(list(segments.values()), places, list(transforms))

    def _open_segments(self, transforms: Mapping[int, Any]) -> dict[int, Segment]:
        """Return the segments of this node's ranks, having checked that those mean the same cache."""
        own, rank = Segment.create(), ranks.world()[0]
        peers = collectives.topology().peers(rank)
        files = share_on_node(own.file, rank, peers, lambda entry: collectives.exchange(lambda: entry, NAME))
        segments = {each: Segment(file) for each, file in files.items()}

        def describe() -> tuple[tuple[int, ...], str]:
            cases = cases_of(self.data) if len(segments) > 1 else []
            if cases is None and rank == min(segments):
                warn(f"{NAME} cannot check that a {type(self.data).__name__} is the same on all ranks. Pass a list.")
            kinds = [type(each).__name__ for each in transforms.values()]
            data = f"{len(self.data)} cases (fingerprint {fingerprint(cases)}), {self.cache_num} cached"
            return tuple(segments), f"{data}, {len(kinds)} transforms ({fingerprint(kinds)})"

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

    def _recipe(self, indices: Sequence[int]) -> dict[str, str]:
        """Return a digest of each thing that the cached items depend on."""
        compose: Any = self.transform
        end = compose.get_index_of_first(
            lambda each: isinstance(each, RandomizableTrait) or not isinstance(each, Transform)
        )
        parts = {"the cases": cases_of(self.data), "as_contiguous or the cached cases": (self.as_contiguous, indices)}
        parts["the Compose's options"] = {name: each for name, each in vars(compose).items() if name != "transforms"}
        for number, each in enumerate(compose.transforms[:end], 1):
            parts[f"the options of transform {number} ({type(each).__name__})"] = each
        return {name: digest(each) for name, each in parts.items()}

    def _with_same_recipe(self, segments: dict[int, Segment], indices: Sequence[int]) -> dict[int, Segment]:
        """Leave out the ranks that may compute other items. That is no error, since the difference may not matter."""
        rank = ranks.world()[0]
        recipes = collectives.exchange(lambda: self._recipe(indices) if len(segments) > 1 else {}, NAME)
        alike = {each: segment for each, segment in segments.items() if recipes[each] == recipes[rank]}
        if len(alike) < len(segments) and rank == min(segments):
            others = segments.keys() - alike.keys()
            what = next(name for name, own in recipes[rank].items() if recipes[min(others)].get(name) != own)
            warn(
                f"{NAME} found that {what} differ between rank {rank} and {name_ranks(others)}, so each keeps a cache "
                "of its own. To share one, give every rank the same cases and the same transforms up to the first "
                "random one."
            )
        return alike

    def _load(self, index: int) -> Any:
        with self._naming_case(index, "loaded"):
            return libraries.load_cache_item.of(self)(index)

    @contextlib.contextmanager
    def _naming_case(self, index: int, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__ is not None:  # MONAI's own says only which transform it was applying
                cause = cause.__cause__
            cases = cases_of(self.data)
            case = "" if cases is None else f" ({summarize_case(cases[index])!r:.500})"
            hint = " `ulimit -f` holds for shared memory too." * (getattr(cause, "errno", 0) == errno.EFBIG)
            raise SafeDDPError(f"Case {index}{case} cannot be {verb}: {type(cause).__name__}: {cause}{hint}") from error

    def _fill(
        self, indices: list[int], segments: Mapping[int, Segment], transforms: Mapping[int, Any], bar: tqdm
    ) -> Any:
        own, places = segments[ranks.world()[0]], np.zeros((len(indices), 2), np.int64)
        aliases = {key: position for position, key in enumerate(transforms)}
        room = limits.free_memory() + sum(each.progress().size for each in segments.values())
        try:
            with contextlib.closing(
                _load_ahead(self._load, indices, self.num_workers or limits.usable_cpus())
            ) as items:
                for done, item in enumerate(items):
                    with self._naming_case(indices[done], "cached"):
                        places[done] = own.put(item, aliases)
                    own.set_progress(FillProgress(done + 1, own.file.size))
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
    """Refuse a cache of `wanted` items that will not fit, as estimated from the first `count`."""
    needed = size / count * wanted
    if needed > MOST * room and (count >= min(SAMPLE, wanted) or size > room / 4):
        rate = ADVISED * room / (size / count * cases)
        digits = 1 - math.floor(math.log10(rate)) if rate else 0
        raise SafeDDPError(
            f"Caching {wanted} cases needs about {needed / 2**30:.3g} GiB, but this job has {room / 2**30:.3g} GiB of "
            f"memory left on the node. Pass cache_rate={math.floor(rate * 10**digits) / 10**digits:g}, or ask for more."
        )


def _load_ahead(load: Callable[[int], Any], indices: list[int], threads: int) -> Any:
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
