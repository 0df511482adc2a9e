"""Reaching a job's store, and finding out who has come and who has not."""

import contextlib
import dataclasses
import errno
import json
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from safeddp import network
from safeddp.errors import LaunchError
from safeddp.launcher.clusters import Venue
from safeddp.launcher.placement import Patience
from safeddp.messages import name_ranks

NOTICE_SECONDS = 30
RETRY_SECONDS = 10  # for a port on which something other than a store answered
LINGER_SECONDS = 0.5  # for the others to read why, before the store's process ends

# Kept for the life of the process: a later launch uses the same store, and a peer may need it after this rank is done.
_stores: dict[Venue, tuple[dist.Store, Venue]] = {}
_meetings: Counter[Venue] = Counter()


class Meeting(NamedTuple):
    """One use of a job's store."""

    venue: Venue
    name: str


def next_meeting(venue: Venue) -> Meeting:
    _meetings[venue] += 1
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives a restart
    return Meeting(venue, f"safeddp/{attempt}/{_meetings[venue]}")


class _Wait:
    """Polling that gives one notice, and then gives up."""

    def __init__(self, patience: Patience, speaks: bool) -> None:
        self._limit = min(patience.join_timeout, patience.timeout).total_seconds()
        self._notice = min(patience.warn_after.total_seconds(), NOTICE_SECONDS) if speaks else self._limit
        self._start = time.monotonic()

    def pause(self, state: Callable[[], str]) -> None:
        waited = time.monotonic() - self._start
        if waited >= self._limit:
            raise LaunchError(
                f"After {self._limit:g} s, {state()} Check that every node started the script and can reach that "
                "address, or name another in MASTER_ADDR. If a node needs longer, raise join_timeout."
            )
        if waited >= self._notice:
            self._notice = self._limit
            print(f"safeddp: after {waited:.0f} s, {state()} The job goes on waiting.", file=sys.stderr, flush=True)
        time.sleep(min(0.005 + waited / 20, 0.25))


def _serve(venue: Venue) -> tuple[dist.Store, network.Address]:
    for port in venue.ports:
        try:
            store = network.serve_store(venue.hosts[0], port, timedelta(seconds=60))
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise LaunchError(f"Rank 0 cannot listen at {venue}: {error}. Check MASTER_ADDR.") from None
        else:
            store.set(f"safeddp/job/{venue.job}", "")
            return store, (venue.hosts[0] if len(venue.hosts) == 1 else network.LOOPBACK, port)
    raise LaunchError(
        f"Rank 0 cannot listen at {venue}: the port is taken, perhaps by another job, or by a second process that was "
        "told it is rank 0. Choose another port."
    )


class _Attempt(threading.Thread):
    """Connects in the background, since whatever listens there may be no store, and never answer."""

    def __init__(self, address: network.Address) -> None:
        super().__init__(name="safeddp-connect", daemon=True)
        self.address, self.began = address, time.monotonic()
        self.store: dist.Store | None = None
        self.start()
        self.join(0.1)

    def run(self) -> None:
        with contextlib.suppress(RuntimeError):
            self.store = dist.TCPStore(*self.address, timeout=timedelta(seconds=RETRY_SECONDS))


def _find(venue: Venue, wait: _Wait) -> tuple[dist.Store, network.Address]:
    addresses = [(host, port) for host in venue.hosts for port in venue.ports]
    attempts: dict[network.Address, _Attempt] = {}
    while True:
        answers = network.knock(address for address in addresses if address not in attempts)
        attempts.update({address: _Attempt(address) for address, answer in answers.items() if answer == "open"})
        for address, attempt in list(attempts.items()):
            try:
                if attempt.store is None:
                    if not attempt.is_alive() and time.monotonic() > attempt.began + RETRY_SECONDS:
                        del attempts[address]
                elif not venue.job or attempt.store.check([f"safeddp/job/{venue.job}"]):
                    return attempt.store, address
            except RuntimeError:  # another job's store, which has ended
                del attempts[address]
        wait.pause(lambda: _no_answer(venue))


def _no_answer(venue: Venue) -> str:
    unknown = all(network.address_towards(host) is None for host in venue.hosts)
    return f"rank 0 had not answered at {venue}." + " That host is unknown here, or no route leads to it." * unknown


def reach(venue: Venue, is_first: bool, patience: Patience, speaks: bool) -> tuple[dist.Store, Venue]:
    """Return the job's store, and the venue at which it turned out to be. The first task starts it."""
    if venue not in _stores:
        store, (host, port) = _serve(venue) if is_first and not venue.served else _find(venue, _Wait(patience, speaks))
        found = dataclasses.replace(venue, hosts=(host,), ports=(port,), served=True)
        _stores[venue] = _stores[found] = store, found
    return _stores[venue]


def give_up(meeting: Meeting, reason: str) -> None:
    """Tell those who wait at a meeting that they wait in vain."""
    with contextlib.suppress(RuntimeError):
        _stores[meeting.venue][0].compare_set(f"{meeting.name}/gave up", "", reason)
    time.sleep(LINGER_SECONDS)


def roll_call(
    meeting: Meeting, topic: str, index: int, count: int, entry: Any, patience: Patience, each: int = 1
) -> Any:
    """Return the entries of all `count` members, who stand for `each` ranks apiece. The store has been reached."""
    try:
        return _roll_call(meeting, topic, index, count, entry, _Wait(patience, speaks=index == 0), each)
    except RuntimeError:
        raise LaunchError(
            f"The job's store at {meeting.venue} went away before all had arrived. The first node's output says why."
        ) from None


def _name(members: list[int], each: int) -> str:
    names = name_ranks(member * each + offset for member in members for offset in range(each))
    return names if each == 1 else f"{name_ranks(members).replace('rank', 'node')} ({names})"


def _roll_call(meeting: Meeting, topic: str, index: int, count: int, entry: Any, wait: _Wait, each: int) -> list[Any]:
    shared = _stores[meeting.venue][0]
    store, gave_up = dist.PrefixStore(f"{meeting.name}/{topic}", shared), f"{meeting.name}/gave up"
    if store.add(f"claims/{index}", 1) > 1:  # perhaps of another job, which is then left in peace
        raise LaunchError(
            f"Two processes came to {meeting.venue} as {_name([index], each)}. Give each node its own number, and each "
            "job its own port."
        )

    def missing() -> str:
        absent = [member for member in range(count) if not store.check([str(member)])]
        return f"{_name(absent, each)} had not arrived at {meeting.venue}."

    try:
        first, its_count = json.loads(store.compare_set("count", "", json.dumps([index, count])))
        if its_count != count:
            raise LaunchError(
                f"The world size is {count} for {_name([index], each)}, but {its_count} for {_name([first], each)}. "
                "Give every node the same."
            )
        store.set(str(index), json.dumps(entry))
        store.add("arrived", 1)
        while store.add("arrived", 0) < count:
            if shared.check([gave_up]):
                raise LaunchError(shared.get(gave_up).decode())
            wait.pause(missing)
    except LaunchError as error:
        give_up(meeting, str(error))
        raise
    return [json.loads(text) for text in store.multi_get([str(member) for member in range(count)])]
