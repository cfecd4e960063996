"""Writes a command's files, and finds out before its work whether it will be able to."""

import os
from collections.abc import Mapping
from pathlib import Path

from splitserve.core.errors import SplitserveError


def check_outputs(inputs: Mapping[str, Path | None], outputs: Mapping[str, Path | None]) -> None:
    """Refuses an output that is unwritable or is another flag's file. The keys are flags."""
    taken = {os.path.realpath(path): flag for flag, path in inputs.items() if path}
    for flag, path in outputs.items():
        if path is None:
            continue
        if (other := taken.setdefault(os.path.realpath(path), flag)) != flag:
            raise SplitserveError(f"{flag} would overwrite {path}, which is also {other}")
        try:
            existed = path.exists()
            path.open("ab").close()
            if not existed:
                path.resolve().unlink()
        except OSError as error:
            raise SplitserveError(f"cannot write {flag} {path}: {error.strerror}") from None


def write_output(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise SplitserveError(f"cannot write {path}: {error.strerror}") from None
