"""What the kernel and the job's control group allow this process. Unknown limits are None."""

import contextlib
import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield this process's control group and those above it, in either version of the layout."""
    for line in _words(Path("/proc/self/cgroup")):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            inner = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / folder for folder in (inner, *inner.parents))


def usable_cpus() -> int:
    """Return how many CPUs this process may keep busy."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdecimal():
            cpus = min(cpus, math.ceil(int(quota[0]) / int(quota[1])))
    return cpus


def affinity_digest() -> int:
    """Return a number that is the same for processes that are bound to the same CPUs."""
    return hash(frozenset(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else 0


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Yield each control group's limit, and how much of it is taken by what the kernel cannot drop."""
    for folder in _cgroup_folders("memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        used = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes")
        if limit and used and limit[0].isdecimal() and int(limit[0]) < 2**62:
            words = _words(folder / "memory.stat")
            counts = dict(zip(words[::2], words[1::2], strict=False))
            files = sum(
                int(counts.get(f"total_{name}") or counts.get(name, "0")) for name in ("active_file", "inactive_file")
            )
            yield int(limit[0]), int(used[0]) - files


def memory_limit() -> int | None:
    return min((limit for limit, _ in _memory_limits()), default=None)


def free_memory() -> int:
    """Return how many more bytes this job can take on this node."""
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit, used in _memory_limits())]))


def oom_kills() -> int | None:
    """Return how many processes the out-of-memory killer has ended in this control group, or else on this node."""
    files = [folder / name for folder in _cgroup_folders("memory") for name in ("memory.events", "memory.oom_control")]
    for path in (*files, Path("/proc/vmstat")):
        words = _words(path)
        if "oom_kill" in words:
            return int(words[words.index("oom_kill") + 1])
    return None


def blame_for_sigkill(oom_killer_ran: bool) -> str:
    """Complete "It was killed ..."."""
    cause = (
        "by the out-of-memory killer (SIGKILL)"
        if oom_killer_ran
        else "by SIGKILL. Unless someone sent it, that looks like the out-of-memory killer or a memory limit"
    )
    return f"{cause}. Ask for more memory, or lower the cache rate, num_workers or the batch size"


def max_map_count() -> int | None:
    words = _words(Path("/proc/sys/vm/max_map_count"))
    return int(words[0]) if words else None


def shm_free_bytes() -> int | None:
    try:
        status = os.statvfs("/dev/shm")
    except OSError:
        return None
    return status.f_bavail * status.f_frsize


def huge_pages_on_request() -> bool:
    return "[madvise]" in _words(Path("/sys/kernel/mm/transparent_hugepage/enabled"))


def return_freed_memory() -> None:
    """glibc keeps what a process has freed, for its next allocations."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
