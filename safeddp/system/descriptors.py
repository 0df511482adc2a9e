"""Passing memfds between a node's ranks over Unix sockets, since containers hide each other's /proc."""

import contextlib
import hmac
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from safeddp.system.folders import folder_for_sockets
from safeddp.system.memfd import MemFile
from safeddp.utils.logging import log

_IN_FLIGHT = 4  # descriptors that a rank sends at a time, since Linux limits a user's total by `ulimit -n`


@contextlib.contextmanager
def _listening() -> Iterator[tuple[socket.socket, str]]:
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux":  # an abstract name needs no folder that all containers can see
            address = f"\0safeddp-{secrets.token_hex(16)}"
        else:
            address = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(dir=folder_for_sockets())), "socket")
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        yield listener, address


def _send(file: MemFile, rank: int, address: str, token: str) -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)  # the kernel queues the connection and its message until the peer looks
        connection.connect(address)
        socket.send_fds(connection, [f"{token} {rank} {file.name}".encode()], [file.fd])


def _receive(listener: socket.socket, token: str) -> dict[int, MemFile]:
    files = {}
    with contextlib.suppress(BlockingIOError):  # no connection is left
        while True:
            with listener.accept()[0] as connection, contextlib.suppress(OSError):
                connection.setblocking(False)
                message, fds, _, _ = socket.recv_fds(connection, 256, 1)
                for file in map(MemFile, fds):  # which closes a stranger's
                    given, _, rest = message.partition(b" ")
                    if hmac.compare_digest(given, token.encode()):
                        os.set_inheritable(file.fd, False)
                        rank, file.name = rest.decode().split(" ")
                        files[int(rank)] = file
    return files


def share_on_node(
    own: MemFile, rank: int, peers: Sequence[int], gather: Callable[[object], list[Any]]
) -> dict[int, MemFile]:
    """Collective, through `gather`. Give `own` to the `peers`, and return the files of those that could be reached.

    A rank only sends, and only to the addresses that its peers have named. Anyone on the node may connect, so a rank
    takes a file only with its secret token, which it has told the job's ranks alone.
    """
    token = secrets.token_hex(16)
    with contextlib.ExitStack() as stack:
        listener, address = None, None
        try:
            listener, address = stack.enter_context(_listening())
        except OSError as error:  # the caller warns of the missing files
            log.debug("cannot listen on a Unix socket: %s", error)
        entries, files, own_index = gather([address, token, len(peers)]), {rank: own}, peers.index(rank)
        for first in range(1, max(count for _, _, count in entries), _IN_FLIGHT):
            if first > 1:  # a peer that still receives would accept a connection before its message, and drop it
                gather(None)
            for offset in range(first, min(first + _IN_FLIGHT, len(peers))):
                peer = peers[(own_index + offset) % len(peers)]
                try:
                    if entries[peer][0] is not None:
                        _send(own, rank, *entries[peer][:2])
                except OSError as error:
                    log.debug("cannot pass %s to rank %d: %s", own.name, peer, error)
            gather(None)  # all have sent
            files.update(_receive(listener, token) if listener else {})
        return dict(sorted(files.items()))
