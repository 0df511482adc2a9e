"""`safeddp run`, against `python` itself."""

import json
import os
import sys
import zipfile

import pytest

from safeddp.cli.scripts import Script
from safeddp.errors import LaunchError
from tests.clusters import machines
from tests.helpers import command, run_python, write_script

SHOW = """
import atexit, json, pickle, sys
import sibling

class Own:
    pass

def show():
    unpickled = pickle.loads(pickle.dumps(Own()))
    print(json.dumps([names, sys.argv, sys.path[0], type(unpickled) is Own, "torch" in sys.modules]))

main = vars(sys.modules["__main__"])
names = [__name__, __file__, __package__, __spec__ and __spec__.name, main is globals(), sorted(main)]
atexit.register(show)
sys.exit(eval(sys.argv[-1]))
"""


@pytest.mark.parametrize(
    "target", [["src/show.py"], ["-m", "src.show"], ["-m", "src"], ["src"], ["app.zip"]], ids=" ".join
)
@pytest.mark.parametrize("ending", ["3", "None", "'text'", "1 / 0"])
def test_a_script_runs_as_under_python(tmp_path, target, ending):
    (tmp_path / "src").mkdir()
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        for name, source in {"show.py": SHOW, "__main__.py": SHOW, "sibling.py": ""}.items():
            archive.write(write_script(tmp_path / "src", source, name), name)
    write_script(tmp_path, "", "sibling.py")
    args = [*target, "--nprocs", "-h", "--", "a b", ending]
    (status, ours), (expected, pythons) = command("run", *args, cwd=tmp_path), run_python(*args, cwd=tmp_path)
    found, wanted = (json.loads(each.splitlines()[-1]) for each in (ours, pythons))
    assert (status, found) == (expected, wanted)
    assert "safeddp/cli" not in ours
    assert ("ZeroDivisionError" in ours) == (ending == "1 / 0")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run", "missing.py"], "the script 'missing.py' cannot be read: No such file"),
        (["run", "python", "train.py"], "without python"),
        (["run"], "no script is named"),
        (["run", "--nproc", "2", "train.py"], "unknown option --nproc"),
        (["run", "--nprocs", "0", "train.py"], "'0' is not a whole number from 1 up"),
        (["run", "--timeout", "nan", "train.py"], "timeout must be a positive number of seconds"),
        (["rehearse", "train.py"], "--gpus"),
        (["rehearse", "--gpus", "2", "--nprocs", "3", "train.py"], "--nprocs is 3, but"),
        (["train.py"], "invalid choice"),
        (["run", "-m", "missing.train"], "no module named 'missing.train'"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, args, message):
    write_script(tmp_path, "print('ran')")
    status, output = command(*args, cwd=tmp_path)
    assert (status, output.count("\n")) == (2, 1)
    assert message in output


def trampoline(interpreter):
    return f"""#!/bin/sh\n'''exec' {interpreter} "$0" "$@"\n' '''\n"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """`install(source)` puts the command `train` on PATH."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)

    def write(source, name="train"):
        path = write_script(tmp_path / "bin", source, name)
        path.chmod(0o755)
        return path

    return write


def resolved(name):
    return Script(name, False, []).resolved().name


@pytest.mark.parametrize("head", [f"#!{sys.executable}", "#!/usr/bin/env python3", trampoline(f'"{sys.executable}"')])
def test_a_command_is_found_unless_something_here_can_run(tmp_path, install, head):
    path = install(head)
    assert resolved("train") == str(path)
    (tmp_path / "train").mkdir()
    assert resolved("train") == str(path)
    write_script(tmp_path / "train", "", "__main__.py")
    assert resolved("train") == "train"
    install(head, "other")
    write_script(tmp_path, "", "other")
    assert resolved("other") == "other"


@pytest.mark.parametrize("source", ['#!/bin/bash\npython train.py "$@"', "\x7fELF\0"])
@pytest.mark.parametrize("name", ["train", "bin/train"])
def test_a_program_that_is_not_python_is_refused(install, source, name):
    install(source)
    with pytest.raises(LaunchError, match="bin/train is not a Python program"):
        resolved(name)


def test_torchrun_is_refused(install):
    install(f"#!{sys.executable}", "torchrun")
    with pytest.raises(LaunchError, match="pass --nprocs"):
        resolved("torchrun")


COMMAND = """
import sys, torch

def collate(cases):
    return f"{sys.argv[1]} from {__name__}"

def main_worker(rank):
    loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate, multiprocessing_context="spawn")
    print(list(loader), torch.distributed.is_initialized())

if __name__ == "__main__":
    torch.multiprocessing.spawn(main_worker)
"""


def test_a_commands_ranks_and_loader_workers_import_it_again(install):
    install(trampoline(sys.executable) + COMMAND)
    assert command("run", "train", "batch") == (0, "['batch from __mp_main__'] True\n")


@pytest.mark.parametrize("name", ["run", "rehearse", "doctor"])
def test_help_imports_no_torch(name):
    status, output = run_python("-X", "importtime", "-m", "safeddp", name, "--help")
    assert status == 0
    assert f"usage: safeddp {name}" in output
    assert "| torch\n" not in output


