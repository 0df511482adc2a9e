"""Deciding from the ranks' samples whether their weights differ, and what else does. Pure functions of plain data."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from safeddp.diagnostics.probes import SAMPLED
from safeddp.model.prepared import no_gradient_advice
from safeddp.utils.messages import by_rank, some

# Uneven, so that changes of the same size, as Adam makes them, do not cancel.
_FACTORS = np.sin(np.arange(1.0, 4 * SAMPLED) ** 2)
_ROUNDING = 4  # units in the last place for each step, by which unlike processors may differ; they add up at random
_SMALLEST_NORM = 0.01  # a weight that passes through zero keeps the rounding of its larger values


def signature(values: np.ndarray) -> list[float]:
    values = np.where(values == -np.inf, 0, values)  # as in a mask, which must not hide the other values
    return [float(values @ _FACTORS[: len(values)]), math.sqrt(values @ values)]


class Sample(NamedTuple):
    """One rank's weights at one moment, and what was measured beside them."""

    moment: str  # completes "the ranks' weights differ ..."
    signatures: dict[str, list[float]]
    epsilon: float
    steps: int
    line: Sequence[Any] | None
    measured: Mapping[str, str] = {}  # as a report shows them, by the keys of _REMEDIES
    loads: int = 0  # calls of load_state_dict since DDP was made
    unsynced_steps: int = 0  # optimizer steps that did not follow a synchronized backward
    frozen: Sequence[str] = ()
    unreduced: Sequence[str] = ()  # trained parameters that no DDP all-reduces
    went_around: Sequence[str] = ()  # parameters of a prepared model that were stepped on a rank's own gradients
    without_gradient: Sequence[str] = ()  # parameters for which DDP still waits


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
    skipped = set(() if loads_differ else first.frozen)
    names = [name for name in first.signatures if name not in skipped]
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


_REMEDIES = {  # for a measured value that differs between the ranks
    "lr": "The learning rates differ. Step the scheduler on all ranks, and give it one value: "
    "scheduler.step(safeddp.reduce(loss)).",
    "scale": "The loss scales differ. Make, restore and update the GradScaler alike on all ranks.",
    "steps": "The ranks have taken different numbers of steps. Skip a step on all or none: "
    'if safeddp.reduce(bad, "any"): continue.',
    "loads": "Weights were loaded on only some ranks, and DDP broadcasts rank 0's only when it is made. Load them on "
    "all ranks, or before the model is wrapped.",
}
_UNREDUCED = (
    "No DDP all-reduces their gradients. Train what safeddp.prepare returns, and prepare a loss that has parameters "
    "too. After unfreezing or replacing parameters, call model = safeddp.prepare(safeddp.unwrap(model))."
)
_UNSYNCED = (
    "A step used gradients that went around DDP. Compute each loss from what the wrapped model returns, not its "
    ".module, a submodule or an attribute, and run a step's last forward and backward outside no_sync."
)
_UNKNOWN = (
    "The learning rates, loss scales and numbers of steps are equal now. Look for weights or optimizer state that a "
    "rank loads or changes alone, and for a model that was cast or moved after stock DDP was made."
)


def explain(samples: Mapping[int, Sample]) -> str | None:
    """Return the text of a finding, or None if the ranks agree."""
    found, lowest = differing(samples), min(samples)
    named = {name for each in found.values() for name in each}
    if not (names := [name for name in samples[lowest].signatures if name in named]):
        return None
    every = samples.values()
    uneven = [key for key in _REMEDIES if len({each.measured.get(key) for each in every}) > 1]
    remedies = [_REMEDIES[key] for key in uneven]
    if unused := sorted({name for each in every for name in each.without_gradient}):
        remedies.insert(0, f"On some rank, {no_gradient_advice(unused, 'DDP is made', 'DistributedDataParallel')}")
    elif {name for each in every for name in each.unreduced}.issuperset(names):
        remedies.insert(0, _UNREDUCED)
    elif went_around(samples) or any(each.unsynced_steps for each in every):
        remedies.append(_UNSYNCED)

    def row(rank: int) -> str:
        if uneven:
            return "; ".join(samples[rank].measured.get(key, f"no {key}") for key in uneven)
        return f"differs from rank {lowest} in {len(found[rank])} parameter(s)" if found[rank] else f"as rank {lowest}"

    rows = by_rank((rank, row(rank)) for rank in samples if uneven or rank != lowest)
    problem = f"the ranks' weights differ {samples[lowest].moment}: {some(names, 1)}."
    return f"{problem}\n{rows}\n{' '.join(remedies) or _UNKNOWN}"
