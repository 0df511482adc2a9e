"""Sending a batch from a DataLoader worker to the loop, as a few slabs and one short message."""

import errno
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from safeddp.data.transport.serialize import Block, Packed, pack, tensor_over, unpack
from safeddp.data.transport.slabs import Pool, Slab, SlabMappings, SlabRef
from safeddp.data.workers.failures import LoaderError

# A block from LARGE bytes up gets a slab of its own, and is not copied again. The others travel in one bundle and are
# copied out of it, so that a kept loss, which keeps its batch's metadata, holds no slab.
LARGE = 128 * 1024
MAX_OWN_SLABS = 8
MAX_IN_PIPE = 32 * 1024  # with the pickle, this still fits a pipe's buffer, so that the worker need not wait


class BatchMessage(NamedTuple):
    """What crosses the loader's queue. Unpickling it gives the batch."""

    receiver: int
    worker: int
    packed: Packed
    places: list[SlabRef | tuple[int, int]]  # for each block: its own slab, or its range in the bundle
    bundle: SlabRef | bytes
    slabs_in_use: list[int]

    def __reduce__(self) -> Any:
        return _open, tuple(self)


class Receiver:
    """The training process's side. Its loader's iterator holds it, so the slabs go when that does."""

    def __init__(self) -> None:
        self.mappings: dict[int, SlabMappings] = defaultdict(SlabMappings)
        _receivers[id(self)] = self


_receivers: "weakref.WeakValueDictionary[int, Receiver]" = weakref.WeakValueDictionary()


def _open(*fields: Any) -> Any:
    message = BatchMessage(*fields)
    try:
        mappings = _receivers[message.receiver].mappings[message.worker]
        try:
            own = [mappings.receive(place) if isinstance(place, SlabRef) else None for place in message.places]
            bundle = message.bundle
            memory = mappings.receive(bundle) if isinstance(bundle, SlabRef) else np.frombuffer(bundle, np.uint8)
            blocks = [
                memory[place[0] : place[1]].copy() if block is None else block
                for block, place in zip(own, message.places, strict=True)
            ]
            mappings.keep_only(message.slabs_in_use)
        except (OSError, EOFError, MemoryError) as error:
            raise _explain(error, "receive a batch") from error
        return unpack(message.packed, blocks)
    except Exception:  # raised here, it would end the pin-memory thread with no cause given
        return torch._utils.ExceptionWrapper(where=f"while receiving a batch from DataLoader worker {message.worker}")


def _explain(error: BaseException, doing: str) -> LoaderError:
    code = errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", None)
    if code in (errno.ENOMEM, errno.ENOSPC):
        cause = (
            "memory ran out. Lower batch_size, num_workers or prefetch_factor, or ask for more (see `ulimit -v` too)"
        )
    elif code == errno.EFBIG:
        cause = "it is larger than `ulimit -f` allows, which holds for shared memory too"
    elif code in (errno.EMFILE, errno.ENFILE):
        cause = "this process has no descriptor left. Batches hold none, so look for files that are left open"
    else:
        cause = f"the worker has probably ended ({error!r})"
    return LoaderError(f"The DataLoader cannot {doing}: {cause}.")


class Sender:
    """A worker's side."""

    def __init__(self, receiver: int, worker: int, prefetch: int) -> None:
        self._receiver, self._worker = receiver, worker
        self._pool = Pool(max_age=2 * prefetch + 4)
        self._filled: dict[int, Slab] | None = None  # by address, while a batch is being collated

    def _take(self, size: int) -> tuple[Slab, np.ndarray]:
        try:
            return self._pool.take(size)
        except OSError as error:
            raise _explain(error, f"send {size / 2**20:.0f} MiB of a batch") from error

    def new_storage(self, size: int) -> torch.UntypedStorage:
        """Return memory to collate into. A large tensor is made straight in the slab that will carry it."""
        if self._filled is None or size < LARGE or len(self._filled) == MAX_OWN_SLABS:
            return torch.UntypedStorage(size, device="cpu")
        slab, memory = self._take(size)
        self._filled[memory.ctypes.data] = slab
        return tensor_over(memory).untyped_storage()

    def collate(self, collate_fn: Callable[[Any], Any], samples: object) -> BatchMessage:
        self._pool.next_batch()
        filled = self._filled = {}
        try:
            batch = collate_fn(samples)
        finally:
            self._filled = None
        try:
            packed, blocks = pack(batch)
        except Exception as error:
            # The queue's own thread would drop the batch, and the loop would wait for ever:
            # https://github.com/pytorch/pytorch/issues/142884
            raise LoaderError(
                f"A batch cannot be pickled, so it cannot leave its worker: {type(error).__name__}: {error}. Return "
                "tensors, arrays and plain values from the dataset and collate_fn, or use num_workers=0."
            ) from error
        return self._wrap(packed, blocks, filled)

    def _wrap(self, packed: Packed, blocks: list[Block], filled: dict[int, Slab]) -> BatchMessage:
        own: dict[int, tuple[Slab, Any]] = {}  # the memory is held, or the next take() would find the slab free
        places: list[Any] = []
        total = 0
        for index, block in enumerate(blocks):
            if block.address in filled:
                own[index] = filled.pop(block.address), None
            elif block.size >= LARGE and len(own) < MAX_OWN_SLABS:
                own[index] = self._take(block.size)
                own[index][1][:] = np.frombuffer(block.view(), np.uint8)
            else:
                total += block.size
            places.append((total - block.size, total))
        rest = [block.view() for index, block in enumerate(blocks) if index not in own and block.size]
        bundle: SlabRef | bytes
        if total <= MAX_IN_PIPE:
            bundle = b"".join(rest)
        else:
            slab, memory = self._take(total)
            np.concatenate([np.frombuffer(view, np.uint8) for view in rest], out=memory)
            bundle = slab.send(total)
        for index, (slab, _) in own.items():
            places[index] = slab.send(blocks[index].size)
        return BatchMessage(self._receiver, self._worker, packed, places, bundle, self._pool.numbers())
