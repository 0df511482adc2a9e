"""The pipes through which the supervisor hears from its ranks."""

import contextlib
import os
import selectors
from collections.abc import Callable


class Pipes:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def open(self, receiver: Callable[[bytes], None], write_ends: contextlib.ExitStack) -> int:
        """Return the write end of a new one, which `write_ends` closes."""
        read_end, write_end = os.pipe()
        self._selector.register(read_end, selectors.EVENT_READ, receiver)
        write_ends.callback(os.close, write_end)
        return write_end

    def read(self, timeout: float) -> bool:
        events = self._selector.select(timeout)
        for key, _ in events:
            chunk = os.read(key.fd, 1 << 20)
            if chunk:
                key.data(chunk)
            else:
                self._selector.unregister(key.fd)
                os.close(key.fd)
        return bool(events)

    def drain(self) -> None:
        """Read what the pipes hold now. The bound is for a rank that never stops printing."""
        for _ in range(32):
            if not self.read(0):
                return

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            os.close(key.fd)
        self._selector.close()
