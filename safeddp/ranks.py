"""A context that 0.2.0 has pickled names this module."""

from safeddp.distributed.ranks import Context

__all__ = ["Context"]
