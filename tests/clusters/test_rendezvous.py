"""Tasks that miss each other, or meet strangers, on loopback."""

import socket
import threading
import time
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

import safeddp
from safeddp.diagnostics.desync.remote.heartbeat import Heartbeats, Peer
from safeddp.session import rendezvous
from safeddp.session.endpoints import Endpoint
from safeddp.session.options import Timeouts
from safeddp.system import network
from safeddp.utils import timing
from tests.helpers import failure, wait_until

pytestmark = pytest.mark.internals
TIMEOUTS = Timeouts.of(timeout=20, warn_after=20)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def be_task(monkeypatch, rank, size):
    env = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for name, value in env.items():
        monkeypatch.setenv(name, str(value))
    return f"127.0.0.1:{env['MASTER_PORT']}"


@pytest.mark.parametrize(
    ("rank", "nprocs", "message"),
    [
        (0, 1, "ranks 1-2 had not arrived"),
        (0, 4, "nodes 1-2 (ranks 4-11) had not arrived"),
        (2, 1, "rank 0 had not answered"),
    ],
)
def test_a_node_that_never_arrives(monkeypatch, capsys, rank, nprocs, message):
    address = be_task(monkeypatch, rank, 3)
    found = failure(safeddp.launch, print, nprocs=nprocs, join_timeout=2, warn_after=0.2)
    assert found.startswith(f"LaunchError: After 2 s, {message} at {address}.")
    assert capsys.readouterr().err.count(f"{message} at {address}. The job goes on waiting") == 1


def test_a_node_that_the_scripts_own_call_waits_for(monkeypatch):
    url = f"tcp://127.0.0.1:{free_port()}"
    with safeddp.init(join_timeout=0.5):
        found = failure(dist.init_process_group, "gloo", url, world_size=2, rank=0)
    assert f"rank 1 had not arrived at {url.removeprefix('tcp://')}" in found


def test_a_job_passes_over_another_jobs_store_and_a_silent_stranger(monkeypatch):
    monkeypatch.setattr(timing, "JOIN_RETRY", 1)
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        other = network.serve_store("127.0.0.1", 0, timedelta(seconds=5))
        endpoint = Endpoint(("127.0.0.1",), (stranger.getsockname()[1], other.port, free_port()), "ours", is_local=True)
        served, address = rendezvous._serve(endpoint)
        served.set("proof", "ours")
        found, found_at = rendezvous._find(endpoint, rendezvous._Wait(TIMEOUTS, False))
    assert address == found_at == ("127.0.0.1", endpoint.ports[2])
    assert found.get("proof") == b"ours"
    wait_until(lambda: all(each.name != "safeddp-connect" for each in threading.enumerate()))


def meet(endpoint, index, count, timeouts=TIMEOUTS):
    return rendezvous.Participant("ranks", index, count, lambda at: index).meet(endpoint, timeouts, False).entries


@pytest.fixture
def endpoint():
    """A store that outlives each rendezvous, as torchrun's does."""
    store = network.serve_store("127.0.0.1", 0, timedelta(seconds=20))
    yield Endpoint(("127.0.0.1",), (store.port,), served=True)
    del store


@pytest.mark.parametrize(
    ("members", "message"),
    [([(0, 3), (1, 3), (1, 3)], "Two processes came to"), ([(0, 2), (1, 3)], "The world size is 3 for rank 1, but 2")],
)
def test_members_that_contradict_each_other(endpoint, members, message):
    brief = Timeouts.of(timeout=3)
    with ThreadPoolExecutor() as threads:
        found = list(threads.map(lambda each: failure(meet, endpoint, *each, brief), members))
    assert any(message in each for each in found)
    assert "no error" not in found


@pytest.mark.parametrize("last", ["finished", "left open by a killed rank 0"])
def test_a_restarted_rank_that_comes_first_waits_for_a_new_round(endpoint, last):
    with ThreadPoolExecutor() as threads:
        if last == "finished":
            assert list(threads.map(lambda index: meet(endpoint, index, 2), range(2))) == [[0, 1]] * 2
        else:
            store = dist.TCPStore(*endpoint.hosts, *endpoint.ports)
            store.add("safeddp/ranks", 1)
            store.multi_set(["safeddp/ranks/1/count", "safeddp/ranks/1/entries/0"], ["2", '"stale"'])
            store.add("safeddp/ranks/1/arrived", 1)
        early = threads.submit(meet, endpoint, 1, 2)
        assert not futures.wait([early], 0.5).done
        assert meet(endpoint, 0, 2) == early.result() == [0, 1]


def test_a_rank_that_left_while_rank_zero_was_busy_is_not_lost():
    with network.listen("127.0.0.1") as liveness_socket:
        heartbeats = Heartbeats({1: Peer("node1", liveness_socket.getsockname())}, [1], 0.001, 30)
    heartbeats.needs_readings = True
    time.sleep(0.01)
    assert heartbeats.check() is None
    heartbeats.readings += 2  # which did not show that it left
    assert "The job lost rank 1 on node1" in str(heartbeats.check())
    heartbeats.forget(1)
    assert heartbeats.check() is None
