"""Taking an object apart into a pickle and the blocks of memory that its tensors and arrays use, and back."""

import ctypes
import io
import pickle
from collections.abc import Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from operator import methodcaller
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from safeddp.utils.meta_tensors import is_meta_tensor
from safeddp.utils.pickling import is_from_cell

SMALL = 16 * 1024  # bytes, below which nothing is worth special care
TINY = 256  # bytes, up to which a tensor or array travels as plain bytes; a batch's metadata has about a hundred
_DTYPES = {torch.from_numpy(np.empty(0, name)).dtype: name for name in ("?", "u1", "i1", "i2", "i4", "i8", "f4", "f8")}


class Block(NamedTuple):
    address: int
    size: int
    owner: Any  # keeps the memory alive

    def view(self) -> memoryview:
        return memoryview((ctypes.c_char * self.size).from_address(self.address) if self.size else b"")


class StoragePart(NamedTuple):
    """The owner of a block that lies in a tensor's own storage."""

    tensor: torch.Tensor  # one of those that use it
    start: int


class Packed(NamedTuple):
    """`layouts` holds, for each tensor or array, its block, dtype and shape, then its strides and offset or order."""

    pickle: bytes
    layouts: list[tuple[Any, ...]]


def _part(index: int) -> Any:
    """Stands in the pickle for a tensor or array. `unpack` replaces it."""
    raise pickle.UnpicklingError("only safeddp.data.transport.serialize.unpack can read this")


def rebuild_tensor(
    plain: torch.Tensor, kind: type, requires_grad: bool, attributes: dict[str, Any] | None
) -> torch.Tensor:
    tensor: torch.Tensor = torch.Tensor._make_subclass(kind, plain, requires_grad)
    if attributes is not None:
        tensor.__dict__ = attributes
    return tensor


def tensor_over(memory: np.ndarray) -> torch.Tensor:
    """Return a tensor that uses `memory`, and keeps it for as long as its storage lives.

    Sharing a tensor, as a queue does, moves its storage to other memory, while its numpy views still use the old one.
    """
    tensor = torch.from_numpy(memory)
    tensor.untyped_storage()._safeddp_memory = memory  # type: ignore[attr-defined]
    return tensor


def as_transposed(array: np.ndarray) -> tuple[np.ndarray, list[int]] | None:
    """If a copy would be in neither C's order nor Fortran's, return one in C's, and the axes that turn it back.

    MONAI cuts views from a contiguous array and copies from any other, so the order changes in-place results.
    """
    if array.flags.forc or (like := np.empty_like(array)).flags.c_contiguous:
        return None
    axes = np.argsort(np.negative(like.strides), kind="stable")
    return np.ascontiguousarray(array.transpose(axes)), np.argsort(axes).tolist()


class _Pickler(ForkingPickler):
    """multiprocessing's pickler, but memory that nobody shared on purpose goes out of band, as a Block."""

    def __init__(self, file: io.BytesIO, protocol: int = pickle.DEFAULT_PROTOCOL) -> None:
        super().__init__(file, protocol)
        self._keeps_read_only = protocol >= 5  # as stock's does from Python 3.14 on
        self.parts: list[Any] = []

    def _out_of_band(self, part: object) -> Any:
        self.parts.append(part)
        return _part, (len(self.parts) - 1,)

    def _copies(self, storage: torch.UntypedStorage) -> bool:
        return not storage.is_shared()

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is torch.Tensor:
            if not (is_ordinary(obj) and self._copies(obj.untyped_storage())):
                return NotImplemented
            if obj.requires_grad:
                return rebuild_tensor, (obj.detach(), kind, True, None)
            return self._out_of_band(obj.resolve_conj().resolve_neg())
        if kind is np.ndarray:
            raw = obj.dtype.isnative and not obj.dtype.hasobject  # numpy's own pickling swaps the others' bytes
            raw = raw and (obj.flags.writeable or not self._keeps_read_only)
            return self._out_of_band(obj) if raw and obj.nbytes > SMALL else NotImplemented
        if kind is torch.UntypedStorage:  # of a sparse tensor, or of a subclass that pickles itself
            if obj.device.type != "cpu" or not self._copies(obj):
                return NotImplemented
            return methodcaller("untyped_storage"), (torch.empty(0, dtype=torch.uint8, device="cpu").set_(obj),)
        if kind.__name__ == "MetaTensor" and is_meta_tensor(obj):
            with torch._C.DisableTorchFunctionSubclass():
                if obj.is_cpu:
                    return rebuild_tensor, (obj.detach(), kind, obj.requires_grad, obj.__dict__)
        elif is_from_cell(obj):
            return pickle.loads, (cloudpickle.dumps(obj),)
        return NotImplemented


