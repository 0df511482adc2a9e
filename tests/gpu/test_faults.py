"""Failures under NCCL, whose calls return before they have run. No MONAI here: ranks import this module."""

import atexit
import contextlib
import ctypes
import os
import pickle
import re
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safeddp
from safeddp.diagnostics.desync.local import hooks
from safeddp.session.crashes import abort_is_delayed
from tests.events import until_ahead, until_frozen
from tests.gpu.probes import keep_gpu_busy, ones
from tests.helpers import failure, run_python, wait_until, write_script
from tests.monitor import test_desyncs as desyncs

pytestmark = [pytest.mark.gpu, pytest.mark.internals]
LINE = r"test_faults.py:\d+ in "


def connect():
    total = ones(1)
    dist.all_reduce(total)
    return total.item()


def report_of(tasks, limit=40):
    assert [task.status(limit) for task in tasks][-1] == 1, [task.log for task in tasks]
    return "".join(task.log for task in tasks)


def on_gpu(rank, fault):
    connect()
    with torch.device(safeddp.context().device):
        fault(rank)


def skipped_backward_and_logged_loss(rank):
    model = safeddp.prepare(nn.Linear(8, 8))
    for step in range(4):
        loss = model(torch.ones(1, 8)).sum()
        if (rank, step) != (1, 3):
            loss.backward()
        dist.all_reduce(loss.detach())
    time.sleep(60)


def in_different_groups(rank):
    group = dist.new_group()
    dist.barrier(group)
    dist.barrier(group if rank else None)


def barrier_in_finally(rank):
    try:
        if rank == 1:
            raise ValueError("bad scan")
        until_ahead([1])
        connect()
    finally:
        dist.barrier()


FAULTS = {
    desyncs.uneven_batches: r"rank 0 +all_reduce +float32\[1\] .*\n +rank 1 +all_reduce +float32\[8\]",
    desyncs.skipped_backward: r"rank 0 +all_reduce .*\n +rank 1 +all_gather .*loss = model",
    desyncs.swapped: r"rank 0 +broadcast.*\n +rank 1 +all_reduce",
    desyncs.garbage: r"rank 0 +all_reduce +float32\[3, 2\].*\n +rank 1 +all_reduce +int32",
    desyncs.sizes: r"rank 0 +all_gather +float32\[2\].*\n +rank 1 +all_gather +float32\[3\]",
    desyncs.returns_first: r"rank 0 +returned\n +rank 1 +barrier",
    in_different_groups: "wait for each other in different groups",
    desyncs.early_break: r"rank 0 +all_reduce .*\n +rank 1 +barrier(?s:.*)leave the loop early",
    desyncs.different_models: "models differ",
    desyncs.metric_on_one_rank: r"aggregate\(\) is one: call it on all ranks",
    skipped_backward_and_logged_loss: r"rank 0 +all_reduce +float32\[72\].*\n +rank 1 +all_reduce(?s:.*)skip backward",
    barrier_in_finally: rf"rank 1 +barrier .*while handling ValueError: bad scan, from {LINE}(?s:.*)likely cause",
}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_desync_is_reported(gpus, fault):
    report = report_of(gpus.start_ranks(on_gpu, fault))
    assert re.search(f"DesyncError: (?s:.*){FAULTS[fault]}", report), report


def test_a_skipped_backward_is_reported_without_torchs_hooks(gpus):
    def task():
        hooks.HAS_HOOKS = False
        safeddp.launch(on_gpu, (skipped_backward_and_logged_loss,))

    report = report_of(gpus.start_tasks(task))
    assert re.search(FAULTS[skipped_backward_and_logged_loss], report), report


def raises_in_try(rank):
    try:
        connect()
        if rank == 1:
            raise ValueError("bad scan")
        connect()
    finally:
        dist.destroy_process_group()


def raises_with_a_call_in_flight(rank):
    connect()
    if rank == 1:
        dist.all_reduce(ones(1), async_op=True)
        raise ValueError("bad scan")
    time.sleep(600)


def killed(rank):
    connect()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    connect()


