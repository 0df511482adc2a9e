"""`safeddp rehearse` on scripts that cannot run without a GPU."""

import itertools
import os
import re
import socket
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safeddp import Context
from safeddp.patching import registry
from safeddp.patching.patcher import Patcher
from safeddp.rehearsal import step_limit
from safeddp.utils import timing
from tests.helpers import ROOT, command, run_python, save_as_if_from_gpu, write_script

SCRIPT = Path(__file__).with_name("gpu_script.py")


def rehearse(folder, *args, env=None):
    status, output = command("rehearse", "--gpus", 2, *args, cwd=folder, env=env)
    assert "WILL WRITE its own output files" in output.splitlines()[0]
    assert "cannot check GPU memory, mixed precision, NCCL itself" in output.splitlines()[-1]
    assert "Exception ignored" not in output
    return status, output.partition("\nRehearsal: ")[2]


@pytest.mark.internals
def test_a_gpu_script_runs_through_and_its_bad_habits_are_listed(tmp_path):
    assert "this script needs a GPU" in run_python(SCRIPT)[1]
    save_as_if_from_gpu({"other.weight": torch.ones(1)}, tmp_path / "weights.pt", "cuda:0")
    status, summary = rehearse(tmp_path, "--steps", 3, SCRIPT, "--weights", "weights.pt")
    assert summary.startswith("0 fault(s) and 4 warning(s). The script ran to its end."), summary
    assert status == 0
    for line, text in [
        ("model.load_state_dict", "NOTHING WAS LOADED"),
        ("model.load_state_dict", "Rank 1 loads a checkpoint onto GPU 0"),
        ("for batch in loader", r"set_epoch\(\) was not called"),
        ("for batch in DataLoader", "pads 41 cases to 42"),
    ]:
        assert re.search(rf"WARNING  gpu_script.py:\d+ in main_worker +{line}.*\n.*{text}", summary)
    assert re.findall(".*--steps.*", summary) == [
        "    With --steps 3, same_batch_check may not see enough batches; it can need 8."
    ]
    assert_trained_as_one_process(tmp_path)


def assert_trained_as_one_process(folder):
    saved = [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]
    assert [(each["steps"], len(each["seen"])) for each in saved] == [(3, 6)] * 2
    alone = torch.nn.BatchNorm1d(4, momentum=None)
    for batch in torch.cat([each["seen"] for each in saved], dim=1):
        alone(batch)
    torch.testing.assert_close(saved[0]["model"]["0.running_var"], alone.running_var)


@pytest.mark.internals
@pytest.mark.parametrize("kept", ["mp_spawn", None])
@pytest.mark.slow
def test_it_works_with_the_protections_off(tmp_path, kept):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    off = ",".join(set(registry.NAMES) - {kept})
    status, summary = rehearse(tmp_path, "--steps", 3, "--disable", off, SCRIPT, "--check_group", "--url", url)
    assert (status, summary[:27]) == (0, "0 fault(s) and 0 warning(s)"), summary
    assert "safeddp's layers stand in" in summary
    assert ("ran with no protection" in summary) == (kept is None)
    assert_trained_as_one_process(tmp_path)


COMPILES = """
import torch
from torch import nn

def traced(x):
    assert x.is_cuda and torch.cuda.is_available()
    return x.to(torch.cuda.current_device()).sin() + torch.compiler.is_dynamo_compiling()

@torch.compile(options={"triton.cudagraphs": True}, fullgraph=True)
def decorated(x):
    return traced(x)

class Network(nn.Linear):
    def forward(self, x):
        return traced(0 * super().forward(x))

def train():
    in_place, wrapped = Network(2, 2).cuda(), torch.compile(Network(2, 2).cuda(), mode="max-autotune")
    in_place.compile(mode="reduce-overhead")
    for function in (decorated, in_place, nn.parallel.DistributedDataParallel(wrapped, device_ids=[0])):
        result = function(torch.zeros(2, device="cuda", requires_grad=True))
        result.sum().backward()
        assert result.tolist() == [1, 1]
    assert wrapped._orig_mod.weight.grad is not None
    linear, half = nn.Linear(2, 2).cuda(), torch.ones(1, 2).cuda().half()
    torch.compile(torch.autocast("cuda")(linear), fullgraph=True)(half).sum().backward()
    with torch.autocast("cuda"):
        torch.compile(linear, fullgraph=True)(half).sum().backward()
    assert list(torch.utils.data.DataLoader([0], num_workers=1, multiprocessing_context="forkserver"))
    try:
        torch.compile(traced, mode="fastest")
    except RuntimeError:
        return
    raise AssertionError("the real job would refuse that mode")

assert torch.cuda.is_available()  # also in the fork server
if __name__ == "__main__":
    train()
"""


