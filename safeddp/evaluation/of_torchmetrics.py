"""Joining torchmetrics' states. Its own way takes one collective per list item, so unequal lists hang.

https://github.com/Lightning-AI/torchmetrics/pull/3503
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torchmetrics.metric import Metric
from torchmetrics.utilities.data import dim_zero_cat

from safeddp import collectives, ranks
from safeddp.communication.gathering import compact
from safeddp.compat import libraries
from safeddp.errors import SafeDDPError
from safeddp.evaluation.metrics import NO_CASES
from safeddp.model.plain import to_tensor
from safeddp.patching.patcher import Function, Patcher
from safeddp.utils.tree import to_device


def _has_cases(metric: Metric) -> bool:
    def changed(state: Any, default: Any) -> bool:
        if isinstance(state, list) or isinstance(default, list):
            return len(state) > 0
        return not torch.equal(torch.as_tensor(state).cpu(), default.cpu())

    defaults = libraries.default_states.of(metric)
    return metric.update_called or any(changed(getattr(metric, name), each) for name, each in defaults.items())


def _join_states(metric: Metric, *_: object, **__: object) -> None:
    """Give a metric the states of all ranks, in one exchange."""
    reductions = libraries.state_reductions.of(metric)

    def own() -> dict[str, Any] | None:
        return compact(to_tensor({name: getattr(metric, name) for name in reductions})) if _has_cases(metric) else None

    # A rank with no cases is left out: its defaults would spoil a mean, and may have another shape.
    shares = [share for share in collectives.exchange(own, f"{type(metric).__name__}.compute()") if share is not None]
    for name, reduce in reductions.items() if shares else ():
        states = [share[name] for share in shares]
        if any(isinstance(state, list) for state in states):
            joined: Any = [item for state in states for item in (state if isinstance(state, list) else [state])]
            joined = joined if metric.compute_on_cpu else to_device(joined, metric.device)
        elif reduce is dim_zero_cat:
            joined = to_device(states, metric.device)
        else:
            joined = torch.stack([torch.as_tensor(state) for state in states]).to(metric.device)
        setattr(metric, name, reduce(joined) if reduce is not None and len(joined) else joined)


def _own_sync(metric: Metric, sync_function: object, group: object) -> dict[str, object]:
    """Return the attribute that makes a metric use `_join_states`, unless the user chose a way or a group to sync."""
    is_custom = sync_function or not libraries.sync_states.of(type(metric)).__module__.startswith("torchmetrics.")
    on_all_ranks = (group or metric.process_group) in (None, dist.group.WORLD)
    if is_custom or not on_all_ranks or not libraries.state_reductions.of(metric):
        return {}
    return {libraries.sync_states.name: functools.partial(_join_states, metric)}


@contextlib.contextmanager
def _attributes(metric: Metric, values: dict[str, object]) -> Iterator[None]:
    before = {name: vars(metric)[name] for name in values if name in vars(metric)}
    vars(metric).update(values)
    try:
        yield
    finally:
        for name in values:
            vars(metric).pop(name, None)
        vars(metric).update(before)


def sync_in_one_exchange(patch: Patcher) -> None:
    def sync(
        original: Function,
        metric: Metric,
        /,
        dist_sync_fn: object = None,
        process_group: object = None,
        *args: object,
        **kwargs: object,
    ) -> None:
        with _attributes(metric, _own_sync(metric, dist_sync_fn, process_group) if ranks.world()[1] > 1 else {}):
            original(metric, dist_sync_fn, process_group, *args, **kwargs)

    patch.wrap(libraries.sync_states.locate()[0], "sync", sync)


def _unsync(metric: Metric) -> None:
    metric.unsync(libraries.states_are_synced.of(metric))


def aggregate(metric: Any) -> Any:
    parts = [part for part in metric.modules() if isinstance(part, Metric)]
    if not any(collectives.exchange(lambda: any(map(_has_cases, parts)), "aggregate()")):
        raise SafeDDPError(NO_CASES.format(type(metric).__name__))
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*was called before the ``update`` method")  # on a rank with no cases
        for part in parts:
            afresh = {libraries.computed_value.name: None, libraries.should_sync.name: ranks.world()[1] > 1}
            stack.enter_context(_attributes(part, {**afresh, **_own_sync(part, part.dist_sync_fn, None)}))
            stack.callback(_unsync, part)  # compute() may raise while it is synced
        return to_device(to_tensor(metric.compute()), torch.device("cpu"))
