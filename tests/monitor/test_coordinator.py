"""Rank 0's comparison of the ranks' statuses, on plain data and a clock of the test's own."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeddp import DesyncError, WorkerError
from safeddp.diagnostics.desync.remote.coordinator import Coordinator, first_difference
from safeddp.diagnostics.desync.remote.status import Answer, Progress, Status
from safeddp.diagnostics.desync.reports import Call
from safeddp.distributed import job_errors

TICK, WARN_AFTER, TIMEOUT = 0.25, 10, 60
DEFAULT, SIDE = 1, 2  # the groups' keys
CALLS = {"r": Call("all_reduce", "float32", "train.py:1", shape=(3,)), "b": Call("barrier", line="train.py:2")}


def progress(calls, size=2, is_default=True):
    """Each letter is one of CALLS, and "?" is a collective that the rank has only counted."""
    digests = b"".join(bytes(4) if each == "?" else each.encode() * 4 for each in calls)
    return Progress(size, is_default, len(calls), digests)


class Job:
    """Ranks that post a status at each tick, and answer the coordinator's questions unless they are `frozen`."""

    def __init__(self, *calls, nodes=None):
        self.calls = [each if isinstance(each, dict) else {DEFAULT: each} for each in calls]
        self.nodes, self.flags = nodes or range(len(calls)), [{} for _ in calls]
        self.frozen, self.notices, self.ticks, self._statuses = set(), [], 0, {}
        self.coordinator = Coordinator(TICK, WARN_AFTER, lambda: TIMEOUT, self.notices.append)

    def _status(self, rank):
        groups = {
            key: progress(calls, sum(key in each for each in self.calls), key == DEFAULT)
            for key, calls in self.calls[rank].items()
        }
        status = Status(self.ticks, self.nodes[rank], groups, **self.flags[rank])
        if question := self.coordinator.reply(rank, status).question:
            key, index = question
            call = CALLS.get(self.calls[rank][key][index : index + 1])
            status = status._replace(answer=Answer(key, index, call, False, f"  stack {rank}"))
        return Status.loads(status.dumps())

    def run(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.ticks += 1
            running = [rank for rank in range(len(self.calls)) if rank not in self.frozen]
            self._statuses.update({rank: self._status(rank) for rank in running})
            if error := self.coordinator.look(self._statuses, self.ticks * TICK):
                return error
        return None


@given(st.lists(st.text("rb?", max_size=6), min_size=2, max_size=4))
def test_a_difference_is_found_only_where_two_ranks_recorded_different_calls(ranks):
    found = first_difference({rank: progress(calls) for rank, calls in enumerate(ranks)})
    recorded = [{calls[index : index + 1] for calls in ranks} - {"", "?"} for index in range(6)]
    differing = [index for index, calls in enumerate(recorded) if len(calls) > 1]
    assert found is None or found in differing
    if not any("?" in calls for calls in ranks):
        assert found == min(differing, default=None)


def test_ranks_that_agree_and_move_on_earn_nothing():
    job = Job("r", "rb")
    for _ in range(30):
        assert job.run(WARN_AFTER / 2) is None
        job.calls = [{DEFAULT: job.calls[1][DEFAULT]}, {DEFAULT: job.calls[1][DEFAULT] + "r"}]
    assert job.notices == []


def test_a_disagreement_shows_each_ranks_call():
    error = Job("rrr", "rbr", "rrr").run(1)
    assert isinstance(error, DesyncError)
    assert str(error).splitlines()[:3] == [
        "the ranks disagree about collective 2.",
        "  ranks 0, 2   all_reduce  float32[3]  train.py:1",
        "  rank 1       barrier                 train.py:2",
    ]


def test_a_rank_that_does_not_answer_delays_the_report_but_does_not_prevent_it():
    job = Job("r", "b")
    assert job.run(TICK) is None
    job.frozen = {1}
    assert job.run(1) is None
    assert "rank 1   a collective inside torch" in str(job.run(5))


def test_a_collective_that_one_rank_only_counted_is_looked_up_and_is_no_alarm():
    job = Job("rb", "r?")
    assert job.run(TICK) is None
    assert job.coordinator.reply(1, job._statuses[1]).doubted == [DEFAULT]
    assert job.run(10) is None
    assert job.coordinator.reply(1, job._statuses[1]).agreed == [(DEFAULT, 2)]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"finished": True}, r"(?s)disagree about collective 2.*rank 0 +returned"),
        ({"failure": job_errors.encode(WorkerError("Rank 0 raised ValueError.", 0))}, "Rank 0 raised ValueError"),
    ],
)
def test_a_rank_that_has_ended_while_another_waits(flags, expected):
    job = Job("r", "rb")
    job.flags[0] = {"left": True, **flags}
    with pytest.raises((DesyncError, WorkerError), match=expected):
        raise job.run(1)


