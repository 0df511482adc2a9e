"""The store on rank 0 through which ranks with no common supervisor hear of each other. It holds only JSON."""

import contextlib
import json
import threading
import time
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from safeddp.errors import DesyncError, LaunchError, SafeDDPError, WorkerError
from safeddp.monitor.local.watcher import TICK_SECONDS
from safeddp.system import network

VERDICT, NOTHING = "verdict", "null"
POSTS_PER_SECOND = 1000  # of all ranks together


class StatusStore(NamedTuple):
    host: str
    port: int
    token: str
    world_size: int
    node: int = 0  # the first rank on this one
    nodes: int = 1

    @property
    def tick(self) -> float:
        """Seconds between a rank's posts."""
        return max(TICK_SECONDS, self.world_size / POSTS_PER_SECOND)

    def connect(self, timeout: timedelta) -> dist.Store | None:
        address = self.host, self.port
        if network.probe([address], timeout.total_seconds())[address] != "open":  # torch would retry, and loudly
            return None
        return dist.PrefixStore(self.token, dist.TCPStore(*address, timeout=timeout))

    def acknowledge(self, store: dist.Store) -> None:
        """Say that this node has the verdict."""
        if self.node and store.add(f"heard/{self.node}", 1) == 1:
            store.add("heard", 1)

    def announce(self, error: SafeDDPError) -> SafeDDPError:
        """Make `error` the job's verdict unless it has one, give all ranks time to read it, and return the verdict."""
        found = [error]

        def post() -> None:
            with contextlib.suppress(RuntimeError, ValueError):
                if (store := self.connect(timedelta(seconds=2))) is not None:
                    found.append(decode(json.loads(store.compare_set(VERDICT, NOTHING, json.dumps(encode(error))))))
                    self.acknowledge(store)
                    if self.node == 0:  # the board is on this node, whose ranks end next
                        self._linger(store)

        thread = threading.Thread(target=post, daemon=True)  # a store behind a cut link never answers
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts none at exit
            post()
        else:
            thread.join(3 + 15 * self.tick)
        return found[-1]

    def _linger(self, store: dist.Store) -> None:
        time.sleep(3 * self.tick)
        for _ in range(10):
            if store.add("heard", 0) >= self.nodes - 1:
                return
            time.sleep(self.tick)


def encode(error: SafeDDPError) -> list[Any]:
    return [type(error).__name__, str(error), getattr(error, "rank", None)]


def decode(fields: list[Any]) -> SafeDDPError:
    kind, text, rank = fields
    if kind == "WorkerError":
        return WorkerError(text, rank)
    return LaunchError(text) if kind == "LaunchError" else DesyncError(text)
