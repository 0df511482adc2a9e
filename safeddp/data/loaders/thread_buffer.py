"""Protections for MONAI's ThreadBuffer, whose thread takes a loader's batches ahead of the loop."""

from collections.abc import Iterator
from typing import Any

from safeddp.patching.patcher import Function, Patcher


def raise_thread_errors(patch: Patcher) -> None:
    """ThreadBuffer lets an error end its thread, and the loop then takes the epoch for finished."""

    from monai.data.thread_buffer import ThreadBuffer

    def fill(original: Function, buffer: Any, /) -> None:
        try:
            original(buffer)
        except Exception as error:
            vars(buffer)["_safeddp_error"] = error

    def iterate(original: Function, buffer: Any, /) -> Iterator[object]:
        yield from original(buffer)
        if "_safeddp_error" in vars(buffer):
            raise vars(buffer).pop("_safeddp_error")

    patch.wrap(ThreadBuffer, "enqueue_values", fill)
    patch.wrap(ThreadBuffer, "__iter__", iterate)


def keep_loader_position(patch: Patcher) -> None:
    """Have a train_loader count a batch as done when it leaves the buffer, not when it enters."""

    from monai.data.thread_buffer import ThreadBuffer

    def iterate(original: Function, buffer: Any, /) -> object:
        loader = buffer.src
        if not hasattr(type(loader), "pass_through"):  # only a TrainLoader has that
            return original(buffer)

        def prefetched(batches: Iterator[object]) -> Iterator[object]:
            while not buffer.buffer.empty():  # left by a pass that stopped early
                buffer.buffer.get()
            buffer.src = batches
            try:
                for batch in original(buffer):
                    buffer.src = loader  # the thread has its source by now
                    yield batch
            finally:
                buffer.src = loader

        return loader.pass_through(prefetched)

    patch.wrap(ThreadBuffer, "__iter__", iterate)
