"""The tensors in a checkpoint's safetensors files, mapped so that only what is touched is read."""

import copy
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from splitserve.core.errors import StartupError
from splitserve.models.weight_checks import tensor_names, weight_files

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# A file's pages stay in the resident size while it is open. Each opening parses its whole header,
# though, and a checkpoint of quantised experts has tens of thousands of tensors.
_BYTES_BEFORE_REOPENING = 128 << 20


class TensorFiles:
    """Sharded or not."""

    def __init__(self, folder: Path) -> None:
        self.places: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name there
        self.taken: set[str] = set()
        self._open: dict[Path, Any] = {}
        self._mapped_bytes = 0
        for path in (folder / shard for shard in weight_files(folder)):
            self.places.update({name: (path, name) for name in tensor_names(path)})

    def renamed(self, mapping: Callable[[str], str | None]) -> "TensorFiles":
        view = copy.copy(self)
        view.places, view.taken, view._open = {}, set(), {}
        for name, place in self.places.items():
            if (new := mapping(name)) is None:
                continue
            if new in view.places:
                raise StartupError(f"the checkpoint has both {view.places[new][1]} and {name}")
            view.places[new] = place
        return view

    @property
    def names(self) -> Collection[str]:
        return self.places.keys()

    def __contains__(self, name: str) -> bool:
        return name in self.places

    def take(self, name: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
        """A tensor that the model needs, which must have one of these dtypes and shapes."""
        return checked(name, self.take_any(name), dtypes, shapes)

    def take_any(self, name: str, is_stack: bool = False) -> Tensor:
        if name not in self.places:
            raise StartupError(f"the checkpoint has no tensor {name}")
        self.taken.add(name)
        return self.mapped(name, is_stack)

    def mapped(self, name: str, is_stack: bool = False) -> Tensor:
        """Only the pages that are touched are read. It must not be written to.

        Of a stack of experts, the caller touches only one.
        """
        from safetensors import safe_open  # the GPU check runs without it

        path, stored = self.places[name]
        if path not in self._open:
            self._open[path] = safe_open(path, "pt")
        tensor: Tensor = self._open[path].get_tensor(stored)
        self._mapped_bytes += tensor[:1].nbytes if is_stack and tensor.dim() else tensor.nbytes
        if self._mapped_bytes > _BYTES_BEFORE_REOPENING:
            self._open, self._mapped_bytes = {}, 0
        return tensor


class ModuleTensors:
    """One linear module's tensors, by the last part of their names: weight, weight_scale, bias."""

    has_halves = False  # its outputs are gate's and then up's

    def __init__(self, files: TensorFiles, module: str) -> None:
        self.files = files
        self.module = module

    def name(self, suffix: str) -> str:
        return f"{self.module}.{suffix}"

    def has(self, suffix: str) -> bool:
        return self.name(suffix) in self.files

    def first_of(self, *suffixes: str) -> str | None:
        return next(filter(self.has, suffixes), None)

    def take(
        self, suffix: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]
    ) -> Tensor:
        return checked(self.name(suffix), self.take_any(suffix), dtypes, shapes)

    def take_any(self, suffix: str) -> Tensor:
        return self.files.take_any(self.name(suffix))


def checked(
    name: str, tensor: Tensor, dtypes: Collection[torch.dtype], shapes: tuple[tuple[int, ...], ...]
) -> Tensor:
    if tensor.shape not in shapes:
        raise StartupError(f"{name} is {tuple(tensor.shape)}; config.json implies {shapes[0]}")
    if tensor.dtype not in dtypes:
        expected = " or ".join(map(str, dtypes))
        raise StartupError(f"{name} is {tensor.dtype}; config.json implies {expected}")
    return tensor
