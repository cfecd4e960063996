"""Gives the model its weights from a checkpoint, plain or quantised."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import torch

from splitserve.core.errors import StartupError
from splitserve.models.formats import FLOATS, StoredMatrix, TensorFiles
from splitserve.models.quantisation import Quantisation
from splitserve.models.quantised import Quantised, Weight, take_columns, take_rows, to_int8
from splitserve.models.weight_checks import check_tensor_names

ALL = slice(None)
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
# What is quantised as it is computed, activations and KV, gets its scales then.
_UNUSED = re.compile(r"\.(inv_freq|(input|output|activation|q|k|v|kv|prob)_(scale|zero_point))$")


class Weights(Protocol):
    def __call__(self, name: str, *shape: int) -> Weight:
        """The tensor of that name, in its stored dtype. Kernels copy what they keep."""


def read_part(
    weights: Weights, name: str, shape: tuple[int, int], rows: slice = ALL, columns: slice = ALL
) -> Weight:
    """A rank's share of a matrix. Of a checkpoint's, the rest is not unpacked or quantised."""
    if isinstance(weights, SafetensorsWeights):
        return weights.matrix(name, shape, rows, columns)
    return take_columns(take_rows(weights(name, *shape), rows), columns)


class SafetensorsWeights:
    def __init__(self, folder: Path, quantisation: Quantisation | None = None) -> None:
        self._files = TensorFiles(folder)
        is_at_load = quantisation is not None and quantisation.method == "int8"
        self._stored = None if is_at_load else quantisation
        self._at_load = quantisation if is_at_load else None
        # For matrices that the kernels join: the first one's module, dtype and order of inputs.
        self._joined: dict[str, tuple[str, torch.dtype | None, bytes]] = {}
        check_tensor_names(self._files.paths, self._stored is not None)

    def __call__(self, name: str, *shape: int) -> Weight:
        if len(shape) == 2:
            return self.matrix(name, (shape[0], shape[1]), ALL, ALL)
        return self._files.take(name, FLOATS, shape)

    def matrix(self, name: str, shape: tuple[int, int], rows: slice, columns: slice) -> Weight:
        module = name.removesuffix(".weight")
        if self._stored:
            weight = StoredMatrix(self._files, self._stored, module, *shape).read(rows, columns)
            self._refuse_unlike(module, weight)
            if weight:
                return weight
        plain = self._files.take(name, FLOATS, shape)[rows]
        if not self._at_load or module.endswith(".gate"):  # a router's rounding changes its picks
            return plain[:, columns]
        # Whole groups, so that every number of ranks has the same weights.
        group = self._at_load.group or shape[1]
        start, stop, _ = columns.indices(shape[1])
        first = start - start % group
        covering = to_int8(plain[:, first : stop + -stop % group], group)
        return take_columns(covering, slice(start - first, stop - first))

    def refuse_unread(self) -> None:
        """A tensor that the model never asked for means that it is some other model.

        The first rank can tell: it reads every tensor, but for the other ranks' experts.
        """
        read = set(map(_any_expert, self._files.taken))
        for name in self._significant():
            if _any_expert(name) in read:
                continue
            if name == _HEAD:
                raise StartupError(f"tie_word_embeddings is set, but {name} is not the embedding")
            raise StartupError(f"the checkpoint's tensor {name} is not supported")

    def digest(self) -> str:
        """A hash of every tensor that counts, the same on any rank and however they are sharded."""

        def of_tensor(name: str) -> bytes:
            content = self._files.mapped(name).flatten().view(torch.uint8)
            return hashlib.sha256(content.numpy().data).digest()

        with ThreadPoolExecutor(8) as threads:
            hashes = b"".join(threads.map(of_tensor, self._significant()))
        return hashlib.sha256(hashes).hexdigest()

    def _significant(self) -> list[str]:
        def is_unused(name: str) -> bool:
            if name == _HEAD and _EMBEDDING in self._files:  # some tied checkpoints store it twice
                head, embedding = self._files.mapped(name), self._files.mapped(_EMBEDDING)
                return head.dtype in FLOATS and torch.equal(head, embedding)
            if name.endswith(".bias"):  # AutoGPTQ gave one of zeros to every layer
                return not self._files.mapped(name).any()
            return bool(_UNUSED.search(name))

        return [name for name in sorted(self._files.paths) if not is_unused(name)]

    def _refuse_unlike(self, module: str, weight: Quantised | None) -> None:
        """The kernels store q, k and v as one matrix, and so gate and up, and all the experts."""
        joined = re.sub(r"\b[kv]_proj", "q_proj", _any_expert(module))
        joined = joined.replace("up_proj", "gate_proj").replace(".w3", ".w1")
        kind = weight.values.dtype if weight else None
        order = weight.order.numpy().tobytes() if weight and weight.order is not None else b""
        first, first_kind, first_order = self._joined.setdefault(joined, (module, kind, order))
        if kind != first_kind:
            difference = "are not quantised alike"
        elif order != first_order:
            difference = "order their inputs differently"
        else:
            return
        raise StartupError(
            f"{first} and {module} {difference}; q, k and v must agree, as must gate and up, "
            "and all the experts of a layer"
        )


def _any_expert(name: str) -> str:
    return re.sub(r"experts\.\d+", "experts", name)
