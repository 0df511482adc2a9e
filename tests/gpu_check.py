"""`make gpu-check`: all that only a GPU can show, with this Python and no network, in one report.

To rehearse it with no GPU: python -m tests.gpu_sim 1 make gpu-check
"""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
TOTAL, GRACE = 520, 4  # seconds for all stages, and for one that is interrupted to say how far it has come
PYTEST = ["-m", "pytest", "tests/gpu", "--no-simulator", "--continue-on-collection-errors", "-q", "--tb=short"]
PYTEST += ["-p", "no:cacheprovider", *["-n", "2"] * bool(importlib.util.find_spec("xdist"))]
# Each stage may run until the seconds of the later ones are left.
STAGES = {
    "doctor": (90, ["-m", "safeddp", "doctor"]),
    "batch norm and a step beside stock": (110, ["benchmarks/bench_host.py"]),
    "tutorials": (110, [*PYTEST, "-k", "tutorial"]),
    "tests": (210, [*PYTEST, "-k", "not tutorial and not doctor"]),
}


def run(arguments, limit):
    """Return how Python has ended, and its output."""
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    env = {**os.environ, "PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "RES_OPTIONS": "attempts:0"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True
        )
        try:
            outcome = f"FAILED with status {status}" if (status := process.wait(limit - GRACE)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "FAILED to end in time"
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return outcome, log.read()


def main(report, stages=STAGES, total=TOTAL):
    end, left = time.monotonic() + total, sum(seconds for seconds, _ in stages.values())
    summary, details = [f"On {'SIMULATED' if 'SIM_GPUS' in os.environ else 'real'} GPUs."], []
    for name, (seconds, arguments) in stages.items():
        start, left = time.monotonic(), left - seconds
        outcome, output = run(arguments, end - start - left)
        summary.append(f"{name}: {outcome}, {time.monotonic() - start:.0f} s")
        details.append(f"\n=== {name}\n{output}")
        print(summary[-1], flush=True)
        report.write_text("\n".join(summary + details))  # after each stage, in case this is killed
    print(f"The report is in {report}.")
    return any("FAILED" in line for line in summary)


if __name__ == "__main__":
    import torch

    if not torch.cuda.device_count():
        sys.exit(f"This torch sees no GPU.\n\n{__doc__}")
    sys.exit(main(Path(sys.argv[1])))
