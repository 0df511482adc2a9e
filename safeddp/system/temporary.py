"""Temporary files beside their final place, and removing those that killed processes left."""

import contextlib
import os
import secrets
import shutil
import zlib
from pathlib import Path

import psutil

from safeddp.utils import timing

_SUFFIX = ".safeddp-tmp"


def pid_namespace() -> str:
    """Return a name that processes share only if they can see each other's ids."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return secrets.token_hex(4)
    return f"{zlib.crc32(identity.encode()):08x}"


def beside(path: Path) -> Path:
    return path.with_name(f".{pid_namespace()}-{os.getpid()}-{secrets.token_hex(4)}{_SUFFIX}")


def remove_leftovers(folder: Path, now: float) -> None:
    """Locks cannot tell which those are: on Lustre and GPFS they may end at the node."""
    namespace = pid_namespace()
    for leftover in folder.glob(f".*{_SUFFIX}"):
        pid = leftover.name.removeprefix(f".{namespace}-").partition("-")[0]
        with contextlib.suppress(OSError, OverflowError):
            is_old = now - leftover.lstat().st_mtime > timing.ABANDONED_FILE_AGE
            if is_old or (pid.isdecimal() and not psutil.pid_exists(int(pid))):
                (shutil.rmtree if leftover.is_dir() else os.unlink)(leftover)
