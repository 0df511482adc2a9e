"""The two published layouts of SwinUNETR's weights, and the PatchMerging that they were trained with."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from safeddp.checkpoint.values import metadata_of
from safeddp.model.mixins import Mixin, mix_into


class Layout(NamedTuple):
    name: str
    marker: str  # the end of a name that only this layout has
    rename: Callable[[str], str | None]  # None leaves a tensor out
    lacks: Callable[[str], bool]  # which of SwinUNETR's own names such a file cannot fill


def _from_swinvit(name: str) -> str:
    name = re.sub(r"\.mlp\.fc([12])\.", r".mlp.linear\1.", name)
    return re.sub(r"^(?:(?:module|_orig_mod)\.)*(?=patch_embed\.|layers\d\.)", "swinViT.", name)


def _from_ssl(name: str) -> str | None:
    if re.search(r"(^|\.)out\.conv\.", name):  # the head of the pre-training task, even if its shape happens to fit
        return None
    name = re.sub(r"(^|\.)encoder\.(layers\d)\.0\.0\.", r"\1swinViT.\2.0.", name)
    return re.sub(r"(^|\.)encoder\.patch_embed\.", r"\1swinViT.patch_embed.", name)


LAYOUTS = (
    Layout("model_swinvit.pt", "layers1.0.blocks.0.mlp.fc1.weight", _from_swinvit, lambda name: "swinViT." not in name),
    Layout(
        "ssl_pretrained_weights.pth",
        "encoder.layers1.0.0.blocks.0.attn.qkv.weight",
        _from_ssl,
        lambda name: bool(re.search(r"(^|\.)out\.conv\.", name)),
    ),
)


def has_encoder(names: Collection[str]) -> bool:
    return any("swinViT.layers1." in name for name in names)


def layout_of(names: Collection[str]) -> Layout | None:
    return next((layout for layout in LAYOUTS if any(name.endswith(layout.marker) for name in names)), None)


# The sub-grids that 3D PatchMerging concatenated up to MONAI 1.4. Two are there twice, which 1.5 corrected:
# https://github.com/Project-MONAI/MONAI/issues/8284
_OLD_OFFSETS = ((0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 0, 1), (0, 1, 0), (0, 0, 1), (1, 1, 1))
_RECORD = "legacy_patch_merging"


class LegacyPatchMerging(Mixin):
    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        x = F.pad(x, (0, 0, 0, x.shape[3] % 2, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
        merged: torch.Tensor = self.reduction(
            self.norm(torch.cat([x[:, i::2, j::2, k::2] for i, j, k in _OLD_OFFSETS], -1))
        )
        return merged

    def _save_to_state_dict(self, destination: object, prefix: str, keep_vars: bool) -> None:
        # Beside the layers' versions, the record goes wherever the state dict does, and adds no key.
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]][_RECORD] = True
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[misc]


def changed_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return, by path, the layers that MONAI 1.5 changed: those of the class PatchMerging itself, in 3D."""
    return {
        path: layer
        for path, layer in model.named_modules()
        if any(cls.__name__ == "PatchMerging" and cls.__module__.startswith("monai.") for cls in type(layer).__mro__)
        and layer.reduction.in_features == 8 * layer.dim
    }


def set_legacy(layer: nn.Module, on: bool) -> None:
    if on:
        mix_into(layer, LegacyPatchMerging)
    elif isinstance(layer, LegacyPatchMerging):
        layer.__class__ = type(layer).__bases__[1]


def follow_record(layer: nn.Module, state: object, path: str, ours: bool) -> None:
    """Make `layer` merge as the one at `path` in `state` did. Only in our own files does no record mean the new way."""
    record = metadata_of(state).get(path)
    if isinstance(record, Mapping) and (ours or record.get(_RECORD)):
        set_legacy(layer, bool(record.get(_RECORD)))
