"""Events by which one rank waits for others, with no collective, where a test needs them in a certain order."""

import contextlib
import time
from types import SimpleNamespace
from unittest import mock

from safeddp.checkpoint import pending
from safeddp.distributed import ranks
from tests.helpers import wait_until


def _history():
    return ranks.session().monitor.default_history


def until_ahead(peers, by=1):
    """Wait until those ranks of this node have begun that many more collectives than this one."""
    ranks.session().collective_counts()  # before torch 2.14, DDP's latest are counted only on request
    history = _history()
    wait_until(lambda: all(history.counts().get(peer, 0) >= history.count + by for peer in peers))


def until_returned(peer):
    wait_until(lambda: _history().journals[peer].finished)


def until_frozen(peer):
    wait_until(lambda: _history().journals[peer].is_silent)


@contextlib.contextmanager
def marking_a_load(marker):
    """Touch `marker` once a load in the block waits for a save, or else when the block has ended without waiting."""
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda seconds: (marker.touch(), time.sleep(seconds)))
    with mock.patch.object(pending, "time", clock):
        yield
    marker.touch()
