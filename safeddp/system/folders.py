"""Coping with a TMPDIR that a scheduler has put on a shared file system, or at a long path."""

import os
import tempfile

# A Unix socket's path has at most 103 bytes on macOS, and 107 on Linux. A folder and a name of ours take up to 40.
_LONGEST = 63
_SHORT = ("/tmp", "/var/tmp", "/dev/shm")


def folder_for_sockets() -> str:
    """Return the temporary folder or, if its path is too long for a Unix socket, one of the system's."""
    usual = tempfile.gettempdir()
    if len(os.fsencode(usual)) <= _LONGEST:
        return usual
    return next((each for each in _SHORT if os.access(each, os.W_OK | os.X_OK)), usual)


def has_locks(folder: str) -> bool:
    """Tell whether `flock` works there. Lustre that is mounted with noflock refuses it."""
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:
            return False
    return True
