"""The data classes that checkpoints commonly hold, and that `weights_only` loading can rebuild without running code."""

import argparse
import enum
import pathlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from safeddp.imports import after_import


def _enum_member(kind: Any, name: str) -> enum.Enum:
    """Stands in for `getattr`, through which some releases of Python 3.11 pickled enums."""
    if not isinstance(kind, enum.EnumMeta):
        raise ValueError("Unsupported global: GLOBAL builtins.getattr")
    return kind[name]


def _no_bytes() -> bytes:
    return b""


def _common() -> list[Any]:
    array, scalar = np.empty(0).__reduce__()[0], np.float32(0).__reduce__()[0]
    found: list[Any] = [argparse.Namespace, np.ndarray, np.dtype, (_enum_member, "builtins.getattr")]
    found.append((_no_bytes, "builtins.bytes"))  # how the data of an empty array is pickled
    found += {type(np.dtype(code)) for code in np.typecodes["All"] if code != "O"}
    for package in ("numpy.core", "numpy._core"):  # numpy 1's name, and numpy 2's
        found += [(array, f"{package}.multiarray._reconstruct"), (scalar, f"{package}.multiarray.scalar")]
    paths = {
        "PosixPath": pathlib.PosixPath,
        "PurePosixPath": pathlib.PurePosixPath,
        "WindowsPath": pathlib.PureWindowsPath,
        "PureWindowsPath": pathlib.PureWindowsPath,
    }
    return found + [(kind, f"{home}.{name}") for name, kind in paths.items() for home in ("pathlib", "pathlib._local")]


def _monais(module: Any) -> list[Any]:
    """Return MetaTensor, and the enums that transforms leave in its metadata."""
    from monai.utils import enums

    return [module.MetaTensor, *(each for each in vars(enums).values() if isinstance(each, enum.EnumMeta))]


def _allowing(classes: Iterable[Any]) -> Any:
    # On exit torch forgets all that it is given here, even what the user had allowed before.
    before = set(torch.serialization.get_safe_globals())
    return torch.serialization.safe_globals([each for each in classes if each not in before])


@contextmanager
def plain_data_allowed() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_allowing(_common()))
        stack.enter_context(
            after_import("monai.data.meta_tensor", lambda module: stack.enter_context(_allowing(_monais(module))))
        )
        yield
