import pytest
import torch
from torch import nn

import safeddp
from tests.helpers import failure


def looped():
    loop = {}
    loop.update({f"k{index}": loop for index in range(100)})
    return loop


def nested(depth, width=1, leaf=1):
    for _ in range(depth):
        leaf = dict.fromkeys(map(str, range(width)), leaf)
    return leaf


@pytest.mark.parametrize("config", [looped(), nested(150), {"k" * 5000: 1}], ids=["loop", "deep", "long key"])
def test_odd_entries_that_are_not_needed_do_no_harm(tmp_path, config):
    saved, model = nn.Linear(2, 2), nn.Linear(2, 2)
    torch.save({"model": saved.state_dict(), "config": config}, tmp_path / "last.pt")
    assert safeddp.load_weights(model, tmp_path / "last.pt").loaded == ["weight", "bias"]
    assert safeddp.load_checkpoint(tmp_path / "last.pt", into={"model": model})["config"].keys() == config.keys()


ONE = torch.ones(2)
TOO_MUCH = {
    "a key of 60,001 characters": {"a." * 30000 + "b": ONE},
    "more than 1,000,000 parts, counting a shared dict": nested(5, 100),
    "more than 1,000,000 parts": {f"{index}{'.module' * 100}.x": ONE for index in range(10_000)},
    "More than 100,000 entries and prefixes": nested(2, 101, {f"{index}.bias": ONE for index in range(10)}),
}


@pytest.mark.parametrize("cause", TOO_MUCH)
def test_load_weights_names_the_limit(cause):
    model = nn.Linear(2, 2)
    with pytest.raises(safeddp.CheckpointError, match=f"{cause}.*load_checkpoint"):
        safeddp.load_weights(model, {**model.state_dict(), "extra": TOO_MUCH[cause]})


def test_tensors_that_do_not_load_are_not_compared():
    sets = {name: {"bias": ONE, "weight": torch.ones(1).expand(10**7, 10**7)} for name in "ab"}
    assert safeddp.load_weights(nn.Linear(2, 2), sets, allow_missing="weight").mismatched == ["weight"]


UNBOUNDED = {"contains itself": looped(), "nested more than 100 deep": nested(150), "repeats more": nested(50, 2)}


@pytest.mark.parametrize("cause", UNBOUNDED)
def test_an_entry_that_is_restored_must_be_bounded(tmp_path, cause):
    optimizer = torch.optim.SGD([nn.Parameter(ONE)])
    torch.save({"optimizer": {**optimizer.state_dict(), "state": {0: UNBOUNDED[cause]}}}, tmp_path / "last.pt")
    with pytest.raises(safeddp.CheckpointError, match=f"'optimizer' in .*{cause}"):
        safeddp.load_checkpoint(tmp_path / "last.pt", into={"optimizer": optimizer})


@pytest.mark.parametrize("collective", [False, True])
def test_saving_refuses_loops_and_keeps_shared_containers_shared(tmp_path, collective):
    def save(value):
        return failure(safeddp.save_checkpoint, tmp_path / "last.pt", {"x": value}, collective=collective)

    assert "state['x']['k0'] is state['x'], which thus contains itself" in save(looped())
    assert "nested more than 100 deep" in save(nested(2000))
    assert save(nested(50, 2)) == "no error"
    content = safeddp.load_checkpoint(tmp_path / "last.pt")["x"]
    assert content["0"] is content["1"]
