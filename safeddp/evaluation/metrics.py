"""`aggregate`: a metric's value over the cases of all ranks."""

import sys
from importlib import import_module
from typing import Any

from safeddp.errors import SafeDDPError

NO_CASES = "aggregate() found no cases in this {} on any rank. Call the metric on each batch first, and reset() after."

# A library that made the metric is imported already, and the others need not be installed.
_KINDS = (
    ("monai.metrics", ("Cumulative", "CumulativeAverage"), "of_monai"),
    ("torchmetrics", ("Metric", "MetricCollection"), "of_torchmetrics"),
    ("ignite.metrics", ("Metric",), "of_ignite"),
)


def aggregate(metric: Any) -> Any:
    """Collective. Return the value that a MONAI, torchmetrics or Ignite metric gives in one process over all cases.

    The metric is left as it was, with this rank's cases.

    Args:
        metric: A metric that has seen this rank's share of the cases, which may be none.

    Example:
        dice = safeddp.aggregate(dice_metric).item()
        dice_metric.reset()
    """
    for library, classes, module in _KINDS:
        if library in sys.modules and isinstance(
            metric, tuple(getattr(sys.modules[library], name) for name in classes)
        ):
            return import_module(f"safeddp.evaluation.{module}").aggregate(metric)
    raise SafeDDPError(
        f"aggregate() takes a metric of MONAI, torchmetrics or Ignite, but got a {type(metric).__name__}. For any "
        "other, gather() the predictions and labels, and compute it from those."
    )
