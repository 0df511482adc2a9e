"""The tasks that a cluster started agree on which ranks each of them runs."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from safeddp.errors import LaunchError
from safeddp.launcher import placement
from safeddp.launcher.cluster import environments, rendezvous
from safeddp.launcher.placement import Placement, Timeouts
from safeddp.system import limits, network


class TaskPlan(NamedTuple):
    """One task's part of a job."""

    places: list[Placement]
    cpu_sharers: int  # ranks that may use the same CPUs
    endpoint: environments.Endpoint | None = None  # None where this task is the whole job


def join(task: environments.Task, wanted: int, timeouts: Timeouts) -> TaskPlan:
    """Meet the other tasks. This one gets `wanted` ranks if each node has one task, and else one."""
    own = task.place
    wish, cpus = wanted if own.local_size == 1 else None, f"{network.node_identity()} {limits.affinity_digest()}"
    member = rendezvous.Participant("tasks", own.rank, own.world_size, lambda endpoint: [wish, cpus], wish or 1)
    met = member.meet(environments.endpoint_of(task, os.environ), timeouts, speaks=own.local_rank == 0)
    wishes, everyones_cpus = zip(*met.entries, strict=True)
    places = placement.ranks_of_task(own, wishes)
    named = os.environ.get("WORLD_SIZE", "").strip()
    if named and named not in (str(own.world_size), str(places[0].world_size)):
        raise LaunchError(
            f"WORLD_SIZE is {named}, but {task.environment.world_size} is {own.world_size}, which makes "
            f"{places[0].world_size} ranks. Correct or unset it."
        )
    return TaskPlan(places, everyones_cpus.count(cpus) * len(places), met.endpoint)


def alone(count: int) -> TaskPlan:
    """Return the part of a process that runs a whole job on its node."""
    return TaskPlan([Placement(index, count, index, count) for index in range(count)], count)


@contextlib.contextmanager
def giving_up_on_error(part: TaskPlan) -> Iterator[None]:
    """Do not leave the other nodes waiting for ranks that this task cannot start."""
    try:
        yield
    except LaunchError as error:
        if part.endpoint is not None:
            rendezvous.give_up(part.endpoint, error)
        raise
