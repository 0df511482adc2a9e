"""One file of the cache. It is whole when it gets its name and never changes, which is all that NFS and Lustre need.

Format 1: `_PREFIX`; the header, which is compressed JSON; the small blocks of memory; and the large ones, each from a
page's start, so that it can be mapped. Runs of zeros, as most of a label is, are left as holes.
"""

import contextlib
import json
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from safeddp.data.cache.disk import codec
from safeddp.data.cache.storage import LARGE, block_of
from safeddp.data.transport.serialize import Block, lay_out, parts_over
from safeddp.system import temporary
from safeddp.system.memfd import MemFile

VERSION = 1
_MAGIC = b"safeddp cache\n"
_PREFIX = struct.Struct(f"<{len(_MAGIC)}sHQQ")  # with the version, the header's length and the file's
_ALIGNMENT = 65536  # the largest size of a page
_HOLE = 16384


class Damaged(Exception):
    """The file is missing, or is not an entry as it was written."""


class Encoded(NamedTuple):
    header: bytes
    blocks: list[Block]
    starts: list[int]
    size: int


def _places(header_size: int, sizes: Sequence[int]) -> tuple[list[int], int]:
    starts, end = [0] * len(sizes), _PREFIX.size + header_size
    for index in sorted(range(len(sizes)), key=lambda index: sizes[index] >= LARGE):
        starts[index] = end + -end % (_ALIGNMENT if sizes[index] >= LARGE else 1)
        end = starts[index] + sizes[index]
    return starts, end


def encode(item: object, aliases: Mapping[int, int]) -> Encoded:
    encoder = codec.Encoder(aliases)
    encoder.add(item)
    layouts, blocks = lay_out(encoder.parts)
    named = [(block, codec.name_of_dtype(dtype), *rest) for block, dtype, *rest in layouts]
    sizes = [each.size for each in blocks]
    header = zlib.compress(json.dumps([encoder.nodes, named, sizes], separators=(",", ":")).encode())
    return Encoded(header, blocks, *_places(len(header), sizes))


def _runs(data: np.ndarray) -> list[tuple[int, int]]:
    """Return the ranges that are not holes."""
    whole = len(data) // _HOLE * _HOLE
    is_used = np.r_[False, data[:whole].view(np.uint64).reshape(-1, _HOLE // 8).any(axis=1), True, False]
    edges = np.minimum(np.flatnonzero(np.diff(is_used)) * _HOLE, len(data)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _publish(written: Path, path: Path, replaces: bool) -> None:
    """A rename would take a good entry from under its readers on other nodes, if another job has just written it."""
    try:
        (os.replace if replaces else os.link)(written, path)
    except FileExistsError:
        pass
    except OSError:  # some file systems have no hard links
        os.replace(written, path)


def write(path: Path, entry: Encoded, replaces: bool = False) -> int:
    """Return the space that it takes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    written, used = temporary.beside(path), 0
    try:
        with open(written, "xb") as file:
            file.write(_PREFIX.pack(_MAGIC, VERSION, len(entry.header), entry.size) + entry.header)
            for block, start in zip(entry.blocks, entry.starts, strict=True):
                data = np.frombuffer(block.view(), np.uint8)
                for first, end in _runs(data):
                    file.seek(start + first)
                    used += file.write(data[first:end].data)
            file.truncate(entry.size)
            file.flush()
            os.fsync(file.fileno())
            used = max(used, 512 * os.fstat(file.fileno()).st_blocks)
        _publish(written, path, replaces)
    finally:
        with contextlib.suppress(OSError):
            written.unlink()
    return used


def _read(file: MemFile, aliases: Sequence[int]) -> Any:
    magic, version, header_size, size = _PREFIX.unpack(os.pread(file.fd, _PREFIX.size, 0))
    if (magic, version) != (_MAGIC, VERSION):
        raise ValueError(f"it is not in format {VERSION}")
    if size != (actual := os.fstat(file.fd).st_size) or header_size > size:
        raise ValueError(f"it has {actual} bytes of {size}")
    nodes, layouts, sizes = json.loads(zlib.decompress(file.read(_PREFIX.size, header_size).data))
    starts, end = _places(header_size, sizes)
    if end != size or min(sizes, default=0) < 0:
        raise ValueError("its header does not fit it")
    blocks = [block_of(file, *each) for each in zip(starts, sizes, strict=True)]
    typed = [(block, codec.dtype_named(dtype), *rest) for block, dtype, *rest in layouts]
    return codec.decode(nodes, parts_over(typed, blocks), aliases)


def read(path: str | Path, aliases: Sequence[int] = ()) -> Any:
    """Return the item as the caller's own. Its large arrays are mapped copy-on-write, and hold no descriptor."""
    try:
        with contextlib.closing(MemFile(os.open(path, os.O_RDONLY))) as file:
            return _read(file, aliases)
    except FileNotFoundError as error:
        raise Damaged("it is missing") from error
    except (ValueError, LookupError, TypeError, RuntimeError, EOFError, struct.error, zlib.error) as error:
        raise Damaged(str(error)) from error
