"""`setup_sharing`: the limits that DataLoader workers run into."""

import contextlib
import resource
from collections.abc import Iterator
from dataclasses import dataclass

import torch.multiprocessing

from safeddp.data.inversion import copies_may_invert
from safeddp.data.thread_buffer import thread_buffer_keeps_position
from safeddp.data.transport.collation import small_arrays_in_one_step
from safeddp.data.transport.hooks import batches_in_parcels
from safeddp.data.workers import failures
from safeddp.errors import SafeDDPError
from safeddp.patching import patches
from safeddp.system import limits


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


@contextlib.contextmanager
def _all_descriptors_allowed() -> Iterator[None]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    except (ValueError, OSError) as error:  # macOS reports an unlimited hard limit, and then refuses it
        raise patches.Unavailable(f"the system refuses to raise the limit of {soft} open files: {error}") from error
    try:
        yield
    finally:
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft if hard == resource.RLIM_INFINITY else min(soft, hard), hard))


def setup_sharing(strategy: str = "auto") -> SharingReport:
    """Make every DataLoader of this process safe from the limits on descriptors, mappings and /dev/shm.

    `strategy` is "auto", or one of torch's sharing strategies. That then holds, in the workers too, for the tensors
    that you share on purpose; batches need neither.
    """
    known = ["auto", *sorted(torch.multiprocessing.get_all_sharing_strategies())]
    if strategy not in known:
        raise SafeDDPError(f"setup_sharing() got the strategy {strategy!r}. Choose from: {', '.join(known)}.")
    before = _open_files()[0]
    patches.apply("descriptor_limit", _all_descriptors_allowed)
    patches.apply("batch_transport", batches_in_parcels)
    patches.apply("array_collation", small_arrays_in_one_step)
    patches.apply("worker_deaths", failures.explained_worker_deaths)
    patches.apply_on_import("thread_loader_errors", "monai.data.thread_buffer", failures.thread_buffer_raises)
    patches.apply_on_import("thread_buffer_position", "monai.data.thread_buffer", thread_buffer_keeps_position)
    patches.apply_on_import("inverse_by_name", "monai.transforms.inverse", copies_may_invert)
    if strategy != "auto":
        torch.multiprocessing.set_sharing_strategy(strategy)
    soft, hard = _open_files()
    return SharingReport(strategy, before, soft, hard, limits.max_map_count(), limits.shm_free_bytes())
