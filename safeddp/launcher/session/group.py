"""A rank's default process group, with safeddp's private one and the monitor beside it."""

import dataclasses
import os
import socket
import sys
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, ClassVar, NoReturn, Protocol

import torch
import torch.distributed as dist

from safeddp import ranks
from safeddp.errors import DesyncError, LaunchError, SafeDDPError
from safeddp.launcher import placement
from safeddp.launcher.cluster import rendezvous
from safeddp.launcher.cluster.environments import Endpoint, endpoint_from_env
from safeddp.launcher.placement import Placement, Settings, Timeouts, rank_environment
from safeddp.launcher.session import crashes, nccl
from safeddp.launcher.spawn.failures import failure_of
from safeddp.monitor.monitor import Monitor, is_clean
from safeddp.patching import patches
from safeddp.system import network
from safeddp.utils.messages import by_rank, warn

# torch's own timeout comes this much later than ours, since its error says nothing of the late rank.
HEAD_START = timedelta(seconds=10)

# torch reads these when it makes a group. NCCL's own are read later, at the first collective.
_READ_AT_START = ("GLOO_", "TORCH_GLOO_", "TORCH_NCCL_", "TORCH_FR_", "NCCL_BLOCKING_WAIT", "NCCL_ASYNC_ERROR_HANDLING")


def _start_variables() -> set[tuple[str, str]]:
    return {(name, value) for name, value in os.environ.items() if name.startswith(_READ_AT_START)}


class Supervisor(Protocol):
    def tell(self, kind: str, content: Any) -> None: ...

    def end_job(self, error: SafeDDPError) -> NoReturn: ...


