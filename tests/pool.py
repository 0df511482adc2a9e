"""Real ranks that stay up between tests, since each new process pays seconds to import torch and MONAI."""

import contextlib
import math
import multiprocessing
import os
import signal
import threading
import time

import psutil
import torch

import safeddp
from safeddp.data.loaders.position import Position
from safeddp.data.loaders.samplers import EvalSampler
from safeddp.distributed import ranks
from safeddp.model import progress
from safeddp.patching import protections
from safeddp.utils import pickling, timing


def forget_training():
    """As in a new process, where no earlier training changes a train_loader's default seed."""
    protections.undo("training_count")
    protections.undo("region_resampling")
    progress.listeners.clear()
    progress._shared_models.clear()
    EvalSampler.made = 0
    progress.total, Position.highest_of_all = progress.Count(), 0


def serve(local_rank, connections):
    connection = connections[local_rank]
    connection.send(os.getpid())
    multiprocessing.set_forkserver_preload(["monai", "pytest"])  # for the loader workers of Python 3.14
    timing.ADVICE_AFTER = math.inf  # a notice would come in the middle of another test's output
    while request := connection.recv_bytes():
        function, args = pickling.loads(request)
        torch.manual_seed(0)
        forget_training()
        connection.send_bytes(pickling.dumps(function(*args)))


def _as_a_job(function, args):
    """Return the result, and the findings. They are not warned of, since when they come depends on the other ranks."""
    checks, found = ranks.session().checks, []
    checks._tell = found.append
    result = function(*args)
    assert (checks.observer.is_on or checks._notes is None) and not checks.observer.failed, "a check has failed"
    checks.stop(is_clean=True)
    return result, found


def _restart_checks():
    session = ranks.session()
    if session.context.is_main:
        session.monitor.notes.take()
    session.checks._told.clear()
    session.checks.start(session.monitor.notes)


class Pool:
    """`pool(function, *args)` calls the function on every rank of one `launch`, and returns the results.

    To the checks each call is a whole job, and `findings` holds those of the last.
    """

    def __init__(self, size, starting):
        self._starting = starting
        self.size, self.findings, self.used_at = size, [], time.monotonic()
        self._thread, self._pids, self._is_suspended = None, [], False

    def _running(self):
        return self._pids if self._thread is not None and self._thread.is_alive() else []

    def _signal(self, number):
        for pid in self._running():
            os.kill(pid, number)

    def suspend(self):
        self._signal(signal.SIGSTOP)
        self._is_suspended = True

    def memory(self):
        """Return the bytes that closing the pool would free."""
        total = 0
        for rank in map(psutil.Process, self._running()):
            for process in (rank, *rank.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    total += process.memory_full_info().uss
        return total

    def _start(self):
        self._ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(self.size)), strict=True)
        self._error, self._pids = None, []

        def run():
            try:
                safeddp.launch(serve, args=(theirs,), nprocs=self.size, backend="gloo", timeout=100, warn_after=10**6)
            except Exception as error:
                self._error = error

        self._thread = threading.Thread(target=run, daemon=True)
        with self._starting():
            self._thread.start()
            self._pids = [self._ready(connection, time.monotonic() + 100).recv() for connection in self._ours]

    def _ready(self, connection, deadline):
        while not connection.poll(0.05):
            if not self._thread.is_alive():
                raise self._error
            if time.monotonic() > deadline:
                raise TimeoutError("the ranks did not answer")
        return connection

    def __call__(self, function, *args, limit=120):
        if self._is_suspended:
            self._signal(signal.SIGCONT)
            self._is_suspended = False
        results, found = zip(*self._call(_as_a_job, (function, args), limit), strict=True)
        self.findings = [finding for each in found for finding in each]
        self._call(_restart_checks, (), limit)
        self.used_at = time.monotonic()
        return list(results)

    def _call(self, function, args, limit):
        try:
            if self._thread is None:
                self._start()
            for connection in self._ours:
                connection.send_bytes(pickling.dumps((function, args)))
            deadline = time.monotonic() + limit
            return [pickling.loads(self._ready(connection, deadline).recv_bytes()) for connection in self._ours]
        except BaseException:
            self.close()
            raise

    def close(self):
        if self._thread is not None:
            if self._running():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._pids[0], signal.SIGKILL)  # launch ends the others
            self._thread.join(20)
            self._thread = None
