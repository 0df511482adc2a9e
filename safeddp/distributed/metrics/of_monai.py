"""MONAI's cumulative metrics over uneven and empty shares.

Their own `aggregate` can hang on those: https://github.com/Project-MONAI/MONAI/issues/5357
"""

import copy
from typing import Any

import torch
from monai.metrics import Cumulative, CumulativeAverage

from safeddp.distributed import collectives
from safeddp.distributed.gathering import concatenate
from safeddp.distributed.metrics import NO_CASES
from safeddp.errors import SafeDDPError
from safeddp.utils.meta_tensors import to_tensor


def _cumulative(metric: Cumulative) -> Cumulative:
    def stacked() -> list[torch.Tensor]:
        return [torch.stack(to_tensor(buffer)).detach() for buffer in metric._buffers or () if buffer]

    shares = collectives.exchange(stacked, "aggregate()")
    count = max(map(len, shares))
    if count == 0:
        raise SafeDDPError(NO_CASES.format(type(metric).__name__))
    buffers = [
        concatenate([share[index] if share else [] for share in shares], "aggregate()") for index in range(count)
    ]
    # A copy that believes it has synchronized, so the metric itself still holds only this rank's cases.
    whole = copy.copy(metric)
    whole._synced_tensors = [buffer.cpu() for buffer in buffers]
    whole._synced = True
    whole._buffers = [list(buffer.cpu()) for buffer in buffers]
    return whole


def _average(metric: Any) -> CumulativeAverage:
    shares = collectives.exchange(lambda: to_tensor((metric.val, metric.sum, metric.count)), "aggregate()")
    filled = [share for share in shares if share[0] is not None]
    if not filled:
        raise SafeDDPError(NO_CASES.format(type(metric).__name__))
    whole = copy.copy(metric)
    whole.val, whole.is_distributed = filled[-1][0], False
    whole.sum, whole.count = sum(share[1] for share in filled), sum(share[2] for share in filled)
    return whole


def with_all_cases(metric: Cumulative | CumulativeAverage) -> Any:
    """Collective. Return a copy of `metric` that holds the cases of all ranks, and no longer communicates."""
    return _cumulative(metric) if isinstance(metric, Cumulative) else _average(metric)


def aggregate(metric: Any) -> Any:
    whole = with_all_cases(metric)
    return whole.get_buffer() if type(metric).aggregate is Cumulative.aggregate else whole.aggregate()
