"""Watching a job whose ranks have no common supervisor: they post their status in a store, and rank 0 compares."""

import contextlib
import json
import secrets
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from safeddp.diagnostics.desync import reports
from safeddp.diagnostics.desync.local.recorder import History, Recorder
from safeddp.diagnostics.desync.notes import Notes
from safeddp.diagnostics.desync.remote.coordinator import Coordinator
from safeddp.diagnostics.desync.remote.heartbeat import Heartbeats, Peer
from safeddp.diagnostics.desync.remote.status import Answer, Reply, Status, progress_of
from safeddp.diagnostics.desync.remote.store import NOTHING, VERDICT, StatusStore
from safeddp.diagnostics.desync.reports import print_notice
from safeddp.distributed import collectives, job_errors, ranks
from safeddp.errors import DesyncError, SafeDDPError
from safeddp.patching import protections
from safeddp.system import network
from safeddp.utils import timing
from safeddp.utils.logging import log
from safeddp.utils.messages import name_ranks
from safeddp.utils.stacks import innermost_frame
from safeddp.utils.threads import start_thread

_FOREVER = timedelta(seconds=timing.STORE_REQUEST)


def _connect(host: str | None) -> tuple[StatusStore, dist.Store, socket.socket, dict[int, Peer]] | None:
    """Collective. Return the store's address, a connection to it, this rank's liveness socket, and its peers'."""
    (rank, size), topology = ranks.world(), collectives.topology()
    host = network.LOOPBACK if topology.nodes == 1 else network.numeric(host or topology.names[0])
    exposed = host if topology.nodes == 1 else None
    liveness_socket, token = network.listen(exposed), secrets.token_hex(8)
    liveness_socket.setblocking(False)
    store: Any = network.serve_store(exposed, 0, _FOREVER) if rank == 0 else None
    # Peers probe rank 0's TCPStore port, which accepts connections in C++, without the GIL.
    port = store.port if rank == 0 else liveness_socket.getsockname()[1]
    addresses, ports, tokens = zip(*collectives.share([network.address_towards(host), port, token]), strict=True)
    node = topology.node_of[rank]
    where = StatusStore(host if node else network.LOOPBACK, ports[0], tokens[0], size, node, topology.nodes)
    if rank == 0:
        store = dist.PrefixStore(token, store)
        keys = [VERDICT, *(f"{kind}/{each}" for kind in ("status", "reply") for each in range(size))]
        store.multi_set(keys, [NOTHING] * len(keys))
        store.check(keys[:1])  # a round trip, after which the keys surely exist
    else:
        with contextlib.suppress(RuntimeError):
            store = where.connect(timedelta(seconds=timing.STORE_CONNECT))
    cut_off = [each for each, connected in enumerate(collectives.share(store is not None)) if not connected]
    if cut_off:
        liveness_socket.close()
        protections.report_unavailable("job_watch", f"{name_ranks(cut_off)} cannot reach {host}:{ports[0]}.")
        return None
    log.debug("posting statuses to %s:%d", where.host, where.port)
    store.set_timeout(_FOREVER)
    hosts = [(each or "") if node else where.host for node, each in zip(topology.node_of, addresses, strict=True)]
    known = [each for each in (range(size) if rank == 0 else topology.peers(0)) if each != rank]
    peers = {each: Peer(topology.names[each], (hosts[each], ports[each])) for each in known}
    return where, store, liveness_socket, peers


def read_statuses(store: dist.Store, size: int) -> dict[int, Status]:
    texts = store.multi_get([f"status/{rank}" for rank in range(size)])
    return {rank: Status.loads(text) for rank, text in enumerate(texts) if text != NOTHING.encode()}


def post_replies(store: Any, coordinator: Coordinator, statuses: dict[int, Status], closing: str | None) -> None:
    replies = [
        json.dumps(coordinator.reply(rank, status)._replace(closing=closing)) for rank, status in statuses.items()
    ]
    store.multi_set([f"reply/{rank}" for rank in statuses], replies)


