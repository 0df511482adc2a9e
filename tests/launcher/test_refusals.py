"""What launch refuses before any rank starts."""

import argparse
import re
import subprocess
import threading

import pytest
import torch

import safeddp
from tests.helpers import command, run_python, write_script


def worker(local_rank, args=None):
    pass


def yielding(local_rank):
    yield


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nprocs": 0}, "nprocs is 0.*Leave nprocs out"),
        ({"nprocs": "2"}, "whole number"),
        ({"nprocs": 2, "backend": "nccl"}, "2 ranks and 0 GPUs. Leave backend out"),
        ({"backend": "mpi"}, "'nccl', 'gloo' or None"),
        ({"timeout": 0}, "positive number of seconds"),
        ({"main_worker": None}, "must be a function"),
        ({"main_worker": yielding}, "runs nothing"),
        ({"args": argparse.Namespace()}, r"args=\(args,\)"),
        (
            {"args": (argparse.Namespace(io={"lock": threading.Lock()}),)},
            "cannot pickle '_thread.lock' object. .* inside the worker",
        ),
        ({"join": False}, "only join=True"),
        ({"start_method": "fork"}, "only start_method='spawn'"),
        ({"log_dir": "/dev/null/logs"}, "cannot be made"),
    ],
)
def test_refused_with_no_process_started(options, message, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    with pytest.raises(safeddp.LaunchError, match=message):
        safeddp.launch(**{"main_worker": worker, **options})


def test_more_nccl_ranks_than_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(safeddp.LaunchError, match=r"3 ranks and 2 GPUs. Lower nprocs, or pass backend='gloo'"):
        safeddp.launch(worker, nprocs=3)


def test_a_missing_guard(tmp_path):
    source = """
    import safeddp
    print("top level")
    safeddp.launch(print)
    """
    status, output = run_python(write_script(tmp_path, source))
    assert status == 1
    assert "LaunchError" in output
    assert "under\n    if __name__ == '__main__':" in output
    assert output.count("top level") == 2  # in the caller and in its rank, as under mp.spawn


@pytest.mark.preloaded
def test_a_spawning_script_with_no_guard_does_not_train_in_each_rank_again(tmp_path):
    script = write_script(tmp_path, "import torch; torch.multiprocessing.spawn(print, ('trains',), nprocs=2)")
    status, output = command("run", script)
    assert (status, "if __name__ == '__main__':" in output, re.findall(r"\d trains", output)) == (1, True, []), output
