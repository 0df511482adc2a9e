"""`accumulate`: groups of batches whose gradients DDP all-reduces once."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, closing
from numbers import Integral
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset

from safeddp.distributed import ranks
from safeddp.errors import SafeDDPError
from safeddp.model.plain import require_module
from safeddp.model.prepared import Undistributed
from safeddp.training.deferred import Deferred


class Group:
    """The batches of one optimizer step. All but the last are handed out under `no_sync`."""

    def __init__(self, batches: Iterator[Any], length: int, models: Sequence[DistributedDataParallel]) -> None:
        self._batches, self._length, self._left, self._models = batches, length, length, models
        self._no_sync = ExitStack()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        if not self._left:
            raise SafeDDPError(
                "This group's batches are gone: it loads them lazily, once, and before the next group. To go over "
                "them twice, keep them with batches = list(group)."
            )
        with self._no_sync:
            for batch in self._remaining():
                self._no_sync.close()
                for model in self._models:
                    Deferred.of(model).is_open = self._left > 0
                    if self._left:
                        self._no_sync.enter_context(model.no_sync())
                yield batch

    def _remaining(self) -> Iterator[Any]:
        for batch in itertools.islice(self._batches, self._left):
            self._left -= 1
            yield batch
            if not self._left:  # another loop over this group has taken the rest
                return
        if self._left:
            raise SafeDDPError(
                f"The loader ended {self._left} batch(es) before its len(), so accumulate() cannot tell a group's "
                "last batch. Correct the __len__ of its sampler."
            )

    def close(self) -> None:
        self._no_sync.close()

    def skip_rest(self) -> None:
        for _ in self._remaining():
            pass


def _parts(loader: Iterable[Any], steps: int) -> Iterator[tuple[Iterator[Any], int]]:
    """Yield where each group's batches come from, and how many they are."""
    batches = iter(loader)
    # The pass's own length, since a resumed one is shorter than its loader. An iterable dataset's is only a guess.
    is_known = isinstance(batches, Sized) and not isinstance(getattr(loader, "dataset", None), IterableDataset)
    length = operator.length_hint(batches) if is_known else 0  # 0 too for a sampler with no __len__
    for start in range(0, length, steps):
        yield batches, min(steps, length - start)
    while loaded := list(itertools.islice(batches, steps)):
        yield iter(loaded), len(loaded)


def _groups(loader: Iterable[Any], models: Sequence[DistributedDataParallel], steps: int) -> Iterator[Group]:
    for batches, length in _parts(loader, steps):
        with closing(Group(batches, length, models)) as group:
            yield group
        group.skip_rest()  # so that the later groups are the same, whatever the loop did with this one


def _wrappers(model: nn.Module) -> list[DistributedDataParallel]:
    require_module(model, "accumulate")
    found = [each for each in model.modules() if isinstance(each, (DistributedDataParallel, Undistributed))]
    if not found and ranks.world()[1] > 1:
        raise SafeDDPError(
            f"accumulate() needs the model that prepare() or DistributedDataParallel returned, but got a "
            f"{type(model).__name__}, which all-reduces no gradients through DDP."
        )
    # A static graph fails under no_sync: https://github.com/pytorch/pytorch/issues/143580
    ddps = [each for each in found if isinstance(each, DistributedDataParallel)]
    return [each for each in ddps if each.process_group.size() > 1 and not each.static_graph]


def accumulate(loader: Iterable[Any], model: nn.Module | Sequence[nn.Module], steps: int) -> Iterator[Group]:
    """Yield one pass over `loader` in groups of batches, whose gradients are all-reduced only at a group's last batch.

    A group has a length, which is less than `steps` at the end of a pass, and loads its batches as they are asked for.

    Args:
        loader: A DataLoader. Any other iterable works too, but then each group is loaded at once, to count it.
        model: What `prepare` or `DistributedDataParallel` returned, or a list of those.
        steps: Batches per group.

    Example:
        for group in safeddp.accumulate(loader, model, steps=4):
            for images, labels in group:
                (loss(model(images), labels.to(device)) / len(group)).backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    if not isinstance(steps, Integral) or steps < 1:
        raise SafeDDPError(f"accumulate() needs a whole number of steps, 1 or more, but got {steps!r}.")
    models = model if isinstance(model, (list, tuple)) else [model]
    return _groups(loader, [wrapper for each in models for wrapper in _wrappers(each)], int(steps))
