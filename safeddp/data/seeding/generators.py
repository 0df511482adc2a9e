"""Borrowing random generators, and giving them back as they were."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)


@contextlib.contextmanager
def globals_restored() -> Iterator[None]:
    states = torch.get_rng_state(), random.getstate()
    name, keys, *rest = np.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state((name, np.asarray(keys).tolist(), *rest))  # type: ignore[arg-type]  # a list is faster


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
