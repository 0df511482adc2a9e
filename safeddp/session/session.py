"""`Session`: all that makes this process a rank, from binding its device to undoing everything in order."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import NoReturn, Protocol

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from safeddp.checkpoint.pending import watching_group
from safeddp.data.sharing import setup_sharing
from safeddp.diagnostics.desync.monitor import Monitor
from safeddp.diagnostics.events import Save
from safeddp.diagnostics.job import Job
from safeddp.diagnostics.runner import Checks
from safeddp.distributed import findings, ranks
from safeddp.distributed.job_errors import Failure, failure_of, is_clean
from safeddp.errors import SafeDDPError
from safeddp.patching import protections, registry
from safeddp.patching.patcher import Patcher
from safeddp.session import devices, hiding, lines, placement
from safeddp.session.endpoints import Endpoint
from safeddp.session.group import DefaultGroup
from safeddp.session.options import Options
from safeddp.system import limits
from safeddp.utils.logging import configure_log, log, tag
from safeddp.utils.messages import warn


class SupervisorLink(Protocol):
    """The process that started this rank, if `launch` did."""

    def tell(self, kind: str, content: object) -> None: ...

    def end_job(self, cause: Failure | BaseException) -> NoReturn: ...


class Session:
    """Owns a rank's context, protections, groups, monitor and checks. A group that is up is adopted, and left up."""

    def __init__(
        self,
        place: placement.Placement,
        options: Options,
        rendezvous: dist.Store | Endpoint | None,
        supervisor: SupervisorLink | None = None,
    ) -> None:
        configure_log()
        self.options, self.platform, self.is_strict = options, options.platform, options.strict
        self.supervisor, self.is_spawned = supervisor, supervisor is not None
        self.group, timeouts = DefaultGroup(place, options, rendezvous), options.timeouts
        end_job = supervisor.end_job if supervisor else None
        self.monitor = Monitor(timeouts.warn_after.total_seconds(), self.group.monitor_timeout, end_job)
        cpus = max(limits.usable_cpus() // options.cpu_sharers, 1)
        self.job = Job(
            self.monitor, self.tell_supervisor, timeouts.timeout.total_seconds(), cpus, self.platform.is_real
        )
        self.checks = Checks(self._tell_finding, self.job)
        self._writers: list[lines.LineWriter] = []
        self._shown_ranks: frozenset[int] | None = None
        self._hiding = Patcher()
        self.is_hidden = False
        self._pending_saves = contextlib.ExitStack()
        self.monitor.before_leaving = self._leave_group
        self._findings: list[findings.Finding] = []  # for the summary
        self._strict_error: SafeDDPError | None = None
        self.undo, self._pid = Patcher(), os.getpid()
        self._is_adopted, self._has_failed, self.is_in_block = dist.is_initialized(), False, False

    def divide_threads(self) -> None:
        threads = torch.get_num_threads()
        chosen = placement.thread_environment(os.environ, limits.usable_cpus(), self.options.cpu_sharers)
        if chosen and int(chosen["OMP_NUM_THREADS"]) < threads:
            torch.set_num_threads(int(chosen["OMP_NUM_THREADS"]))
            self.undo.callback(torch.set_num_threads, threads)

    def open(self, protect: Callable[["Session"], None], device: torch.device | None = None) -> None:
        """`device` is for a framework that has bound one itself. As in Lightning, NCCL then starts at once."""
        place = self.group.place
        with self.undo as undo:  # `close` undoes these steps from the last to the first
            undo.replace(tag, "rank", place.rank)
            bound = device or devices.bind(place.local_rank)
            log.debug("local rank %d of a world of %d is bound to %s", place.local_rank, place.world_size, bound)
            self.context = self.first_context = ranks.Context(place.rank, place.local_rank, place.world_size, bound)
            ranks.set_session(self)
            undo.callback(ranks.set_session, None)
            undo.callback(log.debug, "shutdown is complete")
            undo.callback(self._repeat_findings)
            if self.supervisor is None:
                undo.callback(self._publish_profile)
            if not self._is_adopted:
                undo.callback(setattr, sys, "excepthook", sys.excepthook)  # init_process_group wraps it
                undo.callback(lambda: self.group.close(self._has_failed))
            undo.enter_context(protections.restoring())
            log.debug("protections that are switched off: %s", ", ".join(sorted(registry.disabled())) or "none")
            protect(self)
            undo.callback(self._hiding.close)
            self.switch_on(self.options)
            setup_sharing()
            undo.callback(self.monitor.stop, finished=False)
            if self._is_adopted:
                log.debug("adopting the script's process group")
                self._start_monitor()
            else:
                self.open_group(**({"device_id": device} if device and "nccl" in self.group.backend else {}))
            undo.callback(lambda: self.monitor.stop(finished=not (self._is_adopted or self._has_failed)))
            undo.callback(self._pending_saves.close)  # first, so that no rank waits for a save while this one leaves
            self.undo = undo.pop_all()

    def switch_on(self, options: Options) -> None:
        """Take those options that a running session can."""
        self.is_strict |= options.strict
        if options.profile and not self.job.wants_profile:
            self.job.wants_profile = True
            self.job.expect_profile()
            self.checks.observer.emit("profile_wanted")
        for writer in self._writers:
            writer.has_labels |= options.label_output
        if options.show_ranks is not None:
            self._shown_ranks = options.show_ranks
            self._hide_unless_shown()

    def _hide_unless_shown(self) -> None:
        self._hiding.close()
        rank, folder = self.context.rank, self.options.log_dir if self.is_spawned else None
        self.is_hidden = self._shown_ranks is not None and rank not in self._shown_ranks
        if rank == 0 and self._shown_ranks and min(self._shown_ranks) >= self.context.world_size:
            warn(
                f"show_ranks={sorted(self._shown_ranks)} hides all {self.context.world_size} ranks. They count from 0."
            )
        if self.is_hidden:
            hiding.hide(self._hiding, folder and folder / f"rank{rank}.log")

    def keep_lines_whole(self, patch: Patcher) -> None:
        if self.context.world_size > 1 or self.options.label_output:
            self._writers = lines.intercept(patch)
            patch.callback(self._writers.clear)

    def _publish_profile(self) -> None:
        if self.job.profile is not None and os.getpid() == self._pid:
            self.job.profile.publish(self.options.log_dir)

    def close(self, error: BaseException | None) -> None:
        """`error` is the exception with which the rank's work has ended, if any."""
        with self.undo:
            log.debug("shutting down%s", "" if error is None else f" after {type(error).__name__}")
            try:
                if is_clean(error) and not self._is_adopted:
                    self.monitor.await_collectives()
            except BaseException as failure:
                self.fail(failure)
                raise
            if error is not None and not is_clean(error):
                self.fail(error)
        if self._strict_error is not None and is_clean(error):  # it came at the very end, or the script caught it
            raise self._strict_error

    def close_at_exit(self) -> None:
        try:
            if os.getpid() == self._pid:
                self.close(getattr(sys, "last_value", None))  # the exception that ended the script
        except SafeDDPError as error:
            if error is not self._strict_error:
                raise
            print(f"safeddp.errors.SafeDDPError: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)  # Python would exit with status 0 after an exception here

    def fail(self, error: BaseException) -> None:
        """Have this rank's exception end the job. Under a supervisor, this does not return."""
        self._has_failed = True
        if os.getpid() == self._pid:  # a child that the script forked does not speak for the rank
            for writer in self._writers:
                writer.flush()
            self.monitor.look_for_cause(error)
            self.checks.observer.safely(self.checks.observer.emit, "job_fails", error)
            self._stop_checks()  # whose findings may explain it
            if self.supervisor is not None:
                self.supervisor.end_job(error)
            self.monitor.announce(failure_of(error).error(self.context.rank))

    def tell_supervisor(self, kind: str, content: object) -> None:
        if self.supervisor is not None:
            self.supervisor.tell(kind, content)

    def open_group(self, **options: object) -> None:
        """Collective. `options` go to init_process_group."""
        self.group.open(**options)
        self._start_monitor()
        self.group.mark_unused()

    def stop_group(self) -> None:
        self.monitor.stop(finished=False, goes_on=is_clean(sys.exc_info()[1]))
        self.group.destroy()

    def _start_monitor(self) -> None:
        self._stop_checks()
        self.group.note_variables()
        self.monitor.start(has_notes=self.checks.are_on)
        place, lost_after = self.group.place, self.group.timeouts.lost_after.total_seconds()
        has_one_supervisor = self.is_spawned and place.world_size <= place.local_size
        if protections.is_on("job_watch") and not has_one_supervisor:
            self.tell_supervisor("status_store", self.monitor.start_client(self.group.host_of_rank_zero(), lost_after))
        self.checks.start(self.monitor.notes)
        self._pending_saves.close()
        self._pending_saves.enter_context(watching_group())

    def _leave_group(self, goes_on: bool) -> None:
        """On one node the ranks' notes need no group, so the checks go on, as for a save after the group's end."""
        if goes_on and self.monitor.notes.mailboxes == self.context.world_size:
            self.checks.flush()
        else:
            self._stop_checks()

    def _stop_checks(self) -> None:
        self.checks.stop(is_clean=not self._has_failed and is_clean(sys.exc_info()[1]))

    def _tell_finding(self, finding: findings.Finding) -> None:
        """In any thread."""
        if not (self.is_strict or finding.is_error):
            self._findings.append(finding)
            self.tell_supervisor("finding", finding)
            finding.warn()
        elif self._has_failed:  # the exception has come first
            finding.warn()
        elif not self.platform.is_real:  # a rehearsal goes on, and lists them all
            self.platform.note_fault(finding.place, finding.message, is_error=False)
        else:
            self._strict_error = self._strict_error or SafeDDPError(finding.error_text)
            if self.supervisor is not None:
                self.supervisor.end_job(Failure.of_job(self._strict_error))
            raise self._strict_error

    def _repeat_findings(self) -> None:
        if self._findings and self.supervisor is None and os.getpid() == self._pid:
            print(findings.summary(self._findings), file=sys.stderr, flush=True)

    def report(self, finding: findings.Finding) -> None:
        self.checks.report(finding)
        self.checks.poll()

    def compares_weights(self, ddp: DistributedDataParallel) -> bool:
        """Tell whether `replica_check` would see if this optimizer step made the ranks' weights differ."""
        observer = self.checks.observer
        if not (protections.is_on("replica_check") and observer.is_watching) or observer.latest_share == "evaluation":
            return False
        model = observer.model_of(ddp)
        return not (model.is_uneven or model.is_local) and self.checks.senders.issuperset(model.peers)

    def saving(self, file: Path, state: object, is_collective: bool) -> contextlib.AbstractContextManager[None]:
        return self.checks.observer.saving(Save(file, state, "collective" if is_collective else "rank 0"))

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        return self.checks.observer.doing("ranks")

    def renumber(self, rank: int, world_size: int, rendezvous: dist.Store | Endpoint) -> None:
        """Take the place that the script's init_process_group names, for the next `open_group`."""
        log.debug("becoming rank %d of %d, as the script asks", rank, world_size)
        self.group.renumber(rank, world_size, rendezvous)
        self.context, tag.rank = dataclasses.replace(self.context, rank=rank, world_size=world_size), rank
        os.environ.update(placement.rank_environment(self.group.place))
        self.tell_supervisor("renumbered", rank)
        self.job.expect_profile()
        self._hide_unless_shown()

    @property
    def timeout(self) -> timedelta:
        return self.group.timeouts.timeout

    def record_collective(self, operation: str) -> None:
        """safeddp's own collectives count in the default group, so that a rank which is in another shows at once."""
        if (history := self.monitor.default_history) is not None:
            history.begin_own(operation)

    def collective_counts(self) -> dict[str, int]:
        return self.monitor.counts()
