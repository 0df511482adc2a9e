"""A rank's monitor: opening the node's journals, hooking each group, and ending the job on a desync."""

import contextlib
import os
import sys
import threading
import time
import traceback
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from safeddp.compat.torch_names import nccl_backend
from safeddp.diagnostics.desync import reports
from safeddp.diagnostics.desync.local.hooks import choose_hook
from safeddp.diagnostics.desync.local.journal import SLOTS, Journal
from safeddp.diagnostics.desync.local.recorder import History, Recorder
from safeddp.diagnostics.desync.local.stalls import has_failed
from safeddp.diagnostics.desync.local.watcher import NodeWatcher
from safeddp.diagnostics.desync.notes import Notes
from safeddp.diagnostics.desync.remote.client import StatusClient
from safeddp.diagnostics.desync.remote.store import StatusStore
from safeddp.distributed import collectives, ranks
from safeddp.distributed.job_errors import Failure, failure_of, is_clean
from safeddp.errors import DesyncError, SafeDDPError
from safeddp.patching import protections
from safeddp.patching.patcher import Function, Patcher
from safeddp.system.descriptors import share_on_node
from safeddp.utils import timing
from safeddp.utils.logging import log
from safeddp.utils.messages import name_ranks, warn
from safeddp.utils.threads import start_thread


