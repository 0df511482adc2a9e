"""A rank's monitor: joining the node's journals, tapping each group, and ending the job on a desync."""

import contextlib
import os
import sys
import threading
import time
import traceback
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from safeddp import ranks
from safeddp.errors import DesyncError, SafeDDPError
from safeddp.monitor import reports
from safeddp.monitor.local import hooks
from safeddp.monitor.local.flight_recorder import nccl_backend
from safeddp.monitor.local.journal import SLOTS, Journal
from safeddp.monitor.local.recorder import Recorder, Stream
from safeddp.monitor.local.stalls import has_failed
from safeddp.monitor.local.watcher import TICK_SECONDS, Waits, stack_of
from safeddp.monitor.remote.client import StatusClient
from safeddp.monitor.remote.store import StatusStore
from safeddp.patching import patches
from safeddp.system import memfd, network
from safeddp.utils.messages import name_ranks, warn

STALL_TICKS = 5
GRACE_SECONDS = 1  # for the rank that is reporting, which torchrun and mpirun kill as soon as another exits


class Monitor:
    """Watches whichever default group is up, from `start` to `stop`."""

    def __init__(
        self, warn_after: float, timeout: Callable[[], float], tell_supervisor: Callable[[SafeDDPError], Any] | None
    ) -> None:
        """With no supervisor to tell, a rank prints a verdict and exits: its main thread may be blocked for good."""
        self._warn_after, self._timeout, self._tell_supervisor = warn_after, timeout, tell_supervisor
        self._tap: Any = None
        self._taps: dict[int, Any] = {}
        self._uses: Counter[str] = Counter()
        self._recorder: Recorder | None = None
        self._client: StatusClient | None = None
        self._abandoned: Journal | None = None  # of a group that the script destroyed with an exception in flight
        self._lock = threading.RLock()  # keeps the thread off a group that is being destroyed
        self._ending = threading.Lock()
        self._is_raising = self._is_full = False
        self.describe: Callable[[Any], SafeDDPError | None] = lambda error: None  # an exception, for the other ranks

    @contextlib.contextmanager
    def enabled(self) -> Iterator[None]:
        with (
            hooks.ready_to_tap() as self._tap,
            patches.wrapped(dist, "new_group", self._new_group),
            patches.wrapped(dist.distributed_c10d, "split_group", self._new_group),
            patches.wrapped(dist, "destroy_process_group", self._destroy),
        ):
            try:
                yield
            finally:
                self.stop(finished=False)
                self._tap = None

    def job_watched(self) -> contextlib.AbstractContextManager[None]:
        def exit_now(original: Any, /, status: int) -> None:
            if status == 0 and threading.current_thread() is threading.main_thread():
                self.stop(finished=True)  # or the others would take this rank for lost
            original(status)

        return patches.wrapped(os, "_exit", exit_now)

    @property
    def is_enabled(self) -> bool:
        return self._tap is not None and "desync_monitor" not in patches.unavailable()

    def _open_journals(self) -> dict[int, Journal]:
        """Collective. Return the journals of this node's ranks, or none on all ranks if one cannot make its own."""
        rank, own, address, reason = ranks.world()[0], None, None, memfd.why_unavailable()
        if reason is None:
            try:
                own, address = Journal.create()
            except OSError as error:
                reason = f"it cannot have a few MiB of shared memory, as under a low `ulimit -f`: {error}"
        addresses, reasons, nodes = zip(*ranks.share([address, reason, network.node_identity()]), strict=True)
        found = {peer: own if peer == rank else Journal.find(*at) for peer, at in enumerate(addresses) if at}
        hidden = any(each is None and nodes[peer] == nodes[rank] for peer, each in found.items())
        apart = [peer for peer, each in enumerate(ranks.share(hidden)) if each]  # and all have looked by now
        if address is not None:
            os.close(address.fd)
        if any(reasons):
            failing = [peer for peer, each in enumerate(reasons) if each]
            for name in sorted({"desync_monitor", "job_watch"}.intersection(patches.applied())):
                patches.report_unavailable(name, f"on {name_ranks(failing)} {reasons[failing[0]]}")
            return {}
        if apart and rank == 0 and self._tap is not None:
            warn(
                f"The desync monitor of {name_ranks(apart)} cannot read the node's other ranks through /proc, as in "
                "separate containers. A desync between them is found late, or shows as a crash."
            )
        return {peer: each for peer, each in found.items() if each}

    def start(self) -> None:
        """Collective."""
        rank, size = ranks.world()
        if size == 1 or (self._tap is None and "job_watch" not in patches.applied()):
            return
        if not (journals := self._open_journals()):
            return
        self._recorder = Recorder(rank, journals, lambda report: self._end_job(DesyncError(report)))
        self._first_journal = journals[min(journals)]
        self._pid, self._stopping = os.getpid(), threading.Event()
        if self._tap is None:  # job_watch alone, which needs no record of the collectives
            return
        # safeddp's own collectives join the default group's sequence, so that a rank which waits in one of them for a
        # rank that waits in that group shows at once.
        ranks.on_exchange = self._watch(dist.group.WORLD).begin_own
        waits = Waits(self._recorder, self._warn_after, self._timeout)
        threading.Thread(target=self._run, args=(waits, self._stopping), name="safeddp-monitor", daemon=True).start()

    def link_up(self, host: str | None, lost_after: float) -> StatusStore | None:
        """Collective, after `start`. Also watch the ranks that no common supervisor does, on this node or others."""
        if self._recorder is not None and "job_watch" in patches.applied():
            link = StatusClient(
                self._recorder, lambda: [tap.stream for tap in list(self._taps.values())], self._end_job
            )
            if link.start(host, lost_after, self._warn_after, self._timeout):
                self._client = link
                return link.board
        return None

    def _watch(self, group: Any) -> Any:
        name = group.group_name  # the same on all members: a count, or a hash of their ranks
        self._uses[name] += 1  # older torch gives a hashed name again, and the last group's records are still there
        counted = name.isdecimal() and len(name) < 9
        key = int(name) + 1 if counted else 2**32 * self._uses[name] + zlib.crc32(name.encode())
        if self._recorder is None:
            return None
        if not self._recorder.journal.open_slot(key):
            if not self._is_full and group.rank() == 0:
                warn(
                    f"The desync monitor watches {SLOTS} groups at once, so it will not see a desync in this one. Use "
                    "a group again, or destroy those that are no longer needed."
                )
            self._is_full = True
            return None
        stream = Stream(self._recorder, key, group)
        with self._lock:
            self._taps[key] = self._tap(group, stream)
        return self._taps[key]

    def _new_group(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        group = original(*args, **kwargs)
        if isinstance(group, dist.ProcessGroup):
            self._watch(group)
        return group

    def _destroy(self, original: Any, /, group: Any = None) -> None:
        if group is None or group is dist.group.WORLD:
            error = sys.exc_info()[1]
            if is_clean(error):
                self.await_collectives()
            elif self._recorder is not None:
                self._abandoned = self._recorder.journal
            self.stop(finished=is_clean(error), failure=None if is_clean(error) else self.describe(error))
        with self._lock:
            for key in [key for key, tap in self._taps.items() if tap.group is group]:
                tap = self._taps.pop(key)
                tap.catch_up()
                tap.close()
                tap.stream.recorder.journal.close_slot(key)
        original(group)

    def _run(self, waits: Waits, stopping: threading.Event) -> None:
        still: dict[int, tuple[int, int]] = {}  # by group: its count, and the ticks for which that has stood
        while not stopping.wait(TICK_SECONDS):
            with self._lock:
                if stopping.is_set():
                    return
                for key, tap in self._taps.items():
                    count, ticks = still.get(key, (0, 0))
                    tap.catch_up(look_closer=ticks == STALL_TICKS and count == tap.stream.count)
                    still[key] = tap.stream.count, ticks + 1 if count == tap.stream.count else 0
                waits.look({key: tap.stream for key, tap in self._taps.items()})

    def await_collectives(self) -> None:
        """A rank has finished only once its NCCL calls have, and well. Until then the monitor's thread goes on."""
        if self._recorder is None or self._pid != os.getpid():
            return
        streams = [tap.stream for tap in list(self._taps.values()) if nccl_backend(tap.group) is not None]
        if streams:
            torch.cuda.synchronize(ranks.context().device)
        for stream in streams:
            if error := has_failed(stream.group):
                stack = stack_of(sys._getframe(1))
                raise DesyncError(reports.given_up(self._recorder.rank, error, stack, stream.named_members))

    def last_look(self, error: BaseException | None = None) -> None:
        """Before this rank reports an error, see whether a desync caused it."""
        with self._lock:
            if self._recorder is not None and error is not None:
                self._recorder.stopped_at = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
            for tap in self._taps.values():
                tap.catch_up(look_closer=True)
                tap.stream.check_leavers()

    def await_cause(self) -> None:
        """This rank has lost a peer. If the job's verdict comes, it ends this rank, and this does not return."""
        if self._client is not None:
            self._client.await_cause()

    def announce(self, error: SafeDDPError) -> None:
        """Tell the other ranks why this one, which has no supervisor, is about to raise."""
        if self._client is not None and self._pid == os.getpid():
            self._is_raising = True
            self._first_journal.claim_report()
            self._client.board.announce(error)
            self._client.close()
            self._client = None

    def stop(self, *, finished: bool, failure: SafeDDPError | None = None) -> None:
        """`finished` says that this rank has done all that it meant to, so a peer that expects more is wrong."""
        if finished and self._abandoned is not None:  # NCCL does not tell the peers that still wait in that group
            self._abandoned.finish()
        if self._recorder is None or self._pid != os.getpid():
            return
        self._stopping.set()
        with self._lock:
            if finished:
                for tap in self._taps.values():
                    tap.catch_up()
                self._recorder.journal.finish()
            self.last_look()
            if self._client is not None:
                self._client.leave(finished, failure)
            with self._ending:  # a rank that has heard a verdict must not slip out with status 0
                self._is_raising = False
            while self._taps:
                self._taps.popitem()[1].close()
            self._recorder, self._client, ranks.on_exchange = None, None, None

    def _end_job(self, error: SafeDDPError) -> None:
        with self._ending:
            is_first = self._first_journal.claim_report()  # on this node
            if self._tell_supervisor is not None:
                time.sleep(0 if is_first else GRACE_SECONDS)
                self._tell_supervisor(error)
            if is_first and not self._is_raising:
                with contextlib.suppress(OSError, ValueError):
                    sys.stdout.flush()
                    print(f"safeddp.errors.{type(error).__name__}: {error}", file=sys.stderr, flush=True)
                if (link := self._client) is not None:
                    link.board.announce(error)
            if not (is_first and isinstance(error, DesyncError)):
                time.sleep(GRACE_SECONDS)
            if not self._is_raising:  # as when all ranks raise the same error, which the script may yet handle
                os._exit(1)


def is_clean(error: BaseException | None) -> bool:
    return error is None or (isinstance(error, SystemExit) and error.code in (None, 0))