class _CachePickler(_Pickler):
    """For an object that will be unpacked many times, and so can share nothing."""

    def __init__(self, file: io.BytesIO, aliases: Mapping[int, int]) -> None:
        super().__init__(file, 4)  # so that each item is writable, as CacheDataset's copy is
        self._aliases = aliases

    def _copies(self, storage: torch.UntypedStorage) -> bool:
        return True

    def persistent_id(self, obj: object) -> int | None:
        return self._aliases.get(obj) if type(obj) is int else None

    def reducer_override(self, obj: object) -> Any:
        if type(obj) is np.ndarray:
            if transposed := as_transposed(obj):
                return np.transpose, transposed
            if obj.nbytes <= TINY and obj.dtype.kind in "biuf" and obj.dtype.isnative and obj.flags.c_contiguous:
                return np.ndarray, (obj.shape, obj.dtype, bytearray(obj.tobytes()))  # quicker to read than numpy's own
        elif isinstance(obj, torch.Tensor):
            with torch._C.DisableTorchFunctionSubclass():
                if not obj.is_cpu:
                    raise ValueError(f"a tensor is on {obj.device}. Move it there after the first random transform")
                if type(obj) is torch.Tensor and vars(obj):
                    return rebuild_tensor, (obj.detach(), torch.Tensor, obj.requires_grad, vars(obj))
                if isinstance(obj, torch.nn.Parameter):
                    return rebuild_tensor, (obj.data, type(obj), obj.requires_grad, vars(obj))
        return super().reducer_override(obj)


def is_ordinary(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_leaf
        and not (tensor.is_nested or tensor.is_quantized)
    )


def pack(
    obj: object, aliases: Mapping[int, int] | None = None, *, in_place: bool = False
) -> tuple[Packed, list[Block]]:
    """With `aliases` the result can be kept, and each number among them is looked up anew by `unpack`.

    With `in_place`, each tensor's block is its own memory, never a compact copy.
    """
    file = io.BytesIO()
    pickler = _Pickler(file) if aliases is None else _CachePickler(file, aliases)
    pickler.dump(obj)
    layouts, blocks = lay_out(pickler.parts, in_place, inlines=not in_place)
    return Packed(file.getvalue(), layouts), blocks


def lay_out(
    parts: Sequence[Any], in_place: bool = False, inlines: bool = False
) -> tuple[list[tuple[Any, ...]], list[Block]]:
    """Return the layouts of plain tensors and arrays, as `Packed` holds them, and their blocks.

    With `inlines`, a tiny tensor that has its storage to itself gets no block: its layout holds the bytes.
    """
    layouts: list[Any] = [None] * len(parts)
    blocks: list[Block] = []
    storages: dict[tuple[int, int], list[tuple[int, torch.Tensor]]] = {}
    for index, part in enumerate(parts):
        if isinstance(part, np.ndarray):
            order = "F" if part.flags.fnc else "C"
            array = np.asarray(part, order=order)  # type: ignore[call-overload]
            layouts[index] = (len(blocks), array.dtype, array.shape, order)
            blocks.append(Block(array.ctypes.data, array.nbytes, array))
        else:
            storage = part.untyped_storage()
            storages.setdefault((storage.data_ptr(), storage.nbytes()), []).append((index, part))
    for (address, size), tensors in storages.items():
        index, tensor = tensors[0]
        if inlines and len(tensors) == 1 and 0 < size <= TINY and tensor.dtype in _DTYPES and tensor.nbytes == size:
            layouts[index] = (ctypes.string_at(address, size), _DTYPES[tensor.dtype], *_geometry(tensor))
            continue
        for block, members in _blocks_of(address, size, tensors, in_place):
            for index, tensor in members:
                skipped = (block.address - tensor.untyped_storage().data_ptr()) // tensor.element_size()
                offset = max(tensor.storage_offset() - skipped, 0)
                layouts[index] = (len(blocks), tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)
            blocks.append(block)
    return layouts, blocks


