"""Gives the model its weights from a checkpoint, plain or quantised."""

import copy
import hashlib
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from splitserve.core.errors import StartupError
from splitserve.models.formats import StoredMatrix
from splitserve.models.quantisation import Quantisation, is_router
from splitserve.models.quantised import Quantised, Weight, take_columns, take_rows, to_int8
from splitserve.models.stored_experts import STACKED, FusedLayout, find_expert
from splitserve.models.tensor_files import FLOATS, ModuleTensors, TensorFiles
from splitserve.models.weight_checks import check_tensor_names

ALL = slice(None)
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
# What is quantised as it is computed, activations and KV, gets its scales then.
_UNUSED = re.compile(
    r"\.(inv_freq|(input|output|activation|q|k|v|kv|prob)_(scale|zero_point)|input_global_scale"
    r"|\w+_proj_(input|output|activation)_scale)$"
)
_INTEGERS = (torch.int64, torch.int32, torch.bool)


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
    def __init__(
        self, folder: Path, quantisation: Quantisation | None = None, unpack_on: str = "cpu"
    ) -> None:
        self._files, self._unpack_on = TensorFiles(folder), unpack_on
        is_at_load = quantisation is not None and quantisation.method == "int8"
        self._stored = None if is_at_load else quantisation
        self._at_load = quantisation if is_at_load else None
        # For matrices that the kernels join: the first one's module, dtype and order of inputs.
        self._joined: dict[str, tuple[str, torch.dtype | None, bytes]] | None = {}
        check_tensor_names(self._files.names, self._stored is not None)

    def renamed(self, mapping: Callable[[str], str | None]) -> "SafetensorsWeights":
        """A view with each tensor under `mapping`'s name for it, or left out if that is None.

        It is for the general path, which joins no matrices, so they need not be quantised alike.
        """
        view = copy.copy(self)
        view._files, view._joined = self._files.renamed(mapping), None
        return view

    @property
    def names(self) -> Collection[str]:
        return self._files.names

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __call__(self, name: str, *shape: int) -> Weight:
        if len(shape) == 2:
            return self.matrix(name, (shape[0], shape[1]), ALL, ALL)
        return self._files.take(name, FLOATS, shape)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """One that is never quantised, of floats or integers. It maps the file, so copy it."""
        return self._files.take(name, (*FLOATS, *_INTEGERS), shape)

    def matrix(
        self, name: str, shape: tuple[int, int], rows: slice = ALL, columns: slice = ALL
    ) -> Weight:
        if not name.endswith(".weight"):  # a parameter that is not a linear module's
            return self._files.take(name, FLOATS, shape)[rows, columns]
        tensors = ModuleTensors(self._files, name.removesuffix(".weight"))
        return self._read(tensors, shape, rows, columns)

    def expert(
        self,
        module: str,
        index: int,
        projection: str,
        shape: tuple[int, int],
        rows: slice = ALL,
        columns: slice = ALL,
        layout: FusedLayout = STACKED,
    ) -> Weight:
        """The "gate", "up" or "down" matrix of one of the experts in `module`, however stored."""
        found = find_expert(self._files, module, index, projection, shape, layout)
        return self._read(found.tensors, found.shape, found.rows(rows), columns)

    def expert_bias(
        self,
        module: str,
        index: int,
        projection: str,
        shape: tuple[int, int],
        layout: FusedLayout = STACKED,
    ) -> Tensor | None:
        """For the matrix of that shape, if the checkpoint has one."""
        found = find_expert(self._files, module, index, projection, shape, layout)
        if not found.tensors.has("bias"):
            return None
        return found.tensors.take("bias", FLOATS, found.shape[:1])[found.rows(ALL)]

    def _read(
        self, tensors: ModuleTensors, shape: tuple[int, int], rows: slice, columns: slice
    ) -> Weight:
        if self._stored:
            weight = StoredMatrix(tensors, self._stored, *shape, self._unpack_on).read(
                rows, columns
            )
            self._refuse_unlike(tensors.module, weight)
            if weight:
                return weight
        plain = tensors.take("weight", FLOATS, shape)[rows]
        if not self._at_load or is_router(tensors.module):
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
        from splitserve.models.tensor_hashes import hash_tensors  # the GPU check needs no filelock

        places = [self._files.places[name] for name in self._significant()]
        wanted: dict[Path, list[str]] = {}
        for path, stored_name in places:
            wanted.setdefault(path, []).append(stored_name)
        hashes = hash_tensors(wanted)
        joined = "".join(hashes[path][stored_name] for path, stored_name in places)
        return hashlib.sha256(bytes.fromhex(joined)).hexdigest()

    def _significant(self) -> list[str]:
        def is_unused(name: str) -> bool:
            if name == _HEAD and _EMBEDDING in self._files:  # some tied checkpoints store it twice
                head, embedding = self._files.mapped(name), self._files.mapped(_EMBEDDING)
                return head.dtype in FLOATS and torch.equal(head, embedding)
            if name.endswith(".bias"):  # AutoGPTQ gave one of zeros to every layer
                return not self._files.mapped(name).any()
            return bool(_UNUSED.search(name)) and name not in self._files.taken

        return [name for name in sorted(self._files.names) if not is_unused(name)]

    def _refuse_unlike(self, module: str, weight: Quantised | None) -> None:
        """The kernels store q, k and v as one matrix, and so gate and up, and all the experts."""
        if self._joined is None:
            return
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
