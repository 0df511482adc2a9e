"""What a process can find out about its own use of GPUs, real or simulated. No MONAI here: ranks import this."""

import contextlib
import ctypes
import os
import warnings

import torch


def take_own_host_id():
    """NCCL lets ranks share a GPU if it takes them for ranks of different hosts."""
    os.environ["NCCL_HOSTID"] = f"host-of-rank-{os.environ.get('RANK')}"


def contexts():
    return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]


def ones(*shape, dtype=None):
    return torch.ones(shape, dtype=dtype, device="cuda")


def keep_gpu_busy(seconds):
    """At least that long, and at most twice: a GPU's clock runs at 1 to 2 GHz."""
    torch.cuda._sleep(int(seconds * 1e9) * (1 if "SIM_GPUS" in os.environ else 2))


@contextlib.contextmanager
def host_waits():
    """Append to the yielded list how often the host waited for the GPU. The simulator counts more kinds than torch."""
    found = []
    if "SIM_GPUS" in os.environ:
        count = ctypes.CDLL("libcuda.so.1").sim_host_waits
        before = count()
        yield found
        found.append(count() - before)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        yield found
        torch.cuda.set_sync_debug_mode("default")
    found.append(sum("called a synchronizing" in str(each.message) for each in caught))
