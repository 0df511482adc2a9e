"""Ignite's metrics over uneven and empty shares, and its first look at the process group."""

import functools
import operator
import os
from typing import Any

import torch

from safeddp.distributed import collectives, ranks
from safeddp.distributed.gathering import compact, concatenate
from safeddp.distributed.metrics import NO_CASES
from safeddp.errors import SafeDDPError
from safeddp.patching.patcher import Patcher
from safeddp.utils.meta_tensors import to_tensor
from safeddp.utils.tree import to_device


def find_rank_locally(patch: Patcher) -> None:
    """Ignite's first `idist` call is a collective, and inside a SLURM job it takes every rank for local rank 0.

    https://github.com/pytorch/ignite/issues/2035
    """

    from ignite.distributed.comp_models import native

    def identify(model: Any) -> None:
        model._local_rank = ranks.context().local_rank

    def count(model: object) -> int:
        return int(os.environ.get("LOCAL_WORLD_SIZE", ranks.world()[1]))

    patch.replace(native._NativeDistModel, "_identify_local_rank", identify)
    patch.replace(native._NativeDistModel, "_compute_nproc_per_node", count)


_REDUCTIONS = {"SUM": operator.add, "PRODUCT": operator.mul, "MAX": torch.maximum, "MIN": torch.minimum}


def _round(kind: str, value: object) -> list[tuple[str, Any]]:
    return collectives.exchange(lambda: (kind, compact(to_tensor(value))), "aggregate()")


def _parts(kind: str, value: object) -> list[Any]:
    """Return the values of the ranks that are still computing."""
    parts = [each for its_kind, each in _round(kind, value) if its_kind == kind]
    return to_device(parts, value.device) if isinstance(value, torch.Tensor) else parts


def _all_reduce(value: object, op: str = "SUM", group: Any = None) -> Any:
    parts = _parts(op, value)
    if op in ("MAX", "MIN") and not any(isinstance(part, torch.Tensor) for part in parts):
        return max(parts) if op == "MAX" else min(parts)
    reduce: Any = _REDUCTIONS[op]
    return functools.reduce(reduce, map(torch.as_tensor, parts) if op in ("MAX", "MIN") else parts)


def _all_gather(value: object, group: Any = None) -> Any:
    parts = _parts("gather", value)
    return (
        concatenate([torch.atleast_1d(part) for part in parts], "aggregate()")
        if isinstance(value, torch.Tensor)
        else parts
    )


def _family(metric: Any) -> list[Any]:
    """Return a metric and those that it is computed from."""
    from ignite.metrics import Metric

    found = [metric]
    for value in vars(metric).values():
        items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]
        found += [each for item in items if isinstance(item, Metric) for each in _family(item)]
    return found


def _keeps_empty_lists(metric: Any) -> bool:
    """Tell whether a metric that collects its cases has none. Not all of those raise NotComputableError then."""
    lists = [state for state in vars(metric).values() if isinstance(state, list)]
    return bool(lists) and not any(lists)


def aggregate(metric: Any) -> Any:
    """Run the metric's own compute(), with collectives that take any lengths and that a rank may drop out of."""
    import ignite.distributed as idist
    from ignite.exceptions import NotComputableError

    stand_ins = {
        "get_world_size": lambda: ranks.world()[1],
        "get_rank": lambda: 0,  # each rank computes what rank 0 would, so there is nothing to broadcast
        "broadcast": lambda value, *args, **kwargs: value,
        "all_reduce": _all_reduce,
        "all_gather": _all_gather,
    }
    outcome: tuple[str, Any]
    with Patcher() as stack:
        for part in _family(metric):
            stack.callback(vars(part).update, dict(vars(part)))
            if "_result" in vars(part):
                part._result = None
            if "metric_fn" in vars(part):  # one of MONAI's handlers
                from safeddp.distributed.metrics.of_monai import with_all_cases

                part.metric_fn = with_all_cases(part.metric_fn)
        for name, function in stand_ins.items():
            stack.callback(setattr, idist, name, getattr(idist, name))
            setattr(idist, name, function)
        if hasattr(idist.utils, "all_gather_tensors_with_shapes"):  # which metrics import by name
            stack.replace(idist.utils, "all_gather_tensors_with_shapes", lambda part, *_, **__: _parts("gather", part))
        try:
            outcome = "result", metric.compute()
        except NotComputableError:
            outcome = "empty", None
        except Exception as error:
            outcome = "empty" if _keeps_empty_lists(metric) else "error", f"{type(error).__name__}: {error}"
    outcomes = _round(*outcome)
    while any(kind not in ("result", "empty", "error") for kind, _ in outcomes):  # others are still computing
        outcomes = _round(*outcome)
    values = dict(reversed(outcomes))
    if "error" in values:
        raise SafeDDPError(f"aggregate() failed in {type(metric).__name__}.compute(): {values['error']}")
    if "result" not in values:
        raise SafeDDPError(NO_CASES.format(type(metric).__name__))
    return values["result"]
