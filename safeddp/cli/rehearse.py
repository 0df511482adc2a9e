"""`safeddp rehearse`: one process for each node runs the script as `safeddp run` does, with virtual GPUs."""

import ctypes
import os
import pickle
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from safeddp.cli import run
from safeddp.cli.scripts import Script, supply_flags
from safeddp.errors import LaunchError
from safeddp.launcher.cluster import environments
from safeddp.patching.import_hooks import after_import
from safeddp.rehearsal import findings
from safeddp.rehearsal.plan import Plan, hidden_gpus
from safeddp.rehearsal.platform import ENVIRONMENT, VirtualPlatform
from safeddp.utils import timing

NODE_FLAGS = ("--node_rank", "--node-rank", "--nr", "--machine_rank", "--machine-rank", "--rank")
NODES_FLAGS = ("--nnodes", "--nodes", "--num_nodes", "--num-nodes", "--num_machines", "--world_size", "--world-size")
_PR_SET_PDEATHSIG = 1
_NODE = "import pickle, sys; sys.path[:] = sys.argv[2:]; from safeddp.cli.rehearse import node; node(sys.argv[1])"


def node(arguments_path: str) -> None:
    plan, script, nprocs, options = pickle.loads(Path(arguments_path).read_bytes())
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    index = os.environ[ENVIRONMENT.rank]
    script = script._replace(arguments=[word.replace("{node}", index) for word in script.arguments])
    if nprocs is None and plan.nodes > 1:
        values = {NODE_FLAGS: int(index), NODES_FLAGS: plan.nodes}
        supply_flags(values, lambda flag: print(f"safeddp: node {index} gets {flag}", file=sys.stderr))
    platform = VirtualPlatform(plan)
    command = run.Command(script, nprocs, options, platform)
    try:
        with after_import("torch", lambda torch: platform.set_up_rank()):
            command.run()
    except Exception as error:
        findings.record_error(plan.folder, error)  # if launch has too, the summary shows it once
        sys.exit(run.show(error))
    finally:
        for finding in findings.about_size(command.job_sizes, plan.gpus * plan.nodes):
            findings.record(plan.folder, *finding)
        if command.job_sizes:
            Path(plan.folder, findings.BEGUN).touch()
        else:
            findings.record(plan.folder, "note", "", run.why_no_ranks())


def _wait(nodes: list["subprocess.Popen[bytes]"]) -> int:
    """Return the status of the first node that failed, or 0."""
    status, deadline = 0, float("inf")
    while True:
        codes = [each.poll() for each in nodes]
        if not status and any(codes):
            status, deadline = next(filter(None, codes)), time.monotonic() + timing.STRAGGLER_WAIT
        if None not in codes or time.monotonic() > deadline:
            return status if status >= 0 else 128 - status
        time.sleep(timing.POLL)


def main(
    script: Script, nprocs: int | str | None, options: dict[str, object], gpus: int, nodes: int, steps: int | None
) -> int:
    if isinstance(nprocs, int) and nprocs > gpus and options.get("backend") != "gloo":
        raise LaunchError(f"--nprocs is {nprocs}, but NCCL needs one GPU per rank and --gpus is {gpus}.")
    print(
        f"safeddp: rehearsing on {nodes} node(s) of {gpus} virtual GPU(s). The script really runs, so it WILL WRITE "
        "its own output files, and may overwrite a real run's checkpoints and logs.",
        file=sys.stderr,
        flush=True,
    )
    inherited = {name: value for name, value in os.environ.items() if name not in environments.JOB_VARIABLES}
    env = {
        **inherited,
        **hidden_gpus(inherited, gpus),
        "SAFEDDP_NODES": str(nodes),
        "SAFEDDP_JOB": secrets.token_hex(8),
    }
    started: list[subprocess.Popen[bytes]] = []
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="safeddp-rehearsal-", ignore_cleanup_errors=True) as folder:
        arguments = Path(folder, "arguments")
        arguments.write_bytes(pickle.dumps((Plan(folder, gpus, nodes, steps), script, nprocs, options)))
        try:
            for index in range(nodes):
                command = [sys.executable, "-c", _NODE, str(arguments), *sys.path]
                started.append(subprocess.Popen(command, env={**env, ENVIRONMENT.rank: str(index)}))
            status = _wait(started)
        except KeyboardInterrupt:
            status = findings.INTERRUPTED
        finally:
            for process in started:
                process.kill()
                process.wait()
        found, has_begun = findings.read(folder), Path(folder, findings.BEGUN).exists()
    if steps is not None:
        found += findings.about_steps(steps, found)
    print(findings.summary(found, status), file=sys.stderr)
    return status or int(not has_begun or any(each.kind in ("fault", "limit") for each in found))
