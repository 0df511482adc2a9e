"""What safeddp raises and warns with."""


class SafeDDPError(Exception):
    """Base of every error that safeddp raises."""


class LaunchError(SafeDDPError):
    """The job cannot start as asked."""


class WorkerError(SafeDDPError):
    """A rank failed. `rank` is the one that failed first, and the text holds its traceback."""

    _status = 1  # for the command line to exit with

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message, rank)  # both, so that the error survives pickling
        self.rank = rank

    def __str__(self) -> str:
        return str(self.args[0])


class DesyncError(SafeDDPError):
    """The ranks disagree about a collective."""


class CheckpointError(SafeDDPError):
    """A file cannot be read, written or matched."""


class SafeDDPWarning(UserWarning):
    """Category of every warning that safeddp gives."""


class NeedsLinux(LaunchError, SystemExit):
    """For what cannot work on Windows. As a SystemExit, it ends a script with its one line and no traceback."""

    def __init__(self, what: str) -> None:
        SystemExit.__init__(self, f"{what} does not run on Windows. Use it under WSL2: https://aka.ms/wsl")
