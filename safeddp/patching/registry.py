"""The names of the protections, and which are switched off. It imports no torch, for the command line."""

import difflib
import os
from collections.abc import Iterable

from safeddp.utils.messages import warn

DISABLE = "SAFEDDP_DISABLE"
# Where two wrap the same function, the later one's handler is called first, around the earlier one's.
NAMES = """
    process_group desync_monitor job_watch whole_lines debugger model_check unjoined_step_warning own_gpu
    collective_gpu thread_gpu worker_gpu visible_gpus barrier_gpu nccl_timeout load_location plain_data
    empty_load_warning sync_batchnorm plain_losses loader_shutdown worker_signals loader_seeds set_epoch_warning
    padding_warning epoch_check case_list_check same_batch_check replica_check finite_check mode_check save_check
    batch_loss_check marked_twice_advice error_advice step_timing stall_notice metric_states ignite_rank
    descriptor_limit batch_transport array_collation worker_deaths thread_loader_errors thread_buffer_position
    inverse_by_name region_resampling training_count stop_signals caller_logging mp_spawn
""".split()  # noqa: SIM905


def _split(text: str) -> frozenset[str]:
    return frozenset(text.replace(",", " ").split())


def disabled() -> frozenset[str]:
    return _split(os.environ.get(DISABLE, ""))


def checked(names: Iterable[str] | str) -> frozenset[str]:
    """Return `names` together with those in SAFEDDP_DISABLE, less any that are unknown."""
    given = _split(names if isinstance(names, str) else ",".join(map(str, names)))
    for source, found in ("disable", given), (DISABLE, disabled()):
        for name in sorted(found.difference(NAMES)):
            (near,) = difflib.get_close_matches(name, NAMES, 1, cutoff=0)
            warn(f"{source} names {name!r}, which is no protection, and is ignored. Did you mean {near!r}?")
    return (given | disabled()).intersection(NAMES)


def disabling(names: Iterable[str]) -> dict[str, str]:
    """Return the environment that switches `names` off, in child processes too."""
    return {DISABLE: ",".join(sorted(names))} if names or DISABLE in os.environ else {}
