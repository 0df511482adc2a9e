"""Finding in the ranks' figures what the job loses time to, and what to do about it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean, median_low
from typing import NamedTuple

from safeddp.diagnostics.profiler.figures import Figures
from safeddp.utils.messages import name_ranks, some

_EVEN_OUT = (  # in inference, and in training
    "If its cases are larger, use safeddp.map_cases, or give eval_loader a cost=. Else look for its extra work.",
    "The ranks' inputs differ in size, and each step waits for the largest. Give train_loader a cost= for each case.",
)


class Verdict(NamedTuple):
    cause: str
    share: float  # of the job's time
    text: str  # the problem on its first line, and the next step on its last


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.{int(seconds < 0.01)}f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _lines(*parts: str) -> str:
    return "\n".join(filter(None, parts))


def _more_workers(rank: Figures) -> str:
    assert rank.loader is not None
    workers, loading = rank.loader.workers, rank.loader.loading
    if (first := rank.loader.restart_seconds / (rank.seconds["data"] or 1)) > 0.5:
        return (
            f"{first:.0%} of the wait is for each pass's first batch, for which the workers start again. To save their "
            "start, make the loader once, with persistent_workers=True."
        )
    ratio = rank.share("data") * (1 - first) / max(rank.share("compute"), 0.01)
    needed = math.ceil(workers * (1 + ratio) if workers else ratio)
    if loading and loading.cpu_share < 0.5:
        return (
            f"More workers would help: they mostly wait, as for a disk. Try num_workers={min(needed, 32)}, not "
            f"{workers}, or copy the files to the node's own disk."
        )
    if workers < rank.cpus:
        most = f" To keep up would take {needed}, and more CPUs." if needed > rank.cpus else ""
        return f"More workers would help: try num_workers={min(needed, rank.cpus)}, not {workers}.{most}"
    return f"More workers would not help, since a rank has {rank.cpus} CPU(s). To keep up would take {needed}."


def _about_loader(rank: Figures) -> str:
    if rank.loader is None:
        return ""
    loading, place = rank.loader.loading, rank.loader.line and f"  at {rank.loader.line}"
    if loading is None:
        return _lines(place, _more_workers(rank))
    transforms = ", ".join(f"{name} {share:.0%}" for name, share in loading.transform_shares.items() if share >= 0.05)
    cases = ", ".join(f"{name} {duration(seconds)}" for name, seconds in loading.slowest_cases.items())
    cache = "A cache would not help much, since little of that comes before the first random transform."
    if loading.cacheable_share >= 0.3:
        cache = (
            f"safeddp.SharedCacheDataset would save {loading.cacheable_share:.0%} of that. With cache_dir=, the cases "
            "need not fit in memory."
        )
    return _lines(
        place,
        f"  Slowest cases: {cases}",
        transforms and f"  Slowest transforms: {transforms}",
        f"A case takes {duration(loading.seconds_per_case)} to load. {cache if transforms else ''}".rstrip(),
        _more_workers(rank),
    )


def _input(ranks: Mapping[int, Figures]) -> Iterator[Verdict]:
    """By the median rank, since one that is starved alone is a straggler."""
    rank = sorted(ranks.values(), key=lambda each: each.share("data"))[(len(ranks) - 1) // 2]
    text = _lines(f"Input-bound: {rank.share('data'):.0%} of the time is a wait for data.", _about_loader(rank))
    yield Verdict("input", rank.share("data"), text)
    share = median_low(each.validation_data_seconds / (each.total or 1) for each in ranks.values())
    text = f"Validation waits for its data {share:.0%} of the time.\nGive its loader more workers, or cache its cases."
    yield Verdict("validation's input", share, text)


def _on_nodes(ranks: Mapping[int, Figures], chosen: Iterable[int]) -> str:
    chosen = list(chosen)
    return f"{name_ranks(chosen)} on {some(sorted({ranks[each].node for each in chosen}), 4)}"


def _imbalance(ranks: Mapping[int, Figures]) -> float:
    """Return the share of the time that ranks would wait if a step's time followed the size of its input."""
    steps = list(zip(*(each.input_sizes for each in ranks.values()), strict=False))
    return 1 - sum(map(fmean, steps)) / largest if (largest := sum(map(max, steps))) else 0


