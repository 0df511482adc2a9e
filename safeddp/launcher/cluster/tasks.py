"""The tasks that a cluster started agree on which ranks each of them runs."""

import os
from typing import NamedTuple

from safeddp.errors import LaunchError
from safeddp.launcher import placement
from safeddp.launcher.cluster import environments, rendezvous
from safeddp.launcher.options import Timeouts
from safeddp.launcher.placement import Placement
from safeddp.system import limits, network


class TaskPlan(NamedTuple):
    """The ranks that one task runs."""

    places: list[Placement]
    cpu_sharers: int  # ranks that may use the same CPUs
    endpoint: environments.Endpoint | None = None  # None where this task is the whole job


def join(task: environments.Task, wanted: int, timeouts: Timeouts) -> TaskPlan:
    """Meet the other tasks. This one gets `wanted` ranks if each node has one task, and else one."""
    own = task.place
    request, cpus = (
        wanted if own.local_size == 1 else None,
        f"{network.Host.here().identity} {limits.affinity_digest()}",
    )
    participant = rendezvous.Participant(
        "tasks", own.rank, own.world_size, lambda endpoint: [request, cpus], request or 1
    )
    met = participant.meet(environments.endpoint_of(task, os.environ), timeouts, gives_notice=own.local_rank == 0)
    requests, everyones_cpus = zip(*met.entries, strict=True)
    places = placement.ranks_of_task(own, requests)
    named = os.environ.get("WORLD_SIZE", "").strip()
    if named and named not in (str(own.world_size), str(places[0].world_size)):
        raise LaunchError(
            f"WORLD_SIZE is {named}, but {task.environment.world_size} is {own.world_size}, which makes "
            f"{places[0].world_size} ranks. Correct or unset it."
        )
    return TaskPlan(places, everyones_cpus.count(cpus) * len(places), met.endpoint)


def alone(count: int) -> TaskPlan:
    """Return the plan of a process that runs a whole job on its node."""
    return TaskPlan([Placement(index, count, index, count) for index in range(count)], count)
