"""Right programs with unusual habits. An alarm would end the pool's job, and fail the test with its report."""

import contextlib
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import safeddp
from safeddp.diagnostics.desync.detection import deadlocked
from safeddp.diagnostics.desync.local import journal
from safeddp.distributed import ranks
from safeddp.patching import protections
from tests.events import until_ahead
from tests.helpers import caught_warnings

pytestmark = pytest.mark.internals
PAUSE = 1.8  # longer than the monitor takes to call a deadlock, or to read the flight recorder


def network(**options):
    return DistributedDataParallel(
        nn.Sequential(nn.Linear(8, 8), nn.InstanceNorm1d(8, track_running_stats=True)), **options
    )


def step(model):
    model(torch.randn(2, 8, 8)).square().sum().backward()


def slow_rank_zero(rank):
    model, group = network(), dist.new_group()
    step(model)
    for wait in (lambda: step(model), lambda: safeddp.gather([rank]), lambda: dist.barrier(group)):
        time.sleep(PAUSE if rank == 0 else 0)
        wait()


def join(rank):
    for options in ({}, {"find_unused_parameters": True}):
        model = network(**options)
        with Join([model]):
            for index in range(1 + 2 * rank):
                time.sleep(PAUSE if index == 3 else 0)
                step(model)


def no_sync(rank):
    model = safeddp.prepare(nn.Linear(8, 1))
    for index in range(2 + rank):
        with model.no_sync() if index < 1 + rank else contextlib.nullcontext():
            step(model)


def communication_hooks(rank):
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
    for hook in ((None, default_hooks.fp16_compress_hook), (state, powerSGD_hook.powerSGD_hook)):
        model = network()
        model.register_comm_hook(*hook)
        for _ in range(5):
            step(model)


def send_and_recv(rank):
    for _ in range(3):
        dist.send(torch.ones(2), 1) if rank == 0 else dist.recv(torch.ones(2), 0) if rank == 1 else None
    dist.monitored_barrier()
    dist.all_reduce(torch.ones(1))
    # Rank 2 waits in a collective for rank 1, which waits to receive from the slow rank 0.
    time.sleep(PAUSE if rank == 0 else 0)
    dist.send(torch.ones(2), 1) if rank == 0 else dist.irecv(torch.ones(2), 0).wait() if rank == 1 else None
    dist.barrier()


def objects(rank):
    dist.all_gather_object([None] * 3, "x" * 100 * rank)
    dist.broadcast_object_list([list(range(rank))], 2)
    dist.gather_object([rank] * rank, [None] * 3 if rank == 1 else None, 1)
    dist.scatter_object_list([None], ["a", "bb", "ccc"] if rank == 0 else None)


def legal_differences(rank):
    dist.all_to_all_single(torch.ones(3 * (rank + 1)), torch.ones(6), [rank + 1] * 3, [1, 2, 3])
    dist.all_reduce(torch.ones(6).view([(6,), (2, 3), (3, 2)][rank]))
    dist.all_reduce(torch.eye(3)[rank].mul(rank).to_sparse())
    dist.gather(torch.ones(2), [torch.ones(2) for _ in range(3)] if rank == 1 else None, 1)
    dist.scatter(torch.ones(2), [torch.ones(2)] * 3 if rank == 2 else None, 2)
    dist.reduce(torch.ones(2), 0)


def different_lines(rank):
    if rank == 0:
        dist.broadcast(torch.ones(2), src=1)
        dist.all_reduce(torch.ones(2), async_op=True).wait()
    else:
        dist.group.WORLD.broadcast(torch.ones(2), 1).wait()
        dist.all_reduce(torch.ones(2))


def many_groups(rank):
    for index in range(journal.SLOTS + 3):
        group = dist.new_group([0, 1 + index % 2])
        if rank in (0, 1 + index % 2):
            dist.all_reduce(torch.ones(1 + index), group=group)
            dist.destroy_process_group(group)


def two_groups_in_another_order(rank):
    groups = [dist.new_group(), dist.new_group()]
    first = dist.all_reduce(torch.ones(1), group=groups[rank % 2], async_op=True)
    time.sleep(PAUSE)
    dist.all_reduce(torch.ones(1), group=groups[1 - rank % 2])
    first.wait()


def side_group_served_by_a_thread(rank):
    side = dist.new_group()
    server = threading.Timer(PAUSE if rank == 0 else 0, dist.all_reduce, [torch.ones(1)], {"group": side})
    server.start() if rank == 0 else server.run()
    dist.barrier()
    server.finished.wait()
    dist.destroy_process_group(side)


def far_ahead(rank):
    until_ahead([0] if rank else [], by=journal.DEPTH + 50)
    works = [dist.broadcast(torch.ones(1 + index % 7), 0, async_op=True) for index in range(journal.DEPTH + 50)]
    for work in works:
        work.wait()


def compiled(rank):
    for model in (network(), safeddp.prepare(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))):
        model = torch.compile(model, backend="eager")
        for _ in range(3):
            step(model)


def run(habit):
    habit(dist.get_rank())
    assert "desync_monitor" in protections.applied()
    safeddp.gather([])  # before torch 2.14, DDP's latest collectives are counted only at the next call
    return safeddp.gather([ranks.session().monitor.default_history.count])


@pytest.mark.parametrize(
    "habit",
    [
        slow_rank_zero,
        join,
        no_sync,
        communication_hooks,
        send_and_recv,
        objects,
        legal_differences,
        different_lines,
        many_groups,
        two_groups_in_another_order,
        side_group_served_by_a_thread,
        far_ahead,
        compiled,
    ],
    ids=lambda habit: habit.__name__,
)
def test_no_alarm_and_the_ranks_counts_still_agree(three_ranks, habit):
    counts = three_ranks(run, habit)[0]
    assert counts == [counts[0]] * 3


@pytest.mark.parametrize(
    ("waits", "expected"),
    [
        ({0: [1], 1: [0]}, {0, 1}),
        ({0: [1], 1: [2], 2: [0], 3: [0]}, {0, 1, 2, 3}),
        ({0: [1], 1: [2]}, set()),
        ({0: [1], 1: []}, set()),
        ({0: [1, 2], 1: [0]}, set()),
    ],
)
def test_only_a_closed_circle_is_a_deadlock(waits, expected):
    assert deadlocked(waits) == expected


def too_many_groups():
    with caught_warnings() as caught:
        groups = [dist.new_group() for _ in range(journal.SLOTS + 1)]
    for group in groups:
        dist.barrier(group)
        dist.destroy_process_group(group)
    return caught


def test_groups_beyond_the_limit_work_and_earn_one_warning(three_ranks):
    (message,), *others = three_ranks(too_many_groups)
    assert "watches 64 groups at once" in message
    assert others == [[], []]
