"""What users run, on NCCL ranks: the tutorials, a notebook, Lightning, `run` and `doctor`."""

import json
import re
import runpy
import sys

import nibabel as nib
import pytest
import torch
from monai.networks.nets import MILModel
from sklearn.metrics import roc_auc_score
from torch.testing import assert_close

from tests.helpers import ROOT, command, write_script
from tests.test_lightning import fit
from tests.test_tutorials import mean_dice, write_cases

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(500)]


def tutorial(name, *args):
    sys.path.insert(0, str(ROOT / "tutorials"))
    sys.argv = [f"{name}.py", *map(str, args)]
    runpy.run_path(str(ROOT / f"tutorials/{name}.py"), run_name="__main__")


def output_of_tutorial(machine, name, *args):
    tasks = machine.start_tasks(tutorial, name, "--epochs", 1, "--out", "out", *args)
    assert [task.status(450) for task in tasks] == [0, 0], [task.log for task in tasks]
    assert "SafeDDPWarning" not in tasks[0].log
    return tasks[0].log


def test_the_swinunetr_tutorial(gpus, tmp_path):
    (tmp_path / "dataset.json").write_text(json.dumps({"training": write_cases(tmp_path, 3)}))
    output_of_tutorial(gpus, "swinunetr", "--data", "dataset.json")
    pair = [nib.load(tmp_path / name).get_fdata() for name in ("label0.nii.gz", "out/predictions/000_image0.nii.gz")]
    assert torch.load(tmp_path / "out/last.pt", "cpu")["dice"] == pytest.approx(mean_dice([pair], 2), abs=1e-5)
    tasks = gpus.start_tasks(tutorial, "predict", "out/last.pt", "--data", "dataset.json", "--section", "training")
    assert [task.status(450) for task in tasks] == [0, 0], [task.log for task in tasks]
    assert len((tmp_path / "runs/predictions/cases.csv").read_text().splitlines()) == 4


def test_the_mil_tutorial(gpus, tmp_path):
    output_of_tutorial(gpus, "mil")
    saved = torch.load(tmp_path / "out/last.pt", "cpu")
    assert saved["optimizer"]["state"]  # the scaler did not skip every step
    model = MILModel(num_classes=1, mil_mode="att", backbone="resnet18", pretrained=False).eval()
    model.load_state_dict(saved["model"])
    bags = runpy.run_path(str(ROOT / "tutorials/tutorial_data.py"))["slide_bags"]()[1]
    scores = [model(torch.tensor(bag["image"])[None] / 127.5 - 1).item() for bag in bags]
    assert saved["auc"] == pytest.approx(roc_auc_score([bag["label"] for bag in bags], scores), abs=0.01)


def test_the_lightning_tutorial(two_gpus):
    output = output_of_tutorial(two_gpus, "lightning_segmentation")
    assert "GPU available: True (cuda), used: True" in output
    assert float(re.search(r"Validation Dice (\d\.\d+)", output)[1]) > 0.3


@pytest.mark.internals
def test_lightning_equals_one_process(two_gpus):
    expected = fit("auto", 1)[:3]
    for task in two_gpus.start_tasks(lambda: fit("safeddp", 2, accelerator="cuda")[:3]):
        assert_close(task.result(), expected, atol=1e-6, rtol=0)
        assert not re.search(r"\[W\d|device_id|SafeDDPWarning", task.log), task.log


def test_a_notebook_that_has_used_cuda(two_gpus, tmp_path, monkeypatch):
    from tests.launcher.test_notebook import Kernel

    for name, value in {"PYTHONPATH": str(ROOT), **two_gpus.env}.items():
        monkeypatch.setenv(name, value)
    code = """
import torch, safeddp
weights = (torch.ones(2).cuda() + 1).cpu()

def worker(rank):
    total = weights.cuda()
    torch.distributed.all_reduce(total)
    return str(total.device), total.tolist()

print(torch.cuda.is_initialized(), safeddp.launch(worker))
"""
    with Kernel(tmp_path) as kernel:
        assert kernel.run(code) == "True [('cuda:0', [4.0, 4.0]), ('cuda:1', [4.0, 4.0])]\n"


def doctors_test(machine, **env):
    status, output = command("doctor", "--json", env={**machine.env, **env}, limit=300)
    return status, json.loads(output)["self_test"]


@pytest.mark.internals
def test_doctor_runs_two_nccl_ranks_on_one_gpu(one_gpu):
    status, test = doctors_test(one_gpu)
    assert (status, test["backend"], test["devices"]) == (0, "nccl", "cuda:0 cuda:0"), test
    assert [each[:3] for each in test["checks"].values()] == ["ok,"] * 8


BROKEN_KERNELS = """
import runpy
runpy.run_path({site!r})
import torch
real = torch.batch_norm_elemt
torch.batch_norm_elemt = lambda *args: real(*args) * (1 + 0.01 * (args[0].dtype == torch.float32))
torch.cuda._lazy_call(lambda: setattr(torch.cuda, "_sleep", None))
"""


def test_doctor_sees_a_wrong_kernel_and_goes_on_past_a_crash(simulated_gpus, tmp_path):
    write_script(
        tmp_path, BROKEN_KERNELS.format(site=str(ROOT / "tests/gpu_sim/site/sitecustomize.py")), "sitecustomize.py"
    )
    status, test = doctors_test(simulated_gpus, PYTHONPATH=f"{tmp_path}:{ROOT}")
    failed = [name for name, outcome in test["checks"].items() if not outcome.startswith("ok")]
    assert (status, test["devices"], len(test["checks"])) == (1, "cuda:0 cuda:1", 8)
    assert failed == ["batch norm in float32", "inputs copied under load"], test


def test_under_run_choosing_gpus_after_the_rank_has_one_is_an_error(one_gpu, tmp_path):
    script = write_script(tmp_path, "import os; os.environ['CUDA_VISIBLE_DEVICES'] = '62,63'")
    status, output = command("run", script, env={**one_gpu.env, "RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"})
    assert status == 1
    assert "sets CUDA_VISIBLE_DEVICES to '62,63', but this rank has its GPU already" in output
