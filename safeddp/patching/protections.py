"""Switching protections on and off in this process. `session.table` and `data.sharing` list their installers."""

import atexit
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from safeddp.patching.import_hooks import after_import
from safeddp.patching.patcher import Patcher
from safeddp.patching.registry import NAMES, disabled
from safeddp.utils.logging import log
from safeddp.utils.messages import warn

Installer = Callable[[Patcher], None]

# Process-wide like the patches themselves, since setup_sharing, prepare and should_stop also work with no session.
_applied: dict[str, Patcher] = {}
_unavailable: dict[str, str] = {}  # with the reason


class Unavailable(Exception):
    """Raised by an installer that cannot work on this system. Its text follows "because"."""


def apply(name: str, installer: Installer, after: str | None = None) -> None:
    """Install a protection, unless it is on or switched off. It may wait until `after`, a slow module, is imported."""
    if name in _applied or name in _unavailable or name in disabled():
        return
    patch = _applied[name] = Patcher(NAMES.index(name))
    if after is None or after in sys.modules:
        _install(name, installer, patch)
    else:
        log.debug("protection %s waits for the import of %s", name, after)
        patch.enter_context(after_import(after, lambda _: _install(name, installer, patch)))


def _install(name: str, installer: Installer, patch: Patcher) -> None:
    try:
        try:
            installer(patch)
        except BaseException:
            undo(name)  # whatever part of it was installed
            raise
    except (AttributeError, ImportError) as moved:
        report_unavailable(name, f"this version has moved a name that it needs: {moved}")
    except Unavailable as reason:
        report_unavailable(name, str(reason))
    else:
        log.debug("protection %s is on", name)


def report_unavailable(name: str, reason: str) -> None:
    """Record that a protection does not work here. Each node's first rank says so, once."""
    log.debug("protection %s is off, because %s", name, reason)
    if name not in _unavailable and os.environ.get("LOCAL_RANK", "0") == "0":
        warn(f"The protection {name!r} is off, because {reason}")
    _unavailable.setdefault(name, reason)


def applied() -> list[str]:
    return list(_applied)


def unavailable() -> dict[str, str]:
    return dict(_unavailable)


def is_on(name: str) -> bool:
    return name in _applied and name not in _unavailable


def undo(name: str) -> None:
    if name in _applied:
        _applied.pop(name).close()


@atexit.register  # Python's own teardown would undo them after the modules that they need are gone
def _undo_all_but(kept: Iterable[str] = ()) -> None:
    for name in reversed(applied()):
        if name not in kept:
            undo(name)


@contextmanager
def restoring() -> Iterator[None]:
    """On exit, undo the protections that were applied inside, the latest first."""
    before, known = applied(), unavailable()
    try:
        yield
    finally:
        _undo_all_but(before)
        for name in _unavailable.keys() - known.keys():
            del _unavailable[name]
