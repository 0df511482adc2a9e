"""Having the kernel read just the pages of a mapped file that a view touches. Left alone, it reads far more."""

import ctypes
import mmap

import numpy as np

_madvise, _mincore = ctypes.CDLL(None).madvise, ctypes.CDLL(None).mincore
_mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_SMALL_GAP = 4 * mmap.PAGESIZE  # which is quicker to read than to skip
_MOST = 128 * 1024  # that one call is sure to read; the kernel stops at the device's read-ahead size


def spans(
    shape: tuple[int, ...], strides: tuple[int, ...], item_size: int, gap: int = _SMALL_GAP
) -> tuple[list[int], int]:
    """Return the offsets and the common length of byte ranges that cover an array. The strides are in bytes."""
    offsets, length = np.zeros(1, np.int64), item_size
    for stride, size in sorted((stride, size) for stride, size in zip(strides, shape, strict=True) if size > 1):
        if len(offsets) == 1 and stride - length <= gap:
            length += (size - 1) * stride
        else:
            offsets = (np.arange(size)[:, None] * stride + offsets).ravel()
    return offsets.tolist(), length


def _is_in_memory(address: int) -> bool:
    flag = ctypes.c_char()
    return _mincore(address - address % mmap.PAGESIZE, 1, ctypes.byref(flag)) == 0 and bool(flag)


def prefetch(address: int, shape: tuple[int, ...], strides: tuple[int, ...], item_size: int, may_write: bool) -> None:
    """This does not wait, so the disk gets all requests at once. It is advice, so a failure does no harm.

    Linux tells which pages are in memory only for a file that this user `may_write`.
    """
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    middle = sum(size // 2 * stride for size, stride in zip(shape, strides, strict=True))
    if may_write and all(_is_in_memory(address + each) for each in (0, middle, last)):
        return
    offsets, length = spans(shape, strides, item_size)
    for offset in offsets:
        first, end = (address + offset) // mmap.PAGESIZE * mmap.PAGESIZE, address + offset + length
        for start in range(first, end, _MOST):
            _madvise(start, min(_MOST, end - start), mmap.MADV_WILLNEED)
