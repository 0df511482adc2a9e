"""Adding the remedy to an error of DDP's that names neither the parameter nor the option at fault."""

import re

from safeddp.diagnostics import sources
from safeddp.diagnostics.check import Check
from safeddp.distributed import ranks


class MarkedTwice(Check):
    """https://github.com/pytorch/pytorch/issues/24005"""

    name, follows = "marked_twice_advice", (sources.forwards, sources.backwards)

    def backward_failed(self, error: RuntimeError) -> None:
        if "mark a variable ready only once" not in (text := str(error)):
            return
        index, models = re.search(r"Parameter at index (\d+)", text), self.observer.models()
        names = list(models[0].reduced_parameters()) if len(models) == 1 else []  # else the index could be any one's
        which = names[int(index[1])] if index and int(index[1]) < len(names) else "a parameter"
        error.args = (
            f"{text}\n\nsafeddp: on rank {ranks.world()[0]}, {which} got its gradient twice in one step, or after DDP "
            "had taken it for unused. If the model uses torch.utils.checkpoint, pass use_reentrant=False to it. If a "
            "loss uses the model's parameters outside forward, leave find_unused_parameters off or move that use into "
            "forward. If every step has the same graph, static_graph=True also works.",
        )
