"""Setting up each process of a rehearsal: the script's own, its ranks, and their spawned loader workers."""

import atexit
import os
import warnings
from multiprocessing import spawn

from safeddp.launcher import api
from safeddp.launcher.launcher import Launcher
from safeddp.patching.patcher import Function, Patcher
from safeddp.rehearsal import compilation, findings, groups, step_limit, tensors, virtual_cuda
from safeddp.rehearsal.plan import Plan, hidden_gpus
from safeddp.session.platform import Platform
from safeddp.utils import messages

_ABOUT_MISSING_CUDA = r".*(CUDA is not available|no accelerator is found)"
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FORK_SERVER = "ignore"  # the process name under which multiprocessing asks on its behalf
_shown: set[object] = set()


class _SetsUpWhenUnpickled:
    def __init__(self, platform: Platform, plan: Plan) -> None:
        self._arguments = platform, plan

    def __reduce__(self) -> tuple[object, ...]:
        return set_up, self._arguments


def _format_warning(
    original: Function, /, message: object, category: type, filename: str, lineno: int, line: str | None = None
) -> object:
    """torch puts a warning down to its caller, which is often one of the wrappers here."""
    if filename.startswith(_PACKAGE) and (users := messages.calling_line()):
        filename, lineno, line = users.filename, users.number, None
        if (key := (str(message), filename, lineno)) in _shown:
            return ""
        _shown.add(key)
    return original(message, category, filename, lineno, line)


def set_up(platform: Platform, plan: Plan) -> None:
    """The changes last as long as the process, and lie beneath those of the protections."""
    patch = Patcher()

    def preparation(original: Function, /, name: str) -> dict[str, object]:
        data = original(name)
        if name == _FORK_SERVER:  # it would import the script with no virtual GPUs, so leave that to its children
            data.pop("init_main_from_path", None)
        return {**data, "safeddp": _SetsUpWhenUnpickled(platform, plan)}  # unpickled before the script is imported

    def record_warning(message: str, line: messages.Line, is_users: bool) -> None:
        findings.record(plan.folder, "warning", messages.describe_line(*line) if is_users else "", message)

    atexit.register(patch.close)  # Python's own teardown would do it after the modules that it needs are gone
    os.environ.update(hidden_gpus(os.environ, plan.gpus))
    warnings.filterwarnings("ignore", _ABOUT_MISSING_CUDA)
    warnings.filterwarnings("always", module=r"safeddp\.rehearsal\.", append=True)  # and then once for each user's line
    api.given_launcher = Launcher(platform)
    messages.warning_listeners.append(record_warning)
    patch.wrap(warnings, "formatwarning", _format_warning)
    patch.wrap(spawn, "get_preparation_data", preparation)
    compilation.trace_without_kernels(patch, virtual_cuda.install(patch, platform))
    groups.use_gloo(patch, platform, plan)
    tensors.keep_on_cpu(patch, platform)
    if plan.steps is not None:
        step_limit.cut_passes(patch, plan.folder, plan.steps)
