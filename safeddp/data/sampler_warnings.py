"""Warnings about a script's own DistributedSampler."""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler

from safeddp import ranks
from safeddp.compat import torch_loaders
from safeddp.data.samplers import TrainSampler
from safeddp.patching.patcher import Function, Patcher
from safeddp.utils.messages import warner


class _Pass(NamedTuple):
    sampler: object
    warn: Callable[[str], None]  # at the line of the loop
    batches: Iterator[int]


def _distributed_sampler(loader: DataLoader) -> Any:
    """Return the loader's DistributedSampler, or the script's own copy of that class."""
    for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if all(hasattr(sampler, name) for name in ("dataset", "num_replicas", "total_size", "epoch")):
            return sampler
    return None


def _on_each_pass(patch: Patcher, check: Callable[[Any], str | None], begin: Callable[[Any], object] = id) -> None:
    """Call `check(sampler)` at the second batch of each pass, since one batch alone is a peek. Rank 0 warns, once."""
    watched: weakref.WeakKeyDictionary[object, _Pass] = weakref.WeakKeyDictionary()
    warned: weakref.WeakSet[object] = weakref.WeakSet()

    def start(original: Function, loader: DataLoader, /) -> object:
        iterator = original(loader)
        sampler = _distributed_sampler(loader) if ranks.context().is_main else None
        if isinstance(sampler, Hashable) and sampler is not None and isinstance(iterator, torch_loaders.iterator.value):
            begin(sampler)
            watched[iterator] = _Pass(sampler, warner(), itertools.count(1))
        return iterator

    def step(original: Function, iterator: object, /) -> object:
        if iterator in watched and next(watched[iterator].batches) == 2:
            sampler, warn, _ = watched.pop(iterator)
            if sampler not in warned and (message := check(sampler)):
                warned.add(sampler)
                warn(message)
        return original(iterator)

    patch.wrap(DataLoader, "__iter__", start)
    patch.wrap(torch_loaders.iterator.value, "__next__", step)


def warn_of_repeated_order(patch: Patcher) -> None:
    """https://github.com/pytorch/pytorch/issues/31232"""
    used: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def set_epoch(original: Function, sampler: DistributedSampler, /, epoch: int) -> None:
        used.pop(sampler, None)
        original(sampler, epoch)

    def check(sampler: DistributedSampler) -> str | None:
        order = sampler.epoch, getattr(sampler, "seed", 0)
        repeats, used[sampler] = used.get(sampler) == order, order
        if not repeats or not getattr(sampler, "shuffle", False) or isinstance(sampler, TrainSampler):
            return None
        return (
            "This DistributedSampler repeats its last order, because set_epoch() was not called since its last pass. "
            "Call sampler.set_epoch(epoch) before each pass, or use safeddp.train_loader."
        )

    patch.wrap(DistributedSampler, "set_epoch", set_epoch)
    _on_each_pass(patch, check)


def warn_of_padding(patch: Patcher) -> None:
    """https://github.com/pytorch/pytorch/issues/25162"""
    untrained: weakref.WeakSet[Any] = weakref.WeakSet()  # samplers whose pass has seen no backward yet

    def backward(original: Function, /, *args: object, **kwargs: object) -> Any:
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

    patch.wrap(torch.autograd, "backward", backward)
    _on_each_pass(patch, check, untrained.add)
