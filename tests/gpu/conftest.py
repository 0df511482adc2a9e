"""Each test asks for the least that it needs. It gets real GPUs if those will do, and else simulated ones."""

import contextlib
import functools
import os

import pytest

from tests.gpu.machine import Machine, task_server
from tests.gpu_sim import build

# With a host id for each rank, NCCL connects them through sockets, and no longer minds that they share a GPU.
SHARED = {"NCCL_HOSTID": "set for each rank", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


@pytest.fixture(scope="session")
def servers():
    with contextlib.ExitStack() as stack:

        @functools.cache
        def server(is_simulated):
            return stack.enter_context(task_server(build.environment(4, "") if is_simulated else {}))

        yield server


@contextlib.contextmanager
def machine(request, count, may_share=False, must_simulate=False):
    real, folder = request.config.real_gpus, request.getfixturevalue("tmp_path")
    shares = may_share and (len(real) == 1 or request.config.getoption("share_one_gpu"))
    count = 1 if shares else count
    is_simulated = must_simulate or len(real) < count
    if is_simulated:
        if request.config.getoption("no_simulator"):
            pytest.skip("it needs the simulator" if must_simulate else f"it needs {count} GPUs")
        if reason := build.why_unavailable():
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
        (folder / "sim").mkdir()
        env = {**build.environment(4, folder / "sim"), "CUDA_VISIBLE_DEVICES": ",".join("0123"[:count])}
    else:
        env = {"CUDA_VISIBLE_DEVICES": ",".join(real[:count])}
    request.node.user_properties.append(("gpus", "simulated" if is_simulated or "SIM_GPUS" in os.environ else "real"))
    server = functools.partial(request.getfixturevalue("servers"), is_simulated)
    with contextlib.closing(Machine({**env, **(SHARED if shares else {})}, server, folder)) as found:
        yield found


@pytest.fixture
def one_gpu(request):
    with machine(request, 1) as found:
        yield found


@pytest.fixture
def gpus(request):
    """For up to three NCCL ranks, which may all be on one GPU."""
    count = getattr(request, "param", 2)
    with machine(request, count, may_share=True) as found:
        yield found


@pytest.fixture
def two_gpus(request):
    with machine(request, 2) as found:
        yield found


@pytest.fixture
def simulated_gpus(request):
    """Four, for what a real machine cannot be made to do without root."""
    with machine(request, 4, must_simulate=True) as found:
        yield found
