"""The table and the JSON file that `profile=True` gives."""

import itertools
import json
import sys
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from safeddp.diagnostics.profiler import verdicts
from safeddp.diagnostics.profiler.figures import Figures
from safeddp.utils.messages import name_ranks, warn

# Each column's heading, and its mark in the bar. Plain ASCII, since a cluster's log may be read anywhere.
_COLUMNS = {
    "data": ("data", "d"),
    "compute": ("compute", "#"),
    "ranks": ("other ranks", "."),
    "validation": ("validation", "v"),
    "saving": ("saving", "s"),
}
_PEAK = "  peak GPU memory"
_BAR = 30
_LINES = 5
_ROWS = 16
_WORTH_TELLING = 0.1  # of the time
_FEWEST_STEPS = 5  # for a verdict


class Profile(NamedTuple):
    text: str
    data: str = ""  # JSON

    def publish(self, folder: Path | None) -> None:
        print(f"safeddp: {self.text}", file=sys.stderr, flush=True)
        if folder is not None and self.data:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                (folder / "profile.json").write_text(self.data)
            except OSError as error:  # a full disk must not cost the job its results
                warn(f"profile.json cannot be written: {error}")


def _row(rank: Figures) -> str:
    ends = [0, *(round(_BAR * each) for each in itertools.accumulate(map(rank.share, _COLUMNS)))]
    marks = zip(_COLUMNS.values(), itertools.pairwise(ends), strict=True)
    bar = "".join(mark * (end - start) for (_, mark), (start, end) in marks)
    shares = "".join(f"{rank.share(key):>{len(name) + 4}.0%}" for key, (name, _) in _COLUMNS.items())
    peak = f"{rank.peak_gpu_bytes / 2**30:>{len(_PEAK) - 4}.1f} GiB" if rank.peak_gpu_bytes else ""
    return f"{bar:<{_BAR}}{shares}{peak}"


def _table(ranks: Mapping[int, Figures]) -> list[str]:
    by_wait = sorted(ranks, key=lambda each: ranks[each].share("ranks"))
    shown = sorted({*by_wait[: _ROWS // 2], *by_wait[-_ROWS // 2 :]})
    has_nodes = len({each.node for each in ranks.values()}) > 1
    names = {rank: f"rank {rank}" + f" on {ranks[rank].node}" * has_nodes for rank in shown}
    width = max(map(len, names.values())) + 2
    heading = " " * (2 + width + _BAR) + "".join(f"  {mark} {name}" for name, mark in _COLUMNS.values())
    heading += _PEAK * any(each.peak_gpu_bytes for each in ranks.values())
    rest = [f"  These wait the least and the most, of {len(ranks)} ranks."] if len(shown) < len(ranks) else []
    return [heading, *(f"  {names[rank]:<{width}}{_row(ranks[rank])}" for rank in shown), *rest]


def _lines(ranks: Mapping[int, Figures]) -> list[str]:
    """Show those of the rank that the others wait for."""
    rank = min(ranks, key=lambda each: ranks[each].share("ranks"))
    rows = [
        f"  {each.share:>4.0%}  {each.waiting:>7.0%}  {each.line}" for each in ranks[rank].lines if each.share > 0.02
    ]
    return [f"  time  waiting  line, on rank {rank}", *rows[:_LINES]] if rows else []


def _idle_until(rank: Figures, seconds: float) -> Figures:
    return replace(rank, seconds={**rank.seconds, "ranks": rank.seconds["ranks"] + seconds - rank.total})


def profile_of(ranks: Mapping[int, Figures], world_size: int) -> Profile:
    longest = max(ranks.values(), key=lambda each: each.total)
    if not longest.steps:  # with no steps to hold them together, a rank that is done just ends
        ranks = {rank: _idle_until(each, longest.total) for rank, each in ranks.items()}
    found: list[verdicts.Verdict] = []
    if any(each.was_debugged for each in ranks.values()):
        last_word = "No verdict, since a debugger has stopped the job."
    elif 0 < longest.steps < _FEWEST_STEPS or (not longest.steps and longest.total < 1):
        last_word = "No verdict, since the job was too short."
    else:
        found = [*verdicts.losses(ranks, _WORTH_TELLING), *verdicts.unaccounted(ranks, _WORTH_TELLING)]
        found.sort(key=lambda each: -each.share)
        last_word = f"No cause of lost time that safeddp can see reaches {_WORTH_TELLING:.0%}."
        if longest.steps:  # without them, compute may be anything
            last_word = f"Healthy: no cause of lost time reaches {_WORTH_TELLING:.0%}."
        last_word *= not found
    missing = set(range(world_size)) - ranks.keys()
    lines = [
        f"where the time went, in {verdicts.duration(longest.total)} and {longest.steps} step(s) after "
        f"{verdicts.duration(longest.setup_seconds)} of set-up.",
        *_table(ranks),
        *_lines(ranks),
        f"No figures have come from {name_ranks(missing)}." if missing else "",
        *(each.text for each in found),
        last_word,
    ]
    data = {
        "format": 1,
        "ranks": [{"rank": rank, **asdict(each)} for rank, each in sorted(ranks.items())],
        "verdicts": [each._asdict() for each in found],
    }
    return Profile("\n".join(filter(None, lines)), json.dumps(data, indent=1))
