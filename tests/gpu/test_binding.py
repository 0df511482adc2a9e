"""Each rank stays on its own GPU. No MONAI here: ranks that launch starts import this module."""

import os
import re
import threading

import pytest
import torch
import torch.distributed as dist

import safeddp
from safeddp.session import visible_gpus
from safeddp.session.devices import remedy_for
from tests.gpu.probes import contexts, ones
from tests.helpers import caught_warnings, failure, save_as_if_from_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.internals]


class Argument:
    def __reduce__(self):
        return contexts, ()


def device_in_loader_worker(samples):
    return contexts(), str(ones(1).device), contexts()


def bound(gpu, at_unpickling):
    dist.init_process_group("nccl", "tcp://127.0.0.1:23456", rank=gpu, world_size=2)
    dist.barrier()
    devices = [safeddp.context().device, torch.load("model.pt")[0].device]
    thread = threading.Thread(target=lambda: devices.append(ones(1).device))
    thread.start()
    thread.join()
    model = torch.nn.Linear(1, 1)
    safeddp.prepare(model)(torch.ones(1)).sum().backward()
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": device_in_loader_worker}
    loaded = gpu and next(iter(torch.utils.data.DataLoader([0], **options)))
    found = {"contexts": [at_unpickling, contexts()], "devices": set(map(str, devices)), "loaded": loaded}
    found["wrong"] = gpu and [
        failure(torch.cuda.set_device, "cuda:0"),
        failure(torch.accelerator.set_device_index, 0),
        failure(model.cuda, 0),
        failure(model.to, device=torch.device("cuda", 0)),
        failure(torch.nn.parallel.DistributedDataParallel, model, device_ids=[0]),
        failure(dist.all_reduce, torch.ones(1, device="cuda:0")),
        failure(dist.init_process_group, "nccl", device_id=torch.device("cuda:0")),
    ]
    return found, dist.get_backend(), model.weight.grad


def launch_bound():
    save_as_if_from_gpu([torch.ones(1)], "model.pt", "cuda:0")
    results = safeddp.launch(bound, (Argument(),))
    return results, torch.cuda.is_initialized(), failure(safeddp.launch, print, nprocs=3), contexts()


def test_no_context_on_another_ranks_gpu_or_in_the_parent(two_gpus):
    results, parent_used_cuda, too_many, parents_contexts = two_gpus.run(launch_bound)
    assert (parent_used_cuda, parents_contexts) == (False, [])
    assert "3 ranks and 2 GPUs" in too_many
    for gpu, (found, backend, gradient) in enumerate(results):
        assert found["contexts"] == [[gpu], [gpu]]
        assert (found["devices"], backend, gradient.device.type) == ({f"cuda:{gpu}"}, "nccl", "cpu")
    second = results[1][0]
    assert second["loaded"] == ([], "cuda:1", [1])
    assert [
        bool(re.search(r"(?s)GPU 0, but its own is GPU 1.*context\(\).device", each)) for each in second["wrong"]
    ] == [True] * 7


@pytest.mark.parametrize(
    ("index", "rank", "local_rank", "visible", "advised"),
    [
        (2, 0, 0, "", ["2,3"]),
        (3, 1, 1, "", ["2,3"]),
        (3, 1, 1, "7, 6, GPU-a, 4", ["GPU-a,4"]),
        (0, 1, 1, "", []),  # GPU 0 on all ranks
        (3, 0, 0, "", []),  # no offset, since rank 1 would have no GPU
        (2, 2, 0, "", []),  # the global rank, on a second node
    ],
)
def test_only_an_offset_is_told_which_gpus_to_make_visible(index, rank, local_rank, visible, advised):
    remedy = remedy_for(index, safeddp.Context(rank, local_rank, 4, None), 2, 4, visible)
    assert re.findall(r"CUDA_VISIBLE_DEVICES=(\S+)", remedy) == advised
    assert "context().device" in remedy


def add_one_to_the_rank(rank):
    return failure(torch.cuda.set_device, rank + 1)


def test_the_advice_for_an_offset_names_one_of_the_visible_gpus(two_gpus):
    (error,) = two_gpus.run(lambda: safeddp.launch(add_one_to_the_rank, nprocs=1))
    assert f"set CUDA_VISIBLE_DEVICES={two_gpus.env['CUDA_VISIBLE_DEVICES'].split(',')[1]} before" in error


def barrier_first(rank):
    dist.barrier()
    total = ones(1)
    dist.all_reduce(total)
    return contexts(), total.item()


def stock_barrier_first():
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    dist.barrier()
    print("contexts", contexts(), flush=True)
    os._exit(0)


