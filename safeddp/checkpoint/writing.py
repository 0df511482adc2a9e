"""Replacing a file so that it is whole at every moment."""

import contextlib
import fcntl
import os
import secrets
from pathlib import Path
from typing import Any

import torch

from safeddp.errors import CheckpointError

_SUFFIX = ".safeddp-tmp"


def _remove_strays(path: Path) -> None:
    """Remove what killed saves left in the folder. A save that is still running holds a lock on its file."""
    for stray in path.parent.glob(f".*{_SUFFIX}"):
        with contextlib.suppress(OSError), open(stray, "r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            except OSError:  # no locks on this file system, so only this file's own are surely not in use
                if not stray.name.startswith(f".{path.name}."):
                    continue
            stray.unlink()


def _replace(path: Path, content: Any) -> None:
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}{_SUFFIX}")
    try:
        with open(temporary, "xb") as file:
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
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


def write(path: Path, content: Any) -> None:
    path = path.resolve()  # replace what a link points to, not the link
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_strays(path)
        _replace(path, content)
    except (OSError, RuntimeError) as error:
        cause: BaseException = error
        while not isinstance(cause, OSError) and cause.__context__ is not None:  # torch buries it under its own
            cause = cause.__context__
        reason = getattr(cause, "strerror", None) or error
        raise CheckpointError(f"{path} cannot be written, and is as it was: {reason}") from error
