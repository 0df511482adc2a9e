"""What a job is asked to do, once the arguments of `launch` or `init` have been checked."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from safeddp.errors import LaunchError
from safeddp.patching import registry
from safeddp.session.platform import Platform
from safeddp.utils import timing


def _as_timedelta(name: str, value: object) -> timedelta:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, numbers.Real) or not 0 < float(seconds) < math.inf:
        raise LaunchError(f"{name} must be a positive number of seconds, but it is {value!r}.")
    return timedelta(seconds=float(seconds))


def as_flag(name: str, value: object) -> bool:
    if value not in (True, False, None):  # such as "false" from a configuration file
        raise LaunchError(f"{name} must be True or False, but it is {value!r}.")
    return bool(value)


def _as_ranks(value: Any) -> frozenset[int] | None:
    found = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if value is not None and not all(
        isinstance(each, numbers.Integral) and int(each) >= 0 and not isinstance(each, bool) for each in found
    ):
        raise LaunchError(f"show_ranks must be a rank or a list of ranks, such as [0], but it is {value!r}.")
    return None if value is None else frozenset(map(int, found))


@dataclass(frozen=True)
class Timeouts:
    """How long a job waits for a collective, before a notice, for a node to arrive, and for a silent node."""

    timeout: timedelta = timedelta(seconds=timing.TIMEOUT)
    warn_after: timedelta = timedelta(seconds=timing.WARN_AFTER)
    join_timeout: timedelta = timedelta(seconds=timing.JOIN_TIMEOUT)
    lost_after: timedelta = timedelta(seconds=timing.LOST_AFTER)

    @classmethod
    def of(cls, **seconds: object) -> "Timeouts":
        return cls(**{name: _as_timedelta(name, value) for name, value in seconds.items()})


@dataclass(frozen=True)
class Options:
    backend: str  # empty until the launcher has chosen one, if the script has not
    timeouts: Timeouts
    disabled: frozenset[str]
    log_dir: Path | None
    strict: bool
    profile: bool
    label_output: bool
    show_ranks: frozenset[int] | None = None
    platform: Platform = Platform()  # noqa: RUF009
    cpu_sharers: int = 1

    @classmethod
    def of(
        cls,
        backend: str | None = None,
        disable: Iterable[str] = (),
        log_dir: Any = None,
        strict: object = False,
        profile: object = False,
        label_output: object = False,
        show_ranks: Any = None,
        **seconds: object,
    ) -> "Options":
        flags = as_flag("strict", strict), as_flag("profile", profile), as_flag("label_output", label_output)
        folder = None if log_dir is None else Path(log_dir).expanduser().absolute()
        return cls(
            str(backend or ""), Timeouts.of(**seconds), registry.checked(disable), folder, *flags, _as_ranks(show_ranks)
        )
