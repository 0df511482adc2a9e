"""A case's result as bytes that run no code: a line of JSON in the disk cache's terms, and then its arrays."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from safeddp.data.cache.disk import codec
from safeddp.errors import SafeDDPError
from safeddp.utils.meta_tensors import as_bytes

_OUT = "\\u0000out\\u0000"  # stands for the folder, which may be moved


def _quoted(folder: Path) -> str:
    return json.dumps(str(folder))[1:-1]


def _bytes_of(part: Any) -> bytes:
    return (as_bytes(part).numpy() if isinstance(part, torch.Tensor) else part).tobytes()


def encode(result: object, folder: Path, out: Path) -> bytes:
    encoder = codec.Encoder({})
    try:
        encoder.add(result)
    except codec.Unsupported as error:
        raise SafeDDPError(
            f"result{error.place} is a {error.kind.__qualname__}, which cannot be stored. With out=, return plain "
            "values, paths, dates, arrays and tensors, in dicts, lists and tuples."
        ) from None
    layouts = [(codec.name_of_dtype(each.dtype), each.shape) for each in encoder.parts]
    head = json.dumps([encoder.nodes, layouts]).replace(_quoted(folder), _OUT)
    head = head.replace(f"{_quoted(folder.relative_to(out))}/", "")  # of a relative path
    return b"".join([head.encode(), b"\n", *map(_bytes_of, encoder.parts)])


def decode(data: bytes, out: Path) -> Any:
    head, _, rest = data.partition(b"\n")
    nodes, layouts = json.loads(head.decode().replace(_OUT, _quoted(out)))
    parts: list[Any] = []
    start = 0
    for name, shape in layouts:
        dtype = codec.dtype_named(name)
        raw = np.frombuffer(rest, np.uint8, math.prod(shape) * dtype.itemsize, start).copy()
        if isinstance(dtype, np.dtype):
            parts.append(np.ndarray(shape, dtype, raw))
        else:
            parts.append(torch.from_numpy(raw).view(dtype).view(shape) if len(raw) else torch.empty(shape, dtype=dtype))
        start += len(raw)
    return codec.decode(nodes, parts, [])
