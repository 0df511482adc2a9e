"""The wording of what the monitor finds."""

import re
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import FrameType
from typing import NamedTuple, cast

from safeddp.distributed.collectives import IN_BATCH_NORM
from safeddp.utils.messages import by_rank, name_ranks, users_index
from safeddp.utils.stacks import Frame


class Call(NamedTuple):
    """One collective, as a report shows it."""

    operation: str
    dtype: str = ""
    line: str = ""
    through: str = ""  # the library function that the user's line called
    shape: tuple[int, ...] = ()
    root: int = -1
    size: int = 0


RETURNED = Call("returned")
UNRECORDED = Call("a collective inside torch, such as DDP's")
HANDLING = "while handling"
SAME_ORDER = "Every rank must make the same collective calls in the same order."
_METRIC_CALLS = {"aggregate", "compute", "get_buffer", "get_current", "__len__", "wrapped_func", "gather"}
_MODEL_CALLS = {"_wrapped_call_impl", "__call__", "call_method"}
_PLUMBING = re.compile(r"safeddp/(launcher|patching|diagnostics|data/(workers|transport))/")
_LOADER_WAIT = re.compile(r"(/data/dataloader|/multiprocessing/\w+|/selectors|/queue|/threading)\.py$")
_FRAMES_SHOWN = 10

UNEVEN = "Every rank needs the same number of batches, which safeddp.train_loader gives."
BREAK = 'No rank may leave the loop early alone. Decide together: `if safeddp.reduce(stop, "any"): break`.'
SKIPPED = (
    "No rank may skip backward() alone. Drop a bad batch on all ranks, before backward(): "
    '`if safeddp.reduce(not loss.isfinite(), "any"): continue`.'
)
FIRST = "To have rank 0 do something before the others, run it on all ranks under `with safeddp.main_first():`."
DECIDE = "To take the same branch on all ranks, decide by rank 0's value: `value = safeddp.broadcast(value)`."
ALONE = "To run the model on one rank alone, use eval mode under torch.no_grad(), on safeddp.unwrap(model)."
BATCH_NORM = (
    "Synchronized batch norm communicates at each call in training mode, even if it is frozen or grad is off. If the "
    "ranks call a layer unequally often, as on a bag's chunks or in one rank's validation, put it in eval() mode, or "
    "prepare the model with sync_batchnorm=False."
)


def _table(calls: Mapping[int, Call]) -> str:
    def cells(call: Call) -> tuple[str, str]:
        root = f" (root {call.root})" if call.root >= 0 else ""
        return call.operation + root, f"{call.dtype}{list(call.shape)}" if call.dtype else ""

    widths = [max(len(cells(call)[column]) for call in calls.values()) for column in range(2)]
    rows = {rank: [*map(str.ljust, cells(call), widths), call.line] for rank, call in sorted(calls.items())}
    return by_rank((rank, "  ".join(filter(None, row)).rstrip()) for rank, row in rows.items())


def likely_fix(calls: Collection[Call], looping: Collection[Call] = ()) -> str:
    """`looping` are those of the calls whose line also made the same rank's previous collective call."""
    made = [call for call in calls if call != RETURNED]
    if 0 < sum(HANDLING in call.line for call in made) < len(calls):
        return (
            "That exception is the likely cause. Keep collectives out of `except` and `finally`, and it is shown whole."
        )
    norms = [call for call in made if IN_BATCH_NORM in call.line]
    if len(norms) == len(calls) or any(call.line.endswith("under no_grad") for call in norms):
        return BATCH_NORM
    alike = len(made) == len(calls) and len({(call.operation, call.line) for call in made}) == 1
    if alike and len({call.root for call in made}) > 1:
        return "All ranks must name the same src or dst."
    if alike and not any(call.through == "backward" for call in made):
        return (
            "The tensors must have the same dtype and size on every rank. Convert or pad them, or use safeddp.gather, "
            "which takes any lengths."
        )
    if 0 < sum(", through " in call.line.partition("    ")[0] for call in made) < len(calls):
        return f"{SAME_ORDER} That handler makes some, so attach it on all ranks."
    metric = next((call for call in made if call.through in _METRIC_CALLS), None)
    if metric is not None:
        name = {"wrapped_func": "compute", "__len__": "len"}.get(metric.through, metric.through)
        move = "If it is in the loop over batches, move it out of the loop, since the ranks' shares may be uneven."
        if metric in looping:
            return f"{SAME_ORDER} {name}() is one. {move}"
        return (
            f"{SAME_ORDER} {name}() is one: call it on all ranks, and keep only the printing under `if rank == 0`. "
            f"{move} A MONAI metric skips it on a rank that had no cases; safeddp.aggregate(metric) does not."
        )
    in_backward = any(call.through == "backward" or call == UNRECORDED for call in made)
    in_forward = any(call.through in _MODEL_CALLS for call in made)
    if in_backward or in_forward:
        # A rank that is at the model's next call has not left the loop.
        causes = [UNEVEN, BREAK] * (in_backward != in_forward) + [SKIPPED] * in_backward + [BATCH_NORM] * bool(norms)
        return "\n- ".join([f"{SAME_ORDER} A training step makes some.", *causes, *[ALONE] * in_forward])
    general = f"{SAME_ORDER} Look for an `if`, an early return or a loop whose length depends on the rank."
    return f"{general} {FIRST if any(call.operation == 'barrier' for call in made) else DECIDE}"


