"""Starting a node's ranks, watching them, and ending them all when one fails."""

import contextlib
import dataclasses
import math
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing import spawn
from pathlib import Path

import torch

from safeddp.distributed import findings
from safeddp.distributed.job_errors import Failure
from safeddp.errors import SafeDDPError
from safeddp.launcher.cluster.environments import origin_of_rank
from safeddp.launcher.cluster.tasks import TaskPlan
from safeddp.launcher.output import records
from safeddp.launcher.output.relay import Log, Relay, make_log_folder, streams_are_inheritable
from safeddp.launcher.spawn import payload, terminal
from safeddp.launcher.spawn.channel import RankSpec, crash_file
from safeddp.launcher.spawn.failures import describe_death, verdict
from safeddp.launcher.spawn.janitor_process import JanitorProcess
from safeddp.launcher.spawn.pipes import Pipes
from safeddp.launcher.spawn.rank_process import RankProcess
from safeddp.launcher.spawn.signals import SignalRelay
from safeddp.patching import registry
from safeddp.session import placement, rendezvous
from safeddp.session.options import Options
from safeddp.system import limits, network
from safeddp.system.folders import folder_for_sockets
from safeddp.system.processes import kill_group, wait_briefly
from safeddp.utils import pickling, timing
from safeddp.utils.logging import log
from safeddp.utils.messages import warn

# The rank reads all before it imports anything, so the launcher is never blocked on it. Collecting garbage during the
# imports would take a fifth of their time.
BOOTSTRAP = """\
import gc, pickle, sys
gc.disable()
sys.path[:], spec, payload = pickle.load(sys.stdin.buffer)
from safeddp.launcher.spawn.rank_main import main
main(pickle.loads(spec), payload)
"""


