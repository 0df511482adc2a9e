"""Sockets and addresses: listening, finding out who answers, and which interface leads where."""

import contextlib
import errno
import ipaddress
import os
import selectors
import socket
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import psutil

if TYPE_CHECKING:
    from torch.distributed import TCPStore

LOOPBACK = "127.0.0.1"
Address = tuple[str, int]
Answer = Literal["open", "refused", "silent"]


_listeners: dict[int, int] = {}  # by descriptor, the inode


def _stop_listening() -> None:
    """A forked child that kept a listening socket would answer for its dead parent."""
    for fd, inode in _listeners.items():
        with contextlib.suppress(OSError), open(os.devnull) as nothing:
            if os.fstat(fd).st_ino == inode:
                os.dup2(nothing.fileno(), fd, inheritable=False)  # not closed, since its owner will close it
    _listeners.clear()


if hasattr(os, "register_at_fork"):  # not on Windows, where `gather` and the checkpoints work too
    os.register_at_fork(after_in_child=_stop_listening)


class Host(NamedTuple):
    """Where a process runs. Two are on one node exactly when they reach each other over loopback."""

    identity: str  # of the kernel and its network namespace, since containers can share or repeat a host name
    name: str

    @classmethod
    def here(cls) -> "Host":
        try:
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            return cls(f"{boot} {os.stat('/proc/self/ns/net').st_ino}", socket.gethostname())
        except OSError:
            return cls(socket.gethostname(), socket.gethostname())


class Topology:
    """Which ranks share a node. A node is known by its lowest rank."""

    def __init__(self, hosts: Sequence[Host]) -> None:
        lowest: dict[str, int] = {}
        self.names = [host.name for host in hosts]
        self.node_of = [lowest.setdefault(host.identity, rank) for rank, host in enumerate(hosts)]
        self.nodes = len(lowest)

    def peers(self, rank: int) -> list[int]:
        """Return the ranks on that rank's node, itself included."""
        return [each for each, node in enumerate(self.node_of) if node == self.node_of[rank]]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str | None, port: int = 0) -> socket.socket:
    """Listen for those who will connect to `host`: on that alone if it is loopback, and else on every interface."""
    options: dict[str, Any] = {"backlog": socket.SOMAXCONN}
    if host is not None and is_loopback(host):
        options["family"] = socket.AF_INET6 if ":" in host else socket.AF_INET
    else:
        host = ""
        if socket.has_dualstack_ipv6():
            options.update(family=socket.AF_INET6, dualstack_ipv6=True)
    listener = socket.create_server((host, port), **options)
    _listeners[listener.fileno()] = os.fstat(listener.fileno()).st_ino
    return listener


def serve_store(host: str | None, port: int, timeout: timedelta) -> "TCPStore":
    """Start torch's store on a socket of ours, since its own would listen on every interface.

    https://github.com/pytorch/pytorch/issues/173909
    """
    import torch.distributed as dist  # the command line uses the rest before a script may import torch

    listener = listen(host, port)
    own, port = host if host is not None and is_loopback(host) else LOOPBACK, listener.getsockname()[1]
    options: dict[str, Any] = {"wait_for_workers": False, "multi_tenant": True, "master_listen_fd": listener.detach()}
    return dist.TCPStore(own, port, is_master=True, timeout=timeout, **options)


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
    return family, address  # IPv4 where there is a choice


def numeric(host: str) -> str:
    """Return a host's address, for use when the name server may be out of reach."""
    try:
        return str(_resolve(host, 0)[1][0])
    except OSError:
        return host


def probe(addresses: Iterable[Address], seconds: float = 1) -> dict[Address, Answer]:
    """Try to connect to each address. The kernel accepts for a listening process, however busy that is."""
    answers: dict[Address, Answer] = {}
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for address in set(addresses):
            answers[address] = "silent"
            with contextlib.suppress(OSError):
                family, target = _resolve(*address)
                connection = stack.enter_context(socket.socket(family))
                connection.setblocking(False)
                code = connection.connect_ex(target)
                if code in (0, errno.EINPROGRESS):
                    selector.register(connection, selectors.EVENT_WRITE, (connection, address))
                elif code == errno.ECONNREFUSED:
                    answers[address] = "refused"
        deadline = time.monotonic() + seconds
        while selector.get_map() and (events := selector.select(deadline - time.monotonic())):
            for key, _ in events:
                connection, address = key.data
                selector.unregister(connection)
                code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                answers[address] = "open" if code == 0 else "refused" if code == errno.ECONNREFUSED else "silent"
    return answers


def address_towards(host: str) -> str | None:
    """Return this node's address on the route to `host`. Nothing is sent."""
    try:
        family, target = _resolve(host, 9)
        with socket.socket(family, socket.SOCK_DGRAM) as connection:
            connection.connect(target)
            return str(connection.getsockname()[0])
    except OSError:
        return None


def interface_for_gloo(peers: Iterable[str]) -> str | None:
    """Return the interface that leads to other nodes, if gloo would not find one by itself.

    Gloo gives out the address of this host's name, which Debian and Ubuntu set to a loopback address:
    https://github.com/pytorch/pytorch/issues/15592
    """
    by_name = address_towards(socket.gethostname())
    if by_name is not None and not is_loopback(by_name):
        return None
    own = next((address_towards(peer) for peer in peers if not is_loopback(peer)), None)
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(each.address == own for each in addresses)), None)
