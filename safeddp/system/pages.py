"""Having the kernel read just the pages of a mapped file that a view touches. Left alone, it reads far more."""

import ctypes
import mmap

import numpy as np

_madvise, _mincore = ctypes.CDLL(None).madvise, ctypes.CDLL(None).mincore
_mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_SMALL_GAP = 4 * mmap.PAGESIZE  # which is quicker to read than to skip
_MOST = 128 * 1024  # that one call is sure to read; the kernel stops at the device's read-ahead size


def spans(shape: tuple[int, ...], strides: tuple[int, ...], item_size: int) -> tuple[list[int], int]:
    """Return the offsets and the common length of byte ranges that cover an array. The strides are in bytes."""
    offsets, length = np.zeros(1, np.int64), item_size
    for stride, size in sorted((stride, size) for stride, size in zip(strides, shape, strict=True) if size > 1):
        if len(offsets) == 1 and stride - length <= _SMALL_GAP:
            length += (size - 1) * stride
        else:
            offsets = (np.arange(size)[:, None] * stride + offsets).ravel()
    return offsets.tolist(), length


def _is_in_memory(start: int, length: int) -> bool:
    length += start % mmap.PAGESIZE
    flags = ctypes.create_string_buffer(-(-length // mmap.PAGESIZE))
    return _mincore(start - start % mmap.PAGESIZE, length, flags) == 0 and 0 not in flags.raw


def prefetch(address: int, shape: tuple[int, ...], strides: tuple[int, ...], item_size: int, may_write: bool) -> None:
    """This does not wait, so the disk gets all requests at once. It is advice, so a failure does no harm.

    Linux tells which pages are in memory only for a file that this user `may_write`.
    """
    offsets, length = spans(shape, strides, item_size)
    some = {offsets[0], offsets[len(offsets) // 2], offsets[-1]}
    if may_write and all(_is_in_memory(address + each, length) for each in some):
        return
    for offset in offsets:
        first, end = (address + offset) // mmap.PAGESIZE * mmap.PAGESIZE, address + offset + length
        for start in range(first, end, _MOST):
            _madvise(start, min(_MOST, end - start), mmap.MADV_WILLNEED)