@pytest.mark.internals
@pytest.mark.slow
def test_compiled_code_is_traced_with_no_compiler(tmp_path):
    env = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    status, summary = rehearse(tmp_path, "--nprocs", 1, "--steps", 2, write_script(tmp_path, COMPILES), env=env)
    assert (status, summary[:10]) == (0, "0 fault(s)"), summary


@pytest.mark.preloaded
def test_an_installed_command_is_rehearsed_and_its_line_is_not_called_the_users(tmp_path):
    package = tmp_path / "site-packages/trainer"
    package.mkdir(parents=True)
    source = """
    import torch

    def main_worker(gpu):
        try:
            eval("torch.ones(1).cuda(gpu + 2)")
        except Exception as error:
            raise RuntimeError("bad expression") from error

    def main():
        torch.multiprocessing.spawn(main_worker)
    """
    write_script(package, source, "__init__.py")
    stub = f"#!{sys.executable}\nimport sys\nfrom trainer import main\nif __name__ == '__main__':\n    sys.exit(main())"
    (tmp_path / "bin").mkdir()
    write_script(tmp_path / "bin", stub, "train").chmod(0o755)
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "PYTHONPATH": f"{ROOT}:{package.parent}"}
    status, summary = rehearse(tmp_path, "train", env=env)
    assert (status, summary[:10]) == (1, "1 fault(s)"), summary
    assert "FAULT  __init__.py:6 in main_worker (installed package trainer)    eval(" in summary
    assert "puts a tensor on GPU 2" in summary


@pytest.mark.preloaded
@pytest.mark.parametrize(
    ("options", "fault", "expected"),
    [
        (
            ["--nodes", 2],
            "global rank",
            r"gpu_script.py:\d+ .*batch.cuda.*\n +Rank [23] puts a tensor on GPU [23], but sees only 2",
        ),
        ([], "gpu 0", r"gpu_script.py:\d+ .*batch.cuda.*\n +Rank 1 puts a tensor on GPU 0, but its own is GPU 1"),
        (["--steps", 2], "uneven", r"DesyncError.*\n +rank 0 .*gpu_script.py:\d+ .*\n +rank 1 .*gpu_script.py:\d+"),
    ],
)
def test_a_fault_that_would_end_the_real_job(tmp_path, options, fault, expected):
    status, summary = rehearse(tmp_path, *options, SCRIPT, "--fault", fault)
    assert status == 1
    assert summary.startswith("1 fault(s)")
    assert re.search(expected, summary), summary


@pytest.mark.preloaded
def test_a_script_for_torchrun_on_two_nodes_whose_fault_is_swallowed(tmp_path):
    source = """
    import os, sys, torch
    torch.distributed.init_process_group("nccl")
    assert (sys.argv[1], os.environ["WORLD_SIZE"]) == (os.environ["GROUP_RANK"], "2")
    try:
        torch.ones(1).cuda(5)
    except Exception:
        pass
    """
    status, summary = rehearse(tmp_path, "--nodes", 2, "--nprocs", 1, write_script(tmp_path, source), "{node}")
    assert status == 1
    assert "1 fault(s) and 1 warning(s). The script ran to its end.\nFAULT  train.py:6" in summary
    assert "The script ran 2 rank(s) on 4 GPUs" in summary


USES_MONAI = """
import torch
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi as Net
from monai.config.deviceconfig import get_gpu_info
from monai.engines.utils import get_devices_spec
from monai.inferers import sliding_window_inference

image = torch.rand(1, 1, 8, 8).cuda()
net = Net(2, 1, 1, 1, (8, 8), (False, True), 4, num_head_channels=8, use_flash_attention=True).cuda()
net(image, torch.ones(1).cuda()).sum().backward()
assert len(get_devices_spec()) == get_gpu_info()["Num GPUs"] == 2
assert torch.equal(sliding_window_inference(image, 4, 1, abs, 0, device="cpu", buffer_steps=1), image)
torch.ones(1).std()
torch.Generator("cuda")
"""


