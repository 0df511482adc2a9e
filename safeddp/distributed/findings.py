"""Findings: what makes a job's result wrong unless the user means it. Each is told once for the whole job."""

from collections.abc import Sequence
from typing import NamedTuple

from safeddp.distributed import ranks
from safeddp.patching import registry
from safeddp.utils.messages import Line, calling_line, describe_line, emit_warning


class Finding(NamedTuple):
    name: str  # of the protection that made it
    text: str  # the problem on its first line, and the remedy on its last
    line: Line | None  # the user's
    topic: str = ""  # findings with the same name and topic are one
    is_error: bool = False  # one of safeddp's own wrappers would give a wrong result, so it ends the job

    @property
    def place(self) -> str:
        return describe_line(*self.line) if self.line else ""

    @property
    def message(self) -> str:
        return self.text if "disable=" in self.text else f"{self.text} If you mean it, pass disable=[{self.name!r}]."

    @property
    def error_text(self) -> str:
        """An error has no line of its own, as a warning has."""
        reason = "" if self.is_error else "strict=True ends the job."
        return "\n".join(filter(None, [self.message, self.place and f"  at {self.place}", reason]))

    def warn(self) -> None:
        emit_warning(self.message, self.line or Line("safeddp", 0, ""), self.line is not None, {"__name__": "__main__"})


def is_wanted(name: str) -> bool:
    return name not in registry.disabled()


def report(name: str, text: str, topic: str = "") -> None:
    """Make a finding at the user's line. With no session it is a plain warning."""
    finding, session = Finding(name, text, calling_line(), topic), ranks.session()
    if session is None:
        finding.warn()
    else:
        session.report(finding)


def summary(findings: Sequence[Finding]) -> str:
    """Return what is printed when the job ends, since a warning scrolls away in a cluster's log."""
    lines = [f"safeddp: this job had {len(findings)} finding(s). Its warnings above have the details."]
    for each in findings:
        problem, *rest = each.text.splitlines()
        lines += [f"  [{each.name}] {problem}", *(f"    {part}" for part in (each.place, *rest[-1:]) if part)]
    return "\n".join(lines)
