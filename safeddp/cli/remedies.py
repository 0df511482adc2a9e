"""What is wrong with a machine, and what its user can do about it without sudo. A pure function of the facts."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

SUPPORTED = {"torch": ((2, 8), (2, 14)), "monai": ((1, 5), (1, 6))}  # the oldest and the newest
GIB = 2**30
_SHARED_MEMORY = "Run on Linux, with memfd_create and Unix sockets allowed, and with no low `ulimit -f`."


class Problem(NamedTuple):
    problem: str
    remedy: str


def _of_versions(versions: dict[str, Any]) -> Iterator[Problem]:
    for name, (oldest, newest) in SUPPORTED.items():
        found = tuple(map(int, re.findall(r"\d+", versions[name] or "")[:2]))
        if not oldest <= found <= newest:
            wanted = f"{name}>={oldest[0]}.{oldest[1]},<{newest[0]}.{newest[1] + 1}"
            state = f"{versions[name]} is not supported" if found else "is not installed"
            yield Problem(f"{name} {state}.", f"In a virtual environment, run: pip install '{wanted}'")


def _of_gpus(gpus: dict[str, Any]) -> Iterator[Problem]:
    if gpus["on_node"] and not gpus["visible"]:
        yield Problem(
            "The node has GPUs, but torch sees none.",
            "Ask the scheduler for GPUs, correct CUDA_VISIBLE_DEVICES, or install a torch built for the CUDA version "
            "that nvidia-smi shows.",
        )
    modes = {each["compute_mode"].lower() for each in gpus["on_node"]}
    if "exclusive_process" in modes:
        yield Problem(
            "A GPU is in exclusive mode, so it admits one process.",
            "Use no CUDA before launch or in loader workers, and no more ranks than GPUs.",
        )
    if "prohibited" in modes:
        yield Problem("A GPU's compute mode is Prohibited.", "Leave it out of CUDA_VISIBLE_DEVICES.")


def problems(facts: dict[str, Any]) -> Iterator[Problem]:
    yield from _of_versions(facts["versions"])
    yield from _of_gpus(facts["gpus"])
    if "error" in facts["cluster"]:
        yield Problem("The cluster's variables cannot be used.", facts["cluster"]["error"])
    if (free := facts["limits"]["shm_free_bytes"]) is not None and free < GIB:
        yield Problem(
            "/dev/shm has less than 1 GiB free. safeddp's loaders need none, but NCCL does.",
            "If NCCL fails to start, set NCCL_SHM_DISABLE=1, or start the container with a larger --shm-size.",
        )
    for name, reason in facts["unavailable"].items():
        remedy = "Install supported versions with pip." if "has moved" in reason else _SHARED_MEMORY
        yield Problem(f"The protection {name} does not work here, because {reason.rstrip('.')}.", remedy)
    if not facts["self_test"]["passed"]:
        yield Problem(
            "The self-test failed.",
            "Check that TMPDIR is a local folder that you can write, unset GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, "
            "and run with NCCL_DEBUG=WARN. If it still fails, put this report in a bug report.",
        )
