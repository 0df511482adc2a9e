"""The order in which a rank takes its GPU, seen through a recording stand-in for torch.cuda."""

import json

import pytest
import torch

from tests.helpers import ROOT, run_python, save_as_if_from_gpu, write_script

pytestmark = pytest.mark.internals

SCRIPT = """
import json, threading
import torch, torch.distributed as dist
from sitecustomize import events
from tests.helpers import failure
import safeddp

events.append("script imported")

def unpickled():
    events.append("arguments unpickled")

class Argument:
    def __reduce__(self):
        return unpickled, ()

class OnGpuZero(torch.Tensor):
    is_cuda, device = True, torch.device("cuda:0")

def in_loader_worker(samples):
    before = list(events)
    torch.cuda._queued_calls[-1][0]()  # as CUDA's start does
    return before, events[len(before) :]

def main_worker(gpu, argument):
    events.append("worker")
    dist.init_process_group("nccl", rank=gpu, world_size=2)
    dist.init_process_group("gloo", rank=gpu, world_size=2)
    torch.load("model.pt")
    thread = threading.Thread()
    thread.start()
    thread.join()
    model = torch.nn.Linear(1, 1)
    wrong = gpu and [
        failure(torch.cuda.set_device, "cuda:0"),
        failure(torch.accelerator.set_device_index, 0),
        failure(model.cuda, 0),
        failure(model.to, device=torch.device("cuda", 0)),
        failure(torch.nn.parallel.DistributedDataParallel, model, device_ids=[0]),
        failure(dist.all_reduce, torch.ones(1).as_subclass(OnGpuZero)),
        failure(dist.init_process_group, "gloo", device_id=torch.device("cuda:0")),
    ]
    seen = [each for each in events if "another thread" not in each], events[-1]  # the monitor has a thread too
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": in_loader_worker}
    loaded = gpu and next(iter(torch.utils.data.DataLoader([0], **options)))
    return seen, str(safeddp.context().device), wrong, loaded

if __name__ == "__main__":
    print(json.dumps([safeddp.launch(main_worker, args=(Argument(),)), events]))
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("binding")
    save_as_if_from_gpu([torch.ones(1)], folder / "model.pt", "cuda:0")
    env = {"PYTHONPATH": f"{ROOT}/tests/launcher/fake_cuda:{ROOT}"}
    status, output = run_python(write_script(folder, SCRIPT), env=env, cwd=folder)
    assert status == 0, output
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("gpu", [0, 1])
def test_the_gpu_is_bound_before_all_else(job, gpu):
    (events, last), device, *_ = job[0][gpu]
    assert device == f"cuda:{gpu}"
    assert events == [
        f"set_device({gpu}) in the main thread",
        "init_process_group(nccl, device_id=None)",
        "script imported",
        "arguments unpickled",
        "worker",
        "init_process_group(gloo, device_id=None)",  # the call for nccl was absorbed, and the explicit gloo honoured
        f"load on cuda:{gpu}",
    ]
    assert last == f"set_device({gpu}) in another thread"


def test_the_parent_touches_no_gpu(job):
    assert job[1] == ["script imported"]


def test_each_way_to_another_ranks_gpu_is_an_error(job):
    messages = job[0][1][2]
    assert len(messages) == 7
    for message in messages:
        assert "GPU 0, but its own is GPU 1" in message
        assert "safeddp.context().device" in message


def test_a_spawned_loader_worker_is_bound_when_it_starts_cuda(job):
    assert job[0][1][3] == [["script imported"], ["set_device(1) in the main thread"]]