def _uneven(ranks: Mapping[int, Figures], column: str) -> Verdict | None:
    """Look for ranks that spend more on one thing than the others, for as long as those wait."""
    shares = {rank: each.share(column) for rank, each in ranks.items()}
    low, high = min(shares.values()), max(shares.values())
    slow = [rank for rank, share in shares.items() if share >= low + 0.7 * (high - low)]
    if not (rest := [rank for rank in ranks if rank not in slow]):
        return None
    excess = fmean(shares[each] for each in slow) - fmean(shares[each] for each in rest)
    share = min(excess, fmean(ranks[each].share("ranks") for each in rest))
    worst = ranks[max(slow, key=shares.__getitem__)]
    waits = f"the others wait {share:.0%} of the time for {_on_nodes(ranks, slow)}"
    if column == "data":
        return Verdict("slow data", share, _lines(f"A straggler: {waits}, whose data is slow.", _about_loader(worst)))
    larger, smaller = (fmean(fmean(ranks[i].input_sizes or [0]) for i in part) for part in (slow, rest))
    if column == "compute" and (not worst.steps or smaller < larger * (1 - share / 2)):
        return Verdict("uneven cases", share, f"Uneven cases: {waits}.\n{_EVEN_OUT[bool(worst.steps)]}")
    if column == "validation":
        advice = 'Divide the cases with safeddp.eval_loader. If they are, give it a cost=, such as "files".'
        return Verdict("uneven validation", share, f"Uneven validation: {waits}.\n{advice}")
    own, others = (fmean(ranks[i].seconds[column] / max(ranks[i].steps, 1) for i in part) for part in (slow, rest))
    text = (
        f"A straggler: {waits}, whose compute is slow.\n  A step takes {duration(own)} there, and {duration(others)} "
        "on the others.\nLook for work that only it does, such as logging. Else its GPU is "
        "slower, hot or shared: see nvidia-smi there."
    )
    return Verdict("slow compute", share, text)


def _saves(ranks: Mapping[int, Figures]) -> Verdict:
    number, rank = max(ranks.items(), key=lambda each: each[1].share("saving"))
    text = (
        f"Slow saves: rank {number} saves for {rank.share('saving'):.0%} of the time, "
        f"{duration(rank.seconds['saving'] / max(rank.saves, 1))} each time.\nSave less often, or to a faster disk."
    )
    return Verdict("saves", rank.share("saving"), text)


def losses(ranks: Mapping[int, Figures], least: float) -> list[Verdict]:
    """Return the causes that cost at least that share of the time, the largest first."""
    uneven = [each for column in ("data", "compute", "validation") if (each := _uneven(ranks, column))]
    saves = _saves(ranks)
    # The rank behind the largest cause still waits for those behind the others.
    explained = sum(sorted(each.share for each in (*uneven, saves))[:-1])
    share = min(each.share("ranks") for each in ranks.values()) - explained
    waits = f"every rank waits for the others {share:.0%} of the time"
    if _imbalance(ranks) >= share / 2:
        cause, text = "uneven cases", f"Uneven cases: {waits}.\n{_EVEN_OUT[1]}"
    elif not any(each.steps for each in ranks.values()):
        cause, text = "uneven cases", f"Uneven cases: {waits}.\nIf the loop over cases has a collective, move it out."
    else:
        cause = "exchange"
        text = (
            f"Exchange-bound: {waits}.\nEither the links are slow for this model, or the ranks take turns at being "
            "late. A larger batch or safeddp.accumulate helps with both."
        )
    found = [*_input(ranks), *uneven, saves, Verdict(cause, share * (len(ranks) > 1), text)]
    return sorted((each for each in found if each.share >= least), key=lambda each: -each.share)


def unaccounted(ranks: Mapping[int, Figures], least: float) -> Iterator[Verdict]:
    """Name time that is not known to be well spent, by the median rank."""

    def share_of(rank: Figures) -> float:
        outside = rank.outside_seconds / rank.total if rank.total and rank.steps else 0
        return max(outside, sum(each.unexplained for each in rank.lines))

    rank = sorted(ranks.values(), key=share_of)[(len(ranks) - 1) // 2]
    if (share := share_of(rank)) < least:
        return
    line = max(rank.lines, key=lambda each: each.unexplained, default=None)
    if line is not None and line.unexplained >= share / 3:
        text = (
            f"Waiting: {share:.0%} of the time is not accounted for, and much of that is a wait at one line.\n  at "
            f"{line.line}\nIf the batches come from there, the job is input-bound: give that loader more processes."
        )
        yield Verdict("waiting", share, text)
    else:
        text = (
            f"Not accounted for: {share:.0%} of the time passes outside DDP's forward, the backward and the optimizer's"
            " step.\nThe lines above show where. If batches are made there, move that work into a loader's workers."
        )
        yield Verdict("unaccounted", share, text)
