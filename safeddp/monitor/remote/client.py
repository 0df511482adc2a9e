"""Watching a job whose ranks have no common supervisor: they post their status on a board, and rank 0 compares."""

import contextlib
import json
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from safeddp import ranks
from safeddp.errors import DesyncError, SafeDDPError
from safeddp.monitor import reports
from safeddp.monitor.local.recorder import Recorder, Stream
from safeddp.monitor.local.watcher import TICK_SECONDS, give_notice, stack_of
from safeddp.monitor.remote import store
from safeddp.monitor.remote.coordinator import Coordinator
from safeddp.monitor.remote.heartbeat import QUIET_TICKS, Heartbeats, Peer
from safeddp.monitor.remote.status import Answer, Reply, Status, progress_of
from safeddp.monitor.remote.store import NOTHING, VERDICT, StatusStore
from safeddp.patching import patches
from safeddp.system import network
from safeddp.utils.messages import name_ranks

PATIENT = timedelta(days=30)  # it is for Heartbeats to say when a rank is lost


def _connect(host: str | None) -> tuple[StatusStore, Any, socket.socket, dict[int, Peer]] | None:
    """Collective. Return the board, a connection to it, this rank's liveness_socket and everyone's."""
    rank, size = ranks.world()
    nodes, names = zip(*ranks.share([network.node_identity(), socket.gethostname()]), strict=True)
    host = network.LOOPBACK if len(set(nodes)) == 1 else network.numeric(host or names[0])
    exposed = None if len(set(nodes)) > 1 else host
    liveness_socket, token = network.listen(exposed), secrets.token_hex(8)
    liveness_socket.setblocking(False)
    store: Any = network.serve_store(exposed, 0, PATIENT) if rank == 0 else None
    # Rank 0's liveness_socket is its store, which takes any number of knocks without the GIL.
    port = store.port if rank == 0 else liveness_socket.getsockname()[1]
    addresses, ports, tokens = zip(*ranks.share([network.address_towards(host), port, token]), strict=True)
    place = StatusStore(
        network.LOOPBACK if nodes[rank] == nodes[0] else host,
        ports[0],
        tokens[0],
        size,
        nodes.index(nodes[rank]),
        len(set(nodes)),
    )
    if rank == 0:
        store = dist.PrefixStore(token, store)
        keys = [VERDICT, *(f"{kind}/{each}" for kind in ("status", "reply") for each in range(size))]
        store.multi_set(keys, [NOTHING] * len(keys))
        store.check(keys[:1])  # an answer shows that the keys are there
    else:
        with contextlib.suppress(RuntimeError):
            store = place.connect(timedelta(seconds=10))
    cut_off = [each for each, connected in enumerate(ranks.share(store is not None)) if not connected]
    if cut_off:
        liveness_socket.close()
        patches.report_unavailable("job_watch", f"{name_ranks(cut_off)} cannot reach {host}:{ports[0]}.")
        return None
    store.set_timeout(PATIENT)
    reached_at = [place.host if node == nodes[0] else each or "" for node, each in zip(nodes, addresses, strict=True)]
    known = [each for each in range(size) if each != rank and (rank == 0 or nodes[each] == nodes[0])]
    return place, store, liveness_socket, {each: Peer(names[each], (reached_at[each], ports[each])) for each in known}


