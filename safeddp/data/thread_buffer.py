"""A train_loader inside MONAI's ThreadBuffer, whose thread takes batches before the loop has trained on them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from safeddp.patching import patches


def thread_buffer_keeps_position(module: ModuleType) -> AbstractContextManager[None]:
    def iterate(original: Any, buffer: Any, /) -> Any:
        loader = buffer.src
        if not hasattr(type(loader), "pass_through"):  # only a TrainLoader has that
            return original(buffer)

        def prefetched(batches: Iterator[Any]) -> Iterator[Any]:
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

    return patches.wrapped(module.ThreadBuffer, "__iter__", iterate)
