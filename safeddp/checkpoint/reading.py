"""Reading a torch file onto the CPU without running code from it."""

import os
import pickle
import re
from pathlib import Path
from typing import Any

import torch

from safeddp.errors import CheckpointError


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise CheckpointError(f"Expected a file's path, but got a {type(path).__name__}. The path comes first.")
    return Path(path).expanduser()


def read(path: Path, trust: bool = False) -> Any:
    if path.is_dir():
        raise CheckpointError(f"{path} is a folder. Name a file in it.")
    if not path.exists():
        raise CheckpointError(f"{path} does not exist (the working directory is {Path.cwd()}).")
    try:
        return torch.load(path, map_location="cpu", weights_only=not trust)
    except Exception as error:
        refused = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if refused:
            raise CheckpointError(
                f"{path} holds a {refused[1]}, and loading that could run code. If you trust the file, read it with "
                "load_checkpoint(path, trust=True)."
            ) from None
        raise CheckpointError(f"{path} cannot be read as a torch file: {type(error).__name__}: {error}") from error
