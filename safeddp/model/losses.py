"""Keeping MetaTensors out of a loss function, where each of its many small operations would copy their metadata."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.modules.loss import _Loss

from safeddp.model.plain import strip, with_metadata
from safeddp.patching import patches


def _call(original: Any, loss: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Only MONAI's own, which read no metadata. A script's subclass, part or hook may.
    if torch.compiler.is_compiling() or not all(map(_is_stock, loss.modules())):
        return original(loss, *args, **kwargs)
    (args, kwargs), sources = strip((args, kwargs))
    output = original(loss, *args, **kwargs)
    return with_metadata(output, sources[:1]) if sources else output


def _is_stock(module: Any) -> bool:
    is_known = type(module).__module__.startswith(("monai.losses.", "torch.nn."))
    has_function = any(callable(each) for each in vars(module).values())
    return is_known and not (has_function or module._forward_hooks or module._forward_pre_hooks)


def losses_see_plain_tensors() -> AbstractContextManager[None]:
    return patches.wrapped(_Loss, "__call__", _call)
