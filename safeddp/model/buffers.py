"""Which of a model's buffers DDP must broadcast, as they come and go."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from safeddp.model.batchnorm import Synced


def from_monai(layer: nn.Module, class_name: str) -> bool:
    """Tell whether `layer` runs the forward of MONAI's class of that name."""
    forward = type(layer).forward if not isinstance(layer, torch.jit.ScriptModule) else None
    return getattr(forward, "__qualname__", "") == f"{class_name}.forward" and forward.__module__.startswith("monai.")


def _stays_equal(layer: nn.Module, name: str) -> bool:
    if isinstance(layer, Synced):
        return name in ("running_mean", "running_var", "num_batches_tracked") and not layer.has_own_group()
    return name == "relative_position_index" and from_monai(layer, "WindowAttention")  # constant, and megabytes


class Buffers:
    """The buffers that training may make differ between ranks. Walking the model at each step would be slower."""

    def __init__(self, model: nn.Module, ignored: Collection[str]) -> None:
        self._model, self._ignored = model, ignored
        self.is_due = True  # to be broadcast before the next forward
        self._find()

    def _find(self) -> None:
        layers = list(self._model.named_modules())
        tables = [table for _, each in layers for table in (each._modules, each._buffers)]
        self._tables = [table for table in tables if isinstance(table, dict)]  # TorchScript's are fixed
        self._layout = self._current_layout()
        self._places = {
            path: (layer, name)
            for prefix, layer in layers
            for name, _ in layer.named_buffers(recurse=False)
            if not _stays_equal(layer, name) and (path := f"{prefix}.{name}".lstrip(".")) not in self._ignored
        }

    def _current_layout(self) -> list[object]:
        return [isinstance(each, Tensor) or each for table in self._tables if table for each in table.values()]

    def refresh(self) -> bool:
        """Look for buffers that were set, registered or removed, and tell whether any is new."""
        if self._current_layout() == self._layout:
            return False
        known = self._places
        self._find()
        return not self._places.keys() <= known.keys()

    def tensors(self) -> list[Tensor]:
        self.refresh()
        return [getattr(layer, name).data for layer, name in self._places.values()]
