"""The tensors of a draft head that is published apart from its model."""

import pickle
import re
from collections.abc import Callable, Collection
from pathlib import Path

import torch
from torch import Tensor

from splitserve.core.errors import StartupError
from splitserve.core.model_files import require_content
from splitserve.models.tensor_files import FLOATS, checked
from splitserve.models.weight_checks import head_file, tensor_names

_EMBEDDING = re.compile(r"((model|backbone|language_model)\.)*(embed_tokens|embeddings)\.weight")


class HeadTensors:
    """A `Weights`. The first heads of each kind were published only as PyTorch's pickles."""

    def __init__(self, folder: Path, rename: Callable[[str], str]) -> None:
        self._path = head_file(folder)
        self._tensors = {rename(name): tensor for name, tensor in _read(self._path).items()}
        self._unread = set(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __call__(self, name: str, *shape: int) -> Tensor:
        return checked(name, self.take(name), FLOATS, (shape,))

    def take(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise StartupError(f"{self._path} has no tensor {name}")
        self._unread.discard(name)
        return self._tensors[name]

    def add(self, name: str, tensor: Tensor) -> None:
        self._tensors[name] = tensor

    def token_ids(self, name: str, count: int) -> Tensor:
        return checked(name, self.take(name), (torch.int64, torch.int32), ((count,),)).long()

    def refuse_unread(self, unused: Collection[str] = ()) -> None:
        if unread := self._unread.difference(unused):
            raise StartupError(f"the tensor {min(unread)} in {self._path} is not supported")


def embedding_name(names: Collection[str]) -> str:
    """What a model's checkpoint calls its table of tokens."""
    if not (name := min(filter(_EMBEDDING.fullmatch, names), default=None)):
        raise StartupError("the draft head shares the model's embed_tokens, and it has none")
    return name


def refuse_unknown_tokens(name: str, ids: Tensor, vocab_size: int) -> None:
    if not 0 <= ids.min() <= ids.max() < vocab_size:
        raise StartupError(f"{name} names tokens outside the vocabulary of {vocab_size:,}")


def _read(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file  # the GPU check runs without it

        tensor_names(path)  # which explains a damaged file
        return load_file(path)
    require_content(path)
    try:
        stored = torch.load(path, "cpu", weights_only=True)  # runs none of the file's code
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError):
        stored = None
    if not isinstance(stored, dict) or not all(isinstance(t, Tensor) for t in stored.values()):
        raise StartupError(f"{path} is cut short or damaged, or holds more than named tensors")
    return stored
