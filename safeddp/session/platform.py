"""What the launcher asks of the machine that a job runs on. It imports no torch, which a script may configure first."""

import os
from typing import Any

from safeddp.session.placement import choose_backend


class Platform:
    """The real machine. A subclass may stand in for it, and is pickled to the ranks."""

    is_real = True  # so its speed means something, and a strict finding ends the job
    cluster: Any = None  # a ClusterEnvironment to look for, before the real ones

    def gpu_count(self) -> int:
        import torch

        return torch.cuda.device_count()  # asks NVML, which opens no CUDA context

    def backend(self, asked: str | None, local_size: int) -> str:
        return choose_backend(asked or None, self.gpu_count(), local_size, "NCCL_HOSTID" in os.environ)

    def set_up_rank(self) -> None:
        """Runs first in each process that `launch` starts."""

    def check_larger_world(self, asked: int, running: int) -> None:
        """Raise if the other ranks that a script's init_process_group asks for cannot come."""

    def note_error(self, error: Exception) -> None:
        """Hear of an error of `launch`, which the script may catch."""

    def note_fault(self, line: str, text: str, is_error: bool) -> None:
        """Hear of an error that the script may catch, or else of a finding that ends a real job."""


class SharedGpu(Platform):
    """For tests of NCCL on a machine that may have one GPU. NCCL lets ranks share it if their host ids differ."""

    def backend(self, asked: str | None, local_size: int) -> str:
        return choose_backend(asked or None, self.gpu_count(), local_size, has_host_id=True)

    def set_up_rank(self) -> None:
        if self.gpu_count() == 1:
            own = {
                "NCCL_HOSTID": f"host-of-rank-{os.environ['RANK']}",
                "NCCL_SOCKET_IFNAME": "lo",
                "NCCL_IB_DISABLE": "1",
            }
            os.environ.update(own)
