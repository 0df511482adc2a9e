"""What a rehearsal has found: recording it from any process, and the summary."""

import json
import re
import textwrap
import traceback
from pathlib import Path
from typing import NamedTuple

from safeddp.errors import DesyncError, LaunchError, WorkerError
from safeddp.utils.messages import Line, describe_stack

INTERRUPTED = 130
BEGUN = "begun"  # a file that any process may create, to show that ranks have started
UNCHECKED = (
    "A rehearsal cannot check GPU memory, mixed precision, NCCL itself, compiled kernels, speed, or a tensor that the "
    "script leaves on the CPU by mistake."
)
# How libraries say that they need a real GPU.
_NEEDS_A_GPU = re.compile(
    r"no NVIDIA driver|CUDA driver version is insufficient|No CUDA GPUs are available|no CUDA-capable device"
    r"|not compiled with CUDA|without ATen_cuda|dummy base class|nvidia-ml-py|pynvml|from the 'CPU' backend"
    r"|must be on supported devices|must be a CUDA tensor|not implemented for '(Half|BFloat16)'"
    r"|libcuda\.so|does not support backward on CPU|'cuda:None'|(?i:\b(needs|requires) (a )?(CUDA|GPU)\b)"
    r"|(No module named '|import )(apex|cupy|cucim|flash_attn|triton|xformers|monai\._C)\b"
)
_LACKED = re.compile(r"'(Stream|Event|VirtualGPU)' (?:object )?has no attribute '(\w+)'")
_ASSERTS_A_GPU = re.compile(r"assert .*\.device\b.*cuda")  # a tensor's device is the CPU
_LIMIT = "This needs a real GPU, so it is a limit of the rehearsal. Skip it to rehearse what follows."
_FRAME = re.compile(r'^  File "(.+)", line (\d+)(?:,? in (.+))?$', re.MULTILINE)
_FRAME_AND_SOURCE = re.compile(r"^  File .*\n(?:    .*\n|  \[Previous line .*\n)*", re.MULTILINE)


class Finding(NamedTuple):
    kind: str  # a fault would end the real job; a warning would spoil it; a limit or a note is about the rehearsal
    place: str
    text: str
    is_error: bool = True  # a line has one at most, while it may have findings from several checks


def record(folder: str, kind: str, place: str, text: str, is_error: bool = True) -> None:
    with open(Path(folder, "findings"), "ab", buffering=0) as file:  # one write, so that the ranks' lines do not mix
        file.write(f"{json.dumps([kind, place, text, is_error])}\n".encode())


def record_error(folder: str, error: Exception) -> None:
    if isinstance(error, (DesyncError, LaunchError)):
        record(folder, "fault", "", f"{type(error).__name__}: {error}")
        return
    text = str(error) if isinstance(error, WorkerError) else "".join(traceback.format_exception(error))
    heading, _, details = text.partition("\n") if isinstance(error, WorkerError) else ("", "", text)
    # An exception that was only being handled may be innocent. What follows it is a chain of `raise ... from`.
    details = details.rpartition("During handling of the above exception")[2]
    around_loader, _, chain = details.rpartition("Original Traceback")  # as a DataLoader quotes its worker
    root, *wrappers = chain.split("The above exception was the direct cause")
    frames = _FRAME.findall("\n".join([around_loader, *reversed(wrappers), root]))
    stack = [Line(path, int(number), function or "<module>") for path, number, function in frames]
    if "most recent call first" in root:  # the stack of a crash
        stack.reverse()
    cause = f"Root cause: {_message(root)}\nRaised from it: {_message(wrappers[-1])}" if wrappers else _message(root)
    place, text = describe_stack(stack), f"{heading} {cause}".strip()
    is_in_cuda = any(re.search(r"/(torch/cuda|triton)/(?!amp/)", each.filename) for each in stack[-1:])
    if is_in_cuda or _is_limit(_message(root)) or ("AssertionError" in cause and _ASSERTS_A_GPU.search(place)):
        record(folder, "limit", place, f"{text}\n{_LIMIT}")
    else:
        record(folder, "fault", place, text)


def _is_limit(message: str) -> bool:
    if lacked := _LACKED.search(message):  # by a stand-in, or also by the real class
        import torch

        real = (
            getattr(torch._C, "_CudaDeviceProperties", None)
            if lacked[1] == "VirtualGPU"
            else vars(torch.cuda)[lacked[1]]
        )
        return real is None or hasattr(real, lacked[2])
    return bool(_NEEDS_A_GPU.search(message))


def _message(text: str) -> str:
    return _FRAME_AND_SOURCE.split(f"{text}\n")[-1].strip()


def about_size(job_sizes: list[int], gpus: int) -> list[Finding]:
    if not job_sizes or max(job_sizes) >= gpus:
        return []
    alone = " With one rank nothing can disagree, so this has shown little." * (max(job_sizes) == 1)
    text = (
        f"The script ran {max(job_sizes)} rank(s) on {gpus} GPUs. Look for a flag of its own that counts them.{alone}"
    )
    return [Finding("warning", "", text)]


def about_steps(steps: int, found: list[Finding]) -> list[Finding]:
    notes = []
    if steps < 8:  # a loader that is cut to 8 batches has over 8 cases, so they hold the 24 bits that the check wants
        also = " set_epoch_warning and padding_warning need 2." * (steps == 1)
        notes.append(f"With --steps {steps}, same_batch_check may not see enough batches; it can need 8.{also}")
    if any("StopIteration" in each.text for each in found):
        notes.append("That StopIteration may come from --steps. Try without it.")
    return [Finding("note", "", text) for text in notes]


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
    if any(each.kind == "limit" for each in found):
        ending = "was stopped by a limit of the rehearsal"
    lines = ["", f"Rehearsal: {faults} fault(s) and {warnings} warning(s). The script {ending}."]
    for each in sorted(found, key=lambda each: ["fault", "limit", "warning", "note"].index(each.kind)):
        lines += [f"{each.kind.upper()}  {each.place}".rstrip(), textwrap.indent(each.text, "    ")]
    return "\n".join([*lines, UNCHECKED])
