"""Reads a model's files, and names what a clone, a copy or a download left in their place."""

import json
import os
from pathlib import Path
from typing import Any

from splitserve.core.errors import StartupError

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def is_listed(path: Path) -> bool:
    """Unlike `exists`, true of a dangling link, which must not pass for a file left out."""
    return os.path.lexists(path)


def require_content(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except FileNotFoundError:
        if not path.is_symlink():
            raise StartupError(f"{path} does not exist") from None
        raise StartupError(
            f"{path} is a link to {path.readlink()}, which does not exist; "
            "copy the folder with its links resolved (cp -rL), or download it again"
        ) from None
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    if not start:
        raise StartupError(f"{path} is empty; download it again")
    if start == _LFS_POINTER:
        raise StartupError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def read_json(path: Path) -> dict[str, Any]:
    require_content(path)
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"cannot read {path}: expected a JSON object")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if is_listed(path) else {}
