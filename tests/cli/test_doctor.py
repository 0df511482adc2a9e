"""`safeddp doctor`, on a machine that is made to look troubled."""

import json
import os
import resource

import pytest

from safeddp.cli import doctor
from safeddp.patching import registry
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
def test_the_self_test_runs_alone_inside_a_step_and_every_protection_works(output):
    report = json.loads(output)
    assert report["self_test"]["passed"]
    assert report["protections"] == {**dict.fromkeys(registry.NAMES, "works"), "thread_gpu": "switched off"}
    assert report["self_test"]["shared_cache"] == "works"
    assert report["cluster"]["ranks"] == "this task is rank 6 of 7, on cpu"
    assert report["cluster"]["meets_at"].startswith("gpu08:")


def test_problems_come_with_remedies_on_one_screen_and_with_no_secret(output):
    screen = doctor.render(json.loads(output))
    assert "s3cret" not in output + screen
    assert len(screen.splitlines()) <= 35
    words = " ".join(screen.split())
    assert "2 x A100, 40960 MiB, Exclusive_Process mode, driver 550.54" in words
    assert "open_files=512, open_files_hard=1024" in words
    for problem in ("torch sees none", "exclusive mode", "only 1024 files"):
        assert any(problem in each["problem"] and each["remedy"] in words for each in json.loads(output)["problems"])


@pytest.mark.preloaded
def test_a_failed_self_test_and_a_bad_variable_are_reported():
    status, screen = command("doctor", env={"GLOO_SOCKET_IFNAME": "nonesuch0", "RANK": "x", "WORLD_SIZE": "2"})
    assert status == 1
    for text in ("passed=False", "The self-test failed", "RANK is 'x'"):
        assert text in " ".join(screen.split())


@pytest.mark.slow
def test_what_is_switched_on_but_does_not_work_is_found_by_using_it(tmp_path):
    source = """
    import safeddp.data.transport.hooks, safeddp.system.descriptors
    safeddp.data.transport.hooks.send_through_memfds = lambda patch: None
    safeddp.system.descriptors._receive = lambda *args: {}
    """
    write_script(tmp_path, source, "sitecustomize.py")
    report = json.loads(command("doctor", "--json", env={"PYTHONPATH": f"{tmp_path}:{ROOT}"})[1])
    broken = {name for name, state in report["protections"].items() if state != "works"}
    assert broken == {"batch_transport", "desync_monitor"}
    problems = " ".join(each["problem"] for each in report["problems"])
    for text in ("kept batches cost descriptors", "did not report a desync", "one copy for each rank"):
        assert text in problems
