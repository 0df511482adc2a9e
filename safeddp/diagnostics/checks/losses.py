"""Checking for a loss that couples a batch's cases, and that each rank computes on its own batch alone."""

import itertools

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from safeddp.diagnostics import probes, sources
from safeddp.diagnostics.check import Check
from safeddp.diagnostics.events import Forward
from safeddp.patching.dynamo import runs_eagerly
from safeddp.training.synced_loss import batch_is_gathered
from safeddp.utils.messages import Line, calling_line

_CONTRASTIVE = ("ContrastiveLoss", "BarlowTwinsLoss")
_NODES_SEEN = 16


def _coupling(loss: nn.Module) -> str | None:
    """Name one of MONAI's losses over the whole batch. A subclass with its own forward may all-reduce itself."""
    forward = type(loss).forward
    if not getattr(forward, "__module__", "").startswith("monai.losses."):
        return None
    if forward.__qualname__.partition(".")[0] in _CONTRASTIVE:
        return type(loss).__name__
    return f"{type(loss).__name__}(batch=True)" if vars(loss).get("batch") is True else None


def _comes_from_a_gather(tensor: Tensor) -> bool:
    """torch's differentiable all_gather, and the many copies of it, are functions with that word in their names."""
    nodes = [tensor.grad_fn]
    for node in filter(None, itertools.islice(nodes, _NODES_SEEN)):
        if isinstance(node, BackwardCFunction) and "gather" in node.name().lower():
            return True
        nodes += [each for each, _ in node.next_functions]
    return False


class BatchLosses(Check):
    name, follows = "batch_loss_check", (sources.forwards, sources.backwards, sources.losses)

    def reset(self) -> None:
        self._told: set[str] = set()
        self._reached: list[tuple[str, Line | None]] = []

    def loss_computed(self, loss: nn.Module, arguments: object, value: object) -> None:
        forward, kind = self.observer.latest_forward, _coupling(loss)
        if kind is None or kind in self._told or forward is None or not forward.model.is_shared:
            return
        inputs = probes.first_tensors(arguments, 1)
        if batch_is_gathered.get() or not isinstance(value, Tensor) or value.grad_fn is None or not inputs:
            return
        is_whole = forward.batch_size and len(inputs[0]) >= forward.batch_size * len(forward.model.peers)
        if is_whole or _comes_from_a_gather(inputs[0]):
            return  # the script has gathered the ranks' batches itself
        found = kind, calling_line()

        @runs_eagerly(callees_too=True)
        def note(_: object) -> None:
            self._reached.append(found)

        value.grad_fn.register_prehook(note)  # a loss that is only logged does no harm

    def backward_ended(self, reached: list[Forward]) -> None:
        found, self._reached = self._reached, []
        ranks = max((len(each.model.peers) for each in reached), default=1)
        for kind, line in found if ranks > 1 else ():
            self._told.add(kind)
            self.report(
                f"{kind} is a loss over the whole batch, but each of {ranks} ranks computes it on its own part, so the "
                "gradients are not one process's.\nWrap the loss: loss = safeddp.sync_loss(loss).",
                line,
            )
