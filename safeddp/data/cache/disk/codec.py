"""An item as JSON, with its arrays apart. Unlike a pickle, it can name only plain kinds of value, and runs no code.

It is a list of nodes, each after its parts, which it names by position. So an object that occurs twice stays one.
"""

import enum
import pathlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from safeddp.data.cache.disk import dates
from safeddp.data.transport.serialize import as_transposed, is_ordinary, rebuild_tensor

_INLINE = 256  # bytes of an array, up to which it is in the JSON
_COLLECTIONS: dict[str, Any] = {each.__name__: each for each in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {each.__name__: each for each in (dict, OrderedDict)}
_PATHS: dict[str, Any] = {each.__name__: each for each in (pathlib.PosixPath, pathlib.PurePosixPath)}
_TENSORS: dict[str, Any] = {each.__name__: each for each in (torch.Tensor, MetaTensor)}
_RANGES: dict[str, Any] = {each.__name__: each for each in (range, slice)}


class Unsupported(TypeError):
    def __init__(self, value: object) -> None:
        super().__init__()
        self.kind, self.place = type(value), ""

    def __str__(self) -> str:
        return (
            f"item{self.place} is a {self.kind.__module__}.{self.kind.__qualname__}, and a cache on disk holds only "
            "plain values, dates, paths, arrays and dense tensors on the CPU. Convert it, or drop it with DeleteItemsd"
        )


def name_of_dtype(dtype: np.dtype | torch.dtype) -> str:
    return dtype.str if isinstance(dtype, np.dtype) else str(dtype)


def dtype_named(name: str) -> Any:
    dtype = vars(torch).get(name[6:]) if name.startswith("torch.") else np.dtype(name)
    if not (isinstance(dtype, torch.dtype) or (isinstance(dtype, np.dtype) and _is_plain(dtype))):
        raise ValueError(f"{name} is no plain type")
    return dtype


def _is_plain(dtype: np.dtype) -> bool:
    return dtype.kind in "biufcSUMm"


class Encoder:
    def __init__(self, aliases: Mapping[int, int]) -> None:
        """`aliases` numbers the ids of transforms, which are other numbers in the next process."""
        self.nodes: list[Any] = []
        self.parts: list[Any] = []  # the tensors and large arrays
        self._aliases = aliases
        self._known: dict[int, tuple[int, object]] = {}  # with the object, so that its id stays its own

    def add(self, value: object, place: str = "") -> int:
        if id(value) not in self._known:
            try:
                node = self._node(value)
            except Unsupported as error:
                error.place = place + error.place
                raise
            self._known[id(value)] = len(self.nodes), value
            self.nodes.append(node)
        return self._known[id(value)][0]

    def _part(self, array: object) -> int:
        self.parts.append(array)
        return len(self.parts) - 1

    def _node(self, value: Any) -> object:
        kind = type(value)
        if kind is int and value in self._aliases:
            return ["transform", self._aliases[value]]
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in _COLLECTIONS.values():
            return [kind.__name__, *(self.add(each, f"[{index}]") for index, each in enumerate(value))]
        if kind in _MAPPINGS.values():
            pairs = [(self.add(key), self.add(each, f"[{key!r}]")) for key, each in value.items()]
            return [kind.__name__, [key for key, _ in pairs], [each for _, each in pairs]]
        if kind in _TENSORS.values():
            with torch._C.DisableTorchFunctionSubclass():
                plain, requires_grad = value.detach().resolve_conj().resolve_neg(), value.requires_grad
            if is_ordinary(plain):
                return [kind.__name__, self._part(plain), requires_grad, self.add(vars(value), ".__dict__")]
        if kind is np.ndarray and value.dtype.kind == "O":
            return ["objects", value.shape, *(self.add(each) for each in value.flat)]
        if kind is np.ndarray and _is_plain(value.dtype):
            if transposed := as_transposed(value):
                return ["transposed", self.add(transposed[0]), transposed[1]]
            if value.nbytes > _INLINE or not value.flags.c_contiguous:
                return ["part", self._part(value)]
            return ["array", value.dtype.str, value.shape, value.tobytes().hex()]
        return self._rare_node(value)

    def _rare_node(self, value: Any) -> object:
        kind = type(value)
        if isinstance(value, enum.Enum) and value.name in kind.__members__ and "<locals>" not in kind.__qualname__:
            return ["enum", kind.__module__.replace("__mp_main__", "__main__"), kind.__qualname__, value.name]
        if isinstance(value, np.generic) and _is_plain(value.dtype):
            return ["scalar", self.add(np.array(value))]
        if isinstance(value, torch.dtype) or (isinstance(value, np.dtype) and _is_plain(value)):
            return ["dtype", name_of_dtype(value)]
        if kind is type and value in np.sctypeDict.values() and _is_plain(np.dtype(value)):
            return ["scalar type", np.dtype(value).str]
        if kind in _RANGES.values():
            return [kind.__name__, *map(self.add, (value.start, value.stop, value.step))]
        if kind in _PATHS.values() or kind in (torch.device, complex):
            return [kind.__name__, str(value)]
        if kind is bytes:
            return ["bytes", self.add(np.frombuffer(value, np.uint8))]
        if fields := dates.fields_of(value):
            return ["dated", *fields]
        raise Unsupported(value)


def _member(module: str, path: str, name: str) -> enum.Enum:
    """It is looked for among the modules that are imported already."""
    found: Any = sys.modules[module]
    for part in path.split("."):
        found = vars(found)[part]
    if not isinstance(found, enum.EnumMeta):
        raise ValueError(f"{path} is no enum")
    return found.__members__[name]


def _objects(shape: Sequence[int], members: Sequence[object]) -> np.ndarray:
    return np.fromiter(members, object, len(members)).reshape(shape)


_LEAVES: dict[str, Callable[..., object]] = {
    "array": lambda dtype, shape, data: np.ndarray(shape, dtype_named(dtype), bytearray.fromhex(data)),
    "enum": _member,
    "dated": dates.value_of,
    "dtype": dtype_named,
    "scalar type": lambda name: dtype_named(name).type,
    "device": torch.device,
    "complex": complex,
    **_PATHS,
}


def lone_tensors(nodes: Sequence[Any], keys: Collection[object]) -> set[int]:
    """Return the parts that a dict holds as tensors under those `keys`, and nowhere else."""
    if not keys or type(nodes[-1]) is not list or nodes[-1][0] not in _MAPPINGS:
        return set()
    under = dict(zip(*nodes[-1][1:], strict=True))
    wanted = {value for key, value in under.items() if type(nodes[key]) is str and nodes[key] in keys}
    elsewhere = {value for key, value in under.items() if type(nodes[key]) is not str or nodes[key] not in keys}
    for tag, *fields in (each for each in nodes[:-1] if type(each) is list):
        if tag in _MAPPINGS:
            elsewhere.update(*fields)
        elif tag in _COLLECTIONS or tag == "objects":
            elsewhere.update(fields[tag == "objects" :])
    return {node[1] for each in wanted - elsewhere if type(node := nodes[each]) is list and node[0] in _TENSORS}


def decode(nodes: Sequence[Any], parts: Sequence[Any], aliases: Sequence[int]) -> Any:
    values: list[Any] = []
    at = values.__getitem__
    for node in nodes:
        if type(node) is not list:
            values.append(node)
            continue
        tag, *fields = node
        if tag in _LEAVES:
            value = _LEAVES[tag](*fields)
        elif tag in _COLLECTIONS:
            value = _COLLECTIONS[tag](map(at, fields))
        elif tag in _MAPPINGS:
            value = _MAPPINGS[tag](zip(map(at, fields[0]), map(at, fields[1]), strict=True))
        elif tag in _TENSORS:
            value = rebuild_tensor(parts[fields[0]], _TENSORS[tag], fields[1], at(fields[2]))
        elif tag in _RANGES:
            value = _RANGES[tag](*map(at, fields))
        elif tag == "transposed":
            value = np.transpose(at(fields[0]), fields[1])
        elif tag == "objects":
            value = _objects(fields[0], list(map(at, fields[1:])))
        elif tag in ("part", "transform"):
            value = (parts if tag == "part" else aliases)[fields[0]]
        elif tag in ("scalar", "bytes"):
            value = at(fields[0])[()] if tag == "scalar" else at(fields[0]).tobytes()
        else:
            raise ValueError(f"unknown kind of value: {tag!r}")
        values.append(value)
    return values[-1]
