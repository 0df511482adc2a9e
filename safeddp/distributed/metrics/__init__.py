"""`aggregate`, for the metrics of MONAI, torchmetrics and Ignite."""

NO_CASES = "aggregate() found no cases in this {} on any rank. Call the metric on each batch first, and reset() after."
