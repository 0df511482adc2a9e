"""Run a command on simulated GPUs: python -m tests.gpu_sim 4 python train.py"""

import os
import subprocess
import sys
import tempfile

from tests.gpu_sim import build

if len(sys.argv) < 3 or not sys.argv[1].isdecimal():
    sys.exit(__doc__)
if reason := build.why_unavailable():
    sys.exit(reason)
with tempfile.TemporaryDirectory() as folder:
    sys.exit(subprocess.run(sys.argv[2:], env={**os.environ, **build.environment(int(sys.argv[1]), folder)}).returncode)
