"""What the profiler and the stall notice know of the job, beyond the observer's events."""

from collections.abc import Callable

from safeddp.diagnostics.debugger import Debugger
from safeddp.diagnostics.desync.monitor import Monitor
from safeddp.diagnostics.profiler.profile import Profile
from safeddp.patching import protections
from safeddp.utils import timing
from safeddp.utils.logging import tag


class Job:
    def __init__(
        self, monitor: Monitor, tell_supervisor: Callable[[str, object], None], timeout: float, cpus: int, is_real: bool
    ) -> None:
        """`cpus` are this rank's share. A rehearsal's speed is not real."""
        self.monitor, self._tell_supervisor, self.cpus, self.has_real_speed = monitor, tell_supervisor, cpus, is_real
        self.debugger = Debugger(timeout, lambda is_at: tell_supervisor("prompt", is_at))
        self.wants_profile = False
        self.profile: Profile | None = None
        monitor.is_paused = lambda: self.debugger.is_stopped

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
        self.profile = profile
        self._tell_supervisor("profile", profile)
