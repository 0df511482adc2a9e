"""Deciding from the ranks' samples whether their weights differ, and why. Pure functions of plain data."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from safeddp.diagnostics.probes import SAMPLED
from safeddp.utils.messages import by_rank, describe_line, some

# Uneven, so that changes of the same size, as Adam makes them, do not cancel.
_FACTORS = np.sin(np.arange(1.0, 4 * SAMPLED) ** 2)
_ROUNDING = 4  # units in the last place for each step, by which unlike processors may differ; they add up at random
_SMALLEST_NORM = 0.01  # a weight that passes through zero keeps the rounding of its larger values


def signature(values: np.ndarray) -> list[float]:
    return [float(values @ _FACTORS[: len(values)]), math.sqrt(values @ values)]


class Sample(NamedTuple):
    """One rank's weights at one moment, and what it has seen that could explain a difference."""

    moment: str  # completes "the ranks' weights differ ..."
    signatures: dict[str, list[float]]
    kinds: dict[str, str]  # of the parameters that DDP does not join: frozen, unfrozen, replaced, loose or no DDP
    epsilon: float
    steps: int
    line: Sequence[Any] | None
    rates: Sequence[float] = ()
    rate_total: float = 0.0  # over all steps
    scale: float | None = None  # GradScaler's
    loads: int = 0
    load_line: Sequence[Any] | None = None
    steps_around: int = 0  # with no forward through DDP
    steps_local: int = 0  # right after a backward under no_sync
    is_moved: bool = False  # since stock DDP was made
    went_around: Sequence[str] = ()  # parameters of a prepared model that were stepped on a rank's own gradients


def _differ(ours: Sequence[float], theirs: Sequence[float], tolerance: float) -> bool:
    if not (math.isfinite(ours[1]) and math.isfinite(theirs[1])):
        return math.isfinite(ours[1]) != math.isfinite(theirs[1])
    limit = tolerance * (max(ours[1], theirs[1]) + _SMALLEST_NORM)
    return any(abs(one - other) > limit for one, other in zip(ours, theirs, strict=True))


def differing(samples: Mapping[int, Sample]) -> dict[int, list[str]]:
    """Return, for each rank, the parameters in which it differs from the lowest."""
    first = samples[min(samples)]
    tolerance = _ROUNDING * first.epsilon * math.sqrt(max(first.steps, 1))
    # A rank may keep its own copy in frozen parameters, such as an EMA, so those count only after an uneven load.
    loads_differ = len({each.loads for each in samples.values()}) > 1
    names = [name for name in first.signatures if loads_differ or first.kinds.get(name) != "frozen"]
    return {
        rank: [
            name
            for name in (names if each.signatures != first.signatures else ())
            if name in each.signatures and _differ(first.signatures[name], each.signatures[name], tolerance)
        ]
        for rank, each in samples.items()
    }


def went_around(samples: Mapping[int, Sample]) -> bool:
    """Tell whether a prepared model differs in parameters whose gradients DDP has not averaged."""
    suspects = {name for each in samples.values() for name in each.went_around}
    return any(not suspects.isdisjoint(names) for names in differing(samples).values())


_PREPARE_AGAIN = "model = safeddp.prepare(safeddp.unwrap(model))"
_UNHELD = {
    "no DDP": "No DDP joins their gradients, although the ranks divide one dataset, so each trains a model of its own. "
    "Train the model that safeddp.prepare(model) returns.",
    "unfrozen": "They were frozen when DDP was made, so it does not join their gradients. Make it again after "
    f"unfreezing, with {_PREPARE_AGAIN}.",
    "replaced": f"They are newer than the DDP around them, which does not join their gradients. Call {_PREPARE_AGAIN}.",
    "loose": "No DDP holds them, as with a loss's own parameters, so their gradients are not joined. Make them part of "
    "the model before it is wrapped, or wrap their module with safeddp.prepare too.",
}


def _loads(sample: Sample) -> str:
    where = f", the last at {describe_line(*sample.load_line)}" if sample.load_line else ""
    return f"{sample.loads} load(s) since DDP was made{where}"