def _where(index: int, members: Collection[int] | None) -> str:
    return f"collective {index + 1}" + (f" of the group of {name_ranks(members)}" if members else "")


def disagreement(
    calls: Mapping[int, Call], looping: Collection[Call], index: int, members: Collection[int] | None
) -> str:
    return f"the ranks disagree about {_where(index, members)}.\n{_table(calls)}\n{likely_fix(calls.values(), looping)}"


def deadlock(calls: Mapping[int, Call]) -> str:
    return f"the ranks wait for each other in different groups.\n{_table(calls)}\n{likely_fix(calls.values())}"


def lateness(
    calls: Mapping[int, Call], stacks: Mapping[int, str], seconds: float, index: int, members: Collection[int] | None
) -> str:
    lines = [f"{name_ranks(calls)} waited {seconds:.0f} s for {name_ranks(stacks)} at {_where(index, members)}."]
    return "\n".join([*lines, _table(calls), *stacks_by_rank(stacks)])


def stacks_by_rank(stacks: Mapping[int, str]) -> Iterator[str]:
    places: dict[str, list[int]] = {}
    for rank, stack in stacks.items():
        places.setdefault(stack, []).append(rank)
    for stack, late in places.items():
        unknown = "  unknown: the process is stopped, or is in a call that holds the GIL"
        yield f"The stack of {name_ranks(late)}:\n{stack.rstrip() or unknown}"


def stall(
    calls: Mapping[int, Call], stacks: Mapping[int, str], seconds: float, index: int, members: Collection[int] | None
) -> str:
    """`stacks` has an empty one for each rank that does not answer, and none for a rank that has returned."""
    fault = f"{_where(index, members)} has not finished after {seconds:.0f} s, though {name_ranks(calls)} began it."
    if silent := [rank for rank, stack in stacks.items() if not stack]:
        fault += f" There is no answer from {name_ranks(silent)}."
        advice = "Look at that process: a debugger, SIGSTOP, swapping or a hung file system can freeze one."
    else:
        advice = (
            "A link between the ranks may be down, or a GPU may be stuck in earlier work. Run with NCCL_DEBUG=INFO to "
            "see the links that NCCL chose, and look for errors in nvidia-smi and dmesg."
        )
    return "\n".join([fault, _table(calls), *stacks_by_rank(stacks), advice])


def standstill(stacks: Mapping[int, str], seconds: float) -> str:
    lines = by_rank((rank, line_in(stack)) for rank, stack in stacks.items())
    rest = stacks_by_rank({rank: stack.partition("\n")[2] for rank, stack in stacks.items()})
    return "\n".join([f"{name_ranks(stacks)} made no progress for {seconds:.0f} s.", lines, *rest])


def line_in(stack: str) -> str:
    return stack.partition("\n")[0].removeprefix("  at ")


def given_up(rank: int, error: str, stack: str, members: Collection[int] | None) -> str:
    group = f"the group of {name_ranks(members)}" if members else "the default group"
    cause = "ran into that group's own timeout" if error == "TIMEOUT" else f"failed with {error}"
    return "\n".join(
        [
            f"an NCCL call of rank {rank} in {group} {cause}, so what it computed is wrong.",
            *stacks_by_rank({rank: stack}),
            "Check that every member makes that call. If one is only slow, raise the timeout; else run with "
            "NCCL_DEBUG=INFO.",
        ]
    )


def timed_out(lateness: str, timeout: float) -> str:
    return f"{lateness}\nThat is the timeout of {timeout:g} s. Raise it if the work there really takes so long."


def print_notice(report: str) -> None:
    print(f"safeddp: {report}\nThe job goes on waiting.", file=sys.stderr, flush=True)


def format_stack(stack: Sequence[traceback.FrameSummary]) -> str:
    """Show the innermost frames, and the user's own line however deep the libraries go beneath it."""
    entries = [each for each in stack if each.filename != "<string>" and not _PLUMBING.search(each.filename)]
    users = [index for index, each in enumerate(entries) if not _LOADER_WAIT.search(each.filename)]
    if users and "dataloader.py" in "".join(each.filename for each in entries[users[-1] + 1 :]):
        del entries[users[-1] + 2 :]  # every wait for a worker looks the same
    outer, inner = entries[:-_FRAMES_SHOWN], entries[-_FRAMES_SHOWN:]
    own = users_index([each.filename for each in outer])
    above = [] if own is None else [*traceback.format_list([outer[own]]), *["  ...\n"] * (own < len(outer) - 1)]
    return "".join(above + traceback.format_list(inner))


def stack_of(frame: Frame | None) -> str:
    return "" if frame is None else format_stack(traceback.extract_stack(cast(FrameType, frame)))
