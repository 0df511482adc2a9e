"""What a script's own calls to start and destroy the default process group do to the one that is up."""

import dataclasses
import inspect
import os
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, Literal, NamedTuple
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from safeddp.compat.torch_names import nccl_backend
from safeddp.distributed import ranks
from safeddp.distributed.job_errors import failure_of, is_clean
from safeddp.errors import LaunchError
from safeddp.patching.patcher import Function, Patcher
from safeddp.session import endpoints
from safeddp.session.devices import require_own
from safeddp.session.session import Session
from safeddp.utils.logging import log
from safeddp.utils.messages import some, user_line, warn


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


def _rendezvous(call: Mapping[str, Any], asked: Numbers, timeout: timedelta) -> dist.Store | endpoints.Endpoint:
    url = urlparse(call.get("init_method") or "env://")
    if call.get("store") is not None:
        return call["store"]
    if url.scheme == "env":
        return endpoints.endpoint_from_env(os.environ)
    if url.scheme == "tcp" and url.hostname and url.port:
        return endpoints.Endpoint((url.hostname,), (url.port,))
    return next(dist.rendezvous(call["init_method"], asked.rank, asked.world_size, timeout=timeout))[0]


def _options(call: Mapping[str, Any], backend: str) -> dict[str, Any]:
    """Return the call's arguments that only a new group can take. NCCL's mean nothing to CPU ranks."""
    found = {name: call[name] for name in ("pg_options", "device_id") if call.get(name) is not None}
    if "nccl" not in backend:
        found.pop("device_id", None)
        if getattr(found.get("pg_options"), "backend", None) == "nccl":
            del found["pg_options"]
    return found


def _init(session: Session, original: Function, /, *args: object, **kwargs: object) -> None:
    group, call = session.group, inspect.signature(original).bind(*args, **kwargs).arguments
    require_own(session.platform, call.get("device_id"), "binds its process group to")
    timeout = call.get("timeout") or session.timeout
    if not isinstance(timeout, timedelta):
        raise TypeError(f"Expected timeout argument to be of type datetime.timedelta, got {timeout}")
    on_gpu = ranks.context().device.type == "cuda"
    running = Numbers(group.backend, group.place.world_size, group.place.rank)
    if dist.is_initialized():
        running = Numbers(dist.get_backend(), dist.get_world_size(), dist.get_rank())
    asked = requested(call, os.environ, running, on_gpu)
    options = _options(call, asked.backend)
    if dist.is_initialized():
        used = group.has_been_used()
        action = reconcile(asked, running, used)
        if action != "replace":
            # Older torch cannot change the timeout of a gloo group that is up.
            new = [name for name in options if name != "device_id" or dist.group.WORLD.bound_device_id is None]  # type: ignore[union-attr]
            changes = [*new, *group.changed_variables(), *["timeout"] * (timeout != session.timeout and not used)]
            # torch's own call waits for all ranks, and scripts rely on that for files that rank 0 makes before it.
            changes = group.exchange_changes(changes)
            if changes and not used:
                action = "reopen"
            elif changes and running.rank == 0:
                warn(
                    f"The running group has been used, so it cannot take {some(changes)} any more. Move "
                    "init_process_group above the script's first collective."
                )
    else:  # the script destroyed the group, so there is nothing to contradict
        action = "reopen" if asked[1:] == running[1:] else "replace"
    if action == "replace" and asked.world_size > running.world_size:
        session.platform.check_larger_world(asked.world_size, running.world_size)
    log.debug("the script's init_process_group asks for %s: %s", asked, action)
    group.backend, group.timeouts = asked.backend, dataclasses.replace(group.timeouts, timeout=timeout)
    if action == "absorb":
        if call.get("timeout"):
            group.apply_timeout()
        return
    session.stop_group()
    if action == "replace":
        session.renumber(asked.rank, asked.world_size, _rendezvous(call, asked, timeout))
    session.open_group(**options)


def _destroy(session: Session, original: Function, /, group: dist.ProcessGroup | None = None) -> None:
    error, teardown = sys.exc_info()[1], session.group.teardown
    with nullcontext() if is_clean(error) else teardown.postponed():
        if group is not None and group is not dist.group.WORLD:
            original(group)
            teardown.abort_idle()
            return
        if error is not None and not is_clean(error):  # as in a `finally`: the peers fail before this rank reports it
            session.tell_supervisor("abandoning", failure_of(error))
        session.stop_group()


def _split(original: Function, /, *args: object, **kwargs: object) -> Any:
    """torch 2.11 crashes unless the default group is the process's first, or lists its ranks."""
    if dist.is_initialized() and (backend := nccl_backend(dist.group.WORLD)) is not None:  # type: ignore[arg-type]
        backend.options.global_ranks_in_group = list(range(dist.get_world_size()))
    return original(*args, **kwargs)


def absorb_group_calls(patch: Patcher, session: Session) -> None:
    patch.wrap(dist, "init_process_group", partial(_init, session))
    patch.wrap(dist, "destroy_process_group", partial(_destroy, session))
    patch.wrap(dist.distributed_c10d, "split_group", _split)
