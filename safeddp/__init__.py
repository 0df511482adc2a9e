"""Drop-in distributed training for MONAI: one process's results on N ranks, and faults that are named."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from safeddp.errors import (
    CheckpointError,
    DesyncError,
    LaunchError,
    NeedsLinux,
    SafeDDPError,
    SafeDDPWarning,
    WorkerError,
)

if TYPE_CHECKING:
    from safeddp.checkpoint.state import load_checkpoint, save_checkpoint
    from safeddp.checkpoint.weights import LoadReport, load_weights
    from safeddp.data.cache.dataset import SharedCacheDataset
    from safeddp.data.loaders.api import eval_loader, train_loader
    from safeddp.data.sharing import SharingReport, setup_sharing
    from safeddp.distributed.broadcasting import broadcast
    from safeddp.distributed.gathering import gather
    from safeddp.distributed.main_first import main_first
    from safeddp.distributed.metrics.aggregation import aggregate
    from safeddp.distributed.ranks import Context, context
    from safeddp.distributed.reduction import reduce
    from safeddp.inference.cases import map_cases
    from safeddp.inference.windows import sliding_window_inference
    from safeddp.launcher.api import init, launch
    from safeddp.model.batchnorm import convert_sync_batchnorm
    from safeddp.model.plain import with_plain_inputs
    from safeddp.model.prepared import prepare, unwrap
    from safeddp.session.stopping import should_stop
    from safeddp.training.accumulation import accumulate
    from safeddp.training.synced_loss import sync_loss
    from safeddp.utils.meta_tensors import to_tensor

__all__ = [
    "CheckpointError",
    "Context",
    "DesyncError",
    "LaunchError",
    "LoadReport",
    "SafeDDPError",
    "SafeDDPWarning",
    "SharedCacheDataset",
    "SharingReport",
    "WorkerError",
    "accumulate",
    "aggregate",
    "broadcast",
    "context",
    "convert_sync_batchnorm",
    "eval_loader",
    "gather",
    "init",
    "launch",
    "load_checkpoint",
    "load_weights",
    "main_first",
    "map_cases",
    "prepare",
    "reduce",
    "save_checkpoint",
    "setup_sharing",
    "should_stop",
    "sliding_window_inference",
    "sync_loss",
    "to_tensor",
    "train_loader",
    "unwrap",
    "with_plain_inputs",
]

# Loaded on first use: torch and MONAI take seconds to import, and every rank pays them again.
_HOMES = {
    "checkpoint.state": ("load_checkpoint", "save_checkpoint"),
    "checkpoint.weights": ("LoadReport", "load_weights"),
    "data.cache.dataset": ("SharedCacheDataset",),
    "data.loaders.api": ("eval_loader", "train_loader"),
    "data.sharing": ("SharingReport", "setup_sharing"),
    "distributed.broadcasting": ("broadcast",),
    "distributed.gathering": ("gather",),
    "distributed.main_first": ("main_first",),
    "distributed.metrics.aggregation": ("aggregate",),
    "distributed.ranks": ("Context", "context"),
    "distributed.reduction": ("reduce",),
    "inference.cases": ("map_cases",),
    "inference.windows": ("sliding_window_inference",),
    "launcher.api": ("init", "launch"),
    "model.batchnorm": ("convert_sync_batchnorm",),
    "model.plain": ("with_plain_inputs",),
    "model.prepared": ("prepare", "unwrap"),
    "session.stopping": ("should_stop",),
    "training.accumulation": ("accumulate",),
    "training.synced_loss": ("sync_loss",),
    "utils.meta_tensors": ("to_tensor",),
}
_NOT_ON_WINDOWS = ("data.cache.dataset", "data.sharing", "launcher.api", "session.stopping")


def _refusing(name: str) -> type:
    """Return a stand-in that can be imported, and even subclassed, but not called."""

    def refuse(*args: object, **kwargs: object) -> None:
        raise NeedsLinux(f"safeddp.{name}")

    return type(name, (), {"__new__": refuse})


if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names and sys.platform == "win32" and home in _NOT_ON_WINDOWS:
                return _refusing(name)
            if name in names:
                import_module("torch")  # first, since the command line acts on that import with modules of ours
                value = globals()[name] = getattr(import_module(f"safeddp.{home}"), name)
                return value
        raise AttributeError(f"module 'safeddp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
