"""Setting up each process of a rehearsal: the script's own, its ranks, and their spawned loader workers."""

import atexit
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing import spawn
from typing import Any, NamedTuple

from safeddp.launcher import hooks
from safeddp.rehearsal import findings
from safeddp.utils import messages

_ABOUT_MISSING_CUDA = r".*(CUDA is not available|no accelerator is found|Disabling autocast)"
_FORK_SERVER = "ignore"  # the process name under which multiprocessing asks on its behalf

_changes = ExitStack()


class Plan(NamedTuple):
    folder: str  # which all of the rehearsal's processes share
    gpus: int
    nodes: int
    steps: int | None


class _SetsUpWhenUnpickled:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def __reduce__(self) -> Any:
        return set_up, (self._plan,)


def hidden_gpus(count: int) -> str:
    """Return a CUDA_VISIBLE_DEVICES that names no real GPU, but has the right length for a script that counts it."""
    return ",".join(["-1"] * count)


def set_up(plan: Plan) -> None:
    from safeddp.patching import patches
    from safeddp.rehearsal import compilation, groups, step_limit, tensors, virtual_cuda

    def preparation(original: Callable[[str], dict[str, Any]], /, name: str) -> dict[str, Any]:
        data = original(name)
        if name == _FORK_SERVER:  # it would import the script with no virtual GPUs, so leave that to its children
            data.pop("init_main_from_path", None)
        return {**data, "safeddp": _SetsUpWhenUnpickled(plan)}  # a process unpickles it before it imports the script

    atexit.register(_changes.close)  # Python's own teardown would do it after the modules that it needs are gone
    os.environ["CUDA_VISIBLE_DEVICES"] = hidden_gpus(plan.gpus)
    hooks.virtual_gpus, hooks.on_wrong_gpu = plan.gpus, partial(findings.record, plan.folder, "fault")
    messages.listeners.append(partial(findings.record, plan.folder, "warning"))
    warnings.filterwarnings("ignore", _ABOUT_MISSING_CUDA)
    _changes.enter_context(patches.wrapped(spawn, "get_preparation_data", preparation))
    virtual = virtual_cuda.virtual_attributes()
    _changes.enter_context(virtual_cuda.virtual_for_scripts(virtual))
    _changes.enter_context(compilation.traced_without_kernels(virtual))
    _changes.enter_context(groups.on_gloo(plan.folder, plan.gpus * plan.nodes))
    _changes.enter_context(tensors.kept_on_cpu())
    if plan.steps is not None:
        _changes.enter_context(step_limit.passes_cut(plan.folder, plan.steps))