def test_a_first_barrier_is_on_the_ranks_own_gpu_whatever_its_global_rank(simulated_gpus):
    def one_rank_per_node(rank):
        return {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "CUDA_VISIBLE_DEVICES": ["0,1", "2,3"][rank]}

    def with_init():
        with safeddp.init():
            return barrier_first(0)

    tasks = simulated_gpus.start_tasks(with_init, env=one_rank_per_node)
    assert [(task.result(), task.log) for task in tasks] == [(([0], 2), "")] * 2
    stock = simulated_gpus.start_tasks(stock_barrier_first, env=one_rank_per_node)[1]
    assert (stock.status(), re.findall("contexts (.*)", stock.log)) == (0, ["[0, 1]"])


def with_device_id(rank):
    lazy, device = dist.group.WORLD.bound_device_id, safeddp.context().device
    dist.init_process_group("nccl", device_id=device)
    group, total = dist.split_group(split_ranks=[[0, 1]]), ones(1)
    dist.all_reduce(total, group=group)
    print("found", lazy, dist.group.WORLD.bound_device_id == device, total.item(), flush=True)
    dist.broadcast(total, rank, group=group)
    total.item()


def test_a_scripts_device_id_is_passed_on_and_a_split_group_is_watched(gpus):
    tasks = gpus.start_ranks(with_device_id)
    assert [task.status() for task in tasks] == [1, 1]
    assert all("found None True 2.0" in task.log for task in tasks)
    assert "disagree about collective 2 of the group of ranks 0-1" in tasks[0].log + tasks[1].log


def own_device(rank):
    return str(safeddp.context().device)


def test_tasks_that_see_one_gpu_each_earn_a_warning_and_a_shared_one_is_refused(two_gpus):
    names = two_gpus.env["CUDA_VISIBLE_DEVICES"].split(",")
    tasks = two_gpus.start_ranks(own_device, env=lambda rank: {"CUDA_VISIBLE_DEVICES": names[rank]})
    assert [task.result() for task in tasks] == ["cuda:0"] * 2
    assert re.search("ranks 0-1 each see only their own GPU.*--gpus-per-node", tasks[0].log)
    assert tasks[1].log == ""
    for task in two_gpus.start_ranks(own_device, env=lambda rank: {"CUDA_VISIBLE_DEVICES": names[0]}):
        assert task.status() == 1
        assert re.search(
            "(?s)LaunchError: NCCL needs one GPU per rank, but ranks 0-1 all have GPU-.*per-node", task.log
        )


def test_ranks_with_their_own_host_ids_share_a_gpu(one_gpu):
    shared = {"NCCL_HOSTID": "any", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    task = one_gpu.start(lambda: safeddp.launch(barrier_first, nprocs=2), env=shared)
    assert task.result() == [([0], 2)] * 2
    assert "Warning" not in task.log


def choose_gpus_late(rank):
    names, found = os.environ["CUDA_VISIBLE_DEVICES"].split(","), []
    for value in (",".join(names), names[rank], "", names[1 - rank]):
        with caught_warnings() as caught:
            outcome = failure(os.environ.__setitem__, "CUDA_VISIBLE_DEVICES", value)
        found.append("warning" if caught else outcome)
    ones(1)
    return found, failure(os.environ.__setitem__, "CUDA_VISIBLE_DEVICES", names[1 - rank])


def test_choosing_another_gpu_in_the_worker_is_an_error_until_stock_would_ignore_it_too(two_gpus):
    for rank, ((same, own, none, other), after_use) in enumerate(two_gpus.on_ranks(choose_gpus_late)):
        assert (same, own, none, after_use) == ("no error", ["no error", "warning"][rank], "warning", "no error")
        assert re.match(r"LaunchError: The script sets CUDA_VISIBLE_DEVICES to .*another.\n +helpers.py:\d+", other)


@pytest.mark.parametrize(
    ("before", "after", "index", "expected"),
    [
        (None, "0,1,2", 1, "none"),
        (None, "1", 1, "renumbers"),
        (None, "2", 0, "moves"),
        ("4,5", "1", 1, "moves"),
        ("4,5", None, 0, "moves"),
        ("0,1", None, 1, "none"),
        ("GPU-a, GPU-b", "GPU-a,GPU-b", 1, "none"),
        ("0", "-1", 0, "hides"),
    ],
)
def test_what_a_late_choice_would_have_done(before, after, index, expected):
    assert visible_gpus.effect(before, after, index) == expected


def add_one(rank, tensor):
    return str(tensor.add_(1).device), tensor.sum().item()


def launch_with_a_cuda_tensor():
    tensor = ones(2)
    with caught_warnings() as caught:
        return safeddp.launch(add_one, (tensor,)), tensor.sum().item(), caught


def test_a_cuda_tensor_in_args_is_copied_with_a_warning(two_gpus):
    results, callers, (warning,) = two_gpus.run(launch_with_a_cuda_tensor)
    assert (results, callers) == ([("cuda:0", 4), ("cuda:1", 4)], 2)
    assert re.match(r"test_binding.py:\d+: .*CUDA tensor. Each rank gets a copy", warning)
