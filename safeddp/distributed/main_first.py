"""`main_first`: a block that rank 0 runs before the others."""

import secrets
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from safeddp.distributed import collectives, ranks
from safeddp.errors import SafeDDPError
from safeddp.utils import timing
from safeddp.utils.messages import name_ranks

_OPERATION = "main_first()"


def _await_all(key: str, error: BaseException | None = None) -> None:
    """Collective. Wait for all ranks, and raise if another has failed. `error` is this rank's own."""
    rank, size = ranks.world()
    if size == 1:
        return
    collectives.untimed_barrier(store := dist.distributed_c10d._get_default_store(), key)
    failures = collectives.exchange(
        lambda: None if error is None else "".join(traceback.format_exception(error)), _OPERATION
    )
    if rank == 0:
        store.delete_key(key)
    failed = {each: failure for each, failure in enumerate(failures) if failure is not None}
    if failed and error is None:
        time.sleep(timing.BLAME_GRACE)  # so that the job ends with the rank's own exception
        raise SafeDDPError(
            f"The block of {_OPERATION} failed on {name_ranks(failed)}.\n\n{failed[min(failed)].rstrip()}"
        )


@contextmanager
def main_first(*, per_node: bool = False) -> Iterator[None]:
    """Collective. Have rank 0 run the block first, and then the others. All leave it together, however long it takes.

    If the block fails on any rank, all raise. A collective inside it raises at once.

    Args:
        per_node: Each node's first rank goes first, as a disk that is local to the node needs.

    Example:
        with safeddp.main_first():
            download_and_extract(url, archive, folder)
    """
    choices, tokens = zip(
        *collectives.exchange(lambda: (bool(per_node), secrets.token_hex(8)), _OPERATION), strict=True
    )
    collectives.require_same(choices, f"{_OPERATION} needs one per_node on all ranks.")
    rank, key = ranks.world()[0], f"safeddp/main_first/{tokens[0]}"
    is_first = rank == (min(collectives.topology().peers(rank)) if per_node else 0)
    if not is_first:
        _await_all(f"{key}/first")
    try:
        with collectives.forbidden(_OPERATION, after_main=not is_first):
            yield
    except BaseException as error:
        _await_all(f"{key}/first" if is_first else f"{key}/others", error)
        raise
    if is_first:
        _await_all(f"{key}/first")
    _await_all(f"{key}/others")
