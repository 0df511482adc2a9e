"""Replacing a file so that it is whole at every moment."""

import os
import secrets
from pathlib import Path
from typing import Any

import torch

from safeddp.errors import CheckpointError


def write(path: Path, content: Any) -> None:
    path = path.resolve()  # replace what a link points to, not the link
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(temporary, "xb") as file:
                torch.save(content, file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"{path} cannot be written, and is as it was: {error}") from error
