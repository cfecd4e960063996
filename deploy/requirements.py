"""Writes each image's requirements, from pyproject.toml and constraints.txt, into a folder."""

import sys
import tomllib
from pathlib import Path

WORKERS_ONLY = ("torch", "numba", "nixl-cu13")


def requirement_files(root: Path) -> dict[str, str]:
    pyproject = tomllib.loads((root / "pyproject.toml").read_text())
    required = pyproject["project"]["dependencies"]
    files = {
        "constraints.txt": (root / "constraints.txt").read_text().splitlines(),
        "build.txt": pyproject["build-system"]["requires"],
        "router.txt": [line for line in required if not line.startswith(WORKERS_ONLY)],
        "worker-cpu.txt": required,
        "worker-cuda.txt": required + pyproject["project"]["optional-dependencies"]["recurrent"],
    }
    return {name: "".join(f"{line}\n" for line in lines) for name, lines in files.items()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    for name, text in requirement_files(Path()).items():
        (folder / name).write_text(text)
