"""Telling a rank that is lost from one that is busy.

A rank whose posts have stopped may only be holding the GIL. So each rank listens on a liveness socket, where the
kernel accepts connections for as long as the process lives and its node can be reached.
"""

import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

from safeddp.errors import WorkerError
from safeddp.system import network
from safeddp.utils import timing
from safeddp.utils.messages import name_ranks


class Peer(NamedTuple):
    host: str
    address: network.Address  # of its liveness socket


class Heartbeats:
    def __init__(self, peers: Mapping[int, Peer], watched: Collection[int], tick: float, lost_after: float) -> None:
        """Only `watched` ranks are checked. A report also names the other `peers` that were lost with them."""
        self._peers, self._tick, self.lost_after = dict(peers), tick, lost_after
        self._quiet = dict.fromkeys(watched, 0.0)
        self._beats: dict[int, int] = {}
        # A rank that has left properly refuses too, so rank 0 reads the statuses again before it calls one lost.
        self.needs_readings, self.readings = False, 0
        self._refused_at: dict[int, int] = {}
        self._last_check = time.monotonic()
        # A firewall refuses too, so a refusal counts only from a socket that has answered before.
        self._answered = {rank for rank, answer in self._probe(peers).items() if answer == "open"}

    def _probe(self, ranks: Collection[int]) -> dict[int, network.Answer]:
        addresses = {rank: peer.address for rank, peer in list(self._peers.items()) if rank in ranks}
        answers = network.probe(addresses.values())
        return {rank: answers[address] for rank, address in addresses.items()}

    def heard(self, rank: int, beat: int) -> None:
        if self._beats.get(rank) != beat and rank in self._quiet:
            self._beats[rank], self._quiet[rank] = beat, 0

    def forget(self, rank: int) -> None:
        self._peers.pop(rank, None)

    def check(self) -> WorkerError | None:
        now = time.monotonic()
        # Capped, since this process may itself have been stopped, and then could not have heard them.
        passed, self._last_check = min(now - self._last_check, self._tick + 1.1), now
        for rank in self._quiet:
            self._quiet[rank] += passed
        answers = self._probe({rank for rank, quiet in self._quiet.items() if quiet >= timing.QUIET_TICKS * self._tick})
        gone, silent = [], []
        for rank, answer in answers.items():
            if answer == "open":
                self._quiet[rank] = -timing.BUSY_PROBE_INTERVAL
            elif rank in self._peers and self._quiet[rank] > 0:  # no heartbeat came during the probe
                if answer == "refused" and rank in self._answered:
                    if self.readings >= self._refused_at.setdefault(rank, self.readings) + 2 * self.needs_readings:
                        gone.append(rank)
                elif self._quiet[rank] >= self.lost_after:
                    silent.append(rank)
        found = [rank for rank in gone or silent if rank in self._peers]
        return self._report(found, bool(gone)) if found else None

    def _report(self, found: list[int], ended: bool) -> WorkerError:
        peers = dict(self._peers)
        lost = {*found, *(rank for rank, answer in self._probe(self._answered).items() if answer != "open")} & {*peers}
        hosts = ", ".join(dict.fromkeys(f"{peers[rank].host} ({peers[rank].address[0]})" for rank in sorted(lost)))
        if ended:
            cause = "The process ended with no report, as after a crash, a kill or a memory limit. See its own output."
        else:
            cause = (
                f"Nothing has answered there for {self._quiet[found[0]]:.0f} s, so the node is down or the network is "
                "cut. If outages this long are to be sat out, raise lost_after."
            )
        return WorkerError(f"The job lost {name_ranks(lost or found)} on {hosts}. {cause}", min(lost or found))
