"""What a rehearsal is asked to do."""

from collections.abc import Mapping
from typing import NamedTuple


class Plan(NamedTuple):
    folder: str  # which all of the rehearsal's processes share
    gpus: int
    nodes: int
    steps: int | None


def hidden_gpus(env: Mapping[str, str], count: int) -> dict[str, str]:
    """Return a CUDA_VISIBLE_DEVICES that names no real GPU but has the right length, and the user's own for advice."""
    hidden, own = ",".join(["-1"] * count), env.get("CUDA_VISIBLE_DEVICES", "")
    return {} if own == hidden else {"CUDA_VISIBLE_DEVICES": hidden, "SAFEDDP_HIDDEN_GPUS": own}
