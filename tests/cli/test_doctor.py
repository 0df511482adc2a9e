"""`safeddp doctor`, on a machine that is made to look troubled."""

import json
import os
import resource

import pytest

from safeddp.cli import doctor
from tests.clusters.test_environment import STEP
from tests.helpers import ROOT, command, write_script


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doctor")
    (folder / "nvidia-smi").write_text("#!/bin/sh\nprintf '%s, A100, 40960 MiB, Exclusive_Process, 550.54\\n' 0 1")
    (folder / "nvidia-smi").chmod(0o700)
    secrets = dict.fromkeys(["HF_TOKEN", "SLURM_JWT", "NCCL_KEY", "SAFEDDP_TOKEN"], "s3cret")
    env = {**STEP, **secrets, "PATH": f"{folder}:{os.environ['PATH']}", "SAFEDDP_DISABLE": "thread_gpu"}
    status, text = command(
        "doctor", "--json", env=env, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (512, 1024))
    )
    assert status == 0, text
    return text


@pytest.mark.internals
def test_the_self_test_runs_alone_inside_a_step_and_no_protection_is_unavailable(output):
    report = json.loads(output)
    assert report["self_test"]["passed"]
    assert [each[:3] for each in report["self_test"]["checks"].values()] == ["ok,"] * 8
    assert (report["unavailable"], report["settings"]["SAFEDDP_DISABLE"]) == ({}, "thread_gpu")
    assert report["cluster"]["task"] == "srun: task 6 of 7, one of 1 on this node"
    assert report["cluster"]["rendezvous"].startswith("gpu08:")


def test_problems_come_with_remedies_on_one_screen_and_with_no_secret(output):
    screen = doctor.render(json.loads(output))
    assert "s3cret" not in output + screen
    assert len(screen.splitlines()) <= 35
    words = " ".join(screen.split())
    assert "2 x A100, 40960 MiB, Exclusive_Process mode, driver 550.54" in words
    assert "open_files=512, open_files_hard=1024" in words
    for problem in ("torch sees none", "exclusive mode"):
        assert any(problem in each["problem"] and each["remedy"] in words for each in json.loads(output)["problems"])


@pytest.mark.preloaded
def test_a_failed_self_test_and_a_bad_variable_are_reported():
    status, screen = command("doctor", env={"GLOO_SOCKET_IFNAME": "nonesuch0", "RANK": "x", "WORLD_SIZE": "2"})
    assert status == 1
    for text in ("passed=False", "The self-test failed", "RANK is 'x'"):
        assert text in " ".join(screen.split())


@pytest.mark.slow
def test_a_protection_that_cannot_work_here_is_a_problem(tmp_path):
    source = "import safeddp.system.memfd as memfd; memfd.why_unavailable = lambda: 'memfds are hidden'"
    write_script(tmp_path, source, "sitecustomize.py")
    report = json.loads(command("doctor", "--json", env={"PYTHONPATH": f"{tmp_path}:{ROOT}"})[1])
    problems = [each["problem"] for each in report["problems"]]
    assert "The protection batch_transport does not work here, because memfds are hidden." in problems
