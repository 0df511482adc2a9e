"""`aggregate`: a metric's value over the cases of all ranks."""

import sys
from typing import Any

from safeddp.distributed.metrics import of_ignite, of_torchmetrics
from safeddp.errors import SafeDDPError


def _is_from(metric: object, library: str, *classes: str) -> bool:
    """A library that made the metric is imported already, and the others need not be installed."""
    return library in sys.modules and isinstance(metric, tuple(getattr(sys.modules[library], each) for each in classes))


def aggregate(metric: Any) -> Any:
    """Collective. Return the value that a MONAI, torchmetrics or Ignite metric gives in one process over all cases.

    The metric is left as it was, with this rank's cases.

    Args:
        metric: A metric that has seen this rank's share of the cases, which may be none.

    Example:
        dice = safeddp.aggregate(dice_metric).item()
        dice_metric.reset()
    """
    if _is_from(metric, "monai.metrics", "Cumulative", "CumulativeAverage"):
        from safeddp.distributed.metrics import of_monai

        return of_monai.aggregate(metric)
    if _is_from(metric, "torchmetrics", "Metric", "MetricCollection"):
        return of_torchmetrics.aggregate(metric)
    if _is_from(metric, "ignite.metrics", "Metric"):
        return of_ignite.aggregate(metric)
    raise SafeDDPError(
        f"aggregate() takes a metric of MONAI, torchmetrics or Ignite, but got a {type(metric).__name__}. For any "
        "other, gather() the predictions and labels, and compute it from those."
    )
