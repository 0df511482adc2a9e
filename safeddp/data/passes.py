"""Warnings about a script's own DistributedSampler."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DistributedSampler, dataloader

from safeddp import patches, ranks
from safeddp.data.shares import TrainSampler
from safeddp.messages import warner


def _distributed_sampler(loader: Any) -> Any:
    for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if isinstance(sampler, DistributedSampler) and not isinstance(sampler, TrainSampler):
            return sampler
    return None


def _on_each_pass(stack: contextlib.ExitStack, check: Any) -> None:
    """Call `check(sampler)` at the second step of each pass, as one step alone is a peek. It may return a warning."""
    watched: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def start(original: Any, loader: Any) -> Any:
        iterator = original(loader)
        sampler = _distributed_sampler(loader)
        if sampler is not None and isinstance(iterator, dataloader._BaseDataLoaderIter):
            watched[iterator] = sampler, warner()
        return iterator

    def step(original: Any, iterator: Any) -> Any:
        if iterator._num_yielded == 1 and iterator in watched:
            sampler, warn = watched.pop(iterator)
            if message := check(sampler):
                warn(message)
        return original(iterator)

    stack.enter_context(patches.wrapped(dataloader.DataLoader, "__iter__", start))
    stack.enter_context(patches.wrapped(dataloader._BaseDataLoaderIter, "__next__", step))


@contextlib.contextmanager
def set_epoch_reminder() -> Iterator[None]:
    used: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
    warned: weakref.WeakSet[Any] = weakref.WeakSet()

    def set_epoch(original: Any, sampler: Any, epoch: int) -> None:
        used.pop(sampler, None)
        original(sampler, epoch)

    def check(sampler: Any) -> str | None:
        order = getattr(sampler, "epoch", 0), getattr(sampler, "seed", 0)
        repeats, used[sampler] = used.get(sampler) == order, order
        speaks = ranks.context().is_main and sampler not in warned
        if not (repeats and speaks and getattr(sampler, "shuffle", False)):
            return None
        warned.add(sampler)
        return (
            "This DistributedSampler repeats its last order, because set_epoch() was not called since its last pass. "
            "Call sampler.set_epoch(epoch) before each pass, or use safeddp.train_loader."
        )

    with contextlib.ExitStack() as stack:
        stack.enter_context(patches.wrapped(DistributedSampler, "set_epoch", set_epoch))
        _on_each_pass(stack, check)
        yield
