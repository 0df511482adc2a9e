import compileall
import contextlib
import functools
import gc
import multiprocessing.forkserver
import os
import sys
import tempfile
from collections import Counter

import pytest
import torch
from hypothesis import settings

from safeddp.system import limits
from tests import preloaded
from tests.helpers import ROOT
from tests.pool import Pool, forget_training

IDLE_POOL_MEMORY = 2**29  # in each of pytest's workers

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--share-one-gpu", action="store_true", help="put the NCCL ranks on one GPU where a test allows it"
    )
    parser.addoption("--no-simulator", action="store_true", help="skip the GPU tests that this machine cannot run")
    parser.addoption("--fresh-ranks", action="store_true", help="start the pools' ranks as new Pythons, not as forks")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.slow)


def pytest_configure(config):
    # Only the `gpu` tests see a GPU, in processes of their own; the rest mean the same on every machine.
    if "GPUS_FOR_TESTS" not in os.environ:  # pytest's workers inherit it, and see none themselves
        names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(64)))).split(",")
        os.environ["GPUS_FOR_TESTS"] = " ".join(names[: torch.cuda.device_count()])
    config.real_gpus = os.environ["GPUS_FOR_TESTS"].split()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # for the tests of stock torch too
    os.environ["RES_OPTIONS"] = "attempts:0"  # or torch's store asks a name server about each loopback address
    if not hasattr(config, "workerinput"):  # torchrun and torch's shared-memory manager leave folders behind
        folder = tempfile.TemporaryDirectory(prefix="tests-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["TMPDIR"] = folder.name
    torch.set_num_threads(1)
    multiprocessing.set_forkserver_preload(["monai", "pytest"])  # for the loader workers of Python 3.14
    compileall.compile_dir(ROOT / "safeddp", quiet=1)  # for hundreds of processes, even where Python caches nothing


def pytest_terminal_summary(terminalreporter):
    passed = terminalreporter.stats.get("passed", [])
    kinds = Counter(dict(report.user_properties).get("gpus") for report in passed)
    if kinds["real"] or kinds["simulated"]:
        terminalreporter.write_line(f"Passed on real GPUs: {kinds['real']}. On simulated GPUs: {kinds['simulated']}.")


@pytest.fixture(scope="session")
def forking():
    """Inside `with forking("monai"):`, a new Python is a fork of one that has imported torch and those modules."""
    with contextlib.ExitStack() as stack:
        client = functools.cache(lambda modules: stack.enter_context(preloaded.server(modules)))
        yield lambda *modules: preloaded.forking(client(modules))


@pytest.fixture(autouse=True)
def _forks_if_marked(request, forking):
    mark = request.node.get_closest_marker("preloaded")
    assert not mark or "on_ranks" not in request.fixturenames, "a pool chooses for itself whether its ranks are forks"
    with forking(*mark.args) if mark else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _starts_untrained():
    forget_training()


@pytest.fixture(scope="session")
def pools():
    found = {}
    yield found
    for pool in found.values():
        pool.close()


@pytest.fixture(scope="module", autouse=True)
def _rests_idle_pools(pools):
    """An idle rank takes a percent of a core. It keeps the memory that it has used, and so does this process."""
    gc.collect()
    limits.return_freed_memory()
    if sys.version_info < (3, 14):  # from then on every loader needs it
        multiprocessing.forkserver._forkserver._stop()
    kept = 0
    for pool in sorted(pools.values(), key=lambda each: each.used_at, reverse=True):
        if kept + (memory := pool.memory()) > IDLE_POOL_MEMORY:
            pool.close()
        else:
            pool.suspend()
            kept += memory


@pytest.fixture(scope="session")
def on_ranks(request, pools, forking):
    """`on_ranks(3)(function, *args)` runs the function on three ranks."""
    starting = contextlib.nullcontext if request.config.getoption("fresh_ranks") else lambda: forking("monai")
    return lambda size: pools.setdefault(size, Pool(size, starting))


@pytest.fixture
def two_ranks(on_ranks):
    return on_ranks(2)


@pytest.fixture
def three_ranks(on_ranks):
    return on_ranks(3)