def read_statuses(store: Any, size: int) -> dict[int, Status]:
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
        self, recorder: Recorder, streams: Callable[[], list[Stream]], on_verdict: Callable[[SafeDDPError], Any]
    ) -> None:
        self._recorder, self._streams, self._on_verdict = recorder, streams, on_verdict
        self._status = Status(0, min(recorder.journals), {})  # holds the flags; the rest is read at each post
        self._reply = Reply([])
        self._wake, self._done = threading.Event(), threading.Event()
        self._left_at: float | None = None
        self._coordinator: Coordinator | None = None

    def start(self, host: str | None, lost_after: float, warn_after: float, timeout: Callable[[], float]) -> bool:
        """Collective. `host` is rank 0's, if the job's own store tells it."""
        connected = _connect(host)
        if connected is None:
            return False
        self.board, self._store, self._liveness_socket, peers = connected
        self._first_store = self._store  # rank 0's is the server, which must outlive a broken connection
        if self._recorder.rank == 0:
            self._coordinator = Coordinator(self.board.tick, warn_after, timeout, give_notice)
        self._heartbeats = Heartbeats(peers, peers if self._coordinator else [0], self.board.tick, lost_after)
        dist.barrier(group=ranks.control_group())  # so that even a rank which dies at once has answered a probe
        self._heartbeats.needs_readings = self._coordinator is not None
        self._threads = [
            threading.Thread(target=target, name="safeddp-link", daemon=True) for target in (self._carry, self._listen)
        ]
        for thread in self._threads:
            thread.start()
        return True

    def _listen(self) -> None:
        while not self._done.wait(self.board.tick):
            with contextlib.suppress(OSError):
                while True:
                    self._liveness_socket.accept()[0].close()
            error = self._heartbeats.check()
            if error is not None and not self._done.is_set():
                if not self._status.left:  # a rank that has done its work needs nobody
                    self._on_verdict(error)
                self._done.set()

    def _carry(self) -> None:
        beat = 0
        while not self._done.is_set():
            beat += 1
            try:
                error = self._after_rank_zero() if self._store is None else self._exchange(beat)
            except RuntimeError:
                error = None
                self._reconnect()
            except (ValueError, TypeError) as garbled:
                patches.report_unavailable("job_watch", f"its store holds what it cannot read: {garbled}")
                self._done.set()
                return
            if error is not None:
                self._on_verdict(error)
                self._done.set()
            self._wake.wait(self.board.tick / (1 if self._left_at is None else 10))
            self._wake.clear()

    def _reconnect(self) -> None:
        """Try until it works or the job is over. If the board is gone for good, the heartbeats say with whom."""
        while not self._done.is_set():
            with contextlib.suppress(RuntimeError):
                if (store := self.board.connect(timedelta(seconds=5))) is not None:
                    store.set_timeout(PATIENT)
                    self._store = store
                    return
            if self._left_at is not None and time.monotonic() > self._left_at + self._heartbeats.lost_after:
                self._done.set()  # this rank has done its work, and cannot say so
            self._done.wait(self.board.tick)

    def _own_status(self, beat: int) -> Status:
        flags, journal = self._status, self._recorder.journal  # read first, so that a leaver's counts are final
        answer = self._answer(*self._reply.question) if self._reply.question else None
        groups = progress_of(self._streams(), dict(self._reply.agreed))
        blocked, unfinished = journal.blocked(2 * TICK_SECONDS), journal.unfinished()
        return flags._replace(beat=beat, groups=groups, blocked=blocked, answer=answer, unfinished=unfinished)

    def _answer(self, key: int, index: int) -> Answer:
        call, before = (self._recorder.journal.read(key, each) for each in (index, index - 1))
        frame = sys._current_frames().get(self._recorder.main_thread)
        stack = stack_of(frame) if frame else ""
        return Answer(key, index, call, bool(call and before and call.line == before.line), stack)

    def _exchange(self, beat: int) -> SafeDDPError | None:
        rank, status = self._recorder.rank, self._own_status(beat)
        self._store.set(f"status/{rank}", status.dumps())
        error = self._compare(self._coordinator, status) if self._coordinator else None
        reply, verdict = map(json.loads, self._store.multi_get([f"reply/{rank}", VERDICT]))
        self._heartbeats.heard(0, beat)
        if verdict:
            self.board.acknowledge(self._store)
            return store.decode(verdict)
        if error:
            return error
        self._reply = Reply(*reply) if reply else self._reply
        for stream in self._streams() if self._reply.doubted else ():
            if stream.key in self._reply.doubted:
                stream.doubted = dict(self._reply.agreed)[stream.key]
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
        waited = time.monotonic() > self._left_at + 2 * QUIET_TICKS * self.board.tick
        return (compared or waited) and self._reply.question is None

    def _compare(self, coordinator: Coordinator, own: Status) -> SafeDDPError | None:
        statuses = read_statuses(self._store, self.board.world_size)
        for rank, status in statuses.items():
            self._heartbeats.heard(rank, status.beat)
            if status.left or status.saw_closing:
                self._heartbeats.forget(rank)
            if status.lost_a_peer:
                self._hurry()
        self._heartbeats.readings += 1
        error = coordinator.look(statuses, time.monotonic())
        closing = own.dumps() if error is None and coordinator.question is None and self._may_go(own) else None
        post_replies(self._store, coordinator, statuses, closing)
        # A rank that found the board gone unannounced would take rank 0 for lost.
        if closing and sum(each.left or each.saw_closing for each in statuses.values()) == self.board.world_size:
            time.sleep(self.board.tick / 2)  # for those that are leaving too, and still asking
            self._done.set()
        return error

    def _after_rank_zero(self) -> SafeDDPError | None:
        """With the board gone, all that can be seen is a collective that needs rank 0."""
        assert self._reply.closing
        last, has_left = Status.loads(self._reply.closing), self._status.left
        for stream in self._streams():
            reached = last.groups.get(stream.key)
            if reached is not None and stream.count > reached.begun:
                if last.failure:
                    return store.decode(last.failure)
                if last.finished:
                    calls = {0: reports.RETURNED, **stream.calls(reached.begun)}
                    return DesyncError(reports.disagreement(calls, (), reached.begun, stream.named_members))
        if has_left:
            self._done.set()
        return None

    def _hurry(self) -> None:
        self._heartbeats.lost_after = min(self._heartbeats.lost_after, 2 * QUIET_TICKS * self.board.tick)

    def await_cause(self) -> None:
        """A peer's connection has closed. Wait for as long as it takes to learn why; a verdict ends the process."""
        self._status = self._status._replace(lost_a_peer=True)
        self._hurry()
        self._done.wait(4 + 3 * QUIET_TICKS * self.board.tick)

    def leave(self, finished: bool, failure: SafeDDPError | None) -> None:
        streams = self._streams()
        self._streams = lambda: streams
        reason = store.encode(failure) if failure else None
        self._status = self._status._replace(left=True, finished=finished, failure=reason)
        self._left_at = time.monotonic()
        self._wake.set()
        self._done.wait()
        self.close()

    def close(self) -> None:
        self._done.set()
        self._wake.set()
        for thread in self._threads:  # one that came back from torch during Python's exit would abort it
            thread.join(2)
        self._liveness_socket.close()
        self._store = self._first_store = None
