"""Opening and closing a rank's default process group, and safeddp's private one beside it."""

import dataclasses
import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from safeddp.compat.torch_names import set_timeout
from safeddp.distributed import collectives, ranks
from safeddp.errors import LaunchError
from safeddp.patching import protections
from safeddp.patching.patcher import Patcher, without_later_handlers
from safeddp.session import crashes, nccl, placement
from safeddp.session.endpoints import Endpoint, endpoint_from_env
from safeddp.session.options import Options
from safeddp.session.rendezvous import Participant
from safeddp.system import network
from safeddp.utils import timing
from safeddp.utils.logging import log
from safeddp.utils.messages import by_rank, warn

_MARGIN = timedelta(seconds=timing.TORCH_TIMEOUT_MARGIN)

# torch reads these when it makes a group. NCCL's own are read later, at the first collective.
_READ_AT_START = ("GLOO_", "TORCH_GLOO_", "TORCH_NCCL_", "TORCH_FR_", "NCCL_BLOCKING_WAIT", "NCCL_ASYNC_ERROR_HANDLING")


def _start_variables() -> set[tuple[str, str]]:
    return {(name, value) for name, value in os.environ.items() if name.startswith(_READ_AT_START)}


class DefaultGroup:
    """It can be opened again, since a script's own init_process_group may ask for other options or ranks."""

    def __init__(self, place: placement.Placement, options: Options, rendezvous: dist.Store | Endpoint | None) -> None:
        """A store as the `rendezvous` is private to a job on one node. None is for a group that is up already."""
        self.place, self.backend, self.timeouts = place, options.backend, options.timeouts
        self.teardown = nccl.Teardown()
        self._rendezvous, self._is_private = rendezvous, isinstance(rendezvous, dist.Store)
        self._init = without_later_handlers(dist.init_process_group)
        self._destroy = without_later_handlers(dist.destroy_process_group)
        self._network = Patcher()
        self._gpus_compared = False
        self._generation = 0
        self._own_calls: int | None = None
        self._variables = _start_variables()

    def open(self, **options: object) -> None:
        """Collective."""
        self.teardown.finish()
        self._generation += 1
        self._network.close()
        point = self._rendezvous or endpoint_from_env(os.environ)
        store, topology = self._meet(point) if isinstance(point, Endpoint) else (point, None)
        self._rendezvous = point
        log.debug("opening a %s group through a %s", self.backend, type(store).__name__)
        if self._is_private:
            self._keep_to_loopback()
        store.set_timeout(self._torchs_timeout())  # NCCL's first collective waits there for rank 0
        store = dist.PrefixStore(f"safeddp/{self._generation}", store)
        must_compare = "nccl" in self.backend and self.place.world_size > 1 and not self._gpus_compared
        if must_compare and "device_id" in options:  # NCCL would start at once, and fail with no names
            self._start(dist.PrefixStore("gpus", store), topology, {})
            self._compare_gpus()
            self.destroy()
        self._start(store, topology, options)
        if must_compare and not self._gpus_compared:
            self._compare_gpus()
        log.debug("the group is up")

    def _start(self, store: dist.Store, topology: network.Topology | None, options: dict[str, object]) -> None:
        numbers = {"world_size": self.place.world_size, "rank": self.place.rank}
        # With no device_id NCCL starts at the first collective, so a script can still replace the group for free.
        self._init(backend=self.backend, timeout=self._torchs_timeout(), store=store, **numbers, **options)
        # A rank that returned at once would otherwise close its sockets on peers that are still connecting.
        dist.barrier(group=collectives.control_group(self._torchs_timeout(), topology))

    def _compare_gpus(self) -> None:
        device = ranks.context().device
        found: Any = torch.cuda.get_device_properties(device)
        bus = f"{found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}"
        own = placement.Gpu(
            os.environ.get("NCCL_HOSTID", network.Host.here().name)[:200],  # NCCL's own idea of a host is what counts
            f"GPU-{str(found.uuid).removeprefix('GPU-')} at {bus}",
            device.index,
            os.environ.get("CUDA_VISIBLE_DEVICES", "(unset)")[:600],
            torch.cuda.device_count(),
        )
        gpus = [placement.Gpu(*each) for each in collectives.share(own)]
        placement.require_distinct_gpus(gpus)
        if self.place.rank == 0 and (doubt := placement.hidden_peers(gpus)):
            warn(doubt)
        self._gpus_compared = True

    def _meet(self, point: Endpoint) -> tuple[dist.Store, network.Topology]:
        def entry(at: Endpoint) -> object:
            return [network.Host.here(), network.address_towards(at.hosts[0]), self.backend]

        place = self.place
        participant = Participant("ranks", place.rank, place.world_size, entry)
        endpoint, store, entries = participant.meet(point, self.timeouts, gives_notice=place.local_rank == 0)
        hosts, addresses, backends = zip(*entries, strict=True)
        if len(set(backends)) > 1:
            raise LaunchError(
                f"The ranks have different backends.\n{by_rank(enumerate(backends))}\nGloo is the default where no GPU "
                "is visible. Check those nodes' GPUs, or name one backend for all."
            )
        topology = network.Topology([network.Host(*each) for each in hosts])
        if topology.nodes == 1:
            self._keep_to_loopback()
        elif "GLOO_SOCKET_IFNAME" not in os.environ:
            local = topology.peers(place.rank)
            others = [each for rank, each in enumerate(addresses) if each and rank not in local]
            if interface := network.interface_for_gloo([*others, endpoint.hosts[0]]):
                log.debug("gloo uses the interface %s", interface)
                self._network.set_native_defaults({"GLOO_SOCKET_IFNAME": interface})
        if topology.nodes > 1 and self.backend == "gloo" and protections.is_on("job_watch"):
            self._network.enter_context(crashes.abort_is_delayed())
        return store, topology

    def _keep_to_loopback(self) -> None:
        """Left alone, gloo and NCCL listen on the node's public address."""
        if sys.platform == "linux":
            self._network.set_native_defaults({"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"})

    def host_of_rank_zero(self) -> str | None:
        store = dist.distributed_c10d._get_default_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        return store.host if isinstance(store, dist.TCPStore) else None

    def _torchs_timeout(self) -> timedelta:
        return self.timeouts.timeout + (_MARGIN if protections.is_on("desync_monitor") else timedelta())

    def monitor_timeout(self) -> float:
        """Follow torch's timeout, where the script has made that longer or brought its own group."""
        try:
            device = torch.device("cuda" if "nccl" in self.backend else "cpu")
            options = dist.group.WORLD._get_backend(device).options  # type: ignore[union-attr]
            torchs = options._timeout
        except (AttributeError, RuntimeError):  # the group has gone, or its backend has no options
            torchs = self.timeouts.timeout
        return max(self.timeouts.timeout, torchs - _MARGIN).total_seconds()

    def apply_timeout(self) -> None:
        dist.distributed_c10d._get_default_store().set_timeout(self._torchs_timeout())
        for group in collectives.groups():
            set_timeout(self._torchs_timeout(), group)

    def _calls(self) -> int:
        """Return a number that grows with every collective and every new group."""
        return sum(each._get_sequence_number_for_group() for each in collectives.groups()) + dist.get_pg_count()  # type: ignore[attr-defined]

    def mark_unused(self) -> None:
        """The collectives so far were safeddp's own, so the script's init_process_group may still change the group."""
        self._own_calls = self._calls() if protections.is_on("process_group") else None

    def note_variables(self) -> None:
        self._variables = _start_variables()

    def has_been_used(self) -> bool:
        return self._own_calls is None or self._calls() != self._own_calls

    def changed_variables(self) -> list[str]:
        """Return the variables that the script has set too late for the group that is up."""
        return sorted({name for name, _ in self._variables ^ _start_variables()})

    def exchange_changes(self, changes: list[str]) -> list[str]:
        """Collective, but it does not count as use of the group. Return the `changes` of all ranks together."""
        used = self.has_been_used()
        everyones = collectives.exchange(lambda: changes, "init_process_group()")
        if not used:
            self._own_calls = self._calls()
        return sorted({change for each in everyones for change in each})

    def renumber(self, rank: int, world_size: int, rendezvous: dist.Store | Endpoint) -> None:
        self.place = dataclasses.replace(self.place, rank=rank, world_size=world_size, node=None)
        self._is_private = self._is_private and world_size <= self.place.local_size
        self._rendezvous, self._generation, self._gpus_compared = rendezvous, 0, False

    def destroy(self) -> None:
        collectives.forget_control_group()
        if dist.is_initialized():
            self._destroy()

    def close(self, has_failed: bool) -> None:
        log.debug("%s the process groups", "aborting" if has_failed else "destroying")
        with self._network:
            with self.teardown.postponed():
                self.destroy()
            if has_failed:
                self.teardown.abort()
            else:
                self.teardown.finish()
