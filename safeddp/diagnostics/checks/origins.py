"""Tracing NaN or infinite weights to the rank, step and batch where they began. It works on plain data."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from safeddp.utils.messages import Line, by_rank, name_ranks

_STAGES = ("input", "loss", "gradient")
_REMEDIES = {
    "input": "The data had them first. Check those cases and their transforms, as for a division by a range of zero.",
    "loss": "Look for an empty label, a logarithm or division at zero, or an overflow in float16.",
    "gradient": "The loss was finite, so look for a sqrt, norm or logarithm at zero, or float16 with no GradScaler.",
}
_SKIP = 'To skip such a step on all ranks: if safeddp.reduce(not loss.isfinite(), "any"): continue.'


class Origin(NamedTuple):
    """What one rank knows of how it began."""

    what: str  # that is no longer finite
    step: int
    line: Line | None
    clock: int = 0  # the model's, at the backward where it began
    stage: str | None = None  # the first thing there that was not finite
    cases: str = ""


class Audience(NamedTuple):
    """The ranks that a NaN spreads to."""

    key: str
    peers: Sequence[int]


def first_stage(bad: Collection[str]) -> str | None:
    if "loss" in bad:  # an input alone may hold NaN on purpose, as for a missing label
        return "input" if "input" in bad else "loss"
    return "gradient" if "gradient" in bad else None


class Tracer:
    """Goes through one rank's backwards and steps in order. One NaN soon spoils all, so only the first counts."""

    def __init__(self, confirm: Callable[[Origin, Audience], None]) -> None:
        self._confirm = confirm
        self._suspect: Origin | None = None  # the first bad backward of the current step
        self._has_stepped = False
        self._seen_once: dict[str, tuple[Origin, Audience]] = {}  # statistics, by their models
        self._bad: set[Hashable] = set()  # the optimizers and statistics that are not finite now

    @property
    def is_spoilt(self) -> bool:
        return bool(self._bad)

    def backward(self, origin: Origin) -> None:
        if self._has_stepped:
            self._suspect, self._has_stepped = None, False
        self._suspect = self._suspect or (origin if origin.stage else None)

    def statistic(self, origin: Origin | None, audience: Audience) -> None:
        """`origin` is None for a finite one."""
        if origin is None:
            self._seen_once.pop(audience.key, None)
            self._bad.discard(audience.key)
        elif audience.key in self._seen_once:  # once may be healed, by DDP's copy of the first rank's buffers
            self._spoil(audience.key, *self._seen_once[audience.key])
        else:
            self._seen_once[audience.key] = origin, audience

    def skipped_step(self) -> None:
        self._has_stepped = True

    def bad_step(self, optimizer: int, origin: Origin, audience: Audience) -> None:
        self._has_stepped = True
        known = self._suspect or origin
        self._spoil(optimizer, known._replace(what=origin.what, step=origin.step, line=origin.line), audience)

    def good_step(self, optimizer: int, saw_all: bool) -> None:
        self._has_stepped = True
        if saw_all:  # the script may have rolled back
            self.forget(optimizer)

    def forget(self, optimizer: int) -> None:
        self._bad.discard(optimizer)

    def end(self, rank: int) -> None:
        for key, (origin, audience) in self._seen_once.items():
            if rank == audience.peers[0]:  # whose buffers nothing heals
                self._spoil(key, origin, audience)

    def _spoil(self, key: Hashable, origin: Origin, audience: Audience) -> None:
        if not self._bad:
            self._confirm(origin, audience)
        self._bad.add(key)


def explain(origins: Mapping[int, Origin]) -> tuple[str, Origin]:
    """Return the text of a finding, and the earliest origin."""

    def order(origin: Origin) -> tuple[float, int]:
        return (origin.clock, _STAGES.index(origin.stage)) if origin.stage else (float("inf"), origin.step)

    first = min(origins.values(), key=order)
    began = {rank: each for rank, each in origins.items() if order(each) == order(first)}
    problem = f"{first.what} turned NaN or infinite"
    if first.stage is None:
        return (
            f"{problem} by optimizer step {first.step}, on {name_ranks(origins)}.\nNo loss or gradient was seen to be "
            "so first. Lower the learning rate, keep the weights in float32, and check what was loaded into them.",
            first,
        )
    rows = by_rank((rank, f"its {each.stage} was not finite{each.cases}") for rank, each in began.items())
    can_skip = first.stage != "gradient" and "running statistic" not in first.what
    remedy = _REMEDIES[first.stage] + f" {_SKIP}" * can_skip
    return f"{problem} at optimizer step {first.step}. It began on {name_ranks(began)}.\n{rows}\n{remedy}", first