@pytest.mark.parametrize("worker", [raises_in_try, raises_with_a_call_in_flight])
def test_a_task_that_raises_exits_and_is_named_by_its_peer(gpus, worker):
    tasks = gpus.start_ranks(worker, timeout=600)
    assert re.search(r"(?s)WorkerError: Rank 1 raised ValueError.*bad scan", report_of(tasks))
    assert tasks[0].status() == 1


def test_a_killed_task_is_named_by_its_peer(gpus):
    assert "WorkerError: The job lost rank 1" in report_of(gpus.start_ranks(killed, timeout=600)[:1])


def test_stock_hides_the_exception_in_destroy(simulated_gpus):
    def task():
        torch.cuda.set_device(int(os.environ["RANK"]))
        dist.init_process_group("nccl")
        connect()
        print("connected", flush=True)
        raises_in_try(dist.get_rank())

    failing = simulated_gpus.start_tasks(task)[1]
    wait_until(lambda: "connected" in failing.log)
    with pytest.raises(AssertionError, match="still runs"):
        failing.status(limit=3)
    assert "bad scan" not in failing.log


def dies_after_returning(rank):
    connect()
    if rank == 1:
        atexit.register(os.kill, os.getpid(), signal.SIGABRT)


@pytest.mark.parametrize(
    ("worker", "expected"),
    [
        (raises_in_try, "Rank 1 raised ValueError.*bad scan"),
        (killed, "Rank 1 was killed by SIGKILL"),
        (dies_after_returning, "Rank 1 returned, and then crashed with SIGABRT"),
    ],
)
def test_launch_names_the_rank_that_failed(gpus, worker, expected):
    found = gpus.run(lambda: failure(safeddp.launch, worker, nprocs=2, timeout=600))
    assert re.match(f"WorkerError: {expected}", found, re.DOTALL), found


def handles_its_exception(rank):
    total = ones(1)
    try:
        raise ValueError("an early stop")
    except ValueError:
        connect()
        keep_gpu_busy(rank)
        dist.all_reduce(total)
        dist.destroy_process_group()
    dist.init_process_group("nccl")
    return total.item(), connect()


def test_a_call_in_flight_is_not_lost_if_the_script_handles_its_exception(gpus):
    assert gpus.on_ranks(handles_its_exception) == [(2, 2)] * 2


def leaves_a_subgroup_with_an_exception(rank):
    group = dist.new_group()
    with contextlib.suppress(OSError):
        try:
            dist.all_reduce(total := ones(1), group=group)
            if rank == 0:
                raise OSError("handled")
        finally:
            dist.destroy_process_group(group)
    return total.item(), connect()


def test_peers_get_out_of_a_subgroup_that_one_rank_left_with_an_exception(gpus):
    assert gpus.on_ranks(leaves_a_subgroup_with_an_exception) == [(2, 2)] * 2


def stalls(rank, seconds=30, group=None):
    total = ones(1)
    dist.all_reduce(ones(1), group=group)
    if rank == 1:
        keep_gpu_busy(seconds)
    dist.all_reduce(total, group=group)
    print("went on with", total.item(), flush=True)


def test_a_stalled_collective_earns_a_notice_with_each_stack_and_then_an_error(gpus):
    report = report_of(gpus.start_ranks(stalls, warn_after=2, timeout=5))
    notice, error = report.split("The job goes on waiting.")
    for text in (notice, error):
        assert re.search(
            rf"collective 2 has not finished after \d s, though ranks 0-1 began it.\n.*all_reduce.*{LINE}", text
        )
        assert re.search(r"The stack of ranks? 0(?s:.*)total.item\(\)(?s:.*)NCCL_DEBUG=INFO", text)
    assert re.search("DesyncError(?s:.*)timeout of 5 s", error)
    assert "went on with 1" not in report


def test_a_slow_collective_earns_only_the_notice_and_an_idle_job_none(gpus):
    def worker(rank):
        stalls(rank, 4)
        dist.all_gather([ones(1), ones(2)], ones(1 + rank))  # which torch makes of several calls
        time.sleep(3)

    tasks = gpus.start_ranks(worker, warn_after=2)
    assert [task.status() for task in tasks] == [0, 0]
    assert [(task.log.count("has not finished"), task.log.count("on with 2.0")) for task in tasks] == [(1, 1), (0, 1)]


