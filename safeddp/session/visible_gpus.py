"""A rank has its GPU before the script runs, so the script's own CUDA_VISIBLE_DEVICES comes too late.

https://github.com/pytorch/pytorch/issues/23544
"""

import os
import threading
from typing import Literal

import torch

from safeddp.distributed import ranks
from safeddp.errors import LaunchError
from safeddp.patching.patcher import Function, Patcher
from safeddp.utils.messages import user_line, warn

VISIBLE = "CUDA_VISIBLE_DEVICES"


def effect(before: str | None, after: str | None, index: int) -> Literal["none", "renumbers", "hides", "moves"]:
    """Say what the new value would have done to a rank whose GPU had that index. None is an unset variable."""

    def names(value: str | None) -> list[str]:
        return [str(each) for each in range(index + 1)] if value is None else value.replace(" ", "").split(",")

    own, wanted = names(before)[index], names(after)
    if wanted[index : index + 1] == [own]:
        return "none"
    if wanted == [own]:
        return "renumbers"
    return "hides" if wanted[0] in ("", "-1") else "moves"


def check_late_changes(patch: Patcher) -> None:
    device, bound, pid = ranks.context().device, os.environ.get(VISIBLE), os.getpid()
    is_fixed = device.type != "cuda"  # once a script has started CUDA, stock ignores the variable too

    def start_cuda(original: Function, /, *args: object, **kwargs: object) -> None:
        nonlocal is_fixed
        is_fixed = is_fixed or threading.current_thread() is threading.main_thread()
        original(*args, **kwargs)

    def check(name: str | bytes, value: str | None) -> None:
        if is_fixed or os.fsdecode(name) != VISIBLE or os.getpid() != pid or torch.cuda.max_memory_reserved(device):
            return
        found = effect(bound, value, device.index)
        action = f"unsets {VISIBLE}" if value is None else f"sets {VISIBLE} to {value!r}"
        fault = f"The script {action}, but this rank has its GPU already"
        remedy = "Export the job's GPUs before it starts, and use safeddp.context().device."
        if found == "moves":
            raise LaunchError(f"{fault}, and that is another.\n  {user_line()}\n{remedy}")
        if found != "none":
            warn(f"{fault}, which stays {device}. Only programs that the rank starts will see the change. {remedy}")

    def putenv(original: Function, name: str | bytes, value: str | bytes, /) -> None:
        check(name, os.fsdecode(value))
        original(name, value)

    def unsetenv(original: Function, name: str | bytes, /) -> None:
        check(name, None)
        original(name)

    patch.wrap(torch.cuda, "set_device", start_cuda)
    patch.wrap(torch.cuda, "init", start_cuda)
    patch.wrap(os, "putenv", putenv)
    patch.wrap(os, "unsetenv", unsetenv)
