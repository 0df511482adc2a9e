"""What a rehearsal is asked to do."""

from typing import NamedTuple


class Plan(NamedTuple):
    folder: str  # which all of the rehearsal's processes share
    gpus: int
    nodes: int
    steps: int | None


def hidden_gpus(count: int) -> str:
    """Return a CUDA_VISIBLE_DEVICES that names no real GPU, but has the right length for a script that counts it."""
    return ",".join(["-1"] * count)
