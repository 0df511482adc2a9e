"""What a session knows for its timing and its stall notice, and what it does with a rank's lines and debugger."""

import os
from collections.abc import Callable
from functools import cached_property

from safeddp.checks.speed.profile import Profile
from safeddp.launcher.options import Settings
from safeddp.launcher.output import lines
from safeddp.launcher.session.debugger import Debugger
from safeddp.monitor.monitor import Monitor
from safeddp.patching import protections
from safeddp.patching.patcher import Patcher
from safeddp.system import limits
from safeddp.utils import timing
from safeddp.utils.logging import tag


class Diagnostics:
    """The checks' `Job`."""

    def __init__(self, settings: Settings, monitor: Monitor, tell_supervisor: Callable[[str, object], None]) -> None:
        self._settings, self._monitor, self._tell_supervisor = settings, monitor, tell_supervisor
        self.warn_after, self.has_real_speed = settings.timeouts.warn_after.total_seconds(), settings.platform.is_real
        self.debugger = Debugger(
            settings.timeouts.timeout.total_seconds(), lambda is_at: tell_supervisor("prompt", is_at)
        )
        self.wants_profile, self._pid = False, os.getpid()
        self._profile: Profile | None = None
        self._writers: list[lines.LineWriter] = []
        monitor.is_paused = lambda: self.is_in_debugger

    @cached_property
    def cpus(self) -> int:
        return max(limits.usable_cpus() // self._settings.cpu_sharers, 1)

    @property
    def is_in_debugger(self) -> bool:
        return self.debugger.is_stopped

    @property
    def was_debugged(self) -> bool:
        return self.debugger.was_used

    @property
    def collectives_begun(self) -> int:
        return sum(each.count for each in self._monitor.histories())

    @property
    def awaits_collective(self) -> bool:
        return self._monitor.awaits_collective

    @property
    def has_lost_rank_zero(self) -> bool:
        return self._monitor.has_lost_rank_zero

    def collective_counts(self) -> dict[str, int]:
        return self._monitor.counts()

    def want_profile(self) -> None:
        if not self.wants_profile:
            self.wants_profile = True
            self.expect_profile()

    def expect_profile(self) -> None:
        """Say what is printed if no figures come."""
        reason = f"the job has failed before the first figures, which come after {timing.FIGURES_INTERVAL} s of steps"
        if not self.has_real_speed:
            reason = "a rehearsal gives no verdict on speed"
        elif not protections.is_on("step_timing"):
            reason = "the protection 'step_timing' is off"
        if self.wants_profile:
            self.keep_profile(Profile(f"there is no profile, since {reason}.") if tag.rank == 0 else None)

    def keep_profile(self, profile: Profile | None) -> None:
        """The latest is printed however the job ends, so a supervisor keeps it."""
        self._profile = profile
        self._tell_supervisor("profile", profile)

    def publish_profile(self) -> None:
        if self._profile is not None and os.getpid() == self._pid:
            self._profile.publish(self._settings.log_folder)

    def keep_lines_whole(self, patch: Patcher, world_size: int) -> None:
        if not self._settings.is_relayed and (world_size > 1 or self._settings.label_output):
            open_lines = lines.OpenLines()
            patch.replace(self._monitor, "share_output", open_lines.share)
            self._writers = lines.intercept(patch, open_lines, lambda: tag.rank or 0)
            patch.callback(self._writers.clear)

    def label_output(self) -> None:
        if self._settings.is_relayed and protections.is_on("whole_lines"):
            self._tell_supervisor("labels", None)
        for writer in self._writers:
            writer.has_labels = True

    def release_lines(self) -> None:
        for writer in self._writers:
            writer.release()