# What may differ between the ranks, the likeliest cause first: its value, how to show it, and the remedy.
_UNEVEN: list[tuple[Callable[[Sample], object], Callable[[Sample], str], str]] = [
    (
        lambda each: each.loads,
        _loads,
        "Weights were loaded on only some ranks, and DDP copies rank 0's only when it is made. Load them on all "
        "ranks, or before the model is wrapped.",
    ),
    (
        lambda each: tuple(each.rates),
        lambda each: f"lr {some([f'{rate:.6g}' for rate in each.rates], 4)}",
        "The learning rates differ. Step the scheduler on all ranks, and give it one value: "
        "scheduler.step(safeddp.reduce(loss)).",
    ),
    (
        lambda each: each.scale,
        lambda each: f"loss scale {each.scale}",
        "The loss scales differ. Make, restore and update the GradScaler alike on all ranks.",
    ),
    (
        lambda each: each.steps,
        lambda each: f"{each.steps} steps",
        "The ranks have taken different numbers of steps. Skip a step on all or none: "
        'if safeddp.reduce(bad, "any"): continue.',
    ),
    (
        lambda each: each.rate_total,
        lambda each: f"the steps' learning rates add up to {each.rate_total:.6g}",
        "The learning rates differed earlier. Step the scheduler on all ranks, and give it one value: "
        "scheduler.step(safeddp.reduce(loss)).",
    ),
]


def _cause(samples: Mapping[int, Sample], names: Sequence[str]) -> tuple[Callable[[Sample], str] | None, str]:
    first, every = samples[min(samples)], samples.values()
    kinds = [next(filter(None, (each.kinds.get(name) for each in every)), None) for name in names]
    if all(kind in _UNHELD for kind in kinds):
        return None, _UNHELD[str(kinds[0])]
    if uneven := [each for each in _UNEVEN if len(set(map(each[0], every))) > 1]:
        # A load may have been harmless, as when rank 0 swaps an EMA in and out again.
        shown = uneven[: 2 if uneven[0] is _UNEVEN[0] else 1]
        return lambda each: "; ".join(show(each) for _, show, _ in shown), " Or: ".join(each[2] for each in shown)
    if went_around(samples):
        around = (
            (lambda each: f"{each.steps_around} step(s) with no forward through DDP") if first.steps_around else None
        )
        return around, (
            "Their gradients went around DDP, so each rank trains its own model. Compute each backward()'s loss from "
            "what the prepared model or one of its methods returns, not its .module, a submodule such as "
            "model.encoder, or an attribute that a method has set."
        )
    if any(each.steps_around for each in every):
        return lambda each: f"{each.steps_around} step(s) with no forward through DDP", (
            "The forward went around DDP, so the gradients were not joined. Call the wrapped model itself, not its "
            ".module, a part of it, or the model as it was before it was wrapped."
        )
    if any(each.steps_local for each in every):
        return lambda each: f"{each.steps_local} step(s) after a backward under no_sync", (
            "A step used gradients that no_sync had kept on each rank. Run a group's last forward and backward "
            "outside it, also in a short last group, or use safeddp.accumulate."
        )
    if any(each.is_moved for each in every):
        return None, (
            "The model was cast or moved after DDP was made, which probably ended the joining of its gradients. Do "
            "that before it is wrapped, or to a copy, or use safeddp.prepare in place of DDP."
        )
    if first.loads:
        return _loads, (
            "Perhaps the ranks loaded different weights or optimizer states: load one file on all, with "
            "safeddp.load_checkpoint. Else look for weights that a rank changes alone or at random."
        )
    return None, (
        "The cause was not seen. Look for weights, gradients or optimizer state that a rank changes alone or at "
        "random, and for a part of the loss that is computed after a first backward()."
    )


def explain(samples: Mapping[int, Sample]) -> str | None:
    """Return the text of a finding, or None if the ranks agree."""
    found, lowest = differing(samples), min(samples)
    named = {name for each in found.values() for name in each}
    if not (names := [name for name in samples[lowest].signatures if name in named]):
        return None
    show, remedy = _cause(samples, names)

    def row(rank: int) -> str:
        if show is not None:
            return show(samples[rank])
        return f"differs from rank {lowest} in {len(found[rank])} parameter(s)" if found[rank] else f"as rank {lowest}"

    rows = by_rank((rank, row(rank)) for rank in samples if show or rank != lowest)
    return f"the ranks' weights differ {samples[lowest].moment}: {some(names, 1)}.\n{rows}\n{remedy}"