@pytest.mark.internals
@pytest.mark.preloaded
def test_monai_sees_the_gpus_and_what_needs_a_real_one_is_a_limit(tmp_path):
    status, output = command("rehearse", "--gpus", 2, "--nprocs", 1, write_script(tmp_path, USES_MONAI), cwd=tmp_path)
    assert status == 1
    assert "0 fault(s) and 1 warning(s). The script was stopped by a limit of the rehearsal." in output, output
    assert re.search(r"LIMIT  train.py:\d+ in <module> +torch.Generator", output)
    assert re.search(r"train.py:\d+: UserWarning: std", output)


@pytest.mark.preloaded
def test_errors_name_the_scripts_backend_and_the_users_gpus(tmp_path):
    source = """
    import os, torch
    try:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) + 1)
    except Exception:
        torch.distributed.init_process_group("nccl", rank=5, world_size=1)
    """
    script = write_script(tmp_path, source)
    summary = rehearse(tmp_path, "--nprocs", 1, script, env={"CUDA_VISIBLE_DEVICES": "4,6"})[1]
    assert "set CUDA_VISIBLE_DEVICES=6 before" in summary
    assert "the call asks for   backend=nccl" in summary
    assert "gloo" not in summary


@pytest.mark.preloaded
def test_a_stop_iteration_is_put_down_to_steps(tmp_path):
    source = "import torch\nbatches = iter(torch.utils.data.DataLoader(range(9)))\nnext(batches), next(batches)"
    assert (
        "That StopIteration may come from --steps"
        in rehearse(tmp_path, "--steps", 1, write_script(tmp_path, source))[1]
    )


def test_a_script_that_starts_no_ranks_has_not_been_rehearsed(tmp_path):
    status, summary = rehearse(tmp_path, write_script(tmp_path, ""))
    assert status == 1
    assert "started no ranks" in summary


@given(
    st.lists(st.lists(st.integers(6, 12) | st.integers(100, 103), min_size=1, max_size=4), max_size=3),
    st.integers(1, 2),
)
def test_a_cut_keeps_equal_lengths_equal_and_unequal_ones_unequal(arrivals, steps):
    decided = {}
    with tempfile.TemporaryDirectory() as folder:
        for length in itertools.chain(*arrivals):
            cut = step_limit.cut_length(Path(folder), length, steps)
            assert decided.setdefault(length, cut) == cut  # a late rank cannot change what the others have begun
    assert len(set(decided.values())) == len(decided)
    assert all(1 <= cut <= min(length, steps + len(decided)) for length, cut in decided.items())


def test_a_cut_pass_ends_with_the_real_last_batch_and_a_stream_stays_whole(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(5))

    with Patcher() as patch:
        step_limit.cut_passes(patch, str(tmp_path), 2)
        assert len(list(torch.utils.data.DataLoader(range(1)))) == 1
        loader = torch.utils.data.DataLoader(range(9), 2)
        assert (len(loader), [batch.tolist() for batch in loader]) == (2, [[0, 1], [8]])
        assert len(list(torch.utils.data.DataLoader(Stream()))) == 5
        assert list(torch.utils.data.DataLoader([])) == []
        endless = torch.utils.data.DataLoader(range(9), 2)
        object.__setattr__(endless, "batch_sampler", itertools.repeat([0]))
        assert len(list(itertools.islice(endless, 7))) == 7
    assert len(loader) == 5


def test_the_longer_loader_stays_the_longer_whichever_rank_asks_first(tmp_path, monkeypatch):
    monkeypatch.setattr(step_limit.ranks, "world", lambda: (0, 2))
    with Patcher() as patch:
        step_limit.cut_passes(patch, str(tmp_path), 3)
        loaders = []
        for rank, length in enumerate([20, 18]):
            monkeypatch.setattr(step_limit.ranks, "context", lambda rank=rank: Context(rank, rank, 2, None))
            loaders.append(torch.utils.data.DataLoader(range(length)))
        assert list(map(len, loaders)) == [4, 3]


def test_loaders_that_ranks_make_at_different_lines_stay_uneven(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "PEER_LOADER_WAIT", 0)
    monkeypatch.setattr(step_limit.ranks, "world", lambda: (0, 2))
    with Patcher() as patch:
        step_limit.cut_passes(patch, str(tmp_path), 3)
        first = torch.utils.data.DataLoader(range(20))
        second = torch.utils.data.DataLoader(range(18))
        assert (len(first), len(second)) == (3, 4)