class Monitor:
    """Watches whichever default group is up, from `start` to `stop`."""

    def __init__(
        self, warn_after: float, timeout: Callable[[], float], tell_supervisor: Callable[[Failure], None] | None
    ) -> None:
        """With no supervisor to tell, a rank prints a verdict and exits: its main thread may be blocked for good."""
        self._warn_after, self._timeout, self._tell_supervisor = warn_after, timeout, tell_supervisor
        self._history_class: type[History] | None = None  # None while the protection desync_monitor is off
        self._histories: dict[int, History] = {}
        self.default_history: History | None = None
        self._uses: Counter[str] = Counter()
        self._recorder: Recorder | None = None
        self._client: StatusClient | None = None
        self.notes = Notes()
        self.before_leaving: Callable[[bool], None] = lambda goes_on: None  # while notes can still travel
        self.is_paused: Callable[[], bool] = lambda: False
        self.stillness: Any = None  # a Stillness, while that protection is on
        self._abandoned: Journal | None = None  # of a group that the script destroyed with an exception in flight
        self._lock = threading.RLock()  # keeps the thread off a group that is being destroyed
        self._ending = threading.Lock()
        self._is_raising = self._is_full = False

    def install_hooks(self, patch: Patcher) -> None:
        patch.wrap(dist, "new_group", self._new_group)
        patch.wrap(dist.distributed_c10d, "split_group", self._new_group)
        patch.wrap(dist, "destroy_process_group", self._destroy)
        self._history_class = choose_hook(patch)
        patch.callback(self.stop, finished=False)

    def install_exit_hook(self, patch: Patcher) -> None:
        def exit_now(original: Function, /, status: int) -> None:
            if status == 0 and threading.current_thread() is threading.main_thread():
                self.stop(finished=True)  # or the others would take this rank for lost
            original(status)

        patch.wrap(os, "_exit", exit_now)

    def _open_journals(self) -> dict[int, Journal]:
        """Collective. Return the journals of this node's ranks, or none on all ranks if one cannot make its own."""
        rank, own, reason = ranks.world()[0], None, None
        try:
            own = Journal.create_file()
        except OSError as error:
            reason = (
                f"it cannot have a few MiB of shared memory, as under a low `ulimit -f`: {error}. Without that, the "
                "checks cannot compare the ranks either."
            )
        reasons = collectives.share(reason)
        if own is None or any(reasons):
            failing = [peer for peer, each in enumerate(reasons) if each]
            for name in filter(protections.is_on, ("desync_monitor", "job_watch")):
                protections.report_unavailable(name, f"on {name_ranks(failing)} {reasons[failing[0]]}")
            return {}
        peers = collectives.topology().peers(rank)
        files = share_on_node(own, rank, peers, collectives.share)
        hidden = collectives.share(len(files) < len(peers))
        if any(hidden) and rank == 0 and self._history_class is not None:
            warn(
                f"The desync monitor of {name_ranks(peer for peer, each in enumerate(hidden) if each)} cannot reach "
                "the node's other ranks over a Unix socket. A desync between them is found late, or shows as a crash. "
                "SAFEDDP_LOG=debug shows why."
            )
        journals = {peer: Journal(file) for peer, file in files.items()}
        if 0 in journals and not any(hidden):
            self.notes.use_mailboxes({peer: each.mailbox for peer, each in journals.items()})
        return journals

    def start(self, has_notes: bool) -> None:
        """Collective."""
        rank, size = ranks.world()
        self.notes = Notes(rank)
        is_watched = has_notes or protections.is_on("desync_monitor") or protections.is_on("job_watch")
        if not (self.stillness or (size > 1 and is_watched)):
            return
        if not (journals := self._open_journals()):
            return
        log.debug("the monitor reads the journals of %s", name_ranks(journals))
        self._recorder = Recorder(rank, journals, self._end_job)
        self._recorder.stillness, self._sees_all = self.stillness, len(journals) == size
        self._first_journal = journals[min(journals)]
        self._pid, self._stopping = os.getpid(), threading.Event()
        self.default_history = self._watch(dist.group.WORLD)
        if self.default_history or self.stillness:
            watcher, stopping = NodeWatcher(self._recorder, self._warn_after, self._timeout), self._stopping
            loss = "deadlocks, stalls and late ranks go unreported"
            start_thread("monitor", lambda: self._run(watcher, stopping), loss)

    def start_client(self, host: str | None, lost_after: float) -> StatusStore | None:
        """Collective, after `start`. Also watch the ranks that no common supervisor does, on this node or others."""
        if self._recorder is not None and ranks.world()[1] > 1:
            client = StatusClient(self._recorder, self.histories, self._end_job, self.notes)
            if client.start(host, lost_after, self._warn_after, self._timeout):
                self._client = client
                return client.status_store
        return None

    def histories(self) -> list[History]:
        return list(self._histories.values())

    def counts(self) -> dict[str, int]:
        """Return how many collectives this rank has begun in each watched group, by the group's name."""
        with self._lock:
            for history in self._histories.values():
                history.catch_up()
            return {history.group.group_name: history.count for history in self._histories.values()}

    def _watch(self, group: dist.ProcessGroup | None) -> History | None:
        if group is None or self._recorder is None or self._history_class is None or ranks.world()[1] == 1:
            return None
        name = group.group_name  # the same on all members: a count, or a hash of their ranks
        self._uses[name] += 1  # older torch gives a hashed name again, and the last group's records are still there
        counted = name.isdecimal() and len(name) < 9
        key = int(name) + 1 if counted else 2**32 * self._uses[name] + zlib.crc32(name.encode())
        if not self._recorder.journal.open_slot(key):
            if not self._is_full and group.rank() == 0:
                warn(
                    f"The desync monitor watches {SLOTS} groups at once, so it will not see a desync in this one. Use "
                    "a group again, or destroy those that are no longer needed."
                )
            self._is_full = True
            return None
        with self._lock:
            self._histories[key] = self._history_class(self._recorder, key, group)
        return self._histories[key]

    def _new_group(self, original: Function, /, *args: object, **kwargs: object) -> object:
        group = original(*args, **kwargs)
        if isinstance(group, dist.ProcessGroup):
            self._watch(group)
        return group

    def _destroy(self, original: Function, /, group: dist.ProcessGroup | None = None) -> None:
        if group is None or group is dist.group.WORLD:
            error = sys.exc_info()[1]
            if error is None or is_clean(error):
                self.await_collectives()
                self.stop(finished=True, goes_on=True)
            elif self._recorder is not None:
                self._abandoned = self._recorder.journal
                self.stop(finished=False, failure=failure_of(error).error(self._recorder.rank))
        with self._lock:
            for key in [key for key, history in self._histories.items() if history.group is group]:
                history = self._histories.pop(key)
                history.catch_up()
                history.close()
                history.recorder.journal.close_slot(key)
        original(group)

    def _run(self, watcher: NodeWatcher, stopping: threading.Event) -> None:
        still: dict[int, tuple[int, int]] = {}  # by group: its count, and the ticks for which that has not changed
        while not stopping.wait(timing.TICK):
            with self._lock:
                if stopping.is_set():
                    return
                for key, history in self._histories.items():
                    count, ticks = still.get(key, (0, 0))
                    history.catch_up(look_closer=ticks == timing.UNRECORDED_TICKS and count == history.count)
                    still[key] = history.count, ticks + 1 if count == history.count else 0
                is_alone = self._sees_all or (client := self._client) is None or client.is_closing
                watcher.look(self._histories, self.is_paused(), is_alone)

    def await_collectives(self) -> None:
        """Wait for the NCCL calls that this rank has queued, and raise if one failed. The thread watches meanwhile."""
        if self._recorder is None or self._pid != os.getpid():
            return
        histories = [each for each in self.histories() if nccl_backend(each.group) is not None]
        if histories:
            torch.cuda.synchronize(ranks.context().device)
        for history in histories:
            if error := has_failed(history.group):
                stack = reports.stack_of(sys._getframe(1))
                raise DesyncError(reports.given_up(self._recorder.rank, error, stack, history.named_members))

    def look_for_cause(self, error: BaseException | None = None) -> None:
        """If a desync or another rank has caused this rank's exception, end the job with that, and do not return."""
        with self._lock:
            if self._recorder is not None and error is not None and error.__traceback__ is not None:
                self._recorder.stopped_at = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
            for history in self._histories.values():
                history.catch_up(look_closer=True)
                history.check_leavers()
        if self._client is not None and error is not None and failure_of(error).lost_a_peer:
            self._client.await_cause()

    def announce(self, error: SafeDDPError) -> None:
        """Tell the other ranks why this one, which has no supervisor, is about to raise."""
        if self._client is not None:
            self._is_raising = True
            self._first_journal.claim_report()
            self._client.status_store.announce(error)
            self._client.close()
            self._client = None

    def stop(self, *, finished: bool, failure: SafeDDPError | None = None, goes_on: bool = False) -> None:
        """`finished` says that this rank has done all that it meant to, so a peer that expects more is wrong.

        The script `goes_on` if it has only destroyed its group.
        """
        if finished and self._abandoned is not None:  # NCCL does not tell the peers that still wait in that group
            self._abandoned.finish()
        if self._recorder is None or self._pid != os.getpid():
            self.before_leaving(goes_on)
            return
        self._stopping.set()
        with self._lock:
            if finished:
                for history in self._histories.values():
                    history.catch_up()
                self._recorder.journal.finish()
                if self._client is not None:
                    self._client.finish()
            self.look_for_cause()
        self.before_leaving(goes_on)
        with self._lock:
            if self._client is not None:
                self._client.leave(finished, failure)
            with self._ending:  # a rank that has heard a verdict must not slip out with status 0
                self._is_raising = False
            while self._histories:
                self._histories.popitem()[1].close()
            self._recorder = self._client = self.default_history = None
        log.debug("the monitor has stopped")

    def _end_job(self, error: SafeDDPError) -> None:
        with self._ending:
            log.debug("ending the job with a %s", type(error).__name__)
            is_first = self._first_journal.claim_report()  # on this node
            if self._tell_supervisor is not None:
                time.sleep(0 if is_first else timing.REPORT_GRACE)
                self._tell_supervisor(Failure.of_job(error))
            if is_first and not self._is_raising:
                with contextlib.suppress(OSError, ValueError):
                    sys.stdout.flush()
                    print(f"safeddp.errors.{type(error).__name__}: {error}", file=sys.stderr, flush=True)
                if (client := self._client) is not None:
                    client.status_store.announce(error)
            if not (is_first and isinstance(error, DesyncError)):
                time.sleep(timing.REPORT_GRACE)
            if not self._is_raising:  # as when all ranks raise the same error, which the script may yet handle
                os._exit(1)
