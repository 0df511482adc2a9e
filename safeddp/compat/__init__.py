"""Every private name of another library that safeddp uses, and every version check.

Names that are stored in files, such as `_orig_mod`, `_metadata` and `_modules`, are part of a format and are not here.
"""

from safeddp.compat.private import Moved, require, usable

__all__ = ["Moved", "require", "usable"]
