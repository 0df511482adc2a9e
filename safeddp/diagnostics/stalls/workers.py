"""What a loader that does not deliver is doing: the cases that it owes, and the stack of the worker that has them."""

import contextlib
import faulthandler
import linecache
import os
import re
import signal
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import psutil
from torch.utils.data import DataLoader

from safeddp.data.workers.hooks import LoaderView, WorkerInit, has_thread_workers
from safeddp.diagnostics.desync.reports import format_stack, stack_of
from safeddp.diagnostics.events import Pass
from safeddp.patching.patcher import Function
from safeddp.system.memfd import memfd_create
from safeddp.utils import timing
from safeddp.utils.messages import some
from safeddp.utils.stacks import innermost_frame

_SIGNAL = signal.SIGURG  # which a process ignores unless it has asked for it
_FILE = "safeddp-stack"
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def _answer_requests() -> None:
    """faulthandler writes the stack even while C code holds the GIL."""
    with contextlib.suppress(OSError):  # with no memfd, the notice says that the stack is unknown
        faulthandler.register(_SIGNAL, memfd_create(_FILE), all_threads=False)


def start_workers(original: Function, iterator: object, /, loader: DataLoader) -> None:
    is_threaded = has_thread_workers(loader)
    original(
        iterator, loader if is_threaded else LoaderView(loader, worker_init_fn=WorkerInit(_answer_requests, loader))
    )


def _ask(pid: int) -> list[traceback.FrameSummary]:
    """Return a worker's stack, or nothing if it does not answer."""
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            if _FILE in os.path.realpath(link):
                with open(link, errors="replace") as file:
                    file.read()  # earlier answers
                    os.kill(pid, _SIGNAL)
                    text, deadline = "", time.monotonic() + timing.WORKER_ANSWER_WAIT
                    while time.monotonic() < deadline:
                        time.sleep(timing.POLL)
                        if not (more := file.read()) and text:
                            break
                        text += more
                found = [(name, int(line), function) for name, line, function in _FRAME.findall(text)]
                frames = [traceback.FrameSummary(*each, line=linecache.getline(*each[:2])) for each in reversed(found)]
                # A forked worker's stack begins with its rank's.
                own = [index for index, each in enumerate(frames) if each.filename.endswith("/_utils/worker.py")]
                return frames[own[0] :] if own else frames
    return []


def _is_idle(stack: list[traceback.FrameSummary]) -> bool:
    return len(stack) > 1 and stack[1].filename.endswith("multiprocessing/queues.py")


def _worker_stack(started: Pass, workers: list[Any]) -> str:
    first = started.batches % len(workers)  # they take turns
    for number in [*range(first, len(workers)), *range(first)]:
        worker = workers[number]
        if isinstance(worker, threading.Thread):
            return f"  Its worker {number}, a thread, is at:\n{stack_of(innermost_frame(worker.ident or 0))}"
        stack = _ask(worker.pid)
        if not stack:
            try:
                state = psutil.Process(worker.pid).status()
            except psutil.Error:
                continue
            guess = ", so a file system may hang" if state == psutil.STATUS_DISK_SLEEP else ""
            return f"  Its worker {number}, process {worker.pid}, gives no stack. Its state is {state}{guess}.\n"
        if not _is_idle(stack):
            return f"  Its worker {number}, process {worker.pid}, is at:\n{format_stack(stack)}"
    return "  Its workers are idle, so the batch was lost on its way. Look for an earlier error of theirs.\n"


def describe_request(started: Pass, iterator: object, thread: int | None) -> str:
    """`thread` is the one that asks the iterator, unless its stack is shown anyway."""
    cases = started.cases_of(started.batches)
    text = f"  It waits for batch {started.batches + 1} of its loader{f': {some(cases, 4)}' if cases else ''}.\n"
    if started.stats.workers and (workers := list(getattr(iterator, "_workers", ()))):
        return text + _worker_stack(started, workers)
    return text if thread is None else f"{text}  The thread that loads is at:\n{stack_of(innermost_frame(thread))}"
