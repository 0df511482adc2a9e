"""`broadcast`: one rank's value on all ranks."""

from numbers import Integral
from typing import TypeVar

from safeddp.distributed import collectives, ranks
from safeddp.errors import SafeDDPError
from safeddp.patching.dynamo import runs_eagerly
from safeddp.utils import pickling

T = TypeVar("T")


@runs_eagerly(callees_too=True)
def broadcast(value: T, source: int = 0) -> T:
    """Collective. Return one rank's value on every rank. Tensors that were on a GPU arrive on each rank's own.

    Args:
        value: Any object that can be pickled. The other ranks' values are ignored.
        source: The rank whose value counts.

    Example:
        folder = safeddp.broadcast(f"runs/{time.strftime('%F-%H%M%S')}")
        train_cases, test_cases = safeddp.broadcast(train_test_split(cases))
    """
    rank, size = ranks.world()

    def pack() -> tuple[int, bytes | None]:
        if not isinstance(source, Integral) or not 0 <= source < size:
            raise SafeDDPError(f"broadcast() needs a source from 0 to {size - 1}, but got {source!r}.")
        return int(source), pickling.dumps(value) if rank == source and size > 1 else None

    sources, messages = zip(*collectives.exchange(pack, "broadcast()"), strict=True)
    collectives.require_same(sources, "broadcast() needs one source on all ranks.")
    device = ranks.context().device
    return value if rank == source else pickling.loads(messages[source], device if device.type == "cuda" else None)
