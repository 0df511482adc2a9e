"""How a finding reaches the user: one warning and a summary, an error under `strict`, or a rehearsal's list."""

import contextlib
import re
import socket

import pytest
import torch

import safeddp
from tests.checks.programs import Net, sgd, train, weights
from tests.helpers import caught_warnings, command, python, run_python, write_script

pytestmark = pytest.mark.preloaded
FAULTY = """
import os, sys, time, torch, safeddp

def work(local_rank=None):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1 * (1 + safeddp.context().rank))
    for step in range(int(os.environ.get("STEPS", 3))):
        model(torch.rand(2, 4)).sum().backward()
        optimizer.step()
    torch.save(model.state_dict(), "last.pt")
    print("trained", flush=True)
    if "FAILS" in os.environ:
        time.sleep(2 * safeddp.context().rank)
        1 / (1 - safeddp.context().rank)

if __name__ == "__main__":
    options = eval(sys.argv[2])
    if sys.argv[1] == "launch":
        try:
            safeddp.launch(work, nprocs=2, **options)
        except safeddp.SafeDDPError as error:
            sys.exit(f"caught {type(error).__name__}: {error}")
    else:
        safeddp.init(**options)
        work()
"""
DIFFER = "the ranks' weights differ after optimizer step 1: weight and 1 more."


def run(folder, how, options="{}", **env):
    """Return the exit statuses, and all output."""
    script = write_script(folder, FAULTY)
    if how == "launch":
        status, output = run_python(script, how, options, cwd=folder, env=env)
        return [status], output
    with socket.create_server(("127.0.0.1", 0)) as free:
        env.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]), WORLD_SIZE="2")
    with contextlib.ExitStack() as stack:
        envs = [{**env, "RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": "2"} for rank in "01"]
        tasks = [stack.enter_context(python(script, how, options, cwd=folder, env=each)) for each in envs]
        output = "".join(each.communicate(timeout=100)[0] for each in tasks)
        return [each.returncode for each in tasks], output


@pytest.mark.parametrize("how", ["launch", "init"])
def test_each_finding_is_one_warning_at_the_users_line_and_is_repeated_at_the_end(tmp_path, how):
    statuses, output = run(tmp_path, how)
    warnings, _, summary = output.partition("safeddp: this job had 2 finding(s).")
    assert not any(statuses), output
    assert re.findall(r"train.py:(\d+): SafeDDPWarning: (\w+)", warnings) == [("9", "the"), ("10", "ranks")], output
    assert "pass disable=['replica_check']" in warnings
    assert re.search(rf"\[replica_check\] {DIFFER}\n +train.py:9 in work.*\n +The learning rates differ", summary)
    assert "[save_check] ranks 0-1 write the same file" in summary


def test_the_summary_survives_a_failure_and_is_in_the_log(tmp_path):
    statuses, output = run(tmp_path, "launch", "{'log_dir': 'logs'}", FAILS="1")
    assert (statuses, "ZeroDivisionError" in output) == ([1], True)
    for text in output, (tmp_path / "logs/rank0.log").read_text():
        assert f"[replica_check] {DIFFER}" in text


@pytest.mark.parametrize("how", ["launch", "init"])
def test_strict_ends_the_job_at_once(tmp_path, how):
    statuses, output = run(tmp_path, how, "{'strict': True}", STEPS="10000000")
    assert all(statuses)
    assert re.search(rf"SafeDDPError: {DIFFER}(?s:.*)at train.py:9 in work", output), output
    assert "trained" not in output
    assert "DesyncError" not in output


@pytest.mark.parametrize("how", ["launch", "init"])
def test_strict_fails_a_job_whose_finding_comes_at_its_end(tmp_path, how):
    statuses, output = run(tmp_path, how, "{'strict': True, 'disable': ['replica_check']}")
    assert statuses[0] == 1, output
    assert "SafeDDPError: ranks 0-1 write the same file" in output


def test_each_check_can_be_switched_off(tmp_path):
    statuses, output = run(tmp_path, "launch", "{'strict': True, 'disable': ['replica_check', 'save_check']}")
    assert (statuses, [line for line in output.splitlines() if "[Gloo]" not in line]) == ([0], ["trained"] * 2)


@pytest.mark.parametrize(("flags", "counts"), [((), "0 fault(s) and 2 warning(s)"), (("--strict",), "2 fault(s)")])
def test_a_rehearsal_lists_them_all(tmp_path, flags, counts):
    output = command("rehearse", "--gpus", 2, *flags, write_script(tmp_path, FAULTY), "launch", "{}", cwd=tmp_path)[1]
    summary = output.partition("\nRehearsal: ")[2]
    assert summary.startswith(counts), output
    assert re.search(rf"train.py:9 in work.*\n +{DIFFER}", summary)


def test_the_commands_flag(tmp_path):
    status, output = command("run", "--strict", write_script(tmp_path, FAULTY), "launch", "{}", cwd=tmp_path)
    assert (status, f"caught SafeDDPError: {DIFFER}" in output) == (1, True), output


def test_strict_must_be_a_bool():
    with pytest.raises(safeddp.LaunchError, match="strict must be True or False, but it is 'no'"):
        safeddp.init(strict="no")


@pytest.mark.parametrize("method", ["stepped", "_judge_step"])  # at an event, and once the values are read
def test_a_check_that_fails_says_so_and_the_others_go_on(monkeypatch, method):
    monkeypatch.setattr(f"safeddp.diagnostics.checks.finite.Finite.{method}", lambda *args: 1 / 0)
    before = weights(model := Net())
    with caught_warnings() as caught, safeddp.init():
        train(model, sgd(model))
        loader = torch.utils.data.DataLoader(range(4), sampler=torch.utils.data.DistributedSampler(range(4)))
        assert list(loader) == list(loader)
    assert (weights(model) != before).all()
    failed, found = caught
    assert ("finite_check is off" in failed, "ZeroDivisionError" in failed, "set_epoch" in found) == (True,) * 3
