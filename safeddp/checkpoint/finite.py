"""Keeping a finite checkpoint when one with NaN or infinite weights is about to replace it."""

import itertools
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from safeddp.checkpoint.reading import read
from safeddp.distributed import findings
from safeddp.errors import CheckpointError
from safeddp.utils.messages import some

NAME = "finite_check"
_TRAINED = ("weight", "bias")


def _weights(content: object, place: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors of state dicts. A bare tensor, a list or a scalar may be a metric, for which NaN is normal."""
    if isinstance(content, Mapping) and depth < 6:
        for key, value in content.items():
            yield from _weights(value, f"{place}.{key}" if depth else str(key), depth + 1)
    elif isinstance(content, torch.Tensor) and content.layout is torch.strided and content.ndim:
        is_float = content.is_floating_point() and content.element_size() > 1
        if is_float and (depth > 1 or place.endswith(_TRAINED)):
            yield place, content


def _bad_places(content: object) -> list[str]:
    # The sum is quick, but may overflow.
    return [place for place, each in _weights(content) if not (each.sum().isfinite() or each.isfinite().all())]


def _newly_bad(file: Path, content: object) -> list[str]:
    bad = _bad_places(content)
    if not bad or not file.is_file():
        return []
    try:
        old = read(file, mapped=True)
    except CheckpointError:  # it may be finite all the same
        return bad
    # A mask may be infinite in every checkpoint.
    known = set(_bad_places(old))
    is_spoilt = any(place.endswith(_TRAINED) for place in known.intersection(bad))
    return [] if is_spoilt else [place for place in bad if place not in known]


def _keep(file: Path) -> Path:
    names = (f"{file.stem}.finite{f'-{number}' * (number > 1)}{file.suffix}" for number in itertools.count(1))
    kept = next(each for each in map(file.with_name, names) if not os.path.lexists(each))
    try:
        try:
            os.link(file.resolve(), kept)
        except OSError:  # some file systems have no hard links
            shutil.copy2(file, kept)
    except OSError as error:
        kept.unlink(missing_ok=True)
        raise CheckpointError(
            f"{file} is as it was: the new state has NaN or infinite values, and the old one cannot be kept as {kept}: "
            f"{error.strerror}"
        ) from error
    return kept


@contextmanager
def keeping_finite(file: Path, content: Any) -> Iterator[None]:
    """The block replaces `file` with `content`."""
    places = _newly_bad(file, content) if findings.is_wanted(NAME) else []
    kept = _keep(file) if places else None
    yield
    if kept is not None:
        findings.report(
            NAME,
            f"{file} now has NaN or infinite values, in {some(places, 3)}.\n"
            f"The checkpoint that it replaced is kept as {kept}. Resume from that one.",
            str(kept),
        )
