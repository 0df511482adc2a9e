"""MONAI's running metrics, which have no `state_dict`, and of which each rank holds its own cases."""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from safeddp.distributed import collectives, ranks
from safeddp.distributed.gathering import compact
from safeddp.errors import CheckpointError
from safeddp.utils.meta_tensors import to_tensor
from safeddp.utils.tree import tensors_in, to_device


def _kind(value: object) -> str | None:
    module = sys.modules.get("monai.metrics")  # there is no instance without it
    kinds = (name for name in ("Cumulative", "CumulativeAverage") if isinstance(value, getattr(module, name, ())))
    return next(kinds, None)


def is_metric(value: object) -> bool:
    return _kind(value) is not None and not hasattr(value, "state_dict")


def _own_part(metric: Any) -> dict[str, Any]:
    if _kind(metric) == "Cumulative":
        content = [list(buffer) for buffer in metric._buffers or ()]
    else:
        content = [] if metric.val is None else [metric.val, metric.sum, metric.count]
    return {"content": compact(to_tensor(content)), "on_gpu": any(each.is_cuda for each in tensors_in(content))}


def gather(metric: object) -> dict[str, Any]:
    """Collective. Return what each rank's metric holds."""
    parts = collectives.exchange(lambda: _own_part(metric), "save_checkpoint()", CheckpointError)
    return {"metric": _kind(metric), "ranks": parts}


def restore(metric: Any, saved: Mapping[str, Any]) -> None:
    """Give each rank its own part back. With fewer ranks than were saved, some take several."""
    if not isinstance(saved, Mapping) or saved.get("metric") != _kind(metric):
        raise ValueError(f"it was not saved from a {_kind(metric)}.")
    (rank, size), device = ranks.world(), ranks.context().device
    parts = [part for part in saved["ranks"][rank::size] if part["content"]]
    metric.reset()
    if not parts:
        return
    place = device if parts[0]["on_gpu"] else torch.device("cpu")  # where the next batches' values will be
    contents = [part["content"] for part in parts]
    if _kind(metric) == "Cumulative":
        buffers = [[case for buffer in alike for case in buffer] for alike in zip(*contents, strict=True)]
        metric._buffers = to_device(buffers, place)
    else:
        values, sums, counts = zip(*contents, strict=True)
        metric.val, metric.sum, metric.count = values[0].to(place), sum(sums), sum(counts)
