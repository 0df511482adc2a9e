"""The code blocks of docs/inference.md, in a plain process, on ranks, and from a notebook."""

import monai.inferers
import pytest
import torch

import safeddp
from tests.helpers import ROOT
from tests.manual.examples import example

BLOCKS = example("inference", "Predict many cases"), example("inference", "Predict one large volume")


@torch.no_grad()
def follow(out):
    torch.manual_seed(0)
    model, images = torch.nn.Conv3d(1, 3, 3, padding=1).double(), torch.randn(3, 1, 40, 20, 16).double()
    cases = [{"name": f"case{index}", "image": image} for index, image in enumerate(images)]
    test_set = monai.data.Dataset(cases, monai.transforms.Identityd("image"))
    names = {"safeddp": safeddp, "torch": torch, "device": "cpu", "image": images[:1], **locals()}
    for block in BLOCKS:
        exec(block, names)
    plain, blended = (
        monai.inferers.sliding_window_inference(images, 16, 4, model, mode=each) for each in ("constant", "gaussian")
    )
    assert torch.equal(torch.cat([torch.load(row["file"]) for row in names["rows"]]), plain.argmax(1).byte())
    assert torch.equal(names["labels"], blended[:1].argmax(1, keepdim=True).byte())
    return [row["case"] for row in names["rows"]]


def test_they_equal_monai(two_ranks, tmp_path):
    assert [follow(tmp_path / "one"), *two_ranks(follow, tmp_path / "two")] == [["case0", "case1", "case2"]] * 3


@pytest.mark.slow
def test_they_run_in_a_notebook_and_from_one(tmp_path, monkeypatch):
    from tests.launcher.test_notebook import Kernel

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    code = f"""
import safeddp
from {__name__} import follow
class Row(dict): pass
found = follow("here"), safeddp.launch(lambda rank: (follow("there"), safeddp.map_cases(Row, [{{}}])), nprocs=2)[1]
"""
    with Kernel(tmp_path) as kernel:
        kernel.run(code)
        assert kernel.run("print(found[0] == found[1][0], type(found[1][1][0]) is Row)") == "True True\n"
