"""The debug log, and what a background thread says when it fails."""

import logging
import re
from unittest import mock

import pytest
import torch.distributed as dist

import safeddp
from safeddp.diagnostics.desync.local.watcher import NodeWatcher
from safeddp.diagnostics.desync.remote.client import StatusClient
from safeddp.distributed import ranks
from safeddp.patching import registry
from tests.helpers import ON_DEMAND, ROOT, wait_until


@pytest.mark.preloaded
def test_the_log_tells_a_jobs_story_for_each_rank(monkeypatch, capfd):
    monkeypatch.setenv("SAFEDDP_LOG", "DEBUG")
    safeddp.launch(abs, nprocs=2, disable=["own_gpu"])
    lines = re.findall(r"^[\d:.]+ safeddp \[(\w+ \d+)\] (.*)", capfd.readouterr().err, re.MULTILINE)
    story = "\n".join(text for who, text in lines if who.startswith("pid"))
    assert re.search("(?s)found no cluster.*started rank 1 as.*exited with status 0.*are gone", story)
    for rank in range(2):
        story = "\n".join(text for who, text in lines if who == f"rank {rank}")
        assert re.search(
            f"(?s)rank {rank} .* bound to cpu.*gloo group through a FileStore.*shutdown is complete", story
        )
        named = set(re.findall(r"protection (\w+) (?:is on|waits)", story))
        assert set(registry.NAMES) - named == {"own_gpu", *ON_DEMAND}
        assert "switched off: own_gpu" in story


def test_without_the_variable_only_a_logger_that_the_script_configures_hears_it(monkeypatch, capfd, caplog):
    monkeypatch.delenv("SAFEDDP_LOG", raising=False)
    with safeddp.init():
        pass
    assert ("safeddp [" not in capfd.readouterr().err, caplog.messages) == (True, [])
    with caplog.at_level(logging.DEBUG, "safeddp"), safeddp.init():
        pass
    assert "[rank 0] the group is up" in caplog.messages


def test_an_unknown_level_is_refused(monkeypatch):
    monkeypatch.setenv("SAFEDDP_LOG", "verbose")
    with pytest.raises(safeddp.LaunchError, match=r"SAFEDDP_LOG is 'verbose'\. Set it to debug"):
        safeddp.launch(abs)


def break_the_monitors_threads(local_rank):
    session = ranks.session()
    session.monitor.start_client(None, 30)  # as on several nodes
    with (
        mock.patch.object(NodeWatcher, "look", side_effect=KeyError("a bug")) as look,
        mock.patch.object(StatusClient, "_exchange", side_effect=KeyError("another bug")) as exchange,
    ):
        wait_until(lambda: look.called and exchange.called)
    dist.barrier()
    return local_rank


@pytest.mark.preloaded
def test_a_thread_that_fails_says_what_is_lost_and_the_job_still_ends(capfd):
    assert safeddp.launch(break_the_monitors_threads, nprocs=2, timeout=30) == [0, 1]
    output = capfd.readouterr().err
    assert "safeddp-monitor of rank 1 has failed, so deadlocks, stalls and late ranks go unreported" in output
    assert "safeddp-status of rank 0 has failed" in output
    assert (output.count("KeyError: 'a bug'"), output.count("KeyError: 'another bug'")) == (2, 2)


def test_no_thread_is_started_in_another_way():
    files = [path.name for path in (ROOT / "safeddp").rglob("*.py") if re.search(r"\bThread\(\w", path.read_text())]
    assert sorted(files) == ["janitor.py", "threads.py"]  # the janitor runs without safeddp on its path
