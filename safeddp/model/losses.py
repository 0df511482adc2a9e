"""Keeping MetaTensors out of a loss function, where each of its many small operations would copy their metadata."""

from typing import Any

import torch
from torch import nn

from safeddp.model.plain import strip, with_metadata
from safeddp.patching.patcher import Function, Patcher


def _call(original: Function, loss: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    # Only MONAI's and torch's own losses, which read no metadata. A script's subclass, part or hook may read it.
    if torch.compiler.is_compiling() or not all(map(_is_stock, loss.modules())):
        return original(loss, *args, **kwargs)
    (args, kwargs), sources = strip((args, kwargs))
    output = original(loss, *args, **kwargs)
    return with_metadata(output, sources[:1]) if sources else output


def _is_stock(module: nn.Module) -> bool:
    is_known = type(module).__module__.startswith(("monai.losses.", "torch.nn."))
    has_function = any(callable(each) for each in vars(module).values())
    has_hook = module._forward_hooks or module._forward_pre_hooks
    return is_known and not (has_function or has_hook)


def strip_loss_inputs(patch: Patcher) -> None:
    patch.wrap(torch.nn.modules.loss._Loss, "__call__", _call)
