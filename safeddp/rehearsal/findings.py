"""What a rehearsal has found: recording it from any process, and the summary."""

import json
import os
import re
import textwrap
import traceback
from pathlib import Path
from typing import NamedTuple

from safeddp.errors import DesyncError, LaunchError, WorkerError
from safeddp.messages import describe_line, is_library_file

INTERRUPTED = 130
UNCHECKED = (
    "A rehearsal cannot check GPU memory, mixed precision, NCCL itself, speed, or a tensor that the script leaves on "
    "the CPU by mistake."
)


class Finding(NamedTuple):
    kind: str  # a fault would end the real job; a warning would spoil it; a note is about the rehearsal
    place: str
    text: str


def record(folder: str, kind: str, place: str, text: str) -> None:
    fd = os.open(os.path.join(folder, "findings"), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(fd, f"{json.dumps([kind, place, text])}\n".encode())  # in one call, so that ranks do not mix lines
    finally:
        os.close(fd)


def record_error(folder: str, error: Exception) -> None:
    if isinstance(error, (DesyncError, LaunchError)):
        record(folder, "fault", "", f"{type(error).__name__}: {error}")
        return
    text = str(error) if isinstance(error, WorkerError) else "".join(traceback.format_exception(error))
    frames = re.findall(r'^  File "(.+)", line (\d+),? in (\S+)$', text, re.MULTILINE)
    frames = frames[::-1] if "most recent call first" in text else frames  # as a crash lists them
    own = [describe_line(path, int(line), name) for path, line, name in frames if not is_library_file(path)]
    last = re.split(r"^  File .*\n(?:    .*\n)*", f"{text}\n", flags=re.MULTILINE)[-1].strip()
    first = text.partition("\n")[0] if isinstance(error, WorkerError) else ""
    record(folder, "fault", own[-1] if own else "", last if last.startswith(first) else f"{first} {last}")


def about_size(job_sizes: list[int], gpus: int) -> list[Finding]:
    if not job_sizes or max(job_sizes) >= gpus:
        return []
    alone = " With one rank nothing can disagree, so this has shown little." * (max(job_sizes) == 1)
    text = (
        f"The script ran {max(job_sizes)} rank(s) on {gpus} GPUs. Look for a flag of its own that counts them.{alone}"
    )
    return [Finding("warning", "", text)]


def read(folder: str) -> list[Finding]:
    """Return the findings, with one for each line of the script however many ranks met it."""
    path = Path(folder, "findings")
    found: dict[tuple[str, ...], Finding] = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        each = Finding(*json.loads(line))
        topic = "" if each.kind == "fault" and each.place else re.sub(r"\d+", "", each.text)
        found.setdefault((each.kind, each.place, topic), each)
    return list(found.values())


def summary(found: list[Finding], status: int) -> str:
    faults, warnings = (sum(each.kind == kind for each in found) for kind in ("fault", "warning"))
    ending = {0: "ran to its end", INTERRUPTED: "was interrupted"}.get(status, f"ended with status {status}")
    lines = ["", f"Rehearsal: {faults} fault(s) and {warnings} warning(s). The script {ending}."]
    for each in sorted(found, key=lambda each: ["fault", "warning", "note"].index(each.kind)):
        lines += [f"{each.kind.upper()}  {each.place}".rstrip(), textwrap.indent(each.text, "    ")]
    return "\n".join([*lines, UNCHECKED])
