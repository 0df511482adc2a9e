"""A prompt for `breakpoint()` and pdb in a rank: one rank at a time, while the job's alarms are held back."""

import builtins
import contextlib
import fcntl
import inspect
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from safeddp.errors import SafeDDPError
from safeddp.patching.import_hooks import after_import
from safeddp.patching.patcher import Function, Patcher
from safeddp.utils import timing
from safeddp.utils.logging import tag
from safeddp.utils.messages import user_line
from safeddp.utils.threads import start_thread

_STEPS = {"n", "next", "s", "step", "r", "return", "unt", "until"}


def _reads_nothing() -> bool:
    try:
        return os.path.samestat(os.fstat(sys.stdin.fileno()), os.stat(os.devnull))
    except (AttributeError, OSError, ValueError):
        return sys.stdin is None


class Debugger:
    def __init__(self, timeout: float, on_prompt: Callable[[bool], None]) -> None:
        """`on_prompt` hears when this rank takes the terminal, and when it gives it back."""
        self._timeout, self._on_prompt, self._pid = timeout, on_prompt, os.getpid()
        self._flags = mmap.mmap(-1, 2)  # shared, so that a forked loader worker's breakpoint counts as its rank's
        self._terminal: contextlib.ExitStack | None = None
        self._stops, self._lock = 0, threading.RLock()

    @property
    def is_stopped(self) -> bool:
        return bool(self._flags[0])

    @property
    def was_used(self) -> bool:
        return bool(self._flags[1])

    def install(self, patch: Patcher) -> None:
        patch.enter_context(after_import("pdb", lambda pdb: patch.wrap(pdb.Pdb, "interaction", self._interact)))
        patch.callback(self._give_back)

    def _interact(self, original: Function, debugger: Any, /, *args: object, **kwargs: object) -> None:
        # A notebook's debugger, a remote one, and one that was given its commands need no terminal.
        is_typed = debugger.use_rawinput and inspect.isbuiltin(builtins.input)
        if is_typed and not os.isatty(0) and _reads_nothing() and not (debugger.cmdqueue or debugger.rcLines):
            debugger.set_continue()
            raise SafeDDPError(
                f"{tag} has come to a breakpoint, but the job has no terminal for the prompt.\n  {user_line()}\n"
                "Start the script in a terminal's foreground, under SLURM by `srun --pty python ...`. From a notebook, "
                "call the worker itself, as one process. PYTHONBREAKPOINT=0 skips every breakpoint()."
            )
        prompt, stdin = debugger.prompt, sys.stdin
        with self._lock:
            self._stops += 1
            self._flags[:] = b"\1\1"
            try:
                if is_typed and os.isatty(0) and (_reads_nothing() or sys.stdin.isatty()):
                    self._terminal = self._terminal or self._take_terminal()
                    debugger.prompt = f"[{tag}] {prompt}"
                    sys.stdin = open(0, closefd=False) if _reads_nothing() else stdin  # noqa: SIM115
                debugger.nosigint = True  # or a later Ctrl-C would open the prompt again, and not end the job
                original(debugger, *args, **kwargs)
            finally:
                debugger.prompt, sys.stdin, stop = prompt, stdin, self._stops
                if debugger.lastcmd.partition(" ")[0] in _STEPS:
                    start_thread("debugger", lambda: self._give_back_unless_stopped(stop), "the terminal stays taken")
                else:
                    self._give_back()

    def _take_terminal(self) -> contextlib.ExitStack:
        with contextlib.ExitStack() as undo:
            with contextlib.suppress(OSError):  # a terminal that is open for reading alone
                fcntl.lockf(0, fcntl.LOCK_EX)
                undo.callback(fcntl.lockf, 0, fcntl.LOCK_UN)
            if os.getpid() == self._pid:
                self._on_prompt(True)
                undo.callback(self._on_prompt, False)
            if not os.isatty(1):  # the prompt would go to a log
                sys.stdout.flush()
                undo.callback(os.close, log := os.dup(1))
                undo.callback(os.dup2, log, 1)
                undo.callback(sys.stdout.flush)
                os.dup2(0, 1)
            print(
                f"safeddp: {tag} is in the debugger. The others wait, for up to timeout={self._timeout:g} s.",
                flush=True,
            )
            return undo.pop_all()

    def _give_back_unless_stopped(self, stop: int) -> None:
        """A step that lasts may be a collective, for which a rank at a breakpoint of its own must go on first."""
        time.sleep(timing.DEBUGGER_STEP)
        with self._lock:
            if stop == self._stops:
                self._give_back()

    def _give_back(self) -> None:
        with self._lock:
            terminal, self._terminal, self._flags[0] = self._terminal, None, 0
            if terminal is not None:
                terminal.close()
