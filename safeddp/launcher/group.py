"""A rank's default process group, and what a script's own calls to start and destroy one do to it."""

import dataclasses
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, Literal, NamedTuple
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist

from safeddp import patches, ranks
from safeddp.errors import LaunchError
from safeddp.launcher.devices import require_own
from safeddp.launcher.placement import Placement, Settings, rank_environment
from safeddp.messages import user_line
from safeddp.monitor.watch import Monitor, print_and_exit

# torch's own timeout comes this much later than ours, since its error says nothing of the late rank.
HEAD_START = timedelta(seconds=10)


class Numbers(NamedTuple):
    backend: str
    world_size: int
    rank: int

    def __str__(self) -> str:
        return f"backend={self.backend}, world_size={self.world_size}, rank={self.rank}"


def requested(call: Mapping[str, Any], env: Mapping[str, str], running: Numbers, on_gpu: bool) -> Numbers:
    """Return what a call to init_process_group asks for. What it leaves open is as it is now."""
    url = call.get("init_method") or "env://"
    named = {name: env[name.upper()] for name in ("world_size", "rank") if url == "env://" and name.upper() in env}
    named.update(parse_qsl(urlparse(url).query))
    named.update({name: call[name] for name in ("world_size", "rank") if call.get(name) not in (None, -1)})
    backend = str(call.get("backend") or running.backend).lower()
    if not on_gpu and backend.replace("cpu:", "").replace("cuda:", "") in ("nccl", "gloo", "gloo,nccl", "nccl,gloo"):
        backend = "gloo"
    return Numbers(backend, int(named.get("world_size", running.world_size)), int(named.get("rank", running.rank)))


def reconcile(asked: Numbers, running: Numbers, used: bool) -> Literal["absorb", "reopen", "replace"]:
    """Decide what a script's init_process_group does to the running group, which may have been `used` already."""
    if asked == running:
        return "absorb"
    same_ranks = asked[1:] == running[1:]
    # Never from gloo to NCCL: gloo was chosen so that the ranks may share a GPU.
    fits = asked.backend in (running.backend, "gloo") or (running.backend == "nccl" and "cuda:nccl" in asked.backend)
    larger = asked.world_size > running.world_size and 0 <= asked.rank < asked.world_size
    if fits and (same_ranks or larger):
        if not used:
            return "reopen" if same_ranks else "replace"
        remedy = "Move the call above the script's first collective, after which the group cannot change."
    elif same_ranks:
        remedy = "Give the script and safeddp the same backend, or delete the call: the group is up already."
    else:
        remedy = "Delete the call, since the group is up already, or take its numbers from safeddp.context()."
    raise LaunchError(
        f"init_process_group contradicts the running group.\n  {user_line()}\n"
        f"  the call asks for   {asked}\n  the group has       {running}\n{remedy}"
    )


