"""The tensors in a checkpoint's safetensors files, sharded or not."""

import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from splitserve.core.errors import StartupError
from splitserve.models.spec import weight_files
from splitserve.models.weight_checks import tensor_names

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# A file's pages stay in the resident size while it is open. Each opening parses its whole header,
# though, and a checkpoint of quantised experts has tens of thousands of tensors.
_BYTES_BEFORE_REOPENING = 128 << 20


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self.paths: dict[str, Path] = {}
        self.taken: set[str] = set()
        self._open: dict[Path, Any] = {}
        self._mapped_bytes = 0
        self._lock = threading.Lock()
        for shard in weight_files(folder):
            self.paths.update(dict.fromkeys(tensor_names(folder / shard), folder / shard))

    def __contains__(self, name: str) -> bool:
        return name in self.paths

    def take(
        self, name: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]
    ) -> torch.Tensor:
        """A tensor that the model needs, which must have one of these dtypes and shapes."""
        if name not in self.paths:
            raise StartupError(f"the checkpoint has no tensor {name}")
        tensor = self.mapped(name)
        if tensor.shape not in shapes:
            raise StartupError(f"{name} is {tuple(tensor.shape)}; config.json implies {shapes[0]}")
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(str, dtypes))
            raise StartupError(f"{name} is {tensor.dtype}; config.json implies {expected}")
        self.taken.add(name)
        return tensor

    def mapped(self, name: str) -> torch.Tensor:
        """Only the pages that are touched are read. It must not be written to."""
        from safetensors import safe_open  # the GPU check runs without it

        path = self.paths[name]
        with self._lock:
            if path not in self._open:
                self._open[path] = safe_open(path, "pt")
            tensor: torch.Tensor = self._open[path].get_tensor(name)
            self._mapped_bytes += tensor.nbytes
            if self._mapped_bytes > _BYTES_BEFORE_REOPENING:
                self._open, self._mapped_bytes = {}, 0
        return tensor
