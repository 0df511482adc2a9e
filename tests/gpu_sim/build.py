"""Compiling the simulator against the installed torch's CUDA headers, and the environment that switches it on."""

import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
_HEADERS = ("cuda_runtime_api.h", "crt/host_defines.h", "nccl.h")
_OPTIONS = ["-std=c++20", "-O1", "-Wall", "-fPIC", "-shared", "-pthread", "-Wl,-soname,libcuda.so.1"]
# nccl.h includes CUDA's small float types and uses none. They need a header that no wheel has, so mark them as read.
_OPTIONS += [f"-D__CUDA_{kind}_H__" for kind in ("FP16", "BF16", "FP8")]


def _include_folders():
    """Those of the wheels that torch's CUDA build depends on. Only Triton's has the compiler's headers."""
    site = Path(importlib.util.find_spec("torch").origin).parent.parent
    patterns = (
        "nvidia/cu1?/include",
        "nvidia/cuda_runtime/include",
        "nvidia/nccl/include",
        "triton/backends/nvidia/include",
        "torch/include",
    )
    return [folder for pattern in patterns for folder in site.glob(pattern)]


def why_unavailable():
    if sys.platform != "linux" or shutil.which("g++") is None:
        return "the GPU simulator needs Linux and g++"
    folders = _include_folders()
    if not all(any((folder / header).exists() for folder in folders) for header in _HEADERS):
        return "the GPU simulator needs PyPI's CUDA build of torch, whose packages hold the CUDA and NCCL headers"
    return None


def build():
    """Return the folder that holds the library, which is compiled once for each version of its source."""
    sources, includes = sorted((HERE / "native").iterdir()), [f"-isystem{each}" for each in _include_folders()]
    digest = hashlib.sha256(b"".join(each.read_bytes() for each in sources) + repr(includes).encode())
    folder = ROOT / "build" / "gpu_sim" / digest.hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers come at once
        if not (nvml := folder / "libnvidia-ml.so.1").exists():
            units = [each for each in sources if each.suffix == ".cpp"]
            subprocess.run(["g++", *_OPTIONS, *includes, *units, "-o", folder / "libcuda.so.1", "-ldl"], check=True)
            nvml.symlink_to("libcuda.so.1")
    return folder


def environment(gpus, folder):
    """Return the variables under which a process sees that many GPUs. A job's processes must share the `folder`."""
    built = build()
    return {
        "SIM_GPUS": str(gpus),
        "SIM_DIR": str(folder),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "LD_PRELOAD": str(built / "libcuda.so.1"),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(built), os.environ.get("LD_LIBRARY_PATH")])),
        "PYTHONPATH": os.pathsep.join([str(HERE / "site"), str(ROOT)]),
    }
