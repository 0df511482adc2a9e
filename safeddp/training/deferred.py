"""The gradients that `accumulate` has not yet had DDP all-reduce, and refusing an optimizer step on them."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from safeddp.distributed import ranks
from safeddp.errors import SafeDDPError
from safeddp.model import steps
from safeddp.model.gradients import weakly
from safeddp.patching import protections
from safeddp.utils.messages import some, user_line

_by_model: "weakref.WeakKeyDictionary[DistributedDataParallel, Deferred]" = weakref.WeakKeyDictionary()


class Deferred:
    """Follows one DDP for as long as it lives, since a step may come long after its group was left."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp: Any = weakref.proxy(ddp)
        self.is_open = False  # a group has begun, and has not come to its last batch
        self._local: set[int] = set()
        for parameter in ddp.parameters():
            if parameter.is_floating_point() or parameter.is_complex():
                trains = parameter.requires_grad  # a GAN freezes its discriminator at every other step
                hook = parameter.requires_grad_(True).register_post_accumulate_grad_hook(weakly(self._note_gradient))
                parameter.requires_grad_(trains)
                weakref.finalize(self, hook.remove).atexit = False
        steps.models.add(self)

    @classmethod
    def of(cls, ddp: DistributedDataParallel) -> "Deferred":
        protections.apply("unjoined_step_warning", steps.check_steps)  # for a script that made its own group
        return _by_model[ddp] if ddp in _by_model else _by_model.setdefault(ddp, cls(ddp))

    def _note_gradient(self, parameter: Tensor) -> None:
        # DDP decides in forward whether it all-reduces, and that backward may come after no_sync has ended.
        if self.is_open and not (self._ddp.require_backward_grad_sync and self._ddp.require_forward_param_sync):
            self._local.add(id(parameter))
        else:
            self.is_open = False
            self._local.clear()

    def _check_step(self, stepped: Callable[[], set[int]]) -> None:
        if not self._local:
            return
        ids = self._local & stepped()
        named = self._ddp.module.named_parameters()
        if names := [name for name, each in named if id(each) in ids and each.grad is not None and each.grad.any()]:
            raise SafeDDPError(
                f"On rank {ranks.world()[0]}, this step would use gradients that are not all-reduced, for "
                f"{some(names, 4)}. "
                "accumulate() all-reduces them in the backward() of a group's last batch, which has not run.\n"
                f"  {user_line()}\nStep after the loop over the group. If that was left early, drop the group on all "
                "ranks with optimizer.zero_grad(), and do not step."
            )