class Group:
    """Opens and closes the default group, and safeddp's private one beside it."""

    def __init__(
        self,
        place: Placement,
        settings: Settings,
        store: dist.Store | None,
        end_job: Callable[[str], Any] = print_and_exit,
    ) -> None:
        """`store` is private to a job on one node. Without it, the ranks meet as MASTER_ADDR and MASTER_PORT say."""
        self.place, self.backend, self.timeout, self.store = place, settings.backend, settings.timeout, store
        self.monitor = Monitor(settings.warn_after.total_seconds(), self._monitors_timeout, end_job)
        self.on_renumbered: Callable[[int], None] = lambda rank: None
        self.on_abandoned: Callable[[BaseException], None] = lambda error: None
        self._init, self._destroy = dist.init_process_group, dist.destroy_process_group
        self._loopback = ExitStack()
        self._generation = 0
        self._own_calls: int | None = None

    def open(self, **options: Any) -> None:
        place = self.place
        if self.store is None:
            self.store = next(dist.rendezvous("env://", place.rank, place.world_size, timeout=self.timeout))[0]
        elif self._generation == 0 and sys.platform == "linux":
            # Left alone, gloo and NCCL listen on the node's public address.
            names = [name for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if name not in os.environ]
            self._loopback.enter_context(patches.environment(dict.fromkeys(names, "lo")))
        self._generation += 1
        self.store.set_timeout(self.timeout)
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives a restart
        store = dist.PrefixStore(f"safeddp/{attempt}/{self._generation}", self.store)
        self._start(store=store, world_size=place.world_size, rank=place.rank, **options)

    def _start(self, **options: Any) -> None:
        # With no device_id NCCL starts at the first collective, so a script can still replace the group for free.
        self._init(backend=self.backend, timeout=self._torchs_timeout(), **options)
        # A rank that returned at once would otherwise close its sockets on peers that are still connecting.
        dist.barrier(group=ranks.control_group(self._torchs_timeout()))
        self.monitor.start()
        self._own_calls = self._calls()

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

    def _calls(self) -> int:
        """Return a number that grows with every collective and every new group."""
        counts = (getattr(group, "_get_sequence_number_for_group", int)() for group in ranks.groups())
        return sum(counts) + dist.get_pg_count()

    def _stop(self) -> None:
        self.monitor.stop(finished=False)
        ranks.forget_control_group()
        if dist.is_initialized():
            self._destroy()

    def close(self, failed: bool) -> None:
        if not (failed and "nccl" in self.backend):  # which would wait for collectives that the peers never join
            self._stop()
        self._loopback.close()

    def _script_init(self, original: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs).arguments
        require_own(call.get("device_id"), "binds its process group to")
        if not isinstance(call.get("timeout") or self.timeout, timedelta):
            raise TypeError(f"Expected timeout argument to be of type datetime.timedelta, got {call['timeout']}")
        on_gpu = ranks.context().device.type == "cuda"
        running = Numbers(self.backend, self.place.world_size, self.place.rank)
        if dist.is_initialized():
            running = Numbers(dist.get_backend(), dist.get_world_size(), dist.get_rank())
        asked = requested(call, os.environ, running, on_gpu)
        timeout = call.get("timeout") or self.timeout
        if dist.is_initialized():
            used = self._own_calls is None or self._calls() != self._own_calls
            action = reconcile(asked, running, used)
            if action == "absorb" and timeout != self.timeout and not used:
                # Older torch cannot change the timeout of a gloo group that is up. Meet first, under the old one.
                dist.barrier(group=ranks.control_group())
                action = "reopen"
        else:  # the script destroyed the group, so there is nothing to contradict
            action = "reopen" if asked[1:] == running[1:] else "replace"
        self.backend, self.timeout = asked.backend, timeout
        if action == "absorb":
            if call.get("timeout"):
                self._apply_timeout()
            return
        self._stop()
        options = {"pg_options": call.get("pg_options")} if on_gpu else {}
        if action == "reopen":
            self.open(**options)
        else:
            self._replace(asked, init_method=call.get("init_method"), store=call.get("store"), **options)

    def _apply_timeout(self) -> None:
        set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
        for group in ranks.groups():
            set_timeout(self._torchs_timeout(), group)

    def _replace(self, asked: Numbers, **options: Any) -> None:
        if asked.world_size > self.place.local_size:
            self._loopback.close()
        self.place = dataclasses.replace(self.place, rank=asked.rank, world_size=asked.world_size)
        os.environ.update(rank_environment(self.place))
        ranks.assign(dataclasses.replace(ranks.context(), rank=asked.rank, world_size=asked.world_size))
        self.on_renumbered(asked.rank)
        self._start(world_size=asked.world_size, rank=asked.rank, **options)
        self.store = dist.distributed_c10d._get_default_store()

    def _script_destroy(self, original: Any, group: Any = None) -> None:
        if group is not None and group is not dist.group.WORLD:
            original(group)
            return
        error = sys.exc_info()[1]
        if error is not None:  # from a `finally`: the peers will notice before the launcher sees this exception
            self.on_abandoned(error)
        self._stop()

    @contextmanager
    def absorbing_script_calls(self) -> Iterator[None]:
        inspect.getattr_static(dist.ProcessGroup, "_get_sequence_number_for_group")  # switch off now if it has moved
        with (
            patches.wrapped(dist, "init_process_group", self._script_init),
            patches.wrapped(dist, "destroy_process_group", self._script_destroy),
        ):
            yield
