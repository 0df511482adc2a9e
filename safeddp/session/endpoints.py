"""Where a job's processes look for its store."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from safeddp.errors import LaunchError

PORTS = range(20000, 32768)  # below those that Linux hands out by itself
PORTS_TRIED = 8


@dataclass(frozen=True)
class Endpoint:
    hosts: tuple[str, ...]
    ports: tuple[int, ...]  # the first task takes the first that is free
    job: str = ""  # tells this job's store from another's on one of those ports
    served: bool = False  # by a process that takes no part in the rendezvous, such as torchrun
    is_local: bool = False  # all are known to be on this node, so the store need listen on loopback alone

    def __str__(self) -> str:
        others = f" or {len(self.ports) - 1} spare ports" if len(self.ports) > 1 else ""
        return " or ".join(f"{host}:{self.ports[0]}" for host in self.hosts) + others


def endpoint_for_job(hosts: list[str], job: object, is_local: bool) -> Endpoint:
    """Derive the ports from what names the job, so that jobs which share a node stay apart."""
    digest = hashlib.sha256(repr(job).encode()).digest()
    ports = (PORTS[int.from_bytes(digest[8 + 3 * i : 11 + 3 * i], "big") % len(PORTS)] for i in range(PORTS_TRIED))
    return Endpoint(tuple(hosts), tuple(ports), digest[:8].hex(), is_local=is_local)


def master_port(env: Mapping[str, str]) -> tuple[int, ...]:
    if not env.get("MASTER_PORT"):
        return ()
    if not 0 < number(env, "MASTER_PORT") < 65536:
        raise LaunchError(f"MASTER_PORT is {env['MASTER_PORT']}, but a port is from 1 to 65535. Correct or unset it.")
    return (number(env, "MASTER_PORT"),)


def number(env: Mapping[str, str], name: str, default: int = 0) -> int:
    if name not in env:
        return default
    if not env[name].strip().isdecimal():
        raise LaunchError(f"{name} is {env[name]!r}, which is not a whole number. Correct or unset it.")
    return int(env[name])


def endpoint_from_env(env: Mapping[str, str]) -> Endpoint:
    """Return the endpoint that `env://` stands for."""
    if not env.get("MASTER_ADDR") or not master_port(env):
        raise LaunchError("The ranks cannot find each other without MASTER_ADDR and MASTER_PORT. Export both.")
    served = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Endpoint((env["MASTER_ADDR"].strip(),), master_port(env), served=served)
