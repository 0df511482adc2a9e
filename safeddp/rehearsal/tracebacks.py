"""Reading the cause and the place of an error from its traceback, which arrives from another process as text."""

import re
from typing import NamedTuple

from safeddp.utils.messages import Line

_FRAME = re.compile(r'^  File "(.+)", line (\d+)(?:,? in (.+))?$', re.MULTILINE)
_FRAME_AND_SOURCE = re.compile(r"^  File .*\n(?:    .*\n|  \[Previous line .*\n)*", re.MULTILINE)
_LINK = re.compile(r"\n\n(The above exception was the direct cause|During handling of the above exception).*:\n\n")
# A DataLoader puts its worker's whole traceback, and one more newline, into the message of its own error.
_FROM_WORKER = re.compile(
    r"^Original (Traceback .*?)(?:\n(?=\n\n(?:The above exception|During handling))|\Z)", re.M | re.S
)


class Raised(NamedTuple):
    """One exception of a chain."""

    stack: list[Line]  # outermost first
    message: str
    is_from_previous: bool  # by `raise ... from`; if not, it was only raised while the previous one was handled


class Cause(NamedTuple):
    stack: list[Line]  # from the program's start to where the root cause was raised
    text: str


def _raised(text: str, is_from_previous: bool) -> Raised:
    stack = [Line(path, int(number), function or "<module>") for path, number, function in _FRAME.findall(text)]
    message = _FRAME_AND_SOURCE.split(f"{text}\n")[-1].strip().removesuffix('"""').rstrip()  # as a Pool quotes it
    return Raised(stack[::-1] if "most recent call first" in text else stack, message, is_from_previous)


def chain_of(text: str) -> list[Raised]:
    """Return the exceptions of a traceback, the earliest first."""
    if worker := _FROM_WORKER.search(text):
        *before, carrier = chain_of(text[: worker.start()])
        after = chain_of(text[worker.end() :])[1:]
        return [*before, *chain_of(worker[1]), carrier._replace(is_from_previous=True), *after]
    parts = ["", *_LINK.split(text)]
    return [_raised(part, link.startswith("The above")) for link, part in zip(parts[::2], parts[1::2], strict=True)]


def root_cause(text: str) -> Cause:
    """Follow `raise ... from` to its start. An exception that was only being handled may be innocent."""
    chain = chain_of(text)
    root = len(chain) - 1
    while chain[root].is_from_previous:
        root -= 1
    lines = [chain[root].message]
    if root < len(chain) - 1:
        lines = [f"Root cause: {chain[root].message}", f"Raised from it: {chain[-1].message}"]
    if root > 0:
        lines.append(f"It came while handling {chain[0].message}")
    return Cause([line for each in reversed(chain[root:]) for line in each.stack], "\n".join(lines))