SPAWNS = """
import os, sys
os.environ["OMP_NUM_THREADS"] = "3"
import torch, torch.distributed as dist
from torch.multiprocessing import spawn

def main_worker(gpu, nodes, count):
    dist.init_process_group("nccl", "tcp://127.0.0.1:23456", world_size=nodes * count, rank=int(os.environ["RANK"]))
    total = torch.ones(1)
    dist.all_reduce(total)
    print(f"rank {dist.get_rank()}: total {total.item()}, threads {os.environ['OMP_NUM_THREADS']}")

if __name__ == "__main__":
    nodes, count = map(int, sys.argv[1:])
    job = spawn(main_worker, (nodes, count), count, join=nodes > 1)
    while job and not job.join(0.1):
        pass
"""


@pytest.mark.internals
def test_the_scripts_own_spawn_becomes_launch_with_the_flags(tmp_path):
    status, output = command("run", "--log-dir", tmp_path / "logs", write_script(tmp_path, SPAWNS), 1, 2)
    assert (status, "safeddp:" in output) == (0, False), output
    assert "rank 1: total 2.0, threads 3" in (tmp_path / "logs/rank1.log").read_text()


@pytest.mark.preloaded
def test_zero_ranks_are_an_error_where_stock_succeeds(tmp_path):
    script = write_script(tmp_path, SPAWNS)
    assert run_python(script, 2, 0) == (0, "")
    status, output = command("run", script, 2, 0)
    assert status == 1
    assert "The script spawns 0 ranks" in output


FOR_TORCHRUN = """
import argparse, os, sys, torch.distributed as dist, safeddp
found = []
for flags in (["--local_rank"], ["--local-rank"], []):
    del sys.argv[1:-1]
    parser = argparse.ArgumentParser()
    parser.add_argument("status", type=int)
    for flag in flags:
        parser.add_argument(flag, type=int, required=True)
    first = argparse.ArgumentParser()
    first.add_argument("-c")
    sys.argv[1:1] = ["-c", "file"] if flags == ["--local-rank"] else []
    args = parser.parse_args(first.parse_known_args()[1])
    found.append(vars(args).get("local_rank"))
dist.init_process_group("nccl")
print(f"rank {os.environ['RANK']} of {dist.get_world_size()}: {found} {safeddp.gather([dist.get_rank()])}", flush=True)
dist.barrier()
sys.exit(args.status if dist.get_rank() else 0)
"""


def test_once_per_rank_with_the_flag_that_it_expects_and_its_exit_status(tmp_path):
    status, output = command("run", "--nprocs", 2, write_script(tmp_path, FOR_TORCHRUN), 7)
    assert status == 7, output
    assert "rank 0 of 2: [0, 0, None] [0, 1]" in output
    assert "rank 1 of 2: [1, 1, None] [0, 1]" in output
    assert "Rank 1 called exit(7)" in output


@pytest.mark.preloaded
def test_a_script_that_reads_the_flag_by_hand_and_then_spawns(tmp_path):
    source = """
    import sys, torch
    print([word for word in sys.argv if word.startswith("--local_rank=")])
    torch.multiprocessing.spawn(id)
    """
    status, output = command("run", "--nprocs", "auto", write_script(tmp_path, source))
    assert status == 1
    assert "['--local_rank=0']" in output
    assert "This script spawns its own ranks. Leave --nprocs out." in output


def test_a_script_may_import_safeddp_before_torch(tmp_path):
    status, output = command("run", write_script(tmp_path, "from safeddp import to_tensor, setup_sharing"))
    assert status == 0
    assert output.startswith("safeddp: The script started no ranks")


def test_under_mpirun_it_protects_the_process_that_it_is_in(tmp_path):
    machines.require("mpirun")
    run = [sys.executable, "-m", "safeddp", "run", write_script(tmp_path, FOR_TORCHRUN), 0]
    with machines.two_nodes(tmp_path) as nodes:
        assert "rank 1 of 2: [1, 1, None] [0, 1]" in nodes[0].run(*machines.MPIRUN, "-n", 2, *run)


def test_one_task_per_node_may_turn_out_to_spawn(tmp_path):
    machines.require()
    run = [sys.executable, "-m", "safeddp", "run", write_script(tmp_path, SPAWNS), 2, 2]
    env = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
    with machines.two_nodes(tmp_path) as nodes:
        started = [node.start(*run, env={**env, "RANK": str(index)}) for index, node in enumerate(nodes)]
        outputs = list(map(machines.finish, started))
    assert "rank 3: total 4.0" in outputs[1]


@pytest.mark.preloaded
def test_a_flag_overrules_a_value_that_the_script_left_unset(tmp_path):
    source = "import safeddp\nif __name__ == '__main__':\n    print(safeddp.launch(abs, timeout=None))"
    status, output = command("run", "--timeout", 60, write_script(tmp_path, source))
    assert (status, output.splitlines()[-1]) == (0, "[0]")
