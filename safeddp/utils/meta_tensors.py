"""Recognising MetaTensors and stripping their metadata, without importing MONAI."""

from typing import Any

import torch

from safeddp.utils.tree import map_tensors


def is_meta_tensor(value: object) -> bool:
    # Known by its interface, so that a rank which never uses MONAI is spared the seconds that importing it takes.
    return isinstance(value, torch.Tensor) and hasattr(type(value), "copy_meta_from")


def as_plain(value: Any) -> Any:
    return value.as_subclass(torch.Tensor) if is_meta_tensor(value) else value


def to_tensor(data: object) -> Any:
    """Turn every MetaTensor in a nest of dicts, lists and tuples into a plain tensor.

    Nothing is copied, autograd is kept, and containers keep their types.

    Args:
        data: A batch, a tensor, or anything else, which comes back as it is.

    Example:
        batch = safeddp.to_tensor(batch)
        loss = my_loss(logits, batch["label"])
    """
    return map_tensors(as_plain, data)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view, if it is contiguous. A single value counts as that with any stride, which `view` refuses."""
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