class Group:
    running: "ClassVar[Group | None]" = None  # this process's, from its set-up to its end

    def __init__(
        self,
        place: Placement,
        settings: Settings,
        meeting_point: dist.Store | Endpoint | None,
        supervisor: Supervisor | None = None,
    ) -> None:
        """A store as the `meeting_point` is private to a job on one node. None is for a group that is up already."""
        self.place, self.backend, self.timeout = place, settings.backend, settings.timeouts.timeout
        self._timeouts, self._meeting_point, self._supervisor = settings.timeouts, meeting_point, supervisor
        end_job = supervisor.end_job if supervisor else None
        self.monitor = Monitor(self._timeouts.warn_after.total_seconds(), self._monitors_timeout, end_job)
        self.monitor.describe = self.as_error
        self._init, self._destroy = dist.init_process_group, dist.destroy_process_group
        self._network = ExitStack()
        self.teardown = nccl.Teardown()
        self._gpus_compared = False
        self._is_private = isinstance(meeting_point, dist.Store)
        self._generation = 0
        self._own_calls: int | None = None
        self._variables = _start_variables()

    @property
    def timeouts(self) -> Timeouts:
        return dataclasses.replace(self._timeouts, timeout=self.timeout)

    def _tell(self, kind: str, content: Any) -> None:
        if self._supervisor is not None:
            self._supervisor.tell(kind, content)

    def open(self, **options: Any) -> None:
        self.teardown.finish()
        self._generation += 1
        self._network.close()
        point = self._meeting_point or endpoint_from_env(os.environ)
        store = self._meet(point) if isinstance(point, Endpoint) else point
        self._meeting_point = point
        if self._is_private:
            self._keep_to_loopback()
        store.set_timeout(self._torchs_timeout())  # NCCL's first collective waits there for rank 0
        store = dist.PrefixStore(f"safeddp/{self._generation}", store)
        must_compare = "nccl" in self.backend and self.place.world_size > 1 and not self._gpus_compared
        if must_compare and "device_id" in options:  # NCCL would start at once, and fail with no names
            self._start(dist.PrefixStore("gpus", store), {}, compare_gpus=True)
            self.stop()
        self._start(store, options, must_compare and not self._gpus_compared)
        self.watch()
        self._own_calls, self._variables = self._calls(), _start_variables()

    def _start(self, store: dist.Store, options: dict[str, Any], compare_gpus: bool) -> None:
        numbers: dict[str, Any] = {"world_size": self.place.world_size, "rank": self.place.rank}
        # With no device_id NCCL starts at the first collective, so a script can still replace the group for free.
        self._init(backend=self.backend, timeout=self._torchs_timeout(), store=store, **numbers, **options)
        # A rank that returned at once would otherwise close its sockets on peers that are still connecting.
        dist.barrier(group=ranks.control_group(self._torchs_timeout()))
        if compare_gpus:
            own = placement.Gpu(
                os.environ.get("NCCL_HOSTID", socket.gethostname())[:200],  # as NCCL tells hosts apart
                "GPU-" + str(torch.cuda.get_device_properties(ranks.context().device).uuid).removeprefix("GPU-"),
                os.environ.get("CUDA_VISIBLE_DEVICES", "(unset)")[:600],
                torch.cuda.device_count(),
            )
            gpus = [placement.Gpu(*each) for each in ranks.share(own)]
            placement.require_distinct_gpus(gpus)
            if self.place.rank == 0 and (doubt := placement.hidden_peers(gpus)):
                warn(doubt)
            self._gpus_compared = True

    def _meet(self, point: Endpoint) -> dist.Store:
        place, timeouts = self.place, self.timeouts
        own = network.node_identity()
        member = rendezvous.Participant(
            "ranks", place.rank, place.world_size, lambda at: [own, network.address_towards(at.hosts[0]), self.backend]
        )
        endpoint, store, entries = member.meet(point, timeouts, speaks=place.local_rank == 0)
        nodes, addresses, backends = zip(*entries, strict=True)
        if len(set(backends)) > 1:
            raise LaunchError(
                f"The ranks have different backends.\n{by_rank(enumerate(backends))}\nGloo is the default where no GPU "
                "is visible. Check those nodes' GPUs, or name one backend for all."
            )
        spans_nodes = len(set(nodes)) > 1
        if not spans_nodes:
            self._keep_to_loopback()
        elif "GLOO_SOCKET_IFNAME" not in os.environ:
            others = [each for node, each in zip(nodes, addresses, strict=True) if node != own and each]
            if interface := network.interface_for_gloo([*others, endpoint.hosts[0]]):
                self._network.enter_context(patches.native_defaults({"GLOO_SOCKET_IFNAME": interface}))
        if spans_nodes and self.backend == "gloo" and "job_watch" in patches.applied():
            self._network.enter_context(crashes.abort_is_delayed())
        return store

    def _keep_to_loopback(self) -> None:
        """Left alone, gloo and NCCL listen on the node's public address."""
        if sys.platform == "linux":
            self._network.enter_context(
                patches.native_defaults({"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"})
            )

    def watch(self) -> None:
        """Collective."""
        Group.running = self
        self.monitor.start()
        if self._supervisor is None or self.place.world_size > self.place.local_size:
            board = self.monitor.link_up(self._host_of_rank_zero(), self._timeouts.lost_after.total_seconds())
            self._tell("board", board)

    def _host_of_rank_zero(self) -> str | None:
        store: Any = dist.distributed_c10d._get_default_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        return store.host if isinstance(store, dist.TCPStore) else None

    def _torchs_timeout(self) -> timedelta:
        return self.timeout + HEAD_START if self.monitor.is_enabled else self.timeout

    def _monitors_timeout(self) -> float:
        """Follow torch's, where the script has made that longer or brought its own group."""
        try:
            device = torch.device("cuda" if "nccl" in self.backend else "cpu")
            torchs = dist.group.WORLD._get_backend(device).options._timeout  # type: ignore[union-attr]
        except (AttributeError, RuntimeError):
            torchs = self.timeout
        return max(self.timeout, torchs - HEAD_START).total_seconds()

    def apply_timeout(self) -> None:
        dist.distributed_c10d._get_default_store().set_timeout(self._torchs_timeout())
        set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
        for group in ranks.groups():
            set_timeout(self._torchs_timeout(), group)

    def _calls(self) -> int:
        """Return a number that grows with every collective and every new group."""
        counts = (getattr(group, "_get_sequence_number_for_group", int)() for group in ranks.groups())
        return sum(counts) + dist.get_pg_count()

    def has_been_used(self) -> bool:
        return self._own_calls is None or self._calls() != self._own_calls

    def changed_variables(self) -> list[str]:
        """Return the variables that the script has set too late for the group that is up."""
        return sorted({name for name, _ in self._variables ^ _start_variables()})

    def wait_for_ranks(self, wishes: list[str]) -> list[str]:
        """Collective, but no use of the group. Return the `wishes` of all ranks together."""
        used = self.has_been_used()
        everyones = ranks.exchange(lambda: wishes, "init_process_group()")
        if not used:
            self._own_calls = self._calls()
        return sorted({wish for each in everyones for wish in each})

    def renumber(self, rank: int, world_size: int, meeting_point: dist.Store | Endpoint) -> None:
        """Take the place that the script names, for the next `open`."""
        self.place = dataclasses.replace(self.place, rank=rank, world_size=world_size, node=None)
        self._is_private = self._is_private and world_size <= self.place.local_size
        self._meeting_point, self._generation, self._gpus_compared = meeting_point, 0, False
        os.environ.update(rank_environment(self.place))
        ranks.assign(dataclasses.replace(ranks.context(), rank=rank, world_size=world_size))
        self._tell("renumbered", rank)

    def as_error(self, error: BaseException) -> SafeDDPError:
        """Return an exception of this rank as the job's error."""
        return DesyncError(str(error)) if isinstance(error, DesyncError) else failure_of(error).error(self.place.rank)

    def look_for_cause(self, error: BaseException) -> None:
        """Before this rank reports an exception, end it with the true cause if that is a desync or another rank."""
        self.monitor.last_look(error)
        if failure_of(error).lost_a_peer:
            self.monitor.await_cause()

    def note_abandoning(self, error: BaseException | None) -> None:
        """The script destroys the group, perhaps in a `finally`: the peers notice before the exception gets here."""
        if error is not None and not is_clean(error):
            self._tell("abandoning", failure_of(error))

    def stop(self) -> None:
        self.monitor.stop(finished=False)
        ranks.forget_control_group()
        if dist.is_initialized():
            self._destroy()

    def close(self, failed: bool) -> None:
        with self.teardown.postponed():
            self.stop()
        if failed:
            self.teardown.abort()
        else:
            self.teardown.finish()
        self._network.close()
        Group.running = None
