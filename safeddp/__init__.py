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
    from safeddp.communication.broadcasting import broadcast
    from safeddp.communication.gathering import gather
    from safeddp.communication.main_first import main_first
    from safeddp.communication.reduction import reduce
    from safeddp.data.cache.dataset import SharedCacheDataset
    from safeddp.data.loaders import eval_loader, train_loader
    from safeddp.data.sharing import SharingReport, setup_sharing
    from safeddp.evaluation.metrics import aggregate
    from safeddp.launcher.api import init, launch
    from safeddp.launcher.session.stopping import should_stop
    from safeddp.model.batchnorm import convert_sync_batchnorm
    from safeddp.model.plain import to_tensor, with_plain_inputs
    from safeddp.model.prepared import prepare, unwrap
    from safeddp.ranks import Context, context
    from safeddp.training.accumulation import accumulate
    from safeddp.training.synced_loss import sync_loss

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
    "prepare",
    "reduce",
    "save_checkpoint",
    "setup_sharing",
    "should_stop",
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
    "communication.broadcasting": ("broadcast",),
    "communication.gathering": ("gather",),
    "communication.main_first": ("main_first",),
    "communication.reduction": ("reduce",),
    "data.cache.dataset": ("SharedCacheDataset",),
    "data.loaders": ("eval_loader", "train_loader"),
    "data.sharing": ("SharingReport", "setup_sharing"),
    "evaluation.metrics": ("aggregate",),
    "launcher.api": ("init", "launch"),
    "launcher.session.stopping": ("should_stop",),
    "model.batchnorm": ("convert_sync_batchnorm",),
    "model.plain": ("to_tensor", "with_plain_inputs"),
    "model.prepared": ("prepare", "unwrap"),
    "ranks": ("Context", "context"),
    "training.accumulation": ("accumulate",),
    "training.synced_loss": ("sync_loss",),
}
_NOT_ON_WINDOWS = ("data.cache.dataset", "data.sharing", "launcher.api", "launcher.session.stopping")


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
