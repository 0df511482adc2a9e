"""The whole scripts and the commands of the README and the manual."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import monai
import nibabel as nib
import numpy as np
import pytest
import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet

from safeddp.patching import registry
from tests.clusters import machines
from tests.helpers import ROOT, run_python, write_script
from tests.manual.examples import example, follow

PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
PLACE = """
    import safeddp

    def main_worker(local_rank):
        place = safeddp.context()
        print(f"rank {place.rank} of {place.world_size} on {place.device}")

    if __name__ == "__main__":
        safeddp.launch(main_worker)
"""
STOCK = """
    import argparse, os, torch, torch.distributed as dist

    def main_worker(gpu, args):
        if args.nnodes:
            place = {"rank": 2 * args.node_rank + gpu, "world_size": 2 * args.nnodes}
            dist.init_process_group("nccl", "tcp://127.0.0.1:23456", **place)
        else:
            dist.init_process_group("nccl")
        torch.cuda.set_device(gpu)
        print(f"rank {dist.get_rank()} of {dist.get_world_size()} for {args.epochs} epochs")

    if __name__ == "__main__":
        parser = argparse.ArgumentParser()
        parser.add_argument("--epochs", type=int, default=1)
        parser.add_argument("--nnodes", type=int, default=1)
        parser.add_argument("--node_rank", type=int, default=0)
        {start}
"""
ONE_RANK_AGGREGATES = """\
import monai, safeddp, torch

def main_worker(rank):
    model = safeddp.prepare(torch.nn.Conv2d(1, 1, 3, padding=1))
    dice, image = monai.metrics.DiceMetric(), torch.randn(2, 1, 8, 8)
    for epoch in range(3):
        loss = model(image).square().mean()
        loss.backward()
        with torch.no_grad():
            dice(model(image) > 0, image > 0)
        if rank == 0 and epoch == 1:
            print(dice.aggregate())

if __name__ == "__main__":
    safeddp.launch(main_worker, nprocs=2)
"""


def commands(block):
    return [shlex.split(line, comments=True) for line in block.splitlines()]


def output_of(*args, **options):
    status, output = run_python(*args, **options)
    assert status == 0, output
    return output


def lines_of_ranks(output):
    return sorted(line for line in output.splitlines() if line.startswith("rank "))


@pytest.mark.preloaded()
def test_the_quick_start(tmp_path):
    script = write_script(tmp_path, example("quickstart", "Move a script over"))
    assert lines_of_ranks(output_of(script)) == ["rank 0 of 2", "rank 1 of 2"]


@pytest.mark.preloaded()
def test_the_one_line_passes_its_arguments_on(tmp_path):
    follow(example("README", "safeddp"), main_worker=lambda rank, args: (args / str(rank)).touch(), args=tmp_path)
    assert os.listdir(tmp_path) == ["0"]


@pytest.mark.preloaded()
def test_switching_protections_off(tmp_path):
    def main_worker(rank):
        (tmp_path / str(rank)).write_text(" ".join(sorted(registry.disabled())))

    follow(example("protections", "Switch a change off"), main_worker=main_worker)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["collective_gpu own_gpu"] * 2


def test_the_two_commands_lead_to_the_tutorial_and_the_tests():
    block = example("README", "safeddp", "sh")
    plans = [subprocess.check_output([*each, "--dry-run"], cwd=ROOT, text=True) for each in commands(block)]
    assert ("python tutorials/swinunetr.py" in plans[0], "-m pytest" in plans[1]) == (True, True)


@pytest.mark.preloaded("monai")
def test_the_readmes_report_is_what_a_job_prints(tmp_path):
    status, output = run_python(write_script(tmp_path, ONE_RANK_AGGREGATES), cwd=tmp_path)
    assert status == 1
    assert " ".join(example("README", "Five faults that it ends", "text").split()) in " ".join(output.split()), output


def write_task(folder):
    """Return the test images of a task in the Decathlon's layout, whose labels follow from the intensity."""
    folder.mkdir(parents=True)
    affine, images = np.array([[0, -1.5, 0, 9], [-0.8, 0, 0, 4], [0, 0, 2, 1], [0, 0, 0, 1]]), []
    for index in range(6):
        images.append(np.random.default_rng(index).random((30, 36 + index, 34), "float32"))
        nib.save(nib.Nifti1Image(images[-1], affine), folder / f"image{index}.nii.gz")
        nib.save(nib.Nifti1Image(np.uint8(images[-1] * 3), affine), folder / f"label{index}.nii.gz")
    training = [{"image": f"./image{index}.nii.gz", "label": f"./label{index}.nii.gz"} for index in range(3)]
    test = [f"./image{index}.nii.gz" for index in range(3, 6)]
    (folder / "dataset.json").write_text(json.dumps({"training": training, "test": test}))
    return images[3:]


