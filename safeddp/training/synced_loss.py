"""`sync_loss`: a loss over all ranks' batches together."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from safeddp.distributed import on_device, ranks
from safeddp.errors import SafeDDPError
from safeddp.patching.dynamo import graph_break, runs_eagerly
from safeddp.training import loss_arguments, row_order
from safeddp.training.loss_sums import Sums, has_sums, sums_of
from safeddp.utils.meta_tensors import to_tensor
from safeddp.utils.tree import map_tensors

# So that a synced loss inside another gathers nothing again.
batch_is_gathered = ContextVar("batch_is_gathered", default=False)


def _from_all_ranks(sums: Sums) -> Tensor:
    """One collective carries all the sums, in float64, where counts of voxels are exact."""
    packed = torch.cat([each.flatten().double() for each in sums.values])
    totals = on_device.add_up(packed, loss_arguments.OPERATION).split([each.numel() for each in sums.values])
    value = sums.finish(*(total.view(own.shape) for total, own in zip(totals, sums.values, strict=True)))
    return value.to(functools.reduce(torch.promote_types, (each.dtype for each in sums.values)))


class SyncedLoss(nn.Module):
    """Stands in for a loss: its attributes, parts and state dict are the loss's own. Users' pickles name this class."""

    _loss: Callable[..., Any]
    _order_trials = 8  # batches left to find one that shows whether the order of its rows matters

    def __init__(self, loss: Callable[..., Any]) -> None:
        super().__init__()
        if isinstance(loss, nn.Module):
            shared = "training", "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"
            vars(self).update({name: getattr(loss, name) for name in shared})
        vars(self)["_loss"] = loss

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_loss" not in vars(self):
            raise AttributeError(name)
        return getattr(self._loss, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in vars(self) or hasattr(type(self), name) or name.startswith("__")
        is_new = not hasattr(self._loss, name) and (name.startswith("_") or not isinstance(self._loss, nn.Module))
        if is_own or is_new:
            super().__setattr__(name, value)
        else:
            setattr(self._loss, name, value)

    def train(self, mode: bool = True) -> "SyncedLoss":
        self.training = mode
        if isinstance(self._loss, nn.Module):
            self._loss.train(mode)  # its own may keep a frozen network in eval mode
        return self

    def __repr__(self) -> str:
        return f"sync_loss({self._loss!r})"

    @runs_eagerly(callees_too=True)
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if ranks.world()[1] == 1 or not torch.is_grad_enabled() or batch_is_gathered.get():
            return self._loss(*args, **kwargs)
        return graph_break(self._over_all_ranks)(args, kwargs)

    def _over_all_ranks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = to_tensor((args, kwargs))
        if isinstance(self._loss, nn.Module) and has_sums(self._loss):
            value = _from_all_ranks(sums_of(self._loss, *args, **kwargs))
        else:
            value = self._on_gathered(*loss_arguments.gathered(args, kwargs))
        return map_tensors(lambda each: on_device.with_mean_gradient(each, loss_arguments.OPERATION), value)

    def _on_gathered(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token = batch_is_gathered.set(True)
        try:
            if self._order_trials:
                if verdict := row_order.depends_on_order(self._loss, (args, kwargs)):
                    raise SafeDDPError(row_order.REFUSAL)
                self._order_trials = self._order_trials - 1 if verdict is None else 0
            return self._loss(*args, **kwargs)
        finally:
            batch_is_gathered.reset(token)


class SyncedLossWithExtraState(SyncedLoss):
    """A class of its own, since torch saves extra state for every class that has these methods."""

    _loss: nn.Module

    def get_extra_state(self) -> object:
        return self._loss.get_extra_state()

    def set_extra_state(self, state: object) -> None:
        self._loss.set_extra_state(state)


def sync_loss(loss: Callable[..., Any], *, check_order: bool = True) -> nn.Module:
    """Return a loss whose value, and whose gradients after DDP's averaging, are `loss`'s on all ranks' batches.

    Its call and its backward are collective. With grad off it is `loss` itself, so validation may be uneven. MONAI's
    Dice family and torch's common losses exchange a few sums. Any other gets all ranks' batch-first tensors.

    Args:
        loss: A loss module or function.
        check_order: Refuse a gathered loss that depends on the order of its rows, as with `arange` labels or
            `chunk(2)`. It is tried once, on copies.

    Example:
        dice_loss = safeddp.sync_loss(DiceCELoss(to_onehot_y=True, softmax=True, batch=True))
        dice_loss(model(images), labels).backward()
    """
    if isinstance(loss, (type, Tensor)) or not callable(loss):
        kind = f"the class {loss.__name__}" if isinstance(loss, type) else f"a {type(loss).__name__}"
        raise SafeDDPError(f"sync_loss() takes a loss module or function, as in sync_loss(DiceLoss()), but got {kind}.")
    has_extra_state = isinstance(loss, nn.Module) and type(loss).get_extra_state is not nn.Module.get_extra_state
    kind_of_module = SyncedLossWithExtraState if has_extra_state else SyncedLoss
    synced = loss if isinstance(loss, SyncedLoss) else kind_of_module(loss)
    if not check_order:
        synced._order_trials = 0
    return synced
