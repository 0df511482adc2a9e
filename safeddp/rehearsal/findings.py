"""What a rehearsal has found: recording it from any process, and the summary."""

import json
import os
import re
import textwrap
import traceback
from pathlib import Path
from typing import NamedTuple

from safeddp.errors import DesyncError, LaunchError, WorkerError
from safeddp.rehearsal import tracebacks
from safeddp.utils.messages import describe_stack

INTERRUPTED = 130
BEGUN, CUT = "begun", "cut"  # events that any process may mark: ranks have started; --steps has shortened a pass
UNCHECKED = (
    "A rehearsal cannot check GPU memory, mixed precision, NCCL itself, compiled kernels, speed, or a tensor that the "
    "script leaves on the CPU by mistake."
)


class Finding(NamedTuple):
    kind: str  # a fault would end the real job; a warning would spoil it; a note is about the rehearsal
    place: str
    text: str
    is_error: bool = True  # a line has one at most, while it may have the findings of several checks


def record(folder: str, kind: str, place: str, text: str, is_error: bool = True) -> None:
    fd = os.open(os.path.join(folder, "findings"), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(
            fd, f"{json.dumps([kind, place, text, is_error])}\n".encode()
        )  # in one call, so that ranks do not mix lines
    finally:
        os.close(fd)


def record_error(folder: str, error: Exception) -> None:
    if isinstance(error, (DesyncError, LaunchError)):
        record(folder, "fault", "", f"{type(error).__name__}: {error}")
        return
    text = str(error) if isinstance(error, WorkerError) else "".join(traceback.format_exception(error))
    heading, _, details = text.partition("\n") if isinstance(error, WorkerError) else ("", "", text)
    cause = tracebacks.root_cause(details)
    record(folder, "fault", describe_stack(cause.stack), f"{heading} {cause.text}".strip())


def mark(folder: str, event: str) -> None:
    Path(folder, event).touch()


def is_marked(folder: str, event: str) -> bool:
    return Path(folder, event).exists()


def about_steps(steps: int, has_cut: bool, found: list[Finding]) -> list[Finding]:
    faults = [each.text for each in found if each.kind == "fault"]
    if has_cut and any("StopIteration" in each for each in faults):
        return [Finding("note", "", "That StopIteration may come from --steps. Try without it.")]
    if has_cut or faults:  # a fault may have come before the first loader
        return []
    text = (
        f"--steps {steps} cut nothing: the script made no pass over a torch DataLoader of a known, greater length. To "
        "shorten any other loop, use the script's own settings."
    )
    return [Finding("note", "", text)]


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
        topic = "" if each.kind == "fault" and each.place and each.is_error else re.sub(r"\d+", "", each.text)
        found.setdefault((each.kind, each.place, topic), each)
    return list(found.values())


def summary(found: list[Finding], status: int) -> str:
    faults, warnings = (sum(each.kind == kind for each in found) for kind in ("fault", "warning"))
    ending = {0: "ran to its end", INTERRUPTED: "was interrupted"}.get(status, f"ended with status {status}")
    lines = ["", f"Rehearsal: {faults} fault(s) and {warnings} warning(s). The script {ending}."]
    for each in sorted(found, key=lambda each: ["fault", "warning", "note"].index(each.kind)):
        lines += [f"{each.kind.upper()}  {each.place}".rstrip(), textwrap.indent(each.text, "    ")]
    return "\n".join([*lines, UNCHECKED])
