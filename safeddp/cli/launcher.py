"""The launcher that a script's own calls get under the `safeddp` command."""

from collections.abc import Mapping
from contextlib import ExitStack

from safeddp.launcher import api
from safeddp.launcher.launcher import Launcher, Worker
from safeddp.launcher.options import Options
from safeddp.launcher.platform import Platform
from safeddp.patching.patcher import Patcher


class CommandLauncher(Launcher):
    def __init__(self, platform: Platform, flags: Mapping[str, object]) -> None:
        super().__init__(platform)
        self._flags = flags
        self.own_rank = ExitStack()  # of a task that was taken for a rank, and may yet start its node's ranks
        Patcher().replace(api, "default_launcher", lambda: self)  # for the life of the process

    def launch(self, worker: Worker, args: tuple[object, ...], nprocs: int | None, options: Options) -> list[object]:
        self.own_rank.close()
        return super().launch(worker, args, nprocs, options.with_flags(self._flags))