def test_a_first_collective_that_cannot_connect_is_a_stall(simulated_gpus, tmp_path):
    (tmp_path / "unreachable").mkdir()
    cut_off = {"SIM_DIR": str(tmp_path / "unreachable")}
    tasks = simulated_gpus.start_ranks(lambda rank: connect(), env=lambda rank: cut_off if rank else {}, timeout=3)
    assert re.search("DesyncError: collective 1 has not finished(?s:.*)NCCL_DEBUG=INFO", report_of(tasks))


def frozen(rank):
    dist.barrier()
    total = ones(1)
    if rank == 1:
        keep_gpu_busy(1)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGSTOP)).start()
    else:
        until_frozen(1)
    dist.all_reduce(total)
    total.item()


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_a_rank_that_is_frozen_inside_a_collective_is_named(simulated_gpus, backend):
    report = report_of(simulated_gpus.start_ranks(frozen, backend=backend, timeout=4)[:1])
    assert re.search("DesyncError: collective 2 has not finished.*no answer from rank 1", report), report


def stalls_in_own_group(rank):
    with abort_is_delayed():  # or whether a freed main thread gets to run on is a race with torch's SIGABRT
        stalls(rank, group=dist.new_group(timeout=timedelta(seconds=3)))


def as_under_torchrun(rank):
    quick = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}  # or it takes a minute
    return {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **quick}


def test_after_nccls_own_timeout_no_rank_runs_on(gpus):
    tasks = gpus.start_ranks(stalls_in_own_group, env=as_under_torchrun)
    assert 0 not in [task.status() for task in tasks]
    report = tasks[0].log + tasks[1].log
    assert "DesyncError: an NCCL call of rank" in report
    assert "went on with 1" not in report
    first, _ = gpus.start_ranks(stalls_in_own_group, env=as_under_torchrun, disable=["desync_monitor"])
    assert first.status() == -signal.SIGABRT
    assert "went on with 1" not in first.log


def stalls_in_stock():
    rank, libc = int(os.environ["RANK"]), ctypes.CDLL(None)
    libc.signal(signal.SIGABRT, libc.pause)  # the freed main thread races with torch's abort, so let it win
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    stalls(rank, group=dist.new_group(timeout=timedelta(seconds=3)))


def test_stock_runs_on_with_wrong_data(simulated_gpus):
    first, _ = simulated_gpus.start_tasks(stalls_in_stock, env=as_under_torchrun)
    wait_until(lambda: "went on with" in first.log)
    assert "went on with 1.0\n" in first.log


def test_a_rank_zero_that_is_late_for_the_first_collective_is_named(gpus):
    report = report_of(gpus.start_ranks(lambda rank: connect() if rank else time.sleep(600), timeout=3))
    assert "DesyncError: rank 1 waited 3 s for rank 0 at collective 1" in report
    assert "ncclUniqueId" not in report


def pauses(rank):
    for _ in range(20):
        dist.all_reduce(ones(1))
    for _ in torch.utils.data.DataLoader(range(10)):  # a validation, in which the monitor looks for a stalled call
        time.sleep(0.3)
    dist.all_reduce(total := ones(1))
    return total.item()


def test_a_healthy_job_under_blocking_wait_survives_a_pause(gpus):
    """MALLOC_PERTURB_ makes it certain that a read of the flight recorder's freed events crashes."""
    env = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_CUDA_EVENT_CACHE": "0", "MALLOC_PERTURB_": "165"}
    script = write_script(gpus.folder, BLOCKING)
    status, output = run_python(script, env={**gpus.env, **env})
    assert (status, output.splitlines()[-1]) == (0, "[2.0, 2.0]"), output


BLOCKING = """
from safeddp.launcher.launcher import Launcher
from safeddp.session.platform import SharedGpu
from tests.gpu.test_faults import pauses
if __name__ == "__main__":
    print(Launcher(SharedGpu()).launch(pauses, (), 2, {"warn_after": 1.5}))
"""


def recorded(rank):
    for _ in range(300):
        dist.all_reduce(ones(1))
    return len(pickle.loads(torch._C._distributed_c10d._dump_nccl_trace())["entries"])


def test_torchs_flight_recorder_is_not_shrunk(gpus):
    assert gpus.on_ranks(recorded) == [300] * 2