@pytest.mark.slow
@pytest.mark.preloaded("monai")
def test_the_readmes_script_on_one_rank_equals_a_resumed_run_on_two(tmp_path):
    source, one, two = example("README", "A new script, from training to predictions"), tmp_path / "1", tmp_path / "2"
    _, images = (write_task(folder / "Task04_Hippocampus") for folder in (one, two))
    for folder, ending in (one, " 3))"), (two, " 1), nprocs=2)"), (two, " 3), nprocs=2)"):
        output = output_of(write_script(folder, source.replace(" 100))", ending)), cwd=folder)
        assert "SafeDDPWarning" not in output
    (two / "predictions/epoch3/image4_seg.nii.gz").unlink()
    output_of(write_script(two, source.replace(" 100))", " 3))")), cwd=two)  # which predicts that case again
    weights = [torch.load(folder / "last.pt")["model"] for folder in (one, two)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)

    model = UNet(3, 1, 3, (16, 32, 64), (2, 2), norm="batch").eval()
    model.load_state_dict(weights[1])
    for index, image in enumerate(images, 3):
        with torch.no_grad():
            scaled = torch.tensor((image - image.mean()) / image.std())[None, None]
            expected = sliding_window_inference(scaled, 32, 4, model)[0].argmax(0).numpy()
        written = nib.load(two / f"predictions/epoch3/image{index}_seg.nii.gz")
        np.testing.assert_allclose(written.affine, nib.load(two / "Task04_Hippocampus/image0.nii.gz").affine, atol=1e-6)
        assert len(np.unique(expected)) > 1 and (written.get_fdata() == expected).mean() > 0.999


@pytest.mark.slow
@pytest.mark.preloaded()
def test_running_rehearsing_and_the_doctor(tmp_path):
    spawns = "torch.multiprocessing.spawn(main_worker, args=(parser.parse_args(),), nprocs=2)"
    for_torchrun = "main_worker(int(os.environ['LOCAL_RANK']), parser.parse_args(['--nnodes=0']))"
    for name, start in ("spawns.py", spawns), ("for_torchrun.py", for_torchrun):
        write_script(tmp_path, STOCK.replace("{start}", start), name)
    block = example("clusters", "Run a script unedited", "sh") + example("clusters", "Check a machine", "sh")
    block += example("clusters", "Find faults before you queue", "sh")
    spawned, profiled, examined, rehearsed = (output_of("-m", *each, cwd=tmp_path) for each in commands(block))
    assert lines_of_ranks(spawned) == [f"rank {rank} of 2 for 2 epochs" for rank in range(2)]
    assert lines_of_ranks(profiled) == [f"rank {rank} of 2 for 1 epochs" for rank in range(2)]
    assert ("where the time went" in profiled, f"monai={monai.__version__}" in examined) == (True, True)
    assert lines_of_ranks(rehearsed) == [f"rank {rank} of 4 for 2 epochs" for rank in range(4)]


@pytest.mark.slow
def test_torchrun_and_mpirun(tmp_path):
    machines.require("mpirun")
    write_script(tmp_path, PLACE)
    env = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "PATH": PATH}
    env["OMPI_MCA_rmaps_base_oversubscribe"] = "1"
    with machines.two_nodes(tmp_path) as nodes:
        for command in commands(example("clusters", "Use torchrun or MPI", "sh")):
            assert lines_of_ranks(nodes[0].run(*command, env=env)) == ["rank 0 of 2 on cpu", "rank 1 of 2 on cpu"]
