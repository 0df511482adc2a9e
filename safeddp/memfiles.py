"""Files in anonymous memory that a user's other processes on the node can open. They vanish with their last user."""

import contextlib
import os
import secrets
from typing import NamedTuple


class Address(NamedTuple):
    pid: int
    fd: int
    name: str


def create(purpose: str) -> Address:
    """The address holds for as long as this process keeps its descriptor open."""
    name = f"safeddp-{purpose}-{secrets.token_hex(8)}"
    return Address(os.getpid(), os.memfd_create(name), name)


def reopen(pid: int, fd: int, name: str, flags: int = os.O_RDONLY) -> int | None:
    """Return a new descriptor, or None if the owner has gone or is on another node."""
    path = f"/proc/{pid}/fd/{fd}"
    with contextlib.suppress(OSError):
        if name in os.readlink(path):
            return os.open(path, flags)
    return None
