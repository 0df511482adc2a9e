"""`setup_sharing`: the limits that DataLoader workers run into."""

import resource
from dataclasses import dataclass

import torch.multiprocessing

from safeddp.data import inversion
from safeddp.data.loaders import thread_buffer
from safeddp.data.transport import collation, hooks
from safeddp.data.workers import failures
from safeddp.errors import SafeDDPError
from safeddp.patching import protections
from safeddp.patching.patcher import Patcher
from safeddp.system import limits
from safeddp.utils.logging import configure_log


@dataclass(frozen=True)
class SharingReport:
    """The strategy in use, and the limits that were found. None means unknown or unlimited."""

    strategy: str
    open_files_before: int | None
    open_files: int | None
    open_files_hard: int | None
    max_map_count: int | None
    shm_free_bytes: int | None


def _open_files() -> list[int | None]:
    return [None if limit == resource.RLIM_INFINITY else limit for limit in resource.getrlimit(resource.RLIMIT_NOFILE)]


def raise_descriptor_limit(patch: Patcher) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    except (ValueError, OSError) as error:  # macOS reports an unlimited hard limit, and then refuses it
        reason = f"the system refuses to raise the limit of {soft} open files: {error}"
        raise protections.Unavailable(reason) from error
    patch.callback(_lower_descriptor_limit, soft)


def _lower_descriptor_limit(soft: int) -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft if hard == resource.RLIM_INFINITY else min(soft, hard), hard))


def setup_sharing(strategy: str = "auto") -> SharingReport:
    """Make every DataLoader of this process safe from the limits on descriptors, mappings and /dev/shm.

    `launch` and `init` call it for you.

    Args:
        strategy: "auto", or one of torch's sharing strategies. That then holds, in the workers too, for the tensors
            that you share on purpose. Batches need neither.

    Example:
        report = safeddp.setup_sharing()
        print(report.open_files)
    """
    known = ["auto", *sorted(torch.multiprocessing.get_all_sharing_strategies())]
    if strategy not in known:
        raise SafeDDPError(f"setup_sharing() got the strategy {strategy!r}. Choose from: {', '.join(known)}.")
    before = _open_files()[0]
    configure_log()
    protections.apply("descriptor_limit", raise_descriptor_limit)
    protections.apply("batch_transport", hooks.send_through_memfds)
    protections.apply("array_collation", collation.collate_small_arrays)
    protections.apply("worker_deaths", failures.explain_worker_deaths)
    protections.apply("thread_loader_errors", thread_buffer.raise_thread_errors, after="monai.data.thread_buffer")
    protections.apply("thread_buffer_position", thread_buffer.keep_loader_position, after="monai.data.thread_buffer")
    protections.apply("inverse_by_name", inversion.match_copies_by_name, after="monai.transforms.inverse")
    if strategy != "auto":
        torch.multiprocessing.set_sharing_strategy(strategy)
    soft, hard = _open_files()
    return SharingReport(strategy, before, soft, hard, limits.max_map_count(), limits.shm_free_bytes())
