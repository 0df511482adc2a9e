"""Replacing a file so that it is whole at every moment, and has the permissions that it had."""

import contextlib
import errno
import os
import stat
from pathlib import Path

import torch

from safeddp.errors import CheckpointError
from safeddp.system.temporary import beside, remove_leftovers

_ACL = "system.posix_acl_access"


def _copy_permissions(path: Path, old: os.stat_result, descriptor: int) -> None:
    """Give the new file the old one's owner, group, ACL and mode. What cannot be kept leaves it narrower."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError, AttributeError):  # Windows has no fchown
            os.fchown(descriptor, owner, group)
    mode, kept = old.st_mode & 0o777, os.fstat(descriptor).st_gid == old.st_gid
    if hasattr(os, "getxattr"):
        with contextlib.suppress(OSError):
            os.removexattr(descriptor, _ACL)  # the folder's default
        try:
            if kept:
                os.setxattr(descriptor, _ACL, os.getxattr(path, _ACL))
        except OSError as error:
            kept = error.errno in (errno.ENODATA, errno.ENOTSUP)  # there is none
    if not kept:  # the group's bits would now be for other people, so it gets only what everyone had
        mode &= 0o707 | (mode & 0o007) << 3
    with contextlib.suppress(OSError, AttributeError):  # some systems have no modes
        os.fchmod(descriptor, mode)


def _replace(path: Path, old: os.stat_result | None, content: object) -> None:
    temporary = beside(path)
    mode = 0o666 if old is None else old.st_mode & 0o600
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            remove_leftovers(path.parent, os.fstat(file.fileno()).st_mtime)  # the file server's clock
            if old is not None:
                _copy_permissions(path, old, file.fileno())
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    with contextlib.suppress(OSError):  # so that the new name survives a power cut; some file systems refuse
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write(path: Path, content: object) -> None:
    outcome = ", and is as it was"
    try:
        old = path.stat() if path.exists() else None
        real = path.resolve()  # replace what a link points to, not the link
        if old is not None and not (stat.S_ISREG(old.st_mode) and real.exists()):  # a pipe, a device or a memfd
            outcome = ""
            with open(path, "wb") as file:
                torch.save(content, file)
            return
        if old is not None and not os.access(real, os.W_OK):  # a rename would ignore that it is write-protected
            os.close(os.open(real, os.O_WRONLY))  # raises with the reason
        real.parent.mkdir(parents=True, exist_ok=True)
        try:
            _replace(real, old, content)
        except FileNotFoundError:  # this job was suspended for so long that another took its file for a leftover
            _replace(real, old, content)
    except (OSError, RuntimeError) as error:
        cause: BaseException = error
        while not isinstance(cause, OSError) and cause.__context__ is not None:  # torch buries it under its own
            cause = cause.__context__
        reason = getattr(cause, "strerror", None) or error
        raise CheckpointError(f"{path} cannot be written{outcome}: {reason}") from error
