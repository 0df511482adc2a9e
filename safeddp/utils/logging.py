"""The debug log: the standard logger `safeddp`, which SAFEDDP_LOG=debug sends to stderr."""

import logging
import os

from safeddp.errors import LaunchError

LEVELS = ("debug", "info", "warning", "error")


class _RankTag(logging.Filter):
    """Starts each message with the rank, or with the process id in a process that is no rank."""

    rank: int | None = None

    def __str__(self) -> str:
        return f"pid {os.getpid()}" if self.rank is None else f"rank {self.rank}"

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg = f"[{self}] {record.msg}"
        return True


log, tag = logging.getLogger("safeddp"), _RankTag()
log.addFilter(tag)


def configure_log() -> None:
    """Follow SAFEDDP_LOG. Each entry point calls this, since a notebook may set the variable after the import."""
    level = os.environ.get("SAFEDDP_LOG", "").strip().lower()
    if level and level not in LEVELS:
        raise LaunchError(f"SAFEDDP_LOG is {os.environ['SAFEDDP_LOG']!r}. Set it to debug, or unset it.")
    ours = [each for each in log.handlers if each.name == "safeddp"]
    for handler in ours:
        log.removeHandler(handler)
    if level or ours:
        log.setLevel(level.upper() or logging.NOTSET)
        log.propagate = not level  # or a script that configures logging would see each line twice
    if level:
        handler = logging.StreamHandler()
        handler.name, log.disabled = "safeddp", False  # dictConfig disables the loggers that exist already
        handler.setFormatter(logging.Formatter("%(asctime)s.%(msecs)03d safeddp %(message)s", "%H:%M:%S"))
        log.addHandler(handler)
