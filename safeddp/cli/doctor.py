"""`safeddp doctor`: gathering the facts, and showing them."""

import importlib.metadata
import json
import os
import platform
import resource
import subprocess
import sys
import tempfile
import textwrap
from typing import Any

from safeddp.cli import remedies
from safeddp.errors import LaunchError
from safeddp.launcher.cluster import endpoints, environments
from safeddp.session import placement
from safeddp.system import limits

PACKAGES = ("safeddp", "torch", "monai", "numpy", "lightning", "pytorch-ignite", "torchmetrics")
# Only these are shown, since any other variable may hold a secret.
SETTINGS = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "SAFEDDP_DISABLE")


def _versions() -> dict[str, Any]:
    found: dict[str, Any] = {"python": platform.python_version(), "system": f"{platform.system()} {platform.release()}"}
    for name in PACKAGES:
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            found[name] = None
    return found


def _gpus() -> dict[str, Any]:
    fields = ["index", "name", "memory.total", "compute_mode", "driver_version"]
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        lines = []
    rows = [[cell.strip() for cell in line.split(",")] for line in lines]
    found = {"on_node": [dict(zip(fields, row, strict=True)) for row in rows if len(row) == len(fields)]}
    try:
        import torch
    except Exception:  # the self-test says how
        return {**found, "visible": 0, "cuda": None}
    return {**found, "visible": torch.cuda.device_count(), "cuda": torch.version.cuda}


def _cluster() -> dict[str, Any]:
    try:
        task = environments.find_task(os.environ)
        if task is None and (sign := environments.sign_of_other_tasks(os.environ)):
            return {"error": f"{sign}, but safeddp cannot find the other tasks. Start the script with torchrun."}
        if task is None or task.place.world_size == 1:
            return {"task": "the only one, so launch starts its ranks on this node"}
        return {"task": str(task), "rendezvous": str(endpoints.endpoint_of(task, os.environ))}
    except LaunchError as error:
        return {"error": str(error)}


def _limits() -> dict[str, Any]:
    def rlimit(which: int) -> list[int | None]:
        return [None if each == resource.RLIM_INFINITY else each for each in resource.getrlimit(which)]

    return {
        "open_files": rlimit(resource.RLIMIT_NOFILE)[0],
        "open_files_hard": rlimit(resource.RLIMIT_NOFILE)[1],
        "file_size_bytes": rlimit(resource.RLIMIT_FSIZE)[0],
        "max_map_count": limits.max_map_count(),
        "shm_free_bytes": limits.shm_free_bytes(),
        "cgroup_memory_bytes": limits.memory_limit(),
        "free_memory_bytes": limits.free_memory(),
        "cpus": os.cpu_count(),
        "usable_cpus": limits.usable_cpus(),
    }


def _self_test(gpus: dict[str, Any]) -> dict[str, Any]:
    """Run it in a process of its own, which may crash or hang, and belongs to no cluster."""
    env = {
        **os.environ,
        "TORCHELASTIC_RUN_ID": f"{placement.RUN_ID_PREFIX}doctor",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    if gpus["visible"] == 1 and any("exclusive" in each["compute_mode"].lower() for each in gpus["on_node"]):
        env["CUDA_VISIBLE_DEVICES"] = ""  # it would admit only one rank
    with tempfile.NamedTemporaryFile("r") as answer:
        command = [sys.executable, "-c", "import sys, safeddp.cli.selftest as s; s.main(sys.argv[1])", answer.name]
        try:
            done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", timeout=300)
        except subprocess.TimeoutExpired:
            return {"passed": False, "error": "It did not end in 300 s."}
        if done.returncode == 0:
            return dict(json.load(answer))
    return {"passed": False, "error": "\n".join(done.stderr.strip().splitlines()[-3:]) or f"Status {done.returncode}."}


def examine() -> dict[str, Any]:
    gpus = _gpus()
    test = _self_test(gpus)
    facts = {
        "versions": _versions(),
        "gpus": gpus,
        "cluster": _cluster(),
        "settings": {name: os.environ[name] for name in SETTINGS if name in os.environ},
        "limits": _limits(),
        "unavailable": test.pop("unavailable", {}),
        "self_test": test,
    }
    return {**facts, "problems": [each._asdict() for each in remedies.problems(facts)]}


def _pairs(values: dict[str, Any]) -> str:
    def pair(name: str, value: Any) -> str:
        if name.endswith("_bytes") and value is not None:
            value = f"{value / 2**30:.2f} GiB"
        return f"{name.removesuffix('_bytes')}={'none' if value is None else value}"

    return ", ".join(pair(*each) for each in values.items()) or "none"


def render(report: dict[str, Any]) -> str:
    gpus, test = report["gpus"], report["self_test"]
    kinds = [f"{each['name']}, {each['memory.total']}, {each['compute_mode']} mode" for each in gpus["on_node"]]
    rows = [
        ("versions", _pairs({name: value for name, value in report["versions"].items() if value})),
        ("GPUs", f"{gpus['visible']} visible to torch, which is built for CUDA {gpus['cuda']}"),
        *(
            ("", f"{kinds.count(kind)} x {kind}, driver {gpus['on_node'][0]['driver_version']}")
            for kind in dict.fromkeys(kinds)
        ),
        *((name, _pairs(report[name])) for name in ("cluster", "settings", "limits")),
        ("self-test", _pairs({name: value for name, value in test.items() if name != "checks"})),
        *(("", f"{name}: {outcome}") for name, outcome in test.get("checks", {}).items()),
        *(("PROBLEM", f"{each['problem']} {each['remedy']}") for each in report["problems"]),
    ]
    if not report["problems"]:
        rows.append(("problems", "none"))
    return "\n".join(
        textwrap.fill(text, 110, initial_indent=f"{name:<14}", subsequent_indent=" " * 14) for name, text in rows
    )


def main(as_json: bool) -> int:
    report = examine()
    print(json.dumps(report, indent=1) if as_json else render(report))
    return int(not report["self_test"]["passed"] or "error" in report["cluster"])
