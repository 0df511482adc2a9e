"""The classes that checkpoints commonly hold, beyond torch's own list, and the checked way to make each.

None is given to `torch.serialization.add_safe_globals`, which would let a file call it with any arguments and set any
state on the result. `numpy.ndarray((1,), "O", data)`, for one, takes a file's bytes for a pointer.
"""

import argparse
import enum
import functools
import pathlib
import sys
from collections.abc import Callable
from pickle import UnpicklingError
from typing import Any, NamedTuple, NoReturn

import numpy as np

from safeddp.checkpoint.numpy_values import RECONSTRUCT, SCALAR, NumpyBuilder

_PATHS = {
    "PosixPath": pathlib.PosixPath,
    "PurePosixPath": pathlib.PurePosixPath,
    "WindowsPath": pathlib.PureWindowsPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
}


class SafeGlobal(NamedTuple):
    value: Any  # what a file gets for the name
    make: Callable[..., object]  # what runs when the file calls that


def _refuse_call(name: str, *_: object) -> NoReturn:
    raise UnpicklingError(f"a call of {name} that no saved value needs")


def _enum_member(kind: object, name: str) -> enum.Enum:
    """Stands in for `getattr`, through which some releases of Python 3.11 pickled enums."""
    if not isinstance(kind, enum.EnumMeta):
        raise UnpicklingError("a builtins.getattr")
    return kind[name]


def _from_plain_values(kind: type, most: int, *args: object) -> object:
    if len(args) > most or not all(type(each) in (str, int, float, bool, type(None)) for each in args):
        _refuse_call(kind.__name__)
    return kind(*args)


def _plain(kind: type, most_arguments: int) -> SafeGlobal:
    return SafeGlobal(kind, functools.partial(_from_plain_values, kind, most_arguments))


def safe_globals(numpy: NumpyBuilder) -> dict[str, SafeGlobal]:
    """Return the list, by the names that files use."""
    found = {
        "argparse.Namespace": _plain(argparse.Namespace, 0),
        "builtins.bytes": _plain(bytes, 0),  # how the data of an empty array is pickled
        "builtins.getattr": SafeGlobal(_enum_member, _enum_member),
        "numpy.dtype": SafeGlobal(np.dtype, numpy.new_dtype),
        "numpy.ndarray": SafeGlobal(np.ndarray, functools.partial(_refuse_call, "numpy.ndarray")),
    }
    for package in ("numpy.core", "numpy._core"):  # numpy 1's name, and numpy 2's
        found[f"{package}.multiarray._reconstruct"] = SafeGlobal(RECONSTRUCT, numpy.new_array)
        found[f"{package}.multiarray.scalar"] = SafeGlobal(SCALAR, numpy.scalar)
    for home in ("pathlib", "pathlib._local"):
        found.update({f"{home}.{name}": _plain(kind, sys.maxsize) for name, kind in _PATHS.items()})
    if meta_tensor := getattr(sys.modules.get("monai.data.meta_tensor"), "MetaTensor", None):
        refuse = functools.partial(_refuse_call, "MetaTensor")
        found["monai.data.meta_tensor.MetaTensor"] = SafeGlobal(meta_tensor, refuse)
        for kind in vars(sys.modules["monai.utils.enums"]).values():  # which transforms leave in the metadata
            if isinstance(kind, enum.EnumMeta) and len(kind):  # a call of one with no members makes a class
                found[f"{kind.__module__}.{kind.__qualname__}"] = _plain(kind, 1)
    return found
