"""Which of Lightning's two packages to use."""

import importlib.util
import sys
from typing import TYPE_CHECKING

__all__ = ["DDPStrategy", "StrategyRegistry", "reset_seed"]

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
