"""The rendezvous: reaching a job's store, and finding out who has arrived and who has not."""

import contextlib
import dataclasses
import errno
import json
import math
import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal, NamedTuple

import torch.distributed as dist

from safeddp.errors import LaunchError, SafeDDPError
from safeddp.session.endpoints import Endpoint
from safeddp.session.options import Timeouts
from safeddp.system import network
from safeddp.utils import timing
from safeddp.utils.logging import log
from safeddp.utils.messages import name_ranks
from safeddp.utils.threads import start_thread

_ALL_ARRIVED = "all came"

# Kept for the life of the process: a later launch uses the same store, and a peer may need it after this rank is done.
_stores: dict[Endpoint, tuple[dist.Store, Endpoint]] = {}
_met_at: set[tuple[Endpoint, str]] = set()


class Round(NamedTuple):
    endpoint: Endpoint  # where the store turned out to be
    store: dist.Store  # with keys of this round's own
    entries: list[Any]


class _Wait:
    """Polling that gives one notice, and then gives up."""

    def __init__(self, timeouts: Timeouts, gives_notice: bool, is_repeat: bool = False) -> None:
        """A repeat rendezvous uses `timeout`, not `join_timeout`: the peers exist, and may still be busy."""
        self._limit = (timeouts.timeout if is_repeat else min(timeouts.join_timeout, timeouts.timeout)).total_seconds()
        notice = min(timeouts.warn_after.total_seconds(), math.inf if is_repeat else timing.JOIN_NOTICE)
        self._notice = notice if gives_notice else self._limit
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
            # MASTER_ADDR=localhost on rank 0 does not show that the others are here: Kubeflow sets it so.
            store = network.serve_store(
                endpoint.hosts[0] if endpoint.is_local else None, port, timedelta(seconds=timing.JOIN_STORE_REQUEST)
            )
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


class _Attempt:
    """Connects in the background, since whatever listens there may be no store, and never answer."""

    def __init__(self, address: network.Address) -> None:
        self.store: dist.Store | None = None
        self._began = time.monotonic()
        self._thread = start_thread("connect", lambda: self._connect(address), "the job's store may not be found")
        self._thread.join(2 * timing.POLL)

    def _connect(self, address: network.Address) -> None:
        with contextlib.suppress(RuntimeError):
            self.store = dist.TCPStore(*address, timeout=timedelta(seconds=timing.JOIN_RETRY))

    def may_be_repeated(self) -> bool:
        return not self._thread.is_alive() and time.monotonic() > self._began + timing.JOIN_RETRY


def _find(endpoint: Endpoint, wait: _Wait) -> tuple[dist.Store, network.Address]:
    addresses = [(host, port) for host in endpoint.hosts for port in endpoint.ports]
    attempts: dict[network.Address, _Attempt] = {}
    while True:
        answers = network.probe(address for address in addresses if address not in attempts)
        attempts.update({address: _Attempt(address) for address, answer in answers.items() if answer == "open"})
        for address, attempt in list(attempts.items()):
            try:
                if attempt.store is None:
                    if attempt.may_be_repeated():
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


def announce(endpoint: Endpoint, error: SafeDDPError) -> SafeDDPError:
    """Tell the ranks that wait at the rendezvous that this node's ranks will not come. Return the error."""
    with contextlib.suppress(RuntimeError, KeyError):
        store = _stores[endpoint][0]
        store.compare_set(_giving_up_key(store), "", f"Another node could not start. {error}")
    time.sleep(timing.ERROR_LINGER)
    return error


def _name(indices: list[int], each: int) -> str:
    names = name_ranks(index * each + offset for index in indices for offset in range(each))
    return names if each == 1 else f"{name_ranks(indices).replace('rank', 'node')} ({names})"


@dataclasses.dataclass
class Participant:
    """A task or rank that comes to a rendezvous, and the entry that it gives the others.

    Participant 0 opens each round and closes it. A store outlives a round, as under a torchrun that restarts, or when
    one program follows another. So the others join only a round that is open, and leave only one that 0 has closed.
    """

    topic: Literal["tasks", "ranks"]
    index: int
    count: int
    entry: Callable[[Endpoint], object]
    each: int = 1  # ranks that it stands for

    def meet(self, endpoint: Endpoint, timeouts: Timeouts, gives_notice: bool) -> Round:
        wait = _Wait(timeouts, gives_notice, (endpoint, self.topic) in _met_at)
        log.debug("rendezvous of %d %s at %s", self.count, self.topic, endpoint)
        while True:
            shared, found = _reach(endpoint, self.index == 0, wait)
            self._has_arrived = False
            try:
                store = (
                    self._open_round(shared, found, wait)
                    if self.index == 0
                    else self._join_open_round(shared, found, wait)
                )
                entries = store.multi_get([f"entries/{index}" for index in range(self.count)])
            except RuntimeError:
                for key in (endpoint, found):
                    _stores.pop(key, None)
                if self._has_arrived:
                    raise LaunchError(
                        f"The job's store at {found} went away. The first node's output says why."
                    ) from None
                wait.pause(lambda: _no_answer(endpoint))  # that store was the previous program's
            else:
                _met_at.add((endpoint, self.topic))
                log.debug("all %s have arrived at %s", self.topic, found)
                return Round(found, store, list(map(json.loads, entries)))

    def _arrive(self, store: dist.Store, endpoint: Endpoint) -> None:
        self._has_arrived = True
        store.set(f"entries/{self.index}", json.dumps(self.entry(endpoint)))
        store.add("arrived", 1)

    def _pause(self, shared: dist.Store, store: dist.Store | None, endpoint: Endpoint, wait: _Wait) -> None:
        def missing() -> str:
            absent = [each for each in range(self.count) if store and not store.check([f"entries/{each}"])]
            return f"{_name(absent or [0], self.each)} had not arrived at {endpoint}."

        if self.topic == "ranks" and shared.check([key := _giving_up_key(shared)]):
            raise LaunchError(shared.get(key).decode())
        wait.pause(missing)

    def _open_round(self, shared: dist.Store, endpoint: Endpoint, wait: _Wait) -> dist.Store:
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
            time.sleep(timing.ERROR_LINGER)
            raise
        store.set("closed", _ALL_ARRIVED)
        return store

    def _join_open_round(self, shared: dist.Store, endpoint: Endpoint, wait: _Wait) -> dist.Store:
        seen, joined = 0, None
        while True:
            if joined is not None and joined.check(["closed"]):
                if (outcome := joined.get("closed").decode()) != _ALL_ARRIVED:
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
            if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # this rank claimed it before a restart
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
