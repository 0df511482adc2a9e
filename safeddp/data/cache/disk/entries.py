"""One file of the cache. It is whole when it gets its name and never changes, which is all that NFS and Lustre need.

Format 2: `_PREFIX`; the header, which is compressed JSON; the small blocks of memory; the large ones, each from a
page's start, so that it can be mapped; and `_END`, which an interrupted copy lacks. Format 1 has no `_END`. Runs of
zeros, as most of a label is, are left as holes.
"""

import contextlib
import errno
import json
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from safeddp.data.cache.disk import codec
from safeddp.data.cache.disk.pieces import Pieces
from safeddp.data.cache.storage import LARGE, block_of
from safeddp.data.transport.serialize import Block, lay_out, parts_over
from safeddp.system import temporary
from safeddp.system.memfd import MemFile

VERSION = 2
# Only these keep a deleted file for its mappings. Elsewhere a page may end in SIGBUS, and costs a request of its own.
LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "overlay", "squashfs", "erofs")
_MAGIC, _END = b"safeddp cache\n", b"end of entry\n"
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


def write(path: Path, entry: Encoded, replaces: bool = False, file_system: str = "") -> int:
    """Return the space that it takes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    written, used = temporary.beside(path), 0
    try:
        with open(written, "xb") as file:
            if file_system == "tmpfs":  # where reading a mapped hole takes its space, or ends in SIGBUS
                os.posix_fallocate(file.fileno(), 0, entry.size + len(_END))
            file.write(_PREFIX.pack(_MAGIC, VERSION, len(entry.header), entry.size + len(_END)) + entry.header)
            for block, start in zip(entry.blocks, entry.starts, strict=True):
                data = np.frombuffer(block.view(), np.uint8)
                for first, end in _runs(data):
                    file.seek(start + first)
                    used += file.write(data[first:end].data)
            file.seek(entry.size)
            file.write(_END)
            file.flush()
            os.fsync(file.fileno())
            used = max(used, 512 * os.fstat(file.fileno()).st_blocks)
        _publish(written, path, replaces)
    finally:
        with contextlib.suppress(OSError):
            written.unlink()
    return used


def _read(file: MemFile, aliases: Sequence[int], file_system: str, pieces: Pieces | None) -> Any:
    magic, version, header_size, size = _PREFIX.unpack(os.pread(file.fd, _PREFIX.size, 0))
    if magic != _MAGIC or not 1 <= version <= VERSION:
        raise ValueError(f"it is not in format {VERSION}")
    if size != (status := os.fstat(file.fd)).st_size or header_size > size:
        raise ValueError(f"it has {status.st_size} bytes of {size}")
    nodes, layouts, sizes = json.loads(zlib.decompress(file.read(_PREFIX.size, header_size).data))
    starts, end = _places(header_size, sizes)
    if min(sizes, default=0) < 0 or end + len(_END) * (version > 1) != size:
        raise ValueError("its header does not fit it")
    if version > 1 and os.pread(file.fd, len(_END), end) != _END:
        raise ValueError("its end is missing")
    if file_system in LOCAL or (file_system == "tmpfs" and 512 * status.st_blocks >= size):
        blocks = [block_of(file, *each) for each in zip(starts, sizes, strict=True)]
    else:
        lone = codec.lone_tensors(nodes, pieces.keys if pieces else ())
        needed = {layout[0] for part, layout in enumerate(layouts) if part not in lone}
        blocks = [
            pieces.reserve(file, *each) if pieces and each[1] >= LARGE and number not in needed else file.read(*each)
            for number, each in enumerate(zip(starts, sizes, strict=True))
        ]
    typed = [(block, codec.dtype_named(dtype), *rest) for block, dtype, *rest in layouts]
    return codec.decode(nodes, parts_over(typed, blocks), aliases)


def read(path: str | Path, aliases: Sequence[int] = (), file_system: str = "", pieces: Pieces | None = None) -> Any:
    """Return the item as the caller's own. On a local disk its large arrays are mapped, and hold no descriptor."""
    for is_last_try in False, True:  # after ESTALE, the name may stand for a good new file
        try:
            with contextlib.closing(MemFile(os.open(path, os.O_RDONLY))) as file:
                return _read(file, aliases, file_system, pieces)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE, errno.EIO):
                raise
            if is_last_try:
                raise Damaged("it is missing" if error.errno == errno.ENOENT else str(error)) from error
            if pieces:
                pieces.blocks.clear()
        except (
            ValueError,
            LookupError,
            TypeError,
            ArithmeticError,
            RuntimeError,
            EOFError,
            struct.error,
            zlib.error,
        ) as error:
            raise Damaged(str(error)) from error