def _geometry(tensor: torch.Tensor) -> tuple[tuple[int, ...], int, list[int]]:
    """Return the shape, the offset and the strides, as numpy takes them."""
    size = tensor.element_size()
    return tuple(tensor.shape), int(tensor.storage_offset()) * size, [each * size for each in tensor.stride()]


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the range of its storage's bytes that a tensor reaches."""
    if tensor.numel() == 0:
        return 0, 0
    first = int(tensor.storage_offset())
    last = first + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.element_size(), (last + 1) * tensor.element_size()


def _blocks_of(address: int, size: int, tensors: list[Any], in_place: bool) -> list[tuple[Block, list[Any]]]:
    """Choose what to send of one storage: all of it, unless its tensors are small views, as of a whole dataset."""
    if size <= SMALL or size <= 2 * sum(tensor.nbytes for _, tensor in tensors):
        return [(Block(address, size, StoragePart(tensors[0][1], 0)), tensors)]
    runs: list[list[Any]] = []  # start, stop, members; tensors that may overlap stay together, and so stay aliased
    for (start, stop), member in sorted(((_extent(each[1]), each) for each in tensors), key=lambda pair: pair[0]):
        if runs and start < runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], stop)
            runs[-1][2].append(member)
        else:
            runs.append([start - start % 16, stop, [member]])  # a multiple of every element size
    result = []
    for start, stop, members in runs:
        index, tensor = members[0]
        if not in_place and len(members) == 1 and stop - start > max(SMALL, 2 * tensor.nbytes):  # a crop, mostly gaps
            dense = tensor.clone()
            result.append((Block(dense.data_ptr(), dense.nbytes, dense), [(index, dense)]))
        else:
            result.append((Block(address + start, stop - start, StoragePart(tensor, start)), members))
    return result


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, parts: list[Any], aliases: Sequence[int]) -> None:
        super().__init__(io.BytesIO(data))
        self._parts, self._aliases = parts, aliases

    def persistent_load(self, alias: int) -> int:
        return self._aliases[alias]

    def find_class(self, module: str, name: str) -> Any:
        return self._parts.__getitem__ if (module, name) == (__name__, "_part") else super().find_class(module, name)


def unpack(packed: Packed, blocks: Sequence[np.ndarray], aliases: Sequence[int] = ()) -> Any:
    """Put the object together again with no copy. Each block stays alive for as long as anything uses it."""
    return _Unpickler(packed.pickle, parts_over(packed.layouts, blocks), aliases).load()


def parts_over(layouts: Sequence[tuple[Any, ...]], blocks: Sequence[np.ndarray]) -> list[Any]:
    bytes_of = [tensor_over(block) for block in blocks]
    parts: list[Any] = []
    for block, dtype, shape, *rest in layouts:
        if type(block) is bytes:
            parts.append(tensor_over(np.ndarray(shape, dtype, bytearray(block), *rest)))
        elif isinstance(dtype, np.dtype):
            # Through the tensor: a view made by numpy would hold the block's base, and let the block itself go.
            parts.append(np.ndarray(shape, dtype, bytes_of[block].numpy().data, order=rest[0]))
        else:
            storage = bytes_of[block].untyped_storage()
            parts.append(torch.empty(0, dtype=dtype, device="cpu").set_(storage, rest[1], shape, rest[0]))
    return parts
