"""Gathering torchmetrics' states. Its own way takes one collective per list item, so unequal lists hang.

https://github.com/Lightning-AI/torchmetrics/pull/3503
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from safeddp.distributed import collectives, ranks
from safeddp.distributed.gathering import compact
from safeddp.distributed.metrics import NO_CASES
from safeddp.errors import SafeDDPError
from safeddp.patching.patcher import Function, Patcher
from safeddp.utils.meta_tensors import to_tensor
from safeddp.utils.tree import to_device


def _has_cases(metric: Any) -> bool:
    def changed(state: Any, default: Any) -> bool:
        if isinstance(state, list) or isinstance(default, list):
            return len(state) > 0
        return not torch.equal(torch.as_tensor(state).cpu(), default.cpu())

    defaults = metric._defaults
    return metric.update_called or any(changed(getattr(metric, name), each) for name, each in defaults.items())


def _gather_states(metric: Any, *_: object, **__: object) -> None:
    """Give a metric the states of all ranks, in one exchange."""
    from torchmetrics.utilities.data import dim_zero_cat

    reductions = metric._reductions

    def own() -> dict[str, Any] | None:
        return compact(to_tensor({name: getattr(metric, name) for name in reductions})) if _has_cases(metric) else None

    # A rank with no cases is left out: its defaults would spoil a mean, and may have another shape.
    shares = [share for share in collectives.exchange(own, f"{type(metric).__name__}.compute()") if share is not None]
    for name, reduce in reductions.items() if shares else ():
        states = [share[name] for share in shares]
        if any(isinstance(state, list) for state in states):
            whole: Any = [item for state in states for item in (state if isinstance(state, list) else [state])]
            whole = whole if metric.compute_on_cpu else to_device(whole, metric.device)
        elif reduce is dim_zero_cat:
            whole = to_device(states, metric.device)
        else:
            whole = torch.stack([torch.as_tensor(state) for state in states]).to(metric.device)
        setattr(metric, name, reduce(whole) if reduce is not None and len(whole) else whole)


def _own_sync(metric: Any, sync_function: object, group: object) -> dict[str, object]:
    """Return the attribute that makes a metric use `_gather_states`, unless the user chose a way or a group to sync."""
    is_custom = sync_function or not type(metric)._sync_dist.__module__.startswith("torchmetrics.")
    on_all_ranks = (group or metric.process_group) in (None, dist.group.WORLD)
    if is_custom or not on_all_ranks or not metric._reductions:
        return {}
    return {"_sync_dist": functools.partial(_gather_states, metric)}


@contextlib.contextmanager
def _attributes(metric: Any, values: dict[str, object]) -> Iterator[None]:
    before = {name: vars(metric)[name] for name in values if name in vars(metric)}
    vars(metric).update(values)
    try:
        yield
    finally:
        for name in values:
            vars(metric).pop(name, None)
        vars(metric).update(before)


def sync_in_one_exchange(patch: Patcher) -> None:
    from torchmetrics.metric import Metric

    def sync(
        original: Function,
        metric: Any,
        /,
        dist_sync_fn: object = None,
        process_group: object = None,
        *args: object,
        **kwargs: object,
    ) -> None:
        with _attributes(metric, _own_sync(metric, dist_sync_fn, process_group) if ranks.world()[1] > 1 else {}):
            original(metric, dist_sync_fn, process_group, *args, **kwargs)

    patch.wrap(Metric, "sync", sync)


def aggregate(metric: Any) -> Any:
    from torchmetrics.metric import Metric

    parts = [part for part in metric.modules() if isinstance(part, Metric)]
    if not any(collectives.exchange(lambda: any(map(_has_cases, parts)), "aggregate()")):
        raise SafeDDPError(NO_CASES.format(type(metric).__name__))
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*was called before the ``update`` method")  # on a rank with no cases
        for part in parts:
            afresh = {"_computed": None, "_to_sync": ranks.world()[1] > 1}
            stack.enter_context(_attributes(part, {**afresh, **_own_sync(part, part.dist_sync_fn, None)}))
            stack.callback(lambda each: each.unsync(each._is_synced), part)  # compute() may raise while it is synced
        return to_device(to_tensor(metric.compute()), torch.device("cpu"))
