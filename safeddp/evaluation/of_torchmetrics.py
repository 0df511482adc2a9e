"""Joining torchmetrics' states. Its own way takes one collective per list item, so unequal lists hang."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from safeddp import ranks
from safeddp.errors import SafeDDPError
from safeddp.evaluation.gathering import NO_CASES, compact
from safeddp.model.plain import to_tensor
from safeddp.patching import patches
from safeddp.utils.tree import to_device


def _has_cases(metric: Any) -> bool:
    def changed(state: Any, default: Any) -> bool:
        if isinstance(state, list) or isinstance(default, list):
            return len(state) > 0
        return not torch.equal(torch.as_tensor(state).cpu(), default.cpu())

    return metric.update_called or any(changed(getattr(metric, name), each) for name, each in metric._defaults.items())


def _join_states(metric: Any, *_: Any, **__: Any) -> None:
    """Do what `Metric._sync_dist` does, in one exchange."""
    from torchmetrics.utilities.data import dim_zero_cat

    def own() -> dict[str, Any] | None:
        return (
            compact(to_tensor({name: getattr(metric, name) for name in metric._reductions}))
            if _has_cases(metric)
            else None
        )

    # A rank with no cases is left out: its defaults would spoil a mean, and may have another shape.
    shares = [share for share in ranks.exchange(own, f"{type(metric).__name__}.compute()") if share is not None]
    for name, reduce in metric._reductions.items() if shares else ():
        states = [share[name] for share in shares]
        if any(isinstance(state, list) for state in states):
            joined: Any = [item for state in states for item in (state if isinstance(state, list) else [state])]
            joined = joined if metric.compute_on_cpu else to_device(joined, metric.device)
        elif reduce is dim_zero_cat:
            joined = to_device(states, metric.device)
        else:
            joined = torch.stack([torch.as_tensor(state) for state in states]).to(metric.device)
        setattr(metric, name, reduce(joined) if reduce is not None and len(joined) else joined)


def _syncs_as_usual(metric: Any, sync_function: Any, group: Any) -> bool:
    """Tell whether the user has left the way and the group of synchronizing to torchmetrics."""
    own_way = sync_function is not None or not type(metric)._sync_dist.__module__.startswith("torchmetrics.")
    return not own_way and bool(metric._reductions) and (group or metric.process_group) in (None, dist.group.WORLD)


@contextlib.contextmanager
def _attributes(metric: Any, **values: Any) -> Iterator[None]:
    before = {name: vars(metric)[name] for name in values if name in vars(metric)}
    vars(metric).update(values)
    try:
        yield
    finally:
        for name in values:
            vars(metric).pop(name, None)
        vars(metric).update(before)


def states_are_joined_at_once(module: Any) -> contextlib.AbstractContextManager[None]:
    def sync(
        original: Any, metric: Any, /, dist_sync_fn: Any = None, process_group: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        usual = ranks.world()[1] > 1 and _syncs_as_usual(metric, dist_sync_fn, process_group)
        with _attributes(metric, **{"_sync_dist": functools.partial(_join_states, metric)} if usual else {}):
            original(metric, dist_sync_fn, process_group, *args, **kwargs)

    module.Metric._sync_dist  # noqa: B018  # switch off now if it has moved
    return patches.wrapped(module.Metric, "sync", sync)


def _unsync(metric: Any) -> None:
    metric.unsync(metric._is_synced)


def aggregate(metric: Any) -> Any:
    from torchmetrics import Metric

    parts = [part for part in metric.modules() if isinstance(part, Metric)]
    if not any(ranks.exchange(lambda: any(map(_has_cases, parts)), "aggregate()")):
        raise SafeDDPError(NO_CASES.format(type(metric).__name__))
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*was called before the ``update`` method")  # on a rank with no cases
        for part in parts:
            joining = (
                {"_sync_dist": functools.partial(_join_states, part)}
                if _syncs_as_usual(part, part.dist_sync_fn, None)
                else {}
            )
            stack.enter_context(_attributes(part, _computed=None, _to_sync=ranks.world()[1] > 1, **joining))
            stack.callback(_unsync, part)  # compute() may raise while it is synced
        return to_device(to_tensor(metric.compute()), torch.device("cpu"))
