"""A scheduler's signals, sent to real jobs."""

import faulthandler
import multiprocessing
import os
import signal

import psutil
import pytest
import torch
from torch.utils.data._utils import signal_handling

import safeddp
from safeddp.patching import protections
from safeddp.utils import timing
from tests.helpers import alive, python, run_python, wait_until, write_script

pytestmark = pytest.mark.internals

SCRIPT = """
import os, pathlib, sys, time, torch, safeddp

def main_worker(rank, asks):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": os.environ.get("METHOD")}
    loader = torch.utils.data.DataLoader(range(10**6), **options)
    main_worker.kept = loader  # so that its workers are still there at exit
    for step, _ in enumerate(loader):
        time.sleep(0.01)
        if step == 3:
            pathlib.Path(f"ready{rank}").touch()
        if asks and safeddp.should_stop():
            sum(1 for _ in zip(range(20), loader))  # the workers still work
            safeddp.save_checkpoint("last.pt", {"steps": safeddp.gather([step])}, collective=True)
            return step

if __name__ == "__main__":
    print("returned", safeddp.launch(main_worker, (sys.argv[1] == "asks",), nprocs=2))
"""


def signalled_job(folder, habit, whom, number, env=None):
    with python(write_script(folder, SCRIPT), habit, cwd=folder, env=env) as caller:
        wait_until(lambda: len(list(folder.glob("ready*"))) == 2)
        launcher = psutil.Process(caller.pid)
        family = launcher.children(recursive=True)
        one_rank = [each for each in launcher.children() if each.children()][-1:]
        for process in {"tree": [*family, launcher], "launcher": [launcher], "one rank": one_rank}[whom]:
            process.send_signal(number)
        output = caller.communicate(timeout=30)[0]
        wait_until(lambda: not alive(each.pid for each in family), limit=5)
    return caller.returncode, output


@pytest.mark.preloaded
@pytest.mark.parametrize(
    ("whom", "number", "method"),
    [
        ("tree", signal.SIGTERM, "fork"),
        ("tree", signal.SIGTERM, "forkserver"),
        ("tree", signal.SIGUSR1, None),
        ("launcher", signal.SIGTERM, None),
        ("one rank", signal.SIGUSR1, None),
        ("tree", signal.SIGUSR2, "fork"),
        ("launcher", signal.SIGUSR2, None),
    ],
)
def test_all_ranks_stop_at_the_same_step_and_save(tmp_path, whom, number, method):
    status, output = signalled_job(tmp_path, "asks", whom, number, method and {"METHOD": method})
    assert status == 0, output
    first, second = torch.load(tmp_path / "last.pt")["steps"]
    assert first == second >= 3
    assert f"returned [{first}, {first}]" in output
    assert "Traceback" not in output


@pytest.mark.preloaded
def test_a_scripts_own_use_of_sigusr2_does_not_kill_its_ranks(tmp_path):
    source = """
    import os, pathlib, signal, safeddp
    from tests.helpers import wait_until

    def main_worker(rank):
        os.kill(os.getppid(), signal.SIGUSR2)
        wait_until(pathlib.Path("heard").exists)
        return "alive"

    if __name__ == "__main__":
        signal.signal(signal.SIGUSR2, lambda *_: pathlib.Path("heard").touch())
        print(safeddp.launch(main_worker))
    """
    assert run_python(write_script(tmp_path, source), cwd=tmp_path)[1].endswith("['alive']\n")


@pytest.mark.preloaded
def test_a_script_that_never_asks_ends_on_sigterm(tmp_path):
    status, output = signalled_job(tmp_path, "never", "launcher", signal.SIGTERM)
    assert status == -signal.SIGTERM
    assert "Traceback" not in output


def test_in_a_plain_process_the_scripts_own_handler_still_runs_and_is_put_back():
    calls = []
    before = signal.signal(signal.SIGUSR1, own := lambda *_: calls.append("own"))
    try:
        with protections.restoring():
            assert not safeddp.should_stop()
            signal.raise_signal(signal.SIGUSR1)
            assert [safeddp.should_stop(), safeddp.should_stop(), calls] == [True, True, ["own"]]
        assert signal.getsignal(signal.SIGUSR1) is own
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_stocks_loader_workers_die_of_the_signal(tmp_path_factory, monkeypatch):
    # The killed worker cannot remove multiprocessing's folder.
    monkeypatch.setitem(multiprocessing.current_process()._config, "tempdir", str(tmp_path_factory.mktemp("mp")))
    # torch's handler for SIGCHLD raises wherever Python happens to be, which may be after this test.
    monkeypatch.setattr(signal_handling, "_error_if_any_worker_fails", lambda: None)
    iterator = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))
    next(iterator)
    (worker,) = iterator._workers
    psutil.Process(worker.pid).send_signal(signal.SIGUSR1)
    worker.join(30)
    assert worker.exitcode == -signal.SIGUSR1
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(iterator)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_outlast_each_signal_and_other_children_can_still_be_terminated(method, tmp_path):
    context, process, mark = multiprocessing.get_context(method), psutil.Process(), tmp_path / "runs"
    before = set(process.children(recursive=True))
    with protections.restoring():
        safeddp.should_stop()
        batches = iter(torch.utils.data.DataLoader(range(20), num_workers=1, multiprocessing_context=context))
        for _ in range(2):  # while it starts, and while it works
            for child in set(process.children(recursive=True)) - before:
                for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
                    child.send_signal(number)
            next(batches)
        assert len(list(batches)) == 18
        other = context.Process(target=exec, args=(f"import time; open({str(mark)!r}, 'w'); time.sleep(60)", {}))
        other.start()
        wait_until(mark.exists)  # Python drops a signal that comes before a forked child has run
        other.terminate()
        other.join(20)
    assert other.exitcode == -signal.SIGTERM


