"""Which kind of file system a path is on."""

import os
from pathlib import Path

import psutil


def file_system_of(path: Path) -> str:
    """Return e.g. "ext4", "nfs4" or "tmpfs", and "" if it is not known."""
    real = Path(os.path.realpath(path))
    found = [each for each in reversed(psutil.disk_partitions(all=True)) if real.is_relative_to(each.mountpoint)]
    return max(found, key=lambda each: len(each.mountpoint)).fstype if found else ""
