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
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from safeddp import patches, ranks
from safeddp.monitor import taps
from safeddp.monitor.journal import SLOTS, Journal
from safeddp.monitor.streams import Recorder, Stream
from safeddp.monitor.waits import TICK_SECONDS, Waits

STALL_TICKS = 5


def print_and_exit(report: str) -> NoReturn:
    """End a rank that has no launcher to report to. Its main thread may be blocked, so nothing can be raised there."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        print(f"safeddp.errors.DesyncError: {report}", file=sys.stderr, flush=True)
    os._exit(1)


class Monitor:
    """Watches whichever default group is up, from `start` to `stop`."""

    def __init__(self, warn_after: float, timeout: Callable[[], float], end_job: Callable[[str], Any]) -> None:
        self._warn_after, self._timeout, self._end_job = warn_after, timeout, end_job
        self._tap: Any = None
        self._taps: dict[int, Any] = {}
        self._uses: Counter[str] = Counter()
        self._recorder: Recorder | None = None
        self._lock = threading.RLock()  # keeps the thread off a group that is being destroyed

    @contextlib.contextmanager
    def enabled(self) -> Iterator[None]:
        with (
            taps.ready_to_tap() as self._tap,
            patches.wrapped(dist, "new_group", self._new_group),
            patches.wrapped(dist, "destroy_process_group", self._destroy),
        ):
            try:
                yield
            finally:
                self.stop(finished=False)
                self._tap = None

    @property
    def is_enabled(self) -> bool:
        return self._tap is not None and hasattr(os, "memfd_create")

    def start(self) -> None:
        """Collective."""
        rank, size = ranks.world()
        if not self.is_enabled or size == 1:
            return
        own, group = Journal.create(), ranks.control_group()
        addresses = torch.zeros(size, 3, dtype=torch.int64, device="cpu")
        dist.all_gather(list(addresses), torch.tensor(own.address, device="cpu"), group=group)
        found = {peer: own if peer == rank else Journal.find(*each) for peer, each in enumerate(addresses.tolist())}
        dist.barrier(group=group)
        own.stop_sharing()
        self._recorder = Recorder(rank, {peer: each for peer, each in found.items() if each}, self._on_desync)
        self._pid, self._stopping = os.getpid(), threading.Event()
        # safeddp's own collectives join the default group's sequence, so that a rank which waits in one of them for a
        # rank that waits in that group shows at once.
        ranks.on_exchange = self._watch(dist.group.WORLD).begin_own
        waits = Waits(self._recorder, self._warn_after, self._timeout)
        threading.Thread(target=self._run, args=(waits, self._stopping), name="safeddp-monitor", daemon=True).start()

    def _watch(self, group: Any) -> Any:
        name = group.group_name  # the same on all members: a count, or a hash of their ranks
        self._uses[name] += 1  # older torch gives a hashed name again, and the last group's records are still there
        counted = name.isdecimal() and len(name) < 9
        key = int(name) + 1 if counted else 2**32 * self._uses[name] + zlib.crc32(name.encode())
        if self._recorder is None or any((key - other) % SLOTS == 0 for other in self._taps):
            return None
        stream = Stream(self._recorder, key, dist.get_process_group_ranks(group), group is dist.group.WORLD)
        with self._lock:
            self._taps[key] = self._tap(group, stream)
        return self._taps[key]

    def _new_group(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        group = original(*args, **kwargs)
        if isinstance(group, dist.ProcessGroup):
            self._watch(group)
        return group

    def _destroy(self, original: Any, group: Any = None) -> None:
        if group is None or group is dist.group.WORLD:
            self.stop(finished=is_clean(sys.exc_info()[1]))
        with self._lock:
            for key in [key for key, tap in self._taps.items() if tap.group is group]:
                self._taps[key].catch_up()
                self._taps.pop(key).close()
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

    def last_look(self, error: BaseException | None = None) -> None:
        """Before this rank reports an error, see whether a desync caused it."""
        with self._lock:
            if self._recorder is not None and error is not None:
                self._recorder.stopped_at = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
            for tap in self._taps.values():
                tap.catch_up(look_closer=True)
                tap.stream.check_leavers()

    def stop(self, *, finished: bool) -> None:
        """`finished` says that this rank has done all that it meant to, so a peer that expects more is wrong."""
        if self._recorder is None or self._pid != os.getpid():
            return
        self._stopping.set()
        with self._lock:
            if finished:
                for tap in self._taps.values():
                    tap.catch_up()
                self._recorder.journal.finish()
            self.last_look()
            while self._taps:
                self._taps.popitem()[1].close()
            self._recorder, ranks.on_exchange = None, None

    def _on_desync(self, report: str) -> None:
        assert self._recorder is not None
        journals = self._recorder.journals
        if not journals[min(journals)].claim_report():
            time.sleep(1)  # another rank is reporting it, and should not be cut short
            if self._end_job is print_and_exit:
                os._exit(1)
        self._end_job(report)


def is_clean(error: BaseException | None) -> bool:
    return error is None or (isinstance(error, SystemExit) and error.code in (None, 0))
