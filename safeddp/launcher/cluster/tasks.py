"""The tasks that a cluster started agree on which ranks each of them runs."""

import dataclasses
import os
from typing import NamedTuple

from safeddp.errors import LaunchError
from safeddp.launcher.cluster import endpoints, environments
from safeddp.session import placement, rendezvous
from safeddp.session.endpoints import Endpoint
from safeddp.session.options import Timeouts
from safeddp.session.placement import Placement
from safeddp.system import limits, network


class TaskPlan(NamedTuple):
    """The ranks that one task runs."""

    places: list[Placement]
    cpu_sharers: int  # ranks that may use the same CPUs
    endpoint: Endpoint | None = None  # None where this task is the whole job
    is_task_per_node: bool = True


def agree(task: environments.Task | None, wanted: int, timeouts: Timeouts) -> TaskPlan:
    """Rendezvous with the other tasks, if any. This one gets `wanted` ranks if each node has one task, and else one."""
    if task is None or task.place.world_size == 1:
        return TaskPlan([Placement(index, wanted, index, wanted) for index in range(wanted)], wanted)
    own = task.place
    entry = [wanted if own.local_size == 1 else None, network.Host.here(), limits.affinity_digest()]
    participant = rendezvous.Participant(
        "tasks", own.rank, own.world_size, lambda endpoint: entry, wanted if entry[0] else 1
    )
    met = participant.meet(endpoints.endpoint_of(task, os.environ), timeouts, gives_notice=own.local_rank == 0)
    requests, hosts, affinities = zip(*met.entries, strict=True)
    topology = network.Topology([network.Host(*each) for each in hosts])
    places, peers = placement.ranks_of_task(own, requests), topology.peers(own.rank)
    if None in requests and len(peers) == own.local_size:  # tasks may be spread unevenly, or dealt out in turns
        node = sorted(set(topology.node_of)).index(peers[0]), topology.nodes
        places = [dataclasses.replace(own, node=node)]
    named = os.environ.get("WORLD_SIZE", "").strip()
    if named and named not in (str(own.world_size), str(places[0].world_size)):
        raise LaunchError(
            f"WORLD_SIZE is {named}, but {task.environment.world_size} is {own.world_size}, which makes "
            f"{places[0].world_size} ranks. Correct or unset it."
        )
    sharers = sum(affinities[each] == affinities[own.rank] for each in peers) * len(places)
    return TaskPlan(places, sharers, met.endpoint, None not in requests)
