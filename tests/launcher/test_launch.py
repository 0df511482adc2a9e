"""Jobs that succeed: what a rank finds, and what the caller gets back."""

import dataclasses
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import safeddp
from safeddp.patching import protections, registry
from tests.helpers import ON_DEMAND, caught_warnings, failure, run_python, write_script

pytestmark = pytest.mark.internals
RANK_AT_IMPORT = os.environ.get("RANK")


class RefusesToLoad:
    def __reduce__(self):
        return int, ("not a number",)


def survey(local_rank, queue, written, shared, model):
    print(f"out of rank {local_rank} ✓")
    os.write(2, f"err of rank {local_rank}\n".encode())
    queue.put(local_rank)
    written[local_rank] = shared["tensor"][local_rank] = local_rank + 1
    model.weight.data.add_(1)
    total = torch.tensor([local_rank + 1.0], requires_grad=True) * 1
    dist.all_reduce(total.detach())
    if local_rank:
        return [threading.Lock(), RefusesToLoad()][local_rank - 1]
    return {
        "context": safeddp.context(),
        "env": dict(os.environ),
        "rank_at_import": RANK_AT_IMPORT,
        "threads": torch.get_num_threads(),
        "total": total,
        "weight": model.weight.item(),
        "large": torch.arange(5_000_000),
        "listening": {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"},
        "folder_mode": os.stat(multiprocessing.util.get_temp_dir()).st_mode & 0o777,
        "off": set(registry.NAMES) - set(protections.applied()),
        "nested": failure(safeddp.launch, print),
    }


def caller_state():
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGCHLD)]
    return dict(os.environ), handlers, multiprocessing.get_start_method(allow_none=True), sys.excepthook


def test_one_job_from_end_to_end(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    queue, written = multiprocessing.get_context("spawn").Queue(), torch.zeros(3).share_memory_()
    shared, model = {"tensor": torch.zeros(3).share_memory_()}, torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(model.weight)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    before = caller_state()

    with caught_warnings() as caught:
        found, *rest = safeddp.launch(
            survey, (queue, written, shared, model), 3, log_dir=tmp_path / "logs", disable=["thread_gpu"], join=True
        )

    assert caller_state() == before
    assert list((tmp_path / "tmp").iterdir()) == []
    assert found["context"] == safeddp.Context(0, 0, 3, torch.device("cpu"))
    assert found["total"].item() == 6
    assert torch.equal(found["large"], torch.arange(5_000_000))
    expected = {"RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0", "WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3"}
    assert found["env"].items() >= {**expected, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}.items()
    assert (found["rank_at_import"], found["threads"]) == ("0", 1)
    assert (found["listening"], found["folder_mode"]) == ({"127.0.0.1"}, 0o700)
    assert found["off"] == {"thread_gpu", *ON_DEMAND}
    assert "inside a rank" in found["nested"]

    assert sorted(queue.get(timeout=5) for _ in range(3)) == [0, 1, 2]
    assert written.tolist() == shared["tensor"].tolist() == [1, 2, 3]
    assert (found["weight"], model.weight.item()) == (1, 0)  # mp.spawn would have all ranks step one copy

    assert rest == [None, None]
    assert len(caught) == 2
    assert "Rank 1 finished, but None stands for what cannot be pickled: result (" in caught[0]

    shown = capsys.readouterr()
    for rank in range(3):
        lines = (tmp_path / f"logs/rank{rank}.log").read_text().splitlines()
        assert sorted(line for line in lines if "of rank" in line) == [f"err of rank {rank}", f"out of rank {rank} ✓"]
        assert f"out of rank {rank} ✓" in shown.out
        assert f"err of rank {rank}" in shown.err


def test_a_scripts_definitions_cross_by_name_lambdas_by_value_and_nothing_stays_open(tmp_path):
    """In a process of its own, since here other tests' descriptors and children may go at any time."""
    source = """
    import dataclasses, multiprocessing, psutil, sys, torch, safeddp
    CALLS = []

    @dataclasses.dataclass
    class Result:
        value: int

    def main_worker(local_rank, written, view, function):
        CALLS.append(local_rank)
        view[0] = 7
        return Result(function(len(sys.modules["__main__"].CALLS)))

    if __name__ == "__main__":
        written, process = torch.zeros(2).share_memory_(), psutil.Process()
        multiprocessing.get_context("spawn").Lock()  # which starts Python's resource tracker
        before = process.num_fds(), process.children()
        assert safeddp.launch(fn=main_worker, args=(written, written[1:], lambda n: n + 1), nprocs=2) == [Result(2)] * 2
        assert (process.num_fds(), process.children()) == before
        assert written.tolist() == [0, 7]
    """
    status, output = run_python(write_script(tmp_path, source))
    assert status == 0, output


def test_init_and_context_in_a_plain_process():
    alone = safeddp.Context(0, 0, 1, torch.device("cpu"))
    before = dict(os.environ), sys.excepthook
    assert safeddp.context() == alone
    with safeddp.init() as context:
        with safeddp.init() as again:
            assert context == again == alone
        assert dist.get_world_size() == 1
        assert context.is_main
        with pytest.raises(dataclasses.FrozenInstanceError):
            context.rank = 1
    assert not dist.is_initialized()
    assert (dict(os.environ), sys.excepthook) == before


def test_init_adopts_a_group_that_is_up_and_leaves_it_up():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        group = dist.group.WORLD
        with safeddp.init():
            dist.init_process_group("gloo", rank=0, world_size=1)
        assert dist.group.WORLD is group
    finally:
        dist.destroy_process_group()


def test_init_as_one_of_many_tasks_never_runs_alone(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    with pytest.raises(safeddp.LaunchError, match=r"task 1 of 2 under srun.*MASTER_ADDR"):
        safeddp.init()


@pytest.mark.slow
def test_init_and_launch_under_torchrun(tmp_path):
    source = """
    import pathlib, torch.distributed as dist, safeddp

    def main_worker(local_rank):
        dist.init_process_group("nccl")
        return safeddp.gather([local_rank])

    with safeddp.init() as context:
        results = safeddp.launch(main_worker)
        pathlib.Path(f"rank{context.rank}").write_text(f"{results} {context.world_size}")
    """
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    status, output = run_python("-m", "torch.distributed.run", *options, write_script(tmp_path, source), cwd=tmp_path)
    assert status == 0, output
    assert [Path(tmp_path, f"rank{rank}").read_text() for rank in range(2)] == ["[[0, 1]] 2"] * 2


@pytest.mark.parametrize("ending", ["safeddp.setup_sharing()", "safeddp.init()", "safeddp.init(); 1 / 0"])
@pytest.mark.slow
def test_a_script_that_never_undoes_the_set_up_exits_quietly(ending):
    output = run_python("-c", f"import safeddp; {ending}")[1]
    assert "Exception ignored" not in output
    assert output.count("Traceback") == ending.endswith("0")