def test_a_forked_worker_keeps_the_scripts_handler_for_sigusr2(tmp_path):
    before = signal.signal(signal.SIGUSR2, lambda *_: (tmp_path / "heard").touch())
    try:
        with safeddp.init():
            batches = iter(torch.utils.data.DataLoader(range(20), num_workers=1, multiprocessing_context="fork"))
            next(batches)
            os.kill(batches._workers[0].pid, signal.SIGUSR2)
            wait_until((tmp_path / "heard").exists, limit=20)
            assert len(list(batches)) == 19
    finally:
        signal.signal(signal.SIGUSR2, before)


def test_ctrl_z_stops_the_ranks_and_their_workers_until_fg(tmp_path):
    def states():
        return {each.status() == psutil.STATUS_STOPPED for each in job}

    # In the test's own session, since the kernel drops SIGTSTP for a group that no shell could resume.
    options = {"cwd": tmp_path, "start_new_session": False, "preexec_fn": os.setpgrp}
    with python(write_script(tmp_path, SCRIPT), "asks", **options) as caller:
        wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
        launcher = psutil.Process(caller.pid)
        ranks = [each for each in launcher.children() if each.children()]
        job = [launcher, *ranks, *(worker for rank in ranks for worker in rank.children(recursive=True))]
        for _ in range(2):
            os.killpg(caller.pid, signal.SIGTSTP)
            wait_until(lambda: states() == {True}, limit=10)
            os.killpg(caller.pid, signal.SIGCONT)
            wait_until(lambda: states() == {False}, limit=10)
        launcher.terminate()
        output = caller.communicate(timeout=30)[0]
    assert (caller.returncode, len(ranks)) == (0, 2), output


@pytest.mark.parametrize("kind", ["python", "faulthandler"])
def test_a_sigusr2_that_the_script_uses_stops_nothing(kind, tmp_path):
    with open(tmp_path / "heard", "w", buffering=1) as heard:
        if kind == "python":
            signal.signal(signal.SIGUSR2, lambda *_: print("heard", file=heard))
        else:
            faulthandler.register(signal.SIGUSR2, heard)
        try:
            with safeddp.init():
                safeddp.should_stop()
                signal.raise_signal(signal.SIGUSR2)
                assert not safeddp.should_stop()
        finally:
            faulthandler.unregister(signal.SIGUSR2)
            signal.signal(signal.SIGUSR2, signal.SIG_DFL)
    assert (tmp_path / "heard").read_text()


@pytest.fixture
def requeues():
    """Stands in for submitit's handler. tests/clusters has the real one."""
    calls = []

    def requeue(number, frame):
        calls.append(number)

    requeue.__module__ = "submitit.core.job_environment"
    signal.signal(signal.SIGUSR2, requeue)
    yield calls
    signal.signal(signal.SIGUSR2, signal.SIG_DFL)


@pytest.mark.parametrize(("grace", "in_time"), [(60, True), (0.01, False)])
def test_after_sigterm_a_requeue_waits_for_the_save_but_not_for_ever(requeues, monkeypatch, grace, in_time):
    monkeypatch.setattr(timing, "REQUEUE_GRACE", grace)
    with safeddp.init():
        safeddp.should_stop()
        signal.raise_signal(signal.SIGUSR2)
        assert (safeddp.should_stop(), requeues) == (True, [])
        signal.raise_signal(signal.SIGTERM)
        wait_until(lambda: in_time or requeues)
        assert bool(requeues) != in_time
    assert requeues == [signal.SIGUSR2]


def test_outside_a_block_the_requeue_is_not_postponed(requeues):
    with protections.restoring():
        safeddp.should_stop()
        signal.raise_signal(signal.SIGUSR2)
        assert requeues == [signal.SIGUSR2]
