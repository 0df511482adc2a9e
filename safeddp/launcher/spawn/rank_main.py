"""The main function of a rank that `launch` has started, from its first import to its report."""

import gc
import multiprocessing
import os
import sys
from functools import partial
from multiprocessing import resource_tracker, spawn
from typing import Any

import torch
import torch.distributed as dist

from safeddp.distributed import ranks
from safeddp.distributed.job_errors import is_clean
from safeddp.errors import LaunchError
from safeddp.launcher.output import records
from safeddp.launcher.spawn import results
from safeddp.launcher.spawn.channel import RankSpec, SupervisorPipe, crash_file
from safeddp.patching import protections
from safeddp.session import crashes, table
from safeddp.session.endpoints import Endpoint, endpoint_for_job
from safeddp.session.session import Session
from safeddp.system.folders import has_locks
from safeddp.system.network import LOOPBACK
from safeddp.utils import pickling
from safeddp.utils.logging import log


def refuse_launch_inside_rank() -> None:
    session = ranks.session()
    if isinstance(session, Session) and isinstance(session.supervisor, SupervisorPipe):
        if session.supervisor.is_importing:
            session.supervisor.refuse(
                "launch() runs when the script is imported, and every rank imports the script again. Put the call, "
                "and whatever else should run once, under\n    if __name__ == '__main__':"
            )
        raise LaunchError(
            "launch() was called inside a rank. Call it once, and do the work in main_worker itself. If `safeddp run "
            "--nprocs` has started the script, leave --nprocs out."
        )


def main(spec: RankSpec, payload: bytearray) -> None:
    _become_child(spec)
    spec.options.platform.set_up_rank()
    supervisor, pid = SupervisorPipe(spec.report_fd), os.getpid()
    session = Session(spec.place, spec.options, spec.endpoint or _private_rendezvous(spec.folder), supervisor)
    try:
        session.open(table.apply_all)
        with session.context as context:
            try:
                result = _run_worker(spec, payload, context.device, supervisor)
            except SystemExit as error:
                if os.getpid() == pid and supervisor.is_importing:
                    session.fail(error)
                if os.getpid() != pid or not is_clean(error):
                    raise
                result = None
            session.monitor.await_collectives()  # the result is right only if they have succeeded
            supervisor.tell("result", results.pack(result))
    except LaunchError as error:  # in the set-up or the shutdown, since the session has reported any other error
        supervisor.refuse(str(error))
    except Exception as error:
        supervisor.end_job(error)


def _private_rendezvous(folder: str) -> dist.Store | Endpoint:
    """A file has no port to collide on, or for strangers to reach. But torch's FileStore needs `flock`."""
    if has_locks(folder):
        return dist.FileStore(os.path.join(folder, "store"), -1)
    log.debug("%s has no flock, so the ranks meet on loopback", folder)
    return endpoint_for_job([LOOPBACK], folder, is_local=True)


def _become_child(spec: RankSpec) -> None:
    """Take on what a child of multiprocessing has, and put all that must be cleaned up in the janitor's care."""
    for fd in (spec.report_fd, spec.tracker_fd, spec.logging.fd):
        os.set_inheritable(fd, False)
    resource_tracker._resource_tracker._fd = spec.tracker_fd  # type: ignore[attr-defined]
    multiprocessing.current_process()._config["tempdir"] = spec.folder  # type: ignore[attr-defined]
    sys.stdin = open(os.devnull)  # noqa: SIM115  # as there, descriptor 0 stays the terminal, for debuggers
    os.dup2(sys.stdin.fileno() if spec.terminal_fd is None else spec.terminal_fd, 0)
    if spec.terminal_fd is not None:
        os.close(spec.terminal_fd)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # a killed rank flushes nothing
    crashes.write_stacks_to(os.open(crash_file(spec.folder, spec.place.local_rank), os.O_WRONLY | os.O_CREAT, 0o600))


def _run_worker(spec: RankSpec, payload: bytearray, device: torch.device, supervisor: SupervisorPipe) -> object:
    log.debug("importing the script")
    supervisor.is_importing = True
    process: Any = multiprocessing.current_process()
    process._inheriting = True  # so that multiprocessing refuses to spawn from a script with no main guard
    spawn.prepare(spec.preparation)
    del process._inheriting
    if spec.start_method is not None:
        multiprocessing.set_start_method(spec.start_method, force=True)
    try:
        worker, args, _ = pickling.loads(payload, device if device.type == "cuda" else None)
    except (AttributeError, ImportError) as error:
        supervisor.refuse(
            f"A rank cannot rebuild main_worker or its arguments: {error}. Define functions and classes at the top "
            "level of a module or of the script, not under `if __name__ == '__main__':`."
        )
    payload.clear()
    for fd in set(spec.descriptors):
        os.close(fd)
    supervisor.is_importing = False
    protections.apply("caller_logging", partial(records.carry_over, setup=spec.logging))
    gc.freeze()  # what the imports made stays for good, so later collections and forked workers can leave it alone
    gc.enable()
    log.debug("calling the worker")
    return worker(spec.place.local_rank, *args)
