"""One rank's life, from its first import to its report."""

import gc
import multiprocessing
import os
import signal
import sys
import time
from multiprocessing import resource_tracker, spawn
from typing import Any, NoReturn

import torch.distributed as dist

from safeddp.errors import DesyncError, LaunchError, SafeDDPError
from safeddp.launcher import hooks
from safeddp.launcher.session import crashes
from safeddp.launcher.session.group import Group
from safeddp.launcher.session.session import session
from safeddp.launcher.spawn.channel import RankSpec, crash_file, send
from safeddp.launcher.spawn.failures import failure_of
from safeddp.launcher.spawn.payload import MISSING_GUARD
from safeddp.monitor.monitor import is_clean
from safeddp.utils import pickling

_stage: str | None = None


def refuse_launch_inside_rank() -> None:
    if _stage == "importing":
        raise _Refusal(MISSING_GUARD)
    if _stage == "working":
        raise LaunchError("launch() was called inside a rank. Call it once, and do the work in main_worker itself.")


class _Refusal(BaseException):
    """Becomes the caller's LaunchError. Not an Exception, so that the script's own `except` lets it pass."""


def main(orders: RankSpec, work: bytearray) -> None:
    _become_child(orders)
    hooks.inside_rank = True
    if orders.before_rank is not None:
        orders.before_rank()
    # A file has no port to collide on, or for strangers to reach.
    store = orders.endpoint or dist.FileStore(os.path.join(orders.folder, "store"), -1)
    group = Group(orders.place, orders.settings, store, _Supervisor(orders))
    pid = os.getpid()
    try:
        with session(group) as context:
            try:
                try:
                    result = _run(orders, work, context.device)
                except SystemExit as error:
                    if os.getpid() != pid or not _is_clean_exit(error):
                        raise
                    result = None
                group.monitor.await_collectives()
            except BaseException as error:
                if os.getpid() != pid:  # a child that the script forked, which does not speak for the rank
                    raise
                group.look_for_cause(error)
                _fail(orders, error)
            _send_result(orders, result)
    except LaunchError as error:  # from the set-up
        _end(orders, "error", LaunchError(str(error)))
    except Exception as error:
        _fail(orders, error)


class _Supervisor:
    """The launcher's process, as a rank's group sees it."""

    def __init__(self, orders: RankSpec) -> None:
        self._orders = orders

    def tell(self, kind: str, content: Any) -> None:
        send(self._orders.report_fd, kind, content)

    def end_job(self, error: SafeDDPError) -> NoReturn:
        _end(self._orders, "error", error)


def _become_child(orders: RankSpec) -> None:
    """Take on what a child of multiprocessing has, and put all that must be cleaned up in the janitor's care."""
    os.set_inheritable(orders.report_fd, False)
    os.set_inheritable(orders.tracker_fd, False)
    resource_tracker._resource_tracker._fd = orders.tracker_fd  # type: ignore[attr-defined]
    multiprocessing.current_process()._config["tempdir"] = orders.folder  # type: ignore[attr-defined]
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # a killed rank flushes nothing
    crashes.write_stacks_to(
        os.open(crash_file(orders.folder, orders.place.local_rank), os.O_WRONLY | os.O_CREAT, 0o600)
    )


def _run(orders: RankSpec, work: bytearray, device: Any) -> Any:
    global _stage
    _stage = "importing"
    spawn.prepare(orders.preparation)
    if orders.start_method is not None:
        multiprocessing.set_start_method(orders.start_method, force=True)
    try:
        worker, args, _ = pickling.loads(work, device if device.type == "cuda" else None)
    except (AttributeError, ImportError) as error:
        raise _Refusal(
            f"A rank cannot rebuild main_worker or its arguments: {error}. Define functions and classes at the top "
            "level of a module or of the script, not under `if __name__ == '__main__':`."
        ) from error
    work.clear()
    for fd in set(orders.descriptors):
        os.close(fd)
    _stage = "working"
    gc.freeze()  # what the imports made stays for good, so later collections and forked workers can leave it alone
    gc.enable()
    return worker(orders.place.local_rank, *args)


def _is_clean_exit(error: BaseException) -> bool:
    return is_clean(error) and _stage == "working"


def _send_result(orders: RankSpec, result: Any) -> None:
    try:
        data = pickling.dumps(result)
    except Exception as error:
        send(orders.report_fd, "unpicklable", f"{type(error).__name__}: {error}")
    else:
        send(orders.report_fd, "result", data)


def _fail(orders: RankSpec, error: BaseException) -> NoReturn:
    if isinstance(error, _Refusal):
        _end(orders, "error", LaunchError(str(error)))
    if isinstance(error, DesyncError):
        _end(orders, "error", DesyncError(str(error)))
    _end(orders, "failed", failure_of(error, " while importing the script" if _stage == "importing" else ""))


def _end(orders: RankSpec, kind: str, content: Any) -> NoReturn:
    """Report, then wait to be killed: while this rank's sockets stay open, no peer fails because of it."""
    try:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
    finally:
        send(orders.report_fd, kind, content)
        time.sleep(10)
        os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)
