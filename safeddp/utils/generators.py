"""Borrowing random generators, and giving them back as they were."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)


def global_state(gpu: torch.device | None = None) -> dict[str, Any]:
    """Return the global generators' states as plain data, in the form that checkpoints hold."""
    name, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": None if gpu is None else torch.cuda.get_rng_state(gpu),
    }


def set_global_state(state: Mapping[str, Any], gpu: torch.device | None = None) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if gpu is not None and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], gpu)


@contextlib.contextmanager
def globals_restored() -> Iterator[None]:
    state = global_state()
    try:
        yield
    finally:
        set_global_state(state)


def seed_globals(seed: int) -> None:
    # Each gets other bits, since torch and numpy draw the same numbers from the same seed.
    torch.default_generator.manual_seed(seed >> 15)  # torch.manual_seed would reseed the GPU's generator too
    random.seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)  # numpy takes longer seeds too, but six times as slowly


@contextlib.contextmanager
def seeded(generator: object, seed: int) -> Iterator[None]:
    """Seed one of the `GENERATORS` for the block."""
    with contextlib.ExitStack() as restore:
        if isinstance(generator, torch.Generator):
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.RandomState):
            restore.callback(generator.set_state, generator.get_state())
            generator.seed(seed & 0xFFFFFFFF)
        elif isinstance(generator, np.random.Generator):
            bits = generator.bit_generator
            restore.callback(setattr, bits, "state", bits.state)
            bits.state = type(bits)(seed).state
        elif isinstance(generator, random.Random) and not isinstance(generator, random.SystemRandom):
            restore.callback(generator.setstate, generator.getstate())
            generator.seed(seed)
        yield
