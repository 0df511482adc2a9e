"""Checking that no rank trains in eval mode while the others do not."""

from dataclasses import astuple, dataclass
from typing import Any

from safeddp.diagnostics import sources
from safeddp.diagnostics.check import Check
from safeddp.diagnostics.events import Forward, Model, period_of
from safeddp.utils.messages import Line, by_rank, calling_line, name_ranks


@dataclass
class _InEvalMode:
    """A model's synchronized backwards in eval mode, since its last note."""

    count: int = 0
    first: int = 0
    line: Line | None = None


class Modes(Check):
    name, follows = "mode_check", (sources.forwards, sources.backwards)

    def reset(self) -> None:
        self._found: dict[Model, _InEvalMode] = {}

    def model_found(self, model: Model) -> None:
        for gone in [each for each in self._found if each.ddp() is None]:
            self._post(gone)

    def backward_ended(self, reached: list[Forward]) -> None:
        for model, is_synced, is_training in ((each.model, each.is_synced, each.is_training) for each in reached):
            if is_synced and model.is_shared and not model.is_uneven:
                found = self._found.setdefault(model, _InEvalMode())
                if not is_training and not found.count:
                    found.first, found.line = model.synced_backwards, calling_line()
                found.count += not is_training
                if period_of(model.synced_backwards) != period_of(model.synced_backwards - 1):
                    self._post(model)

    def _post(self, model: Model) -> None:
        found = self._found.pop(model)
        if not model.is_uneven:
            self.post([model.key, model.synced_backwards], astuple(found), model.peers)

    def job_ends(self) -> None:
        for model in list(self._found):
            self._post(model)

    def compare(self, values: dict[int, Any]) -> None:
        found = {rank: _InEvalMode(*each) for rank, each in values.items()}
        least = min(each.count for each in found.values())
        if odd := {rank: each for rank, each in found.items() if each.count > least}:
            first = min(odd.values(), key=lambda each: each.first)
            rows = by_rank((rank, f"{each.count} step(s) in eval mode") for rank, each in found.items())
            self.report(
                f"{name_ranks(odd)} trained in eval mode while the others did not, from step {first.first}.\n{rows}\n"
                "Dropout and batch norm act differently there. Call model.train() after a validation that only some "
                "ranks make.",
                first.line,
            )
