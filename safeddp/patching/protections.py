"""Switching the registry's protections on and off in this process."""

import atexit
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from safeddp import ranks
from safeddp.compat import Moved, require
from safeddp.patching.import_hooks import after_import
from safeddp.patching.patcher import Patcher
from safeddp.patching.registry import TABLE, Scope, disabled
from safeddp.utils.logging import log
from safeddp.utils.messages import warn

# Process-wide like the patches themselves, since setup_sharing, prepare and should_stop also work with no session.
_applied: dict[str, Patcher] = {}
_unavailable: dict[str, str] = {}  # with the reason


class Unavailable(Exception):
    """Raised by an installer that cannot work on this system. Its text follows "because"."""


def apply(name: str, *args: object) -> None:
    """Install a protection, unless it is on already or switched off. Its installer gets a Patcher, and `args`."""
    if name in _applied or name in _unavailable or name in disabled():
        return
    patch, module = Patcher(list(TABLE).index(name)), TABLE[name].after_import
    _applied[name] = patch
    if module is None or module in sys.modules:
        _install(name, patch, args)
    else:
        log.debug("protection %s waits for the import of %s", name, module)
        patch.enter_context(after_import(module, lambda _: _install(name, patch, args)))


def apply_all(scope: Scope, *args: object) -> None:
    for name, entry in TABLE.items():
        if entry.scope is scope:
            apply(name, *args)


def _install(name: str, patch: Patcher, args: tuple[object, ...]) -> None:
    try:
        try:
            installer = pkgutil.resolve_name(f"safeddp.{TABLE[name].installer}")  # which declares its private names
            require(name)
            installer(patch, *args)
        except BaseException:
            undo(name)  # whatever part of it was installed
            raise
    except Moved as moved:
        report_unavailable(name, moved.reason)
    except (AttributeError, ImportError) as moved:
        if "'safeddp." in str(moved):  # a misspelt installer
            raise
        report_unavailable(name, f"this version has moved a part of {TABLE[name].target}: {moved}")
    except Unavailable as reason:
        report_unavailable(name, str(reason))
    else:
        log.debug("protection %s is on", name)


def report_unavailable(name: str, reason: str) -> None:
    """Record that a protection does not work here. Each node's first rank says so, once."""
    log.debug("protection %s is off, because %s", name, reason)
    session = ranks.session()
    if name not in _unavailable and (session is None or session.context.local_rank == 0):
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