class Supervisor:
    """Owns the processes and files of one `launch`, and removes them all before `run` returns or raises."""

    def __init__(self, plan: TaskPlan, options: Options) -> None:
        self._options = dataclasses.replace(options, cpu_sharers=plan.cpu_sharers)
        self._plan = plan
        self._ranks: list[RankProcess] = []
        self._signals = SignalRelay(self._ranks)
        self._oom_kills = limits.oom_kills()
        self._late_death: SafeDDPError | None = None  # it holds nobody up, so the others may finish, and save, first

    def run(
        self, worker: Callable[..., object], args: tuple[object, ...], on_start: Callable[[int], None]
    ) -> list[object]:
        """Return the ranks' results, or raise for the first that failed. `on_start` gets the world size."""
        with contextlib.ExitStack() as cleanup:
            try:
                packed = payload.pack(worker, args)
                if self._options.log_dir is not None:
                    make_log_folder(self._options.log_dir)
                on_start(self._plan.places[0].world_size)
                self._set_up(cleanup)
                self._start_ranks(packed)
                del packed
                self._signals.handle(cleanup)
                self._wait()
            except SafeDDPError as error:
                log.debug("ending the job with a %s", type(error).__name__)
                if (earlier := self._announce(error)) is not error:
                    raise earlier from None
                raise
            if self._late_death is not None:
                raise self._late_death
            return [rank.result() for rank in self._ranks]

    def _set_up(self, cleanup: contextlib.ExitStack) -> None:
        cleanup.callback(self._signals.die_as_the_ranks_did)
        cleanup.callback(self._sum_up)
        self._terminal_fd = terminal.lend(cleanup, lambda: any(rank.has_prompted for rank in self._ranks))
        cleanup.callback(log.debug, "all of the job's processes on this node are gone")
        self._folder = tempfile.mkdtemp(prefix="safeddp-", dir=folder_for_sockets())
        cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
        self._pipes = cleanup.enter_context(contextlib.closing(Pipes()))
        self._janitor = JanitorProcess(self._folder, cleanup)
        receiver = records.Receiver()
        self._logging = receiver.setup(self._pipes.open(receiver, cleanup), self._options.label_output)
        cleanup.callback(self._kill_ranks)

    def _sum_up(self) -> None:
        for rank in self._ranks:
            for relay in rank.relays:
                relay.flush_if_due(math.inf)
            if rank.profile is not None:
                rank.log.write(f"{rank.profile.text}\n".encode(errors="replace"))
                rank.profile.publish(self._options.log_dir)
        if found := [each for rank in self._ranks for each in rank.findings]:
            summary = findings.summary(found)
            self._ranks[0].log.write(f"{summary}\n".encode(errors="replace"))
            print(summary, file=sys.stderr, flush=True)

    def _start_ranks(self, packed: payload.Payload) -> None:
        plan, endpoint = self._plan, self._plan.endpoint
        cpus = min(limits.usable_cpus(), torch.get_num_threads())
        address = (endpoint.hosts[0], endpoint.ports[0]) if endpoint else (network.LOOPBACK, _free_port())
        env = {
            **os.environ,
            **registry.disabling(self._options.disabled),
            **placement.thread_environment(os.environ, cpus, plan.cpu_sharers),
            **placement.memory_environment(os.environ, torch.cuda.device_count() == 0, limits.huge_pages_on_request()),
            **placement.job_environment(os.environ, os.path.basename(self._folder).removeprefix("safeddp-"), address),
        }
        env.update(origin_of_rank(env))
        started = [self._start_rank(place, env, packed.descriptors) for place in plan.places]
        for place, (process, report_fd) in zip(plan.places, started, strict=True):
            spec = RankSpec(
                place,
                self._options,
                endpoint,
                self._folder,
                _preparation(place.local_rank),
                multiprocessing.get_start_method(allow_none=True),
                self._logging,
                self._terminal_fd,
                report_fd,
                self._janitor.tracker_fd,
                packed.descriptors,
            )
            assert process.stdin is not None
            with contextlib.suppress(BrokenPipeError), process.stdin:  # if the rank has died already, _wait says how
                # A writable buffer arrives as a bytearray, which the rank can free once it has its arguments.
                pickle.dump((sys.path, pickle.dumps(spec), bytearray(packed.data)), process.stdin, protocol=5)

    def _start_rank(
        self, place: placement.Placement, env: dict[str, str], descriptors: list[int]
    ) -> tuple["subprocess.Popen[bytes]", int]:
        rank_log, keeps_lines = Log(self._options.log_dir, place.rank), "whole_lines" not in self._options.disabled
        is_relayed = self._options.log_dir is not None or not streams_are_inheritable()
        relays = [Relay(each, rank_log, keeps_lines) for each in ("stdout", "stderr") if is_relayed]
        lent = [] if self._terminal_fd is None else [self._terminal_fd]
        with contextlib.ExitStack() as write_ends:
            report_fd = self._pipes.open(lambda chunk: self._ranks[place.local_rank].receive(chunk), write_ends)
            stdout, stderr = (self._pipes.open(each, write_ends) for each in relays) if relays else (None, None)
            process = subprocess.Popen(
                [spawn.get_executable(), *subprocess._args_from_interpreter_flags(), "-c", BOOTSTRAP],  # type: ignore[attr-defined]
                env={**env, **placement.rank_environment(place)},
                pass_fds=(report_fd, self._janitor.tracker_fd, self._logging.fd, *lent, *descriptors),
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,  # one signal then reaches the rank and its loader workers
            )
            self._ranks.append(RankProcess(place, process, rank_log, relays))
            log.debug("started rank %d as process %d", place.rank, process.pid)
            self._janitor.watch(process.pid)
        return process, report_fd

    def _wait(self) -> None:
        while not all(rank.over and not rank.outcome.failure for rank in self._ranks):
            before_read = time.monotonic()
            try:
                self._pipes.read(timing.POLL)
            except KeyboardInterrupt:  # at a debugger's prompt, Ctrl-C only drops the line
                if not (debugged := [rank for rank in self._ranks if rank.is_at_prompt and not rank.over]):
                    raise
                debugged[0].process.send_signal(signal.SIGINT)
            for rank in self._ranks:
                for relay in rank.relays:
                    relay.flush_if_due(before_read)
                if not rank.over and rank.process.poll() is not None:
                    self._note_exit(rank)
            if error := verdict([rank.outcome for rank in self._ranks], time.monotonic()):
                raise error

    def _announce(self, error: SafeDDPError) -> SafeDDPError:
        """Tell the other nodes. If one of them has failed first, return its error."""
        if store := next((rank.status_store for rank in self._ranks if rank.status_store), None):
            return store.announce(error)
        return rendezvous.announce(self._plan.endpoint, error) if self._plan.endpoint else error

    def _note_exit(self, rank: RankProcess) -> None:
        self._pipes.drain()
        code = rank.process.returncode
        log.debug("rank %d has exited with status %d", rank.outcome.rank, code)
        if code != 0:  # after a clean exit, a program that the script left running on purpose may go on
            kill_group(rank.process.pid)
        rank.over = True
        self._janitor.forget(rank.process.pid)
        if code == 0:
            rank.outcome.finished = rank.outcome.failure is None
            return
        summary = describe_death(code, limits.oom_kills() != self._oom_kills)
        path = Path(crash_file(self._folder, rank.local_rank))
        stack = path.read_text(errors="replace").partition("\nExtension modules:")[0] if path.exists() else ""
        rank.log.write(f"Rank {rank.outcome.rank} {summary}.\n{stack}".encode())
        if rank.outcome.finished:
            if code > 0 or -code == self._signals.received:
                warn(f"Rank {rank.outcome.rank} finished its work, and then {summary}.")
            else:
                death = Failure(time.monotonic(), f"returned, and then {summary}", stack, 128 - code)
                self._late_death = self._late_death or death.error(rank.outcome.rank)
        elif rank.outcome.failure is None:
            rank.outcome.failure = Failure(time.monotonic(), summary, stack, code if code > 0 else 128 - code)

    def _kill_ranks(self) -> None:
        left = [rank for rank in self._ranks if not rank.over]
        # All are stopped first, or the last to be killed would print errors about the loss of the first.
        for sent in (signal.SIGSTOP, signal.SIGKILL):
            for rank in left:
                kill_group(rank.process.pid, sent)
        for rank in left:
            wait_briefly(rank.process, timing.KILL_WAIT)  # a rank holds its GPU until it is reaped
            self._janitor.forget(rank.process.pid)
        self._pipes.drain()
        for rank in self._ranks:
            rank.log.write(b"")  # a silent rank has a log too


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((network.LOOPBACK, 0))
        return int(probe.getsockname()[1])


def _preparation(local_rank: int) -> dict[str, object]:
    # Not spawn.get_preparation_data(), which fixes the caller's start method as a side effect.
    return {
        "name": f"SpawnProcess-{local_rank + 1}",
        "authkey": bytes(multiprocessing.current_process().authkey),
        "sys_argv": sys.argv,
        "orig_dir": multiprocessing.process.ORIGINAL_DIR,  # type: ignore[attr-defined]
        **pickling.main_origin(),
    }
