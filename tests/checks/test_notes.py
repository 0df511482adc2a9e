"""The way of notes to rank 0, and what it decides from them."""

import mmap

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import safeddp
from safeddp.diagnostics import probes, tables
from safeddp.diagnostics.checks import drift
from safeddp.diagnostics.desync.local import mailbox
from safeddp.diagnostics.desync.notes import Notes
from safeddp.distributed import ranks
from safeddp.utils import timing
from tests.helpers import wait_until


@given(st.lists(st.lists(st.integers(1, 100_000), max_size=5), max_size=30))
def test_a_mailbox_gives_each_note_once_and_in_order_as_its_ring_turns(rounds):
    memory = mmap.mmap(-1, mailbox.SIZE)
    writer, reader = mailbox.Mailbox(memory, 0), mailbox.Mailbox(memory, 0)
    for sizes in rounds:
        notes = [str(index) * size for index, size in enumerate(sizes)]
        for note in notes:
            writer.put(note)
        assert reader.take() == notes


def test_a_reader_that_is_far_behind_gets_the_latest_notes_whole():
    memory = mmap.mmap(-1, mailbox.SIZE)
    notes = [f"{index:01000}" for index in range(3000)]
    for note in notes:
        mailbox.Mailbox(memory, 0).put(note)
    found = mailbox.Mailbox(memory, 0).take()
    assert found == notes[-len(found) :]
    assert len(found) > 500


def post_as_from_another_node(rank):
    monitor = ranks.session().monitor
    notes = monitor.notes = Notes(rank)  # with no mailboxes
    monitor.start_client(None, 30)
    for index in range(100 * rank):
        notes.post({"number": index})
    wait_until(lambda: rank or len(notes.received) == 100)
    dist.barrier()
    return notes.take()


@pytest.mark.preloaded
def test_the_store_carries_each_note_once_and_in_order():
    arrived, _ = safeddp.launch(post_as_from_another_node, nprocs=2, timeout=30)
    assert arrived == [(1, {"number": index}) for index in range(100)]


def test_a_table_is_due_when_whole_or_late_and_again_for_a_late_note():
    found = tables.Tables({0, 1, 2})
    found.add("check", "key", 1, "b", None, 1.0), found.add("check", "key", 0, "a", None, 2.0)
    assert found.take_due(3.0) == []
    late = 2 + timing.NOTE_GRACE
    assert found.take_due(late) == [("check", {0: "a", 1: "b"})]
    assert found.take_due(late + 100) == []
    found.add("check", "key", 2, "c", None, late + 100)
    assert found.take_due(late + 100) == [("check", {0: "a", 1: "b", 2: "c"})]
    assert not found.are_waiting


def test_notes_that_one_rank_alone_posts_do_not_pile_up():
    found = tables.Tables({0, 1})
    for index in range(1000):
        found.add("check", str(index), 0, None, None, 1.0)
    assert len(found.take_due(1.0)) == 1000 - tables.KEPT


def sample_of(weights):
    signatures = {name: drift.signature(probes.sample(each).double().numpy()) for name, each in weights.items()}
    return drift.Sample("now", signatures, float(np.finfo(np.float32).eps), 1, None)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.integers(0, 1000), st.floats(1e-4, 1))
def test_a_step_of_any_usual_size_is_seen_and_rounding_is_not(shape, seed, rate):
    weight, direction = torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed)) / 10
    ours = sample_of({"w": weight})
    assert drift.explain({0: ours, 1: sample_of({"w": weight.nextafter(direction)})}) is None
    assert "differ now: w." in drift.explain({0: ours, 1: sample_of({"w": weight + rate * direction.sign()})})
