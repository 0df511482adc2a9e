"""Rebuilding pickled dtypes, arrays and scalars. numpy itself believes any flags, sizes and offsets in a pickle."""

import math
import re
from pickle import UnpicklingError
from typing import Any

import numpy as np

RECONSTRUCT, SCALAR = np.empty(0).__reduce__()[0], np.float32(0).__reduce__()[0]
MAX_FIELDS, MAX_DEPTH = 10_000, 32  # of a structured dtype, since fields that share a dtype multiply
_HAS_OBJECT, _ALIGNED = 0x01, 0x80  # bits of dtype.flags


def _require(condition: object, what: str) -> None:
    if not condition:
        raise UnpicklingError(what)


def _is_shape(shape: object) -> bool:
    return type(shape) is tuple and len(shape) <= 64 and all(type(size) is int and size >= 0 for size in shape)


def _raw(data: object, size: int) -> bytes:
    data = data.encode("latin1") if type(data) is str else data  # as Python 2 wrote it
    if type(data) is not bytes or len(data) != size:
        raise UnpicklingError("numpy data that does not fit its dtype and shape")
    return data


class NumpyBuilder:
    """Takes, for one file, the steps by which numpy pickles plain values, and raises UnpicklingError for any other.

    A dtype or an array is made empty and filled once. A dtype can be used only after that, so none changes in use.
    """

    def __init__(self) -> None:
        # By id. The values keep the objects alive, so that no id is given out again.
        self._empty: dict[int, object] = {}
        self._dtypes: dict[int, tuple[np.dtype, int, int]] = {}  # with the number of fields in all, and their depth

    def new_dtype(self, code: object, *_: object) -> np.dtype:
        if type(code) is not str or not re.fullmatch(r"[biufcSUVMm]\d+", code, re.ASCII):
            raise UnpicklingError("a numpy dtype that is not plain data, such as that of an object array")
        dtype = np.dtype(code, False, True)
        self._empty[id(dtype)] = dtype
        return dtype

    def new_array(self, kind: object, shape: object, _code: object) -> np.ndarray:
        _require(kind is np.ndarray, "a subclass of numpy.ndarray")
        _require(type(shape) is tuple and shape == (0,), "a numpy array that has a shape and no data")
        array = np.empty(0, np.int8)
        self._empty[id(array)] = array
        return array

    def scalar(self, dtype: np.dtype, data: object) -> object:
        _require(self._checked(dtype).subdtype is None, "a numpy scalar with a shape")
        return SCALAR(dtype, _raw(data, dtype.itemsize))  # type: ignore[operator]

    def fill(self, target: np.dtype | np.ndarray, state: tuple[Any, ...]) -> None:
        _require(self._empty.pop(id(target), None) is target, "a numpy value that is changed after it was made")
        _require(type(state) is tuple, "a numpy value with a state that numpy does not write")
        if isinstance(target, np.dtype):
            self._fill_dtype(target, *state[1:])
        else:
            shape, dtype, fortran, data = state[-4:]
            _require(self._checked(dtype).subdtype is None and _is_shape(shape), "a numpy array with a false shape")
            checked: Any = 1, shape, dtype, bool(fortran), _raw(data, math.prod(shape) * dtype.itemsize)
            target.__setstate__(checked)

    def _checked(self, dtype: np.dtype) -> np.dtype:
        _require(id(dtype) in self._dtypes, "a numpy dtype that is not plain data, such as that of an object array")
        return dtype

    def _fill_dtype(
        self,
        target: np.dtype,
        order: str,
        subarray: tuple[np.dtype, tuple[int, ...]] | None,
        names: tuple[str, ...] | None,
        fields: dict[str, tuple[Any, ...]],
        size: int,
        _alignment: int,
        flags: int,
        metadata: Any = None,
    ) -> None:
        """Have numpy's constructor, which checks, make the dtype, and give `target` that one's state."""
        _require(order in ("<", ">", "|", "=") and not flags & _HAS_OBJECT, "a numpy dtype with false flags")
        spec: Any = order + target.str[1:]
        parts = []
        if target.kind in "Mm":
            metadata, (unit, count, *_) = metadata
            unit = unit.decode() if type(unit) is bytes else unit
            _require(type(unit) is str and unit.isalpha() and type(count) is int and count > 0, "a false unit of time")
            spec += "" if unit == "generic" else f"[{count}{unit}]"
        elif subarray is not None:
            _require(_is_shape(subarray[1]), "a numpy dtype with a false shape")
            parts = [self._checked(subarray[0])]
            spec = parts[0], subarray[1]
        elif names is not None:
            rows = [fields[name] for name in names]
            parts = [self._checked(row[0]) for row in rows]
            titles = [row[2] if len(row) > 2 else None for row in rows]
            _require(all(title is None or type(title) is str for title in titles), "a numpy field with an odd title")
            offsets = [row[1] for row in rows]
            spec = {"names": names, "formats": parts, "offsets": offsets, "titles": titles, "itemsize": target.itemsize}
        total = sum(1 + self._dtypes[id(part)][1] for part in parts)
        depth = max((1 + self._dtypes[id(part)][2] for part in parts), default=0)
        _require(total <= MAX_FIELDS, f"a numpy dtype of more than {MAX_FIELDS:,} fields")
        _require(depth <= MAX_DEPTH, f"a numpy dtype that is nested more than {MAX_DEPTH} deep")
        made = np.dtype(spec, align=bool(flags & _ALIGNED), **({"metadata": metadata} if metadata else {}))
        if names is not None and target.kind != "V":  # a number whose bytes also have names
            made = np.dtype((order + target.str[1:], made))
        fits = (made.kind, made.itemsize) == (target.kind, target.itemsize) and size in (-1, made.itemsize)
        _require(fits and not made.hasobject, "a numpy dtype with a false size")
        target.__setstate__(made.__reduce__()[2])  # type: ignore[attr-defined]
        self._dtypes[id(target)] = target, total, depth
