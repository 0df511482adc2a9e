"""Reading a torch or safetensors file onto the CPU without running code from it, or saying what is wrong with it."""

import collections
import importlib
import os
import pickletools
import re
import struct
import zipfile
from pathlib import Path
from typing import Any

import torch

from safeddp.checkpoint.unpickler import REFUSAL, plain_data_allowed
from safeddp.errors import CheckpointError

TRUNCATED = "is truncated: its download or its writing did not finish. Get it again."
_LEGACY_MAGIC = b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise CheckpointError(f"Expected a file's path, but got a {type(path).__name__}. Check the arguments' order.")
    return Path(path).expanduser()


def _format_of(path: Path) -> str:
    """Return "zip", "legacy" or "safetensors", going by the content, since names say little."""
    try:
        with open(path, "rb") as file:
            head = file.read(512)
    except FileNotFoundError:
        where = "" if path.is_absolute() else f" (the working directory is {Path.cwd()})"
        raise CheckpointError(f"{path} does not exist{where}.") from None
    except IsADirectoryError:
        raise CheckpointError(f"{path} is a folder. Name the checkpoint file in it.") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be opened: {error.strerror}.") from None
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        problem = "is empty: its download or its writing did not finish."
    elif text.startswith(b"version https://git-lfs"):
        problem = "is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
    elif text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<!--")):
        problem = "is an HTML page, which a failed download saves. Get it again, from a direct link."
    elif b"PK\x03\x04".startswith(head[:4]):
        if zipfile.is_zipfile(path):
            return "zip"
        problem = TRUNCATED
    elif head[8:9] == b"{":
        if 8 + struct.unpack_from("<Q", head)[0] <= path.stat().st_size:
            return "safetensors"
        problem = TRUNCATED
    elif _LEGACY_MAGIC in head[:32]:
        return "legacy"
    else:
        problem = f"is neither a torch nor a safetensors file. It begins with {head[:16]!r}."
    raise CheckpointError(f"{path} {problem}")


def _read_safetensors(path: Path, mapped: bool) -> dict[str, torch.Tensor]:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ImportError:
        raise CheckpointError(f"{path} is a safetensors file. To read it, run `pip install safetensors`.") from None
    try:
        tensors = load_file(path, device="cpu")
    except SafetensorError as error:
        incomplete = "incomplete" in str(error).lower()
        raise CheckpointError(f"{path} {TRUNCATED if incomplete else f'is damaged: {error}'}") from error
    return tensors if mapped else {name: tensor.clone() for name, tensor in tensors.items()}


def _can_be_mapped(path: Path) -> bool:
    """Tell whether the tensors lie in a zip file as torch writes them. torch would map compressed bytes too."""
    try:
        with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
            for record in archive.infolist():
                file.seek(record.header_offset + 26)  # the lengths of the name and the padding, which end the header
                start = record.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
                if record.compress_type != zipfile.ZIP_STORED or (record.file_size and start % 64):
                    return False
    except (zipfile.BadZipFile, struct.error):  # torch's own reader decides whether it is damaged
        return False
    return True


def _read_torch(path: Path, trust: bool, mapped: bool) -> Any:
    def load() -> Any:
        # Only a path can be mapped, and torch takes a path that ends in .safetensors for such a file.
        if mapped and path.suffix != ".safetensors" and _can_be_mapped(path):
            return torch.load(path, map_location="cpu", weights_only=not trust, mmap=True)
        with open(path, "rb") as file:
            return torch.load(file, map_location="cpu", weights_only=not trust, mmap=False)

    with plain_data_allowed():
        try:
            return load()
        except Exception as error:
            if not (_refused_class(error) or "").startswith("monai."):
                raise
        importlib.import_module("monai.data.meta_tensor")  # only now, since that takes seconds
        return load()


def _refused_class(error: Exception) -> str | None:
    found = re.search(r"GLOBAL (\S+)|but got <(?:class|enum) '(\S+)'>", str(error))
    return found and (found[1] or found[2])


def _ends_early(path: Path, error: Exception) -> bool:
    """Tell whether a legacy file is cut short: in its five pickles, which this only scans, or after them."""
    with open(path, "rb") as file:
        try:
            for _ in range(5):
                collections.deque(pickletools.genops(file), maxlen=0)
        except ValueError:
            return True
    return "unexpected EOF" in str(error)


def read(path: Path, *, trust: bool = False, mapped: bool = False) -> Any:
    """With `mapped`, tensors may point into the file, which the ranks of a node then share."""
    kind = _format_of(path)
    if kind == "safetensors":
        return _read_safetensors(path, mapped)
    try:
        return _read_torch(path, trust, mapped and kind == "zip")
    except Exception as error:
        refused = None if trust else _refused_class(error)
        if kind == "legacy" and _ends_early(path, error):
            problem = TRUNCATED
        elif "TorchScript" in str(error):
            problem = "is a TorchScript model. If you trust it, use the state_dict() of torch.jit.load(path)."
        elif unsafe := re.search(f"{REFUSAL}(.*)", str(error)):
            problem = f"holds {unsafe[1]} Loading that could run code. If you trust the file, pass trust=True."
        elif refused or "Weights only load failed" in str(error):
            problem = (
                f"holds a {refused or 'pickle that only the full unpickler reads'}, and loading that could run code. "
                "If you trust the file, pass trust=True."
            )
        else:
            problem = f"cannot be read as a torch file: {type(error).__name__}: {error}"
        raise CheckpointError(f"{path} {problem}") from error