def test_a_rank_that_has_only_stopped_recording_is_neither_wrong_nor_late():
    job = Job("r", "rb")
    job.flags[0] = {"left": True}
    assert (job.run(2 * TIMEOUT), job.notices) == (None, [])


def test_a_late_rank_earns_one_notice_and_then_the_timeout():
    job = Job("rb", "r")
    assert (job.run(WARN_AFTER), job.notices) == (None, [])
    assert job.run(TIMEOUT - WARN_AFTER) is None
    assert job.notices == [
        "rank 0 waited 10 s for rank 1 at collective 2.\n  rank 0   barrier  train.py:2\n"
        "The stack of rank 1:\n  stack 1"
    ]
    assert "That is the timeout of 60 s" in str(job.run(1))


def test_a_wait_that_comes_again_at_the_same_line_earns_no_second_notice():
    job = Job("b", "")
    job.run(2 * WARN_AFTER)
    job.calls = [{DEFAULT: "bb"}, {DEFAULT: "b"}]
    job.run(2 * WARN_AFTER)
    assert len(job.notices) == 1


def test_a_scripts_own_group_has_torchs_timeout():
    job = Job({SIDE: "b"}, {SIDE: ""})
    assert job.run(2 * TIMEOUT) is None
    assert "at collective 1 of the group of ranks 0-1" in job.notices[0]


def test_a_node_that_has_both_a_late_and_a_waiting_rank_reports_for_itself():
    job = Job("b", "", "b", nodes=[0, 0, 2])
    assert (job.run(2 * WARN_AFTER), job.notices) == (None, [])
    job.calls = [{DEFAULT: "b"}, {DEFAULT: "b"}, {DEFAULT: "b"}, {DEFAULT: ""}]
    job.nodes, job.flags = [0, 0, 2, 3], [{}] * 4
    job.run(1)
    assert "ranks 0-2 waited" in job.notices[0]


@pytest.mark.parametrize(("nodes", "notices"), [([0, 1], 1), ([0, 0], 0)])
def test_a_stall_is_reported_here_only_if_it_spans_nodes(nodes, notices):
    job = Job("r", "r", nodes=nodes)
    job.flags[0] = {"unfinished": (DEFAULT, 0)}
    assert job.run(TIMEOUT - 1) is None
    assert ["collective 1 has not finished after 10 s" in each for each in job.notices] == [True] * notices
    assert ("That is the timeout" in str(job.run(3))) == bool(notices)


def deadlock():
    job = Job({DEFAULT: "r", SIDE: ""}, {DEFAULT: "", SIDE: "b"})
    job.flags = [{"blocked": (DEFAULT, 0)}, {"blocked": (SIDE, 0)}]
    return job


def test_a_deadlock_is_reported_once_it_has_lasted():
    job = deadlock()
    assert job.run(3 * TICK) is None
    assert "wait for each other in different groups" in str(job.run(3 * TICK))


@pytest.mark.parametrize("doubt", ["a rank is not blocked", "a status is out of date"])
def test_what_only_looks_like_a_deadlock(doubt):
    job = deadlock()
    job.run(TICK)
    if doubt == "a rank is not blocked":
        job.flags[1] = {}
    else:
        job.frozen = {1}
    assert job.run(WARN_AFTER - 1) is None
