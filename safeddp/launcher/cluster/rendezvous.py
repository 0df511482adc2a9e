"""Reaching a job's store, and finding out who has come and who has not."""

import contextlib
import dataclasses
import errno
import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal, NamedTuple

import torch.distributed as dist

from safeddp.errors import LaunchError
from safeddp.launcher.cluster.environments import Endpoint
from safeddp.launcher.placement import Timeouts
from safeddp.system import network
from safeddp.utils.messages import name_ranks

_ALL_CAME = "all came"
NOTICE_SECONDS = 30
RETRY_SECONDS = 10  # for a port on which something other than a store answered
LINGER_SECONDS = 0.5  # for the others to read why, before the store's process ends

# Kept for the life of the process: a later launch uses the same store, and a peer may need it after this rank is done.
_stores: dict[Endpoint, tuple[dist.Store, Endpoint]] = {}
_met_at: set[tuple[Endpoint, str]] = set()


class Meeting(NamedTuple):
    endpoint: Endpoint  # where the store turned out to be
    store: dist.Store  # with keys of this meeting's own
    entries: list[Any]


class _Wait:
    """Polling that gives one notice, and then gives up."""

    def __init__(self, timeouts: Timeouts, speaks: bool, again: bool = False) -> None:
        """Those who meet `again` are known to exist, and may have work to finish first."""
        self._limit = (timeouts.timeout if again else min(timeouts.join_timeout, timeouts.timeout)).total_seconds()
        self._notice = (
            min(timeouts.warn_after.total_seconds(), math.inf if again else NOTICE_SECONDS) if speaks else self._limit
        )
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


