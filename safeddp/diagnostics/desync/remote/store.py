"""The store on rank 0 through which ranks with no common supervisor hear of each other. It holds only JSON."""

import contextlib
import json
import time
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from safeddp.distributed.job_errors import decode, encode
from safeddp.errors import SafeDDPError
from safeddp.system import network
from safeddp.utils import timing
from safeddp.utils.threads import start_thread

VERDICT, NOTHING = "verdict", "null"


class StatusStore(NamedTuple):
    """Where the store is, as one node reaches it. The supervisor gets a copy, to announce a failure there."""

    host: str
    port: int
    token: str
    world_size: int
    node: int = 0  # this node's lowest rank
    nodes: int = 1

    @property
    def tick(self) -> float:
        """Seconds between a rank's posts."""
        return max(timing.TICK, self.world_size / timing.POSTS_PER_SECOND)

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
                if (store := self.connect(timedelta(seconds=timing.ANNOUNCE_CONNECT))) is not None:
                    verdict = json.loads(store.compare_set(VERDICT, NOTHING, json.dumps(encode(error))))
                    found.append(error if verdict == encode(error) else decode(verdict))  # which has no __cause__
                    self.acknowledge(store)
                    if self.node == 0:  # the store is on this node, whose ranks end next
                        self._linger(store)

        try:  # in a thread, since a store behind a cut link never answers
            thread = start_thread("announce", post, "the other nodes will take this one for lost")
        except RuntimeError:  # Python 3.12 starts none at exit
            post()
        else:
            thread.join(timing.ANNOUNCE_CONNECT + 1 + 15 * self.tick)  # which covers _linger
        return found[-1]

    def _linger(self, store: dist.Store) -> None:
        time.sleep(3 * self.tick)
        for _ in range(10):
            if store.add("heard", 0) >= self.nodes - 1:
                return
            time.sleep(self.tick)
