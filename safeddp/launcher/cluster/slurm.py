"""Reading SLURM's node lists and task counts, and telling a step's task from a batch script or a prompt."""

import contextlib
import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path

import psutil

from safeddp.errors import LaunchError


def expand_nodes(text: str) -> list[str]:
    """Return the names in a SLURM node list such as `gpu[01-03,7],rack[1-2]n[1-2]`."""

    def numbers(ranges: str) -> list[str]:
        bounds = [(each.split("-")[0], each.split("-")[-1]) for each in ranges.split(",")]
        if any(int(first) > int(last) for first, last in bounds):
            raise ValueError(text)
        return [str(each).zfill(len(first)) for first, last in bounds for each in range(int(first), int(last) + 1)]

    item = r"(?:[\w.-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"
    if not re.fullmatch(rf"{item}(?:,{item})*", text):
        raise ValueError(text)
    names: list[str] = []
    for each in re.findall(item, text):
        parts = [numbers(part) if index % 2 else [part] for index, part in enumerate(re.split(r"[\[\]]", each))]
        names += map("".join, itertools.product(*parts))
    return names


def expand_counts(text: str) -> list[int]:
    """Return each node's count from SLURM's `2(x3),1`."""
    counts = []
    for item in text.split(","):
        found = re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", item)
        if found is None:
            raise ValueError(text)
        counts += [int(found[1])] * int(found[2] or 1)
    return counts


def nodes_in(env: Mapping[str, str], name: str) -> list[str]:
    try:
        return expand_nodes(env[name]) if name in env else []
    except ValueError:
        raise LaunchError(f"{name} is {env[name]!r}, which is not a SLURM node list. Correct or unset it.") from None


def is_alone(task_pid: str) -> bool:
    """Tell whether this runs in a batch script, or was typed at the prompt of `srun --pty`.

    The variables cannot tell, since a job or step inherits those of the shell that it was started from.
    """
    with contextlib.suppress(ValueError, OSError, psutil.Error):
        task = psutil.Process(int(task_pid))
        if re.fullmatch("batch|interactive", _step_of(task)):
            return True
        # A shell at a prompt gives each command a process group of its own.
        return os.readlink(f"/proc/{task.pid}/fd/0").startswith("/dev/pts/") and os.getpgid(task.pid) != os.getpgrp()
    return False


def _step_of(task: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):  # slurmstepd is root's, so `hidepid` hides it
        if title := re.search(r"\.(\w+)\]", " ".join(psutil.Process(task.ppid()).cmdline())):
            return title[1]
    with contextlib.suppress(OSError):
        if cgroup := re.search(r"/step_(\w+)", Path("/proc/self/cgroup").read_text()):
            return cgroup[1]
    with contextlib.suppress(psutil.Error):
        if any(word.endswith("/slurm_script") for word in task.cmdline()[:3]):
            return "batch"
    return ""
