import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import safeddp
from tests.helpers import failure

pytestmark = pytest.mark.internals


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def build(kind, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 1)).double()  # some ranks get none of the last layer
    if kind == "fsdp2":
        fully_shard(model, mesh=mesh())
    elif kind == "tensor parallel":
        parallelize_module(model, mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if kind == "zero":
        return {"model": model, "optimizer": ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)}
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.1)}


def whole(weights):
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in weights.items()}


def train(state, steps):
    for _ in range(steps):
        state["model"](torch.arange(6.0).double().view(3, 2)).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    return whole(state["model"].state_dict())


def train_and_save(kind, path):
    train(state := build(kind), 2)
    refusal = failure(safeddp.save_checkpoint, path, state)
    assert not path.exists()
    safeddp.save_checkpoint(path, state, collective=True)
    return refusal


def resume(kind, path, collective=True):
    content = safeddp.load_checkpoint(path, into=(state := build(kind, seed=1)), collective=collective)
    assert None not in content["optimizer"]["state"].values()
    return train(state, 2)


@pytest.mark.parametrize("kind", ["fsdp2", "tensor parallel", "zero"])
def test_sharded_state_is_saved_whole_and_resumes_on_any_number_of_ranks(two_ranks, three_ranks, tmp_path, kind):
    path, plain = tmp_path / "last.pt", build("plain")
    refusal, _ = two_ranks(train_and_save, kind, path)
    assert "rank 0 holds only a part. Call save_checkpoint(..., collective=True)" in refusal
    content = torch.load(path, weights_only=True)
    assert_close(content["model"], train(plain, 2))
    assert_close(content["optimizer"]["state"], plain["optimizer"].state_dict()["state"])
    assert content["__safeddp__"]["version"] == 1
    resumed = [resume("plain", path), *two_ranks(resume, kind, path, False), *three_ranks(resume, kind, path)]
    assert_close(resumed, [train(plain, 2)] * 6)


class Average:
    def __init__(self, model):
        self.weights = model.state_dict()

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


def own_object_and_weights(path):
    safeddp.save_checkpoint(path, {"average": Average(build("fsdp2")["model"])}, collective=True)
    model, average = build("fsdp2", seed=1)["model"], Average(build("fsdp2", seed=1)["model"])
    safeddp.load_checkpoint(path, into={"average": average})
    assert all(isinstance(each, DTensor) for each in average.weights.values())
    for rank in range(2):  # in turn, so that it cannot communicate
        if rank == dist.get_rank():
            safeddp.load_weights(model, path)
        dist.barrier()
    return whole(average.weights), whole(model.state_dict())


def test_any_objects_dtensors_are_restored_and_load_weights_fills_a_sharded_model(two_ranks, tmp_path):
    weights = build("plain")["model"].state_dict()
    assert_close(two_ranks(own_object_and_weights, tmp_path / "last.pt"), [(weights, weights)] * 2)


def refusals(path):
    def save(state):
        return failure(safeddp.save_checkpoint, path, state, collective=True)

    model, rank = build("fsdp2")["model"], dist.get_rank()
    fsdp1 = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
    parts = sharded_tensor.ones(sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4)
    found = [
        ("The ranks differ in state['model']['0.bias']", save({"model": build("plain")["model"] if rank else model})),
        ("FSDP1", save({"model": fsdp1})),
        ("FSDP1", save({"optimizer": torch.optim.SGD(fsdp1.parameters())})),
        ("FSDP1", failure(safeddp.load_weights, fsdp1, {})),
        ("is a ShardedTensor", save({"parts": parts})),
    ]
    factored = torch.optim.Adafactor((plain := build("plain")["model"]).parameters())
    train({"model": plain, "optimizer": factored}, 1)
    save({"optimizer": factored})
    into = {"optimizer": torch.optim.Adafactor(model.parameters())}
    found.append(("how to shard it is unknown", failure(safeddp.load_checkpoint, path, into)))
    if rank == 0:
        torch.save({"model": model.state_dict(), "__safeddp__": {"version": 1}}, path)  # rank 0's shard alone
    dist.barrier()
    for collective in (True, False):
        found.append(
            ("one rank's part", failure(safeddp.load_checkpoint, path, {"model": model}, collective=collective))
        )
    return [*found, ("one rank's part", failure(safeddp.load_weights, model, path))]


def test_what_cannot_be_made_whole_is_refused_on_every_rank(two_ranks, tmp_path):
    for found in two_ranks(refusals, tmp_path / "last.pt"):
        for cause, message in found:
            assert message.startswith("CheckpointError")
            assert cause in message


def consolidate_and_save(path):
    train(state := build("zero"), 2)
    state["optimizer"].consolidate_state_dict()
    safeddp.save_checkpoint(path, state)


def test_an_optimizer_that_the_script_has_consolidated_is_saved_by_rank_0(two_ranks, tmp_path):
    two_ranks(consolidate_and_save, tmp_path / "last.pt")
    train(plain := build("plain"), 2)
    assert_close(torch.load(tmp_path / "last.pt")["optimizer"]["state"], plain["optimizer"].state_dict()["state"])