class StatusClient:
    """One thread carries statuses and replies. A second checks heartbeats, since a cut link blocks the first."""

    def __init__(
        self,
        recorder: Recorder,
        histories: Callable[[], list[History]],
        on_verdict: Callable[[SafeDDPError], None],
        notes: Notes,
    ) -> None:
        self._recorder, self._histories, self._on_verdict = recorder, histories, on_verdict
        self._status = Status(0, min(recorder.journals), {})  # holds the flags; the rest is read at each post
        self._notes = notes
        self._store: Any = None
        self._reply = Reply([])
        self._wake, self._done = threading.Event(), threading.Event()
        self._left_at: float | None = None
        self._coordinator: Coordinator | None = None

    def start(self, host: str | None, lost_after: float, warn_after: float, timeout: Callable[[], float]) -> bool:
        """Collective. `host` is rank 0's, if the job's own store tells it."""
        connected = _connect(host)
        if connected is None:
            return False
        self.status_store, self._store, self._liveness_socket, peers = connected
        self._notes.senders.update(range(self.status_store.world_size))
        self._first_store = self._store  # rank 0's is the server, which must outlive a broken connection
        if self._recorder.rank == 0:
            self._coordinator = Coordinator(self.status_store.tick, warn_after, timeout, print_notice)
        self._heartbeats = Heartbeats(peers, peers if self._coordinator else [0], self.status_store.tick, lost_after)
        dist.barrier(group=collectives.control_group())  # so that even a rank which dies at once has answered a probe
        self._heartbeats.needs_readings = self._coordinator is not None
        loss = "a desync, a failure or a loss on another node may go unreported"
        self._threads = [
            start_thread("status", self._post_statuses, loss, self._done.set),
            start_thread("heartbeat", self._check_heartbeats, loss, self._done.set),
        ]
        return True

    def _check_heartbeats(self) -> None:
        while not self._done.wait(self.status_store.tick):
            with contextlib.suppress(OSError):
                while True:
                    self._liveness_socket.accept()[0].close()
            error = self._heartbeats.check()
            if error is not None and not self._done.is_set():
                if not self._status.left:  # a rank that has finished is not harmed by the loss
                    self._on_verdict(error)
                self._done.set()

    def _post_statuses(self) -> None:
        beat = 0
        while not self._done.is_set():
            beat += 1
            try:
                error = self._after_rank_zero() if self._store is None else self._exchange(beat)
            except RuntimeError:
                error = None
                self._reconnect()
            except (ValueError, TypeError) as garbled:
                protections.report_unavailable("job_watch", f"its store holds what it cannot read: {garbled}")
                self._done.set()
                return
            if error is not None:
                self._on_verdict(error)
                self._done.set()
            self._wake.wait(self.status_store.tick / (1 if self._left_at is None else 10))
            self._wake.clear()

    def _reconnect(self) -> None:
        """Try until it works or the job is over. If the store is gone for good, Heartbeats reports rank 0 as lost."""
        while not self._done.is_set():
            with contextlib.suppress(RuntimeError):
                if (store := self.status_store.connect(timedelta(seconds=timing.STORE_RECONNECT))) is not None:
                    store.set_timeout(_FOREVER)
                    self._store = store
                    return
            if self._left_at is not None and time.monotonic() > self._left_at + self._heartbeats.lost_after:
                self._done.set()  # this rank has done its work, and cannot say so
            self._done.wait(self.status_store.tick)

    def _own_status(self, beat: int) -> Status:
        flags, journal = self._status, self._recorder.journal  # read first, so that a leaver's counts are final
        answer = self._answer(*self._reply.question) if self._reply.question else None
        groups = progress_of(self._histories(), dict(self._reply.agreed))
        _, blocked, unfinished, _, paused, still = journal.state()
        return flags._replace(
            beat=beat, groups=groups, blocked=blocked, answer=answer, unfinished=unfinished, paused=paused, still=still
        )

    def _answer(self, key: int, index: int) -> Answer:
        call, before = (self._recorder.journal.read(key, each) for each in (index, index - 1))
        frame = innermost_frame(self._recorder.main_thread)
        return Answer(
            key, index, call, bool(call and before and call.line == before.line), self._recorder.whereabouts(frame)
        )

    def _carry_notes(self, rank: int) -> None:
        notes, store = self._notes, self._store
        while notes.unsent:
            store.queue_push("notes", f"[{rank},{notes.unsent[0]}]")
            notes.unsent.popleft()  # only now, since the connection may have broken
        if rank == 0:
            for _ in range(store.queue_len("notes")):
                sender, note = json.loads(store.queue_pop("notes"))
                notes.received.append((sender, note))

    def _exchange(self, beat: int) -> SafeDDPError | None:
        rank, status = self._recorder.rank, self._own_status(beat)
        self._carry_notes(rank)
        self._store.set(f"status/{rank}", status.dumps())
        error = self._compare(self._coordinator, status) if self._coordinator else None
        reply, verdict = map(json.loads, self._store.multi_get([f"reply/{rank}", VERDICT]))
        self._heartbeats.heard(0, beat)
        if verdict:
            self.status_store.acknowledge(self._store)
            return job_errors.decode(verdict)
        if error:
            return error
        self._reply = Reply(*reply) if reply else self._reply
        for history in self._histories() if self._reply.doubted else ():
            if history.key in self._reply.doubted:
                history.doubted = dict(self._reply.agreed)[history.key]
        if self._coordinator is None and self._reply.closing:
            self._heartbeats.forget(0)
            self._store.set(f"status/{rank}", status._replace(saw_closing=True).dumps())
            self._store = None
        elif self._coordinator is None and self._may_go(status):
            self._done.set()
        return None

    def _may_go(self, status: Status) -> bool:
        """A rank stays a moment after its last collective, in case rank 0 has a question about it."""
        if not status.left or self._left_at is None:
            return False
        agreed = dict(self._reply.agreed)
        compared = all(agreed.get(key, 0) >= each.begun for key, each in status.groups.items())
        waited = time.monotonic() > self._left_at + 2 * timing.QUIET_TICKS * self.status_store.tick
        return ((compared and not self._notes.unsent) or waited) and self._reply.question is None

    def _compare(self, coordinator: Coordinator, own: Status) -> SafeDDPError | None:
        statuses = read_statuses(self._store, self.status_store.world_size)
        for rank, status in statuses.items():
            self._heartbeats.heard(rank, status.beat)
            if status.left or status.saw_closing:
                self._heartbeats.forget(rank)
            if status.lost_a_peer:
                self._expect_loss()
        self._heartbeats.readings += 1
        error = coordinator.look(statuses, time.monotonic())
        closing = own.dumps() if error is None and coordinator.question is None and self._may_go(own) else None
        post_replies(self._store, coordinator, statuses, closing)
        # A rank that found the store gone unannounced would take rank 0 for lost.
        if closing and sum(each.left or each.saw_closing for each in statuses.values()) == self.status_store.world_size:
            time.sleep(self.status_store.tick / 2)  # for those that are leaving too, and still asking
            self._done.set()
        return error

    def _after_rank_zero(self) -> SafeDDPError | None:
        """After rank 0 and its store have left, report any later collective in a group that it belonged to."""
        assert self._reply.closing
        last, has_left = Status.loads(self._reply.closing), self._status.left
        for history in self._histories():
            reached = last.groups.get(history.key)
            if reached is not None and history.count > reached.begun:
                if last.failure:
                    return job_errors.decode(last.failure)
                if last.finished:
                    calls = {0: reports.RETURNED, **history.calls(reached.begun)}
                    return DesyncError(reports.disagreement(calls, (), reached.begun, history.named_members))
        if has_left:
            self._done.set()
        return None

    def _expect_loss(self) -> None:
        self._heartbeats.lost_after = min(self._heartbeats.lost_after, 2 * timing.QUIET_TICKS * self.status_store.tick)

    def await_cause(self) -> None:
        """A peer's connection has closed. Wait for as long as it takes to learn why; a verdict ends the process."""
        self._status = self._status._replace(lost_a_peer=True)
        self._expect_loss()
        self._done.wait(timing.CAUSE_WAIT + 3 * timing.QUIET_TICKS * self.status_store.tick)

    @property
    def is_closing(self) -> bool:
        """Whether rank 0 has left, or is about to."""
        return self._reply.closing is not None

    def finish(self) -> None:
        """Say that this rank makes no more collectives, although it stays for now."""
        self._status = self._status._replace(finished=True)

    def leave(self, finished: bool, failure: SafeDDPError | None) -> None:
        histories = self._histories()
        self._histories = lambda: histories
        reason = job_errors.encode(failure) if failure else None
        self._status = self._status._replace(left=True, finished=finished, failure=reason)
        self._left_at = time.monotonic()
        self._wake.set()
        self._done.wait()
        self.close()

    def close(self) -> None:
        self._done.set()
        self._wake.set()
        for thread in self._threads:  # a thread that returns from torch while Python exits aborts the process
            thread.join(timing.THREAD_JOIN)
        self._liveness_socket.close()
        self._store = self._first_store = None
