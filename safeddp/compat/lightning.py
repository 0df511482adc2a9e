"""Which of Lightning's two packages to use, and its private names."""

import importlib.util
import sys
from typing import TYPE_CHECKING

from safeddp.compat.private import Private

__all__ = ["DDPStrategy", "StrategyRegistry", "reset_seed"]
STRATEGY = "SafeDDPStrategy"

# The two packages hold the same code, and each refuses the other's classes, so follow the one that the script uses.
if (
    TYPE_CHECKING
    or "lightning" in sys.modules
    or ("pytorch_lightning" not in sys.modules and importlib.util.find_spec("lightning"))
):
    from lightning.fabric.utilities.seed import reset_seed
    from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
else:
    from lightning_fabric.utilities.seed import reset_seed
    from pytorch_lightning.strategies import DDPStrategy, StrategyRegistry

_DDP = f"{DDPStrategy.__module__}:DDPStrategy."
setup_model = Private(f"{_DDP}_setup_model", STRATEGY)
ddp_options = Private(f"{_DDP}_ddp_kwargs", STRATEGY)
backend = Private(f"{_DDP}_process_group_backend", STRATEGY)
choose_backend = Private(f"{_DDP}_get_process_group_backend", STRATEGY)
