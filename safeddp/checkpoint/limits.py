"""Limits on a checkpoint's structure. Containers that share their parts let a small file stand for endless work."""

from collections.abc import Iterator, Mapping

from safeddp.errors import CheckpointError

MAX_DEPTH = 100  # of containers in containers
MAX_REPEATS = 10_000_000  # values that a walk meets again, through shared containers
MAX_KEY_LENGTH = 1_000
MAX_KEY_PARTS = 1_000_000  # in all keys that load_weights searches; "encoder.0.weight" has three
MAX_MATCHES = 100_000  # entries and prefixes that match one of the model's names
SEARCH_DEPTH = 4  # of dicts under the top one, in which load_weights looks
CONTAINERS = (Mapping, list, tuple, set, frozenset)


def _children(value: object) -> list[object]:
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values(), *([value._metadata] if hasattr(value, "_metadata") else [])]
    return list(value) if isinstance(value, (list, tuple, set, frozenset)) else []


def leaves(content: object) -> Iterator[object]:
    """Yield what is no container, looking into each container once."""
    seen, waiting = {}, [content]
    while waiting:
        value = waiting.pop()
        if not isinstance(value, CONTAINERS):
            yield value
        elif id(value) not in seen:
            seen[id(value)] = value
            waiting += _children(value)


def require_bounded(content: object, where: str) -> None:
    """Raise unless code that walks all of `content`, as `load_state_dict` may, comes to an end soon."""
    measured: dict[int, tuple[int, int, object]] = {}  # by id: values in all, depth, and the container to keep it alive
    open_ids: set[int] = set()
    repeats = 0

    def measure(value: object) -> tuple[int, int]:
        nonlocal repeats
        if id(value) in open_ids:
            raise CheckpointError(f"{where} contains itself. Save it without that reference.")
        size, depth, _ = measured.get(id(value), (0, 1, None))
        repeats += size
        if len(open_ids) + depth > MAX_DEPTH:
            raise CheckpointError(f"{where} is nested more than {MAX_DEPTH} deep. Save it in a flatter form.")
        if repeats > MAX_REPEATS:
            raise CheckpointError(
                f"{where} repeats more than {MAX_REPEATS:,} values through shared containers. Save each part once."
            )
        if not size:
            open_ids.add(id(value))
            children = _children(value)
            inner = [measure(child) for child in children if isinstance(child, CONTAINERS)]
            open_ids.remove(id(value))
            size = 1 + len(children) - len(inner) + sum(each for each, _ in inner)
            depth = 1 + max((each for _, each in inner), default=0)
            measured[id(value)] = size, depth, value
        return size, depth

    measure(content)
    measured.clear()  # `measure` refers to itself, and so lasts until the next garbage collection
