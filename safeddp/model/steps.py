"""Checking each optimizer step against the prepared models."""

import weakref
from collections.abc import Callable
from typing import Protocol

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from safeddp.patching.dynamo import runs_eagerly
from safeddp.patching.patcher import Patcher


class Checked(Protocol):
    def _check_step(self, stepped: Callable[[], set[int]]) -> None:
        """`stepped` returns the ids of the optimizer's parameters."""


models: "weakref.WeakSet[Checked]" = weakref.WeakSet()


@runs_eagerly(callees_too=True)
def _before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    def stepped() -> set[int]:
        return {id(each) for group in optimizer.param_groups for each in group["params"]}

    for model in list(models):
        model._check_step(stepped)


def check_steps(patch: Patcher) -> None:
    patch.enter_context(register_optimizer_step_pre_hook(_before_step))
