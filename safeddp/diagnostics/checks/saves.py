"""Checks of saving: ranks that write one file at once, paths that nobody writes, and gradients that are left behind."""

import os
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from safeddp.diagnostics import probes, sources
from safeddp.diagnostics.check import Check
from safeddp.diagnostics.events import Forward, Model, Optimization, Save
from safeddp.distributed import collectives, ranks
from safeddp.system.mounts import file_system_of
from safeddp.system.network import Host
from safeddp.utils.messages import Line, by_rank, call_site, calling_line, name_ranks
from safeddp.utils.tree import children

_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "weka", "fuse.gluster")
_NOTED_PER_SITE = 32  # and then one in each doubling, since a script may save a file for every case


_file_system_of = cache(file_system_of)


def identity(file: Path) -> object:
    """Return what two ranks have in common when they write the same file, or None for a device or a pipe."""
    real = Path(os.path.realpath(file))
    try:
        folder = real.parent.stat()
        if real.exists() and not real.is_file():
            return None
    except OSError:  # the save itself will say what is wrong
        return None
    if _file_system_of(real.parent).startswith(_NETWORK_FILE_SYSTEMS):
        return str(real)
    # The inode tells containers' folders apart, and the path a new folder from a deleted one whose inode it has got.
    return [Host.here().identity.split()[0], folder.st_dev, folder.st_ino, str(real)]


def _is_for_resuming(state: object, depth: int = 3) -> bool:
    if isinstance(state, (Optimizer, DataLoader)) or (isinstance(state, dict) and "param_groups" in state):
        return True
    return depth > 0 and any(_is_for_resuming(each, depth - 1) for _, each in children(state)[:64])


def _never_written(values: dict[int, Any]) -> dict[int, str]:
    written = values[0][1]
    is_whole = len(written) < _NOTED_PER_SITE
    named = {rank: paths if is_whole else paths[:1] for rank, (_, paths, _) in values.items()}
    return {rank: path for rank, paths in named.items() for path in paths[::-1] if path not in written}


class Saves(Check):
    name, follows = "save_check", (sources.forwards, sources.backwards, sources.steps, sources.saves)

    def reset(self) -> None:
        self._calls: Counter[str] = Counter()
        self._paths: dict[str, tuple[list[str], Line | None]] = {}  # by site, since the last backward
        self._clock, self._at_clock = 0, Counter[str]()  # the notes on those, by site
        self._accumulating: Model | None = None  # whose last backward was under no_sync, with no step since

    def backward_begins(self, losses: list[Tensor]) -> None:
        if self._paths:
            self._post_paths()

    def job_ends(self) -> None:
        self._post_paths()

    def _post_paths(self) -> None:
        """Together, since rank 0 may call from one line more often than the others, as for a best checkpoint."""
        clock = sum(each.synced_backwards for each in self.observer.models() if each.is_shared)
        if clock != self._clock:
            self._clock, self._at_clock = clock, Counter()
        found, self._paths = self._paths, {}
        for site, (paths, line) in found.items():
            self._at_clock[site] += 1
            self.post([site, clock, self._at_clock[site]], ["save_checkpoint", paths, line])

    def backward_ended(self, reached: list[Forward]) -> None:
        self._accumulating = next((each.model for each in reached if each.is_training and not each.is_synced), None)

    def stepped(self, record: Optimization, optimizer: Optimizer) -> None:
        self._accumulating = None

    def save_begins(self, save: Save) -> None:
        if save.kind == "torch.save" or ranks.context().is_main:
            self._check_gradients(save)
        is_alone = ranks.world()[1] == 1 and (save.kind != "torch.save" or ranks.context().world_size == 1)
        if is_alone or collectives.forbidden_by:  # as in main_first, where the ranks take turns
            return
        site = call_site()
        if save.kind != "torch.save":
            paths = self._paths.setdefault(site, ([], calling_line()))[0]
            if len(paths) < _NOTED_PER_SITE:
                paths.append(os.path.normpath(save.file))
            return
        self._calls[site] += 1
        if self._calls[site] > _NOTED_PER_SITE and self._calls[site].bit_count() > 1:
            return
        if (file := identity(save.file)) is not None and (session := ranks.session()) is not None:
            # With a collective between them, two writes do not overlap.
            position = [session.collective_counts().get(each.group_name) for each in collectives.groups()[:1]]
            self.post([file, position], [save.kind, [str(save.file)], calling_line()])

    def _check_gradients(self, save: Save) -> None:
        if self._accumulating is None or not _is_for_resuming(save.state):
            return
        gradients = list(filter(probes.is_readable, (each.grad for _, each in self._accumulating.named_parameters())))
        # A script that skips a bad step may leave its gradients until the next zero_grad().
        if any(each.any() for each in gradients) and all(each.isfinite().all() for each in gradients):
            self.report(
                f"{save.file} is saved between two micro-batches. A run that resumes from it loses the gradients that "
                "no step has used yet.\n"
                "Save right after optimizer.step(). safeddp.accumulate also steps for a short last group.",
                calling_line(),
            )

    def compare(self, values: dict[int, Any]) -> None:
        kind, paths, line = next(iter(values.values()))
        if kind == "torch.save" and len(values) > 1:
            self.report(
                f"{name_ranks(values)} write the same file with torch.save, {paths[0]}, which can corrupt it."
                "\nUse safeddp.save_checkpoint(path, state), which writes once, or save only if "
                "safeddp.context().is_main.",
                line,
            )
        elif kind != "torch.save" and 0 in values and (lost := _never_written(values)):
            self.report(
                "the ranks give save_checkpoint different paths, but only rank 0 writes, and only to its own.\n"
                f"{by_rank([(0, paths[0]), *lost.items()])}\n"
                "Give all ranks one path, as by safeddp.broadcast(path). For a file from each rank, use torch.save.",
                line,
            )
