"""Warnings about a script's own DistributedSampler."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler, dataloader

from safeddp import ranks
from safeddp.data.samplers import TrainSampler
from safeddp.patching import patches
from safeddp.utils.messages import warner


def _distributed_sampler(loader: Any) -> Any:
    """Return the loader's DistributedSampler, or the script's own copy of that class."""
    for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if all(hasattr(sampler, name) for name in ("dataset", "num_replicas", "total_size", "epoch")):
            return sampler
    return None


@contextlib.contextmanager
def _on_each_pass(check: Callable[[Any], str | None], begin: Callable[[Any], Any] = id) -> Iterator[None]:
    """Call `check(sampler)` at the second step of each pass, as one step alone is a peek. Rank 0 warns, once."""
    watched: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
    warned: weakref.WeakSet[Any] = weakref.WeakSet()

    def start(original: Any, loader: Any, /) -> Any:
        iterator = original(loader)
        sampler = _distributed_sampler(loader) if ranks.context().is_main else None
        if (
            isinstance(sampler, Hashable)
            and sampler is not None
            and isinstance(iterator, dataloader._BaseDataLoaderIter)
        ):
            begin(sampler)
            watched[iterator] = sampler, warner()
        return iterator

    def step(original: Any, iterator: Any, /) -> Any:
        if iterator._num_yielded == 1 and iterator in watched:
            sampler, warn = watched.pop(iterator)
            if sampler not in warned and (message := check(sampler)):
                warned.add(sampler)
                warn(message)
        return original(iterator)

    with (
        patches.wrapped(dataloader.DataLoader, "__iter__", start),
        patches.wrapped(dataloader._BaseDataLoaderIter, "__next__", step),
    ):
        yield


@contextlib.contextmanager
def set_epoch_reminder() -> Iterator[None]:
    used: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def set_epoch(original: Any, sampler: Any, /, epoch: int) -> None:
        used.pop(sampler, None)
        original(sampler, epoch)

    def check(sampler: Any) -> str | None:
        order = sampler.epoch, getattr(sampler, "seed", 0)
        repeats, used[sampler] = used.get(sampler) == order, order
        if not repeats or not getattr(sampler, "shuffle", False) or isinstance(sampler, TrainSampler):
            return None
        return (
            "This DistributedSampler repeats its last order, because set_epoch() was not called since its last pass. "
            "Call sampler.set_epoch(epoch) before each pass, or use safeddp.train_loader."
        )

    with patches.wrapped(DistributedSampler, "set_epoch", set_epoch), _on_each_pass(check):
        yield


@contextlib.contextmanager
def padding_reminder() -> Iterator[None]:
    untrained: weakref.WeakSet[Any] = weakref.WeakSet()  # samplers whose pass has seen no backward yet

    def backward(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        untrained.clear()
        return original(*args, **kwargs)

    def check(sampler: Any) -> str | None:
        # A loader's own thread runs ahead of the loop, so there the lack of a backward proves nothing.
        in_step = threading.current_thread() is threading.main_thread()
        evaluating = sampler in untrained and (in_step or not getattr(sampler, "shuffle", False))
        pads = getattr(sampler, "pads", True) and getattr(sampler, "make_even", True)
        cases = len(sampler.dataset) if evaluating and pads else sampler.total_size
        if sampler.total_size <= cases:
            return None
        return (
            f"This loop seems to evaluate through a sampler that pads {cases} cases to {sampler.total_size} for "
            f"{sampler.num_replicas} ranks, so {sampler.total_size - cases} count twice in a metric, unless the script "
            "leaves the padding out itself. If it does not, use safeddp.eval_loader, and safeddp.aggregate after the "
            "loop. If it does, pass disable=['padding_warning']."
        )

    with patches.wrapped(torch.autograd, "backward", backward), _on_each_pass(check, untrained.add):
        yield
