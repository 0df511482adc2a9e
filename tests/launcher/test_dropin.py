"""Workers written for mp.spawn, with their own calls to torch.distributed."""

import argparse
import ctypes
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import safeddp
from tests.events import until_ahead
from tests.helpers import caught_warnings, failure, save_as_if_from_gpu

pytestmark = pytest.mark.internals


def total():
    value = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(value)
    return value.item()


def main_worker(gpu, args):
    mp.set_start_method("fork", force=True)
    args.rank = args.rank * args.per_node + gpu
    for _ in range(args.folds):
        dist.init_process_group(backend="nccl", init_method=args.url, world_size=args.world_size, rank=args.rank)
        torch.cuda.set_device(gpu)
        context = safeddp.context()
        seen = f"{total()} {safeddp.gather([context.rank])} {context.world_size}"
        dist.destroy_process_group()
        with open(args.out / f"rank{args.rank}", "a") as file:
            print(seen, dist.is_initialized(), safeddp.context().is_main, file=file)
    exit(0)


@pytest.mark.preloaded
def test_two_jobs_with_one_fixed_port_run_side_by_side(tmp_path):
    def job(name):
        (tmp_path / name).mkdir()
        args = argparse.Namespace(rank=0, per_node=2, world_size=2, url=url, folds=2, out=tmp_path / name)
        return safeddp.launch(main_worker, nprocs=2, args=(args,), timeout=60)

    with socket.create_server(("127.0.0.1", 0)) as taken, ThreadPoolExecutor() as threads:
        url = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(RuntimeError, match=r"(?i)address already in use"):
            dist.init_process_group("gloo", init_method=url, world_size=1, rank=0)
        assert list(threads.map(job, "ab")) == [[None, None]] * 2
    for name in "ab":
        assert (tmp_path / name / "rank0").read_text() == "3 [0, 1] 2 False True\n" * 2
        assert (tmp_path / name / "rank1").read_text() == "3 [0, 1] 2 False False\n" * 2


@pytest.mark.preloaded
def test_a_larger_world_replaces_the_group(tmp_path):
    def node(rank):
        url = f"file://{tmp_path}/store"
        args = argparse.Namespace(rank=rank, per_node=1, world_size=2, url=url, folds=2, out=tmp_path)
        safeddp.launch(main_worker, nprocs=1, args=(args,), timeout=60)

    with ThreadPoolExecutor() as threads:
        list(threads.map(node, range(2)))
    assert (tmp_path / "rank1").read_text() == "3 [0, 1] 2 False False\n" * 2


@pytest.mark.parametrize("collective", [dist.barrier, total, dist.new_group])
def test_a_larger_world_after_a_collective_is_refused(collective):
    with safeddp.init():
        collective()
        with pytest.raises(safeddp.LaunchError, match="above the script's first collective"):
            dist.init_process_group("gloo", init_method="tcp://127.0.0.1:1", world_size=2, rank=1)


def contradict():
    return failure(dist.init_process_group, "nccl", "tcp://127.0.0.1:23456", world_size=1, rank=0), total()


def test_a_contradiction_gives_both_sets_of_numbers(two_ranks):
    message, still_working = two_ranks(contradict)[1]
    assert "asks for   backend=gloo, world_size=1, rank=0" in message
    assert "has       backend=gloo, world_size=2, rank=1" in message
    assert still_working == 3


def sees_rank_zeros_file(path):
    if dist.get_rank() == 0:
        until_ahead([1, 2])
        path.touch()
    dist.init_process_group("nccl")
    return path.exists()


def test_an_absorbed_call_waits_for_all_ranks_as_torchs_does(three_ranks, tmp_path):
    assert three_ranks(sees_rank_zeros_file, tmp_path / "data") == [True] * 3


def seen_by_nccl():
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return getenv(b"NCCL_SOCKET_IFNAME")


@pytest.mark.parametrize("setter", [os.environ.__setitem__, os.environ.setdefault])
def test_a_workers_own_interface_outlives_a_new_group(monkeypatch, setter):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "")  # so that it is unset again afterwards
    monkeypatch.delenv("NCCL_SOCKET_IFNAME")
    with safeddp.init():
        assert seen_by_nccl() == b"lo"
    assert seen_by_nccl() is None
    with safeddp.init():
        setter("NCCL_SOCKET_IFNAME", "ib0")
        dist.init_process_group("nccl", timeout=timedelta(minutes=5))
        assert seen_by_nccl() == b"ib0"
    assert os.environ["NCCL_SOCKET_IFNAME"] == "ib0"


def test_options_and_variables_reach_torch_or_earn_a_warning(monkeypatch):
    made, helper = [], dist.distributed_c10d._new_process_group_helper

    def spy(*args, **kwargs):
        if kwargs.get("group_desc") == "default_pg":
            made.append((kwargs["backend_options"], os.environ.get("TORCH_NCCL_BLOCKING_WAIT")))
        return helper(*args, **kwargs)

    monkeypatch.setattr(dist.distributed_c10d, "_new_process_group_helper", spy)
    options = dist.ProcessGroupGloo._Options()
    with caught_warnings() as caught, safeddp.init():
        dist.init_process_group("gloo")
        dist.init_process_group("gloo", pg_options=options)
        monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
        dist.init_process_group("gloo")
        total()
        dist.init_process_group("gloo", pg_options=options)
    assert made == [(None, None), (options, None), (None, "1")]
    assert len(caught) == 1
    assert "cannot take pg_options any more" in caught[0]


def with_short_timeout(local_rank):
    dist.init_process_group("gloo", timeout=timedelta(seconds=3))
    time.sleep(600 * local_rank)
    total()


@pytest.mark.preloaded
def test_the_scripts_timeout_is_honoured():
    with pytest.raises(safeddp.SafeDDPError, match="timeout of 3 s"):
        safeddp.launch(with_short_timeout, nprocs=2, timeout=60)


def load(path):
    return torch.load(path)["weight"].device, failure(torch.load, path, map_location="cuda:3")


def test_torch_load_stays_off_other_gpus(two_ranks, tmp_path):
    save_as_if_from_gpu({"weight": torch.ones(2)}, tmp_path / "model.pt")
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(tmp_path / "model.pt")
    for device, explicit in two_ranks(load, tmp_path / "model.pt"):
        assert device == torch.device("cpu")
        assert "CUDA" in explicit  # a map_location is the user's choice


def select_gpu_zero():
    try:
        torch.cuda.set_device(safeddp.context().device)
        torch.cuda.set_device(0)
    except safeddp.SafeDDPError as error:
        return str(error)


def test_a_cpu_rank_is_held_to_the_gpu_it_would_have(two_ranks):
    first, second = two_ranks(select_gpu_zero)
    assert first is None
    assert "Rank 1 selects GPU 0" in second
    assert "in select_gpu_zero    torch.cuda.set_device(0)" in second
    assert "safeddp.context().device" in second
