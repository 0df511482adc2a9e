"""Transforms that were seeded alike, which is how scripts keep an image's and its label's pipelines in step."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from monai.transforms import Compose, Randomizable
from torch.utils.data import Dataset

from safeddp.data.seeding.transforms import Found, state_of


def _seeds_its_parts_alike(transform: Any) -> bool:
    """MONAI's RandFlipd, for one, hands its seed on to its RandFlip. Those two are not a pair."""
    method = type(transform).set_random_state
    is_general = method in (Randomizable.set_random_state, Compose.set_random_state)
    return not is_general and getattr(method, "__module__", "").startswith("monai.")


def _pairs(found: Sequence[Found]) -> Iterator[tuple[Found, Found]]:
    """Yield each transform whose own generator equals an earlier, separate transform's, and that transform."""
    by_state: dict[Hashable, dict[int, list[Found]]] = defaultdict(dict)
    generators = set()
    for each in found:
        generator = each.owner.R
        # Transforms that share one generator take turns at it, and so draw differently.
        if (
            isinstance(each.owner, Dataset)
            or type(generator) is not np.random.RandomState
            or id(generator) in generators
        ):
            continue
        generators.add(id(generator))
        families = by_state[state_of(generator)]
        alike = {id(member.owner) for family in families.values() for member in family}
        head = next((one for one in each.holders if id(one) in alike or _seeds_its_parts_alike(one)), each.owner)
        families.setdefault(id(head), []).append(each)
    for families in by_state.values():
        first, *others = families.values()
        for family in others:
            yield from zip(family[::-1], first[::-1], strict=False)  # from the innermost, which does the drawing


def _key(generator: np.random.RandomState) -> bytes:
    state: Any = generator.get_state(legacy=False)["state"]
    return bytes(state.get("key", b""))


def _by_set_determinism(one: Found, first: Found, global_seed: int | None) -> bool:
    """Tell whether two are alike only through `set_determinism`, whose seed every new Compose takes."""
    if global_seed is None:
        return False
    reference = np.random.RandomState(global_seed)
    reference.randint(2)  # a Compose has drawn its transforms' seeds
    common = set(map(id, first.holders))
    composes = [each for each in (*one.holders, one.owner) if isinstance(each, Compose) and id(each) not in common]
    return any(_key(each.R) == _key(reference) for each in composes)


def _are_same_transform(one: Found, first: Found) -> bool:
    return type(one.owner) is type(first.owner) and type(one.owner) is not Compose


def paired_positions(found: Sequence[Found], global_seed: int | None) -> list[tuple[Any, int]]:
    """Return each transform and its position, which is the same for those that the script seeded alike."""
    meant = [
        pair for pair in _pairs(found) if _are_same_transform(*pair) or not _by_set_determinism(*pair, global_seed)
    ]
    moved = {id(one.owner): first.position for one, first in meant}
    return [(each.owner, moved.get(id(each.owner), each.position)) for each in found]


def ambiguous_pair(found: Sequence[Found], global_seed: int | None) -> str | None:
    """Name a transform that two pipelines have, seeded alike by `set_determinism`, which may or may not be meant."""
    for one, first in _pairs(found):
        if (
            _are_same_transform(one, first)
            and one.position != first.position
            and _by_set_determinism(one, first, global_seed)
        ):
            return type(one.owner).__name__
    return None
