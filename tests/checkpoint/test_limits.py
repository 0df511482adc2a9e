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


def test_load_weights_does_not_search_shared_dicts_for_ever():
    model = nn.Linear(2, 2)
    with pytest.raises(safeddp.CheckpointError, match=r"more than 1,000,000 keys, counting a shared.*load_checkpoint"):
        safeddp.load_weights(model, {**model.state_dict(), "extra": nested(5, 100)})


def test_tensors_that_do_not_load_are_not_compared():
    sets = {name: {"bias": ONE, "weight": torch.ones(1).expand(10**7, 10**7)} for name in "ab"}
    assert safeddp.load_weights(nn.Linear(2, 2), sets, allow_missing="weight").mismatched == ["weight"]


class WithExtraState(nn.Module):
    def get_extra_state(self):
        return None

    def set_extra_state(self, state):
        self.extra = state


def test_extra_state_with_shared_containers_is_compared_and_copied_once():
    sets = {name: {"_extra_state": [nested(50, 2)]} for name in "ab"}
    safeddp.load_weights(model := WithExtraState(), sets)
    assert model.extra[0]["0"] is model.extra[0]["1"] is not sets["a"]["_extra_state"][0]["0"]


def test_a_restored_entry_that_contains_itself_is_an_error(tmp_path):
    optimizer = torch.optim.SGD([weight := nn.Parameter(ONE)])
    torch.save({"optimizer": {**optimizer.state_dict(), "state": {0: looped()}}}, tmp_path / "last.pt")
    with pytest.raises(safeddp.CheckpointError, match=r"'optimizer' in .*recursion"):
        safeddp.load_checkpoint(tmp_path / "last.pt", into={"optimizer": optimizer})
    assert weight not in optimizer.state


@pytest.mark.parametrize("collective", [False, True])
def test_saving_refuses_loops_and_keeps_shared_containers_shared(tmp_path, collective):
    def save(value):
        return failure(safeddp.save_checkpoint, tmp_path / "last.pt", {"x": value}, collective=collective)

    assert "state['x']['k0'] is state['x'], which thus contains itself" in save(looped())
    assert "nested more than 100 deep" in save(nested(2000))
    assert save(nested(50, 2)) == "no error"
    content = safeddp.load_checkpoint(tmp_path / "last.pt")["x"]
    assert content["0"] is content["1"]
