"""Running a rank's checks: their patches, their readings of the GPU and, on rank 0, comparing and telling findings."""

import json
import math
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from safeddp.diagnostics.desync.notes import Notes
from safeddp.diagnostics.job import Job
from safeddp.diagnostics.observer import Observer
from safeddp.diagnostics.probes import Reading
from safeddp.diagnostics.tables import Tables
from safeddp.distributed.findings import Finding
from safeddp.patching import registry
from safeddp.patching.dynamo import runs_eagerly
from safeddp.patching.patcher import Patcher
from safeddp.utils import timing
from safeddp.utils.logging import log
from safeddp.utils.messages import Line
from safeddp.utils.threads import start_thread

Source = Callable[[Patcher, Observer], None]
MOST_FINDINGS = 5  # of one check; more would only bury the others
_FINDING, _FINISHED = "finding", "finished"  # notes that belong to no check


class Checks:
    def __init__(self, tell: Callable[[Finding], None], job: Job) -> None:
        """`tell` gets each finding once. What it raises is raised in the script's own thread."""
        self._tell, self.job, self.observer = tell, job, Observer(self.poll)
        self._checks: dict[str, Any] = {}
        self._sources: dict[Source, Patcher] = {}
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._notes: Notes | None = None  # between `start` and `stop`
        self._told: set[tuple[str, str]] = set()
        self._error: BaseException | None = None
        self._is_polling = False

    @property
    def are_on(self) -> bool:
        return bool(self._checks)

    @property
    def senders(self) -> set[int]:
        """On rank 0, the ranks whose notes can arrive."""
        return self._notes.senders if self._notes else set()

    def add(self, check: Any, events: list[str], patch: Patcher) -> None:
        """`check` is a Listener, which handles these `events`."""
        patch.callback(self._remove, check)
        self._checks[check.name] = check
        for source in check.follows:
            if source not in self._sources:
                self._sources[source] = Patcher(len(registry.NAMES))  # around all protections
                source(self._sources[source], self.observer)
        for event in events:
            self.observer.listeners[event].append(check)

    def _remove(self, check: Any) -> None:
        del self._checks[check.name]
        for listeners in self.observer.listeners.values():
            listeners[:] = [each for each in listeners if each is not check]
        for source in self._sources.keys() - {each for kept in self._checks.values() for each in kept.follows}:
            self._sources.pop(source).close()

    def start(self, notes: Notes) -> None:
        self._notes, self._tables = notes, Tables(notes.senders)
        self._readings: deque[tuple[Reading, Any, Callable[[list[np.ndarray]], None]]] = deque()
        self._findings: deque[Finding] = deque()
        self._script_thread, self._stopping = threading.get_ident(), threading.Event()
        self._looked_at, self._has_told_error = 0.0, False
        self.observer.reset()
        for check in self._checks.values():
            check.reset()
        self.observer.is_on = True
        if self.are_on and len(notes.senders) > 1 and notes.rank == 0:
            stopping = self._stopping
            start_thread("checks", lambda: self._watch(stopping), "findings wait for rank 0's next step")

    def _watch(self, stopping: threading.Event) -> None:
        while not stopping.wait(timing.TICK):
            self._compare()

    def post(self, name: str, key: object, value: object, peers: Sequence[int] | None) -> None:
        if self._notes is not None:
            self._notes.post([name, json.dumps(key), value, peers])

    def report(self, finding: Finding, is_own: bool = False) -> None:
        """A rank tells a finding about a model of its own itself, since it may outlive rank 0."""
        if self._notes is None or self._pid != os.getpid():  # the script has left its group, or this is a worker
            finding.warn()
        elif self._notes.rank == 0 or is_own:
            self._findings.append(finding)
        else:
            self.post(_FINDING, None, finding, None)

    def read_later(self, check: Any, tensors: Sequence[Tensor], then: Callable[[list[np.ndarray]], None]) -> None:
        """Call `then` with the values that the tensors have now, at the first event after the GPU has sent them."""
        self._readings.append((Reading(tensors), check, then))

    def _finish_readings(self, waits: bool) -> None:
        while self._readings and (waits or self._readings[0][0].is_ready()):
            reading, check, then = self._readings.popleft()
            self.observer.run_for(check, then, reading.values())

    @runs_eagerly(callees_too=True)
    def poll(self) -> None:
        """Do what has become possible since the last event."""
        if self._notes is None or self._pid != os.getpid():
            return
        # Only the script's thread asks CUDA, since a question from another would break its capture of a graph.
        is_scripts = threading.get_ident() == self._script_thread
        if is_scripts and self._readings:
            self.observer.safely(self._finish_readings, False)
        if self._findings or self._notes.received or self._tables.are_waiting:  # the rest is left to the thread
            self._compare()
        if is_scripts and self._error is not None and not self.observer.saves_under_way:
            error, self._error = self._error, None
            raise error

    def _take_notes(self, notes: Notes, now: float) -> None:
        arrived = notes.take()
        for rank, (name, key, value, peers) in arrived:
            if name == _FINISHED:
                self._tables.finish(rank)
            elif name == _FINDING:
                self._findings.append(Finding(value[0], value[1], value[2] and Line(*value[2]), *value[3:]))
            elif name in self._checks:
                self._tables.add(name, key, rank, value, peers, time.monotonic())
        if arrived or now > self._looked_at + timing.TICK:
            self._looked_at = now
            for name, values in self._tables.take_due(now):
                self.observer.run_for(check := self._checks[name], check.compare, values)

    def _compare(self, is_last: bool = False) -> None:
        if self._notes is None or (self._notes.rank != 0 and not self._findings):
            return
        with self._lock:
            if self._notes is None or self._is_polling:  # a warning's handler may itself cause an event
                return
            self._is_polling = True
            try:
                if self._notes.rank == 0:
                    self.observer.guarded(self._take_notes, self._notes, math.inf if is_last else time.monotonic())
                while self._findings and not self.observer.saves_under_way:
                    self._tell_once(self._findings.popleft())
            finally:
                self._is_polling = False

    def _tell_once(self, finding: Finding) -> None:
        counts = Counter(name for name, _ in self._told)
        is_new = (finding.name, finding.topic) not in self._told and counts[finding.name] < MOST_FINDINGS
        if is_new or (finding.is_error and not self._has_told_error):
            self._has_told_error |= finding.is_error
            self._told.add((finding.name, finding.topic))
            try:
                self._tell(finding)
            except Exception as error:  # under `strict`, or with a filter that makes warnings errors
                self._error = self._error or error

    def flush(self) -> None:
        """Have the checks post what they would at the job's end."""
        self.observer.safely(self.observer.emit, "job_ends")
        self.observer.safely(self._finish_readings, True)

    def stop(self, is_clean: bool) -> None:
        """Compare for the last time. After a failure nothing is waited for, since the GPU or a peer may hang."""
        if self._notes is None or self._pid != os.getpid():
            return
        if is_clean:
            self.flush()
        self.post(_FINISHED, None, None, None)
        self._compare()
        began, is_reader = time.monotonic(), self._notes.rank == 0 and self.are_on
        while is_clean and is_reader and self._error is None and self.observer.is_on and not self._tables.all_finished:
            if time.monotonic() - began > (timing.LAST_NOTES_WAIT if self._tables.are_waiting else timing.LAST_CALL):
                log.debug("some ranks' last notes have not come, and are not compared")
                break
            time.sleep(timing.POLL / 10)
            self._compare()
        self._compare(is_last=True)
        self._stopping.set()
        with self._lock:
            self._notes, self.observer.is_on = None, False
        self.observer.reset()  # which lets go of the script's objects
        for check in self._checks.values():
            check.reset()
