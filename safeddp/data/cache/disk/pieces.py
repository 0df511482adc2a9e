"""Reading only the parts of an entry's volumes that a crop uses, where the file cannot be mapped."""

import os
from collections.abc import Collection

import numpy as np

from safeddp.system import pages
from safeddp.system.memfd import MemFile

_CHUNK = 2**16
_GAP = 2**20  # which a network file system reads in less time than another request takes


class Pieces:
    """The volumes under `keys` hold zeros until `fetch` has read a part of them. The file is open while this lives."""

    def __init__(self, keys: Collection[object]) -> None:
        self.keys = keys
        self.blocks: list[tuple[np.ndarray, int, np.ndarray]] = []  # each with its start, and which chunks were read

    def reserve(self, file: MemFile, start: int, size: int) -> np.ndarray:
        if not self.blocks:
            self._file = MemFile(os.dup(file.fd))
        self.blocks.append((np.zeros(size, np.uint8), start, np.zeros(-(size // -_CHUNK), bool)))
        return self.blocks[-1][0]

    def fetch(self, address: int, shape: tuple[int, ...], strides: tuple[int, ...], item_size: int) -> None:
        for memory, start, is_read in self.blocks:
            if 0 <= (first := address - memory.ctypes.data) < len(memory):
                offsets, length = pages.spans(shape, strides, item_size, _GAP)
                is_wanted = np.zeros_like(is_read)
                for offset in offsets:
                    is_wanted[(first + offset) // _CHUNK : (first + offset + length - 1) // _CHUNK + 1] = True
                edges = (np.flatnonzero(np.diff(np.r_[False, is_wanted & ~is_read, False])) * _CHUNK).tolist()
                for begin, end in zip(edges[::2], edges[1::2], strict=True):
                    self._file.read_into(memory[begin:end], start + begin)
                is_read |= is_wanted