def _serve(endpoint: Endpoint) -> tuple[dist.Store, network.Address]:
    for port in endpoint.ports:
        try:
            store = network.serve_store(endpoint.hosts[0], port, timedelta(seconds=60))
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise LaunchError(f"Rank 0 cannot listen at {endpoint}: {error}. Check MASTER_ADDR.") from None
        else:
            store.set(f"safeddp/job/{endpoint.job}", "")
            return store, (endpoint.hosts[0] if len(endpoint.hosts) == 1 else network.LOOPBACK, port)
    raise LaunchError(
        f"Rank 0 cannot listen at {endpoint}: the port is taken, perhaps by another job, or by a second process that "
        "was told it is rank 0. Choose another port."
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


def _find(endpoint: Endpoint, wait: _Wait) -> tuple[dist.Store, network.Address]:
    addresses = [(host, port) for host in endpoint.hosts for port in endpoint.ports]
    attempts: dict[network.Address, _Attempt] = {}
    while True:
        answers = network.probe(address for address in addresses if address not in attempts)
        attempts.update({address: _Attempt(address) for address, answer in answers.items() if answer == "open"})
        for address, attempt in list(attempts.items()):
            try:
                if attempt.store is None:
                    if not attempt.is_alive() and time.monotonic() > attempt.began + RETRY_SECONDS:
                        del attempts[address]
                elif not endpoint.job or attempt.store.check([f"safeddp/job/{endpoint.job}"]):
                    return attempt.store, address
            except RuntimeError:  # another job's store, which has ended
                del attempts[address]
        wait.pause(lambda: _no_answer(endpoint))


def _no_answer(endpoint: Endpoint) -> str:
    unknown = all(network.address_towards(host) is None for host in endpoint.hosts)
    return f"rank 0 had not answered at {endpoint}." + " That host is unknown here, or no route leads to it." * unknown


def _reach(endpoint: Endpoint, is_first: bool, wait: _Wait) -> tuple[dist.Store, Endpoint]:
    if endpoint not in _stores:
        store, (host, port) = _serve(endpoint) if is_first and not endpoint.served else _find(endpoint, wait)
        found = dataclasses.replace(endpoint, hosts=(host,), ports=(port,), served=True)
        _stores[endpoint] = _stores[found] = store, found
    return _stores[endpoint]


def _giving_up_key(store: dist.Store) -> str:
    return f"safeddp/gave up/{store.add('safeddp/tasks', 0)}"


def give_up(endpoint: Endpoint, error: Exception) -> None:
    """Tell the ranks of the tasks that have just met that they wait in vain for this one's."""
    with contextlib.suppress(RuntimeError, KeyError):
        store = _stores[endpoint][0]
        store.compare_set(_giving_up_key(store), "", f"Another node could not start. {error}")
    time.sleep(LINGER_SECONDS)


def _name(members: list[int], each: int) -> str:
    names = name_ranks(member * each + offset for member in members for offset in range(each))
    return names if each == 1 else f"{name_ranks(members).replace('rank', 'node')} ({names})"


@dataclasses.dataclass
class Participant:
    """A task or rank that comes to a meeting, and what it tells the others.

    Member 0 opens each meeting and closes it. A store outlives one, as under a torchrun that restarts, or when one
    program follows another, so the others join only a meeting that is open, and leave only one that member 0 closes.
    """

    topic: Literal["tasks", "ranks"]
    index: int
    count: int
    entry: Callable[[Endpoint], Any]
    each: int = 1  # ranks that it stands for

    def meet(self, endpoint: Endpoint, timeouts: Timeouts, speaks: bool) -> Meeting:
        wait = _Wait(timeouts, speaks, (endpoint, self.topic) in _met_at)
        while True:
            shared, found = _reach(endpoint, self.index == 0, wait)
            self._has_come = False
            try:
                store = self._host(shared, found, wait) if self.index == 0 else self._attend(shared, found, wait)
                entries = store.multi_get([f"entries/{member}" for member in range(self.count)])
            except RuntimeError:
                for key in (endpoint, found):
                    _stores.pop(key, None)
                if self._has_come:
                    raise LaunchError(
                        f"The job's store at {found} went away. The first node's output says why."
                    ) from None
                wait.pause(lambda: _no_answer(endpoint))  # it was the last program's
            else:
                _met_at.add((endpoint, self.topic))
                return Meeting(found, store, list(map(json.loads, entries)))

    def _arrive(self, store: dist.Store, endpoint: Endpoint) -> None:
        self._has_come = True
        store.set(f"entries/{self.index}", json.dumps(self.entry(endpoint)))
        store.add("arrived", 1)

    def _pause(self, shared: dist.Store, store: dist.Store | None, endpoint: Endpoint, wait: _Wait) -> None:
        def missing() -> str:
            absent = [each for each in range(self.count) if store and not store.check([f"entries/{each}"])]
            return f"{_name(absent or [0], self.each)} had not arrived at {endpoint}."

        if self.topic == "ranks" and shared.check([key := _giving_up_key(shared)]):
            raise LaunchError(shared.get(key).decode())
        wait.pause(missing)

    def _host(self, shared: dist.Store, endpoint: Endpoint, wait: _Wait) -> dist.Store:
        store = dist.PrefixStore(f"safeddp/{self.topic}/{shared.add(f'safeddp/{self.topic}', 1)}", shared)
        store.set("count", str(self.count))
        self._arrive(store, endpoint)
        try:
            while store.add("arrived", 0) < self.count:
                if store.check(["closed"]):
                    raise LaunchError(store.get("closed").decode())
                self._pause(shared, store, endpoint, wait)
        except LaunchError as error:
            store.set("closed", str(error))
            time.sleep(LINGER_SECONDS)
            raise
        store.set("closed", _ALL_CAME)
        return store

    def _attend(self, shared: dist.Store, endpoint: Endpoint, wait: _Wait) -> dist.Store:
        seen, joined = 0, None
        while True:
            if joined is not None and joined.check(["closed"]):
                if (outcome := joined.get("closed").decode()) != _ALL_CAME:
                    raise LaunchError(outcome)
                return joined
            if (latest := shared.add(f"safeddp/{self.topic}", 0)) != seen:
                store = dist.PrefixStore(f"safeddp/{self.topic}/{latest}", shared)
                if store.check(["count"]) and not (joined is not None and joined.check(["closed"])):
                    seen, joined = latest, store if self._join(store, endpoint) else None
            self._pause(shared, joined, endpoint, wait)

    def _join(self, store: dist.Store, endpoint: Endpoint) -> bool:
        own = _name([self.index], self.each)
        if store.check(["closed"]):
            return False
        if store.add(f"claims/{self.index}", 1) > 1:
            if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # by this rank, before a restart
                return False
            raise LaunchError(
                f"Two processes came to {endpoint} as {own}. Give each node its own number, and each job its own port."
            )
        if (count := int(store.get("count"))) != self.count:
            reason = f"The world size is {self.count} for {own}, but {count} for rank 0. Give every node the same."
            store.set("closed", reason)
            raise LaunchError(reason)
        self._arrive(store, endpoint)
        return True
