"""Checkpoint formats: safetensors files, and how each quantiser lays out a matrix in them."""

import dataclasses
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from splitserve.core.errors import StartupError
from splitserve.models.quantisation import Quantisation
from splitserve.models.quantised import Quantised, take_columns, take_rows
from splitserve.models.spec import weight_files
from splitserve.models.weight_checks import tensor_names

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_WORDS = (torch.int32,)
_BYTES = (torch.float8_e4m3fn, torch.int8)
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of eight outputs lies
# A file's pages stay in the resident size while it is open. Each opening parses its whole header,
# though, and a checkpoint of quantised experts has tens of thousands of tensors.
_BYTES_BEFORE_REOPENING = 128 << 20


class TensorFiles:
    """The tensors in a checkpoint's safetensors files, sharded or not."""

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

    def take(self, name: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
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

    def mapped(self, name: str) -> Tensor:
        """Only the pages that are touched are read. It must not be written to."""
        from safetensors import safe_open  # the GPU check runs without it

        path = self.paths[name]
        with self._lock:
            if path not in self._open:
                self._open[path] = safe_open(path, "pt")
            tensor: Tensor = self._open[path].get_tensor(name)
            self._mapped_bytes += tensor.nbytes
            if self._mapped_bytes > _BYTES_BEFORE_REOPENING:
                self._open, self._mapped_bytes = {}, 0
        return tensor


@dataclass(frozen=True)
class _Parts:
    values: Callable[[slice, slice], Tensor]  # of these rows and columns; unsigned if packed
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # uint8 [outputs, groups], if the values are packed
    order: Tensor | None = None


@dataclass(frozen=True)
class StoredMatrix:
    """Finds one quantised matrix's values, scales and zero points."""

    files: TensorFiles
    form: Quantisation
    module: str
    outputs: int
    inputs: int

    def read(self, rows: slice, columns: slice) -> Quantised | None:
        """None if the checkpoint left it plain. No value outside the part is unpacked."""
        if not (parts := self._parts()):
            return None
        values = parts.values(rows, columns)
        zeros = parts.zeros
        if self.form.bits == 8 and zeros is not None:
            self._require_symmetry(zeros == 128)
            values = (values ^ 128).view(torch.int8)
            zeros = None
        if parts.order is not None:
            values = values[:, parts.order]
        outline = torch.empty(self.outputs, self.inputs, device="meta")
        whole = Quantised(outline, parts.scales.float(), self._group, zeros, parts.order)
        part = take_columns(take_rows(whole, rows), columns)
        assert isinstance(part, Quantised)
        return dataclasses.replace(part, values=values)

    @property
    def _group(self) -> int:
        return self.form.group or self.inputs

    @property
    def _groups(self) -> int:
        return -(-self.inputs // self._group)

    def _parts(self) -> _Parts | None:
        if self.form.method in ("awq", "gptq"):
            if not self._has("qweight"):
                return None
            return self._awq() if self.form.method == "awq" else self._gptq()
        if self._has("weight_packed"):
            return self._packed()
        return self._bytes() if self._has("weight_scale") or self._has("weight_scale_inv") else None

    def _awq(self) -> _Parts:
        """Transposed, with the outputs packed in an order of its own."""
        words = self._take("qweight", _WORDS, (self.inputs, self._words(self.outputs))).T
        zeros = self._take("qzeros", _WORDS, (self._groups, self._words(self.outputs))).T
        return _Parts(
            lambda rows, columns: self._unpack(words[:, columns], 0, rows, _AWQ_PLACES),
            self._take("scales", FLOATS, (self._groups, self.outputs)).T.contiguous(),
            self._unpack(zeros, 0, slice(None), _AWQ_PLACES),
        )

    def _gptq(self) -> _Parts:
        """Transposed, with the values packed along the inputs and the zeros along the outputs."""
        words = self._take("qweight", _WORDS, (self._words(self.inputs), self.outputs)).T
        zeros = self._take("qzeros", _WORDS, (self._groups, self._words(self.outputs))).T
        # The offset is added to whole words, as GPTQModel subtracted it: a 0 borrows from the next.
        zeros = zeros + self.form.zero_offset * (0x11111111 if self.form.bits == 4 else 0x01010101)
        return _Parts(
            lambda rows, columns: self._unpack(words[rows], 1, columns),
            self._take("scales", FLOATS, (self._groups, self.outputs)).T.contiguous(),
            self._unpack(zeros, 0, slice(None)),
            self._order("g_idx"),
        )

    def _packed(self) -> _Parts:
        """Of compressed-tensors, which packs signed numbers with half of their range added."""
        words = self._take("weight_packed", _WORDS, (self.outputs, self._words(self.inputs)))
        if self._has("weight_shape"):
            self._take("weight_shape", (torch.int64, torch.int32), (2,))
        scales = self._scales("weight_scale")
        middle = 1 << (self.form.bits - 1)
        zeros = torch.full(scales.shape, middle, dtype=torch.uint8)
        if self.form.has_zeros or self._has("weight_zero_point"):
            shapes = (self._words(self.outputs), self._groups), tuple(scales.shape), (1,)
            stored = self._take("weight_zero_point", (torch.int32, torch.int8), *shapes)
            is_packed = stored.dtype == torch.int32  # early releases did not pack them
            zeros[:] = self._unpack(stored, 0, slice(None)) if is_packed else stored.int() + middle
        return _Parts(
            lambda rows, columns: self._unpack(words[rows], 1, columns),
            scales,
            zeros,
            self._order("weight_g_idx"),
        )

    def _bytes(self) -> _Parts:
        """FP8 or int8. In spite of its name, `weight_scale_inv` multiplies as well."""
        values = self._take("weight", _BYTES, (self.outputs, self.inputs))
        if self._has("weight_zero_point"):
            name = f"{self.module}.weight_zero_point"
            self.files.taken.add(name)
            self._require_symmetry(self.files.mapped(name).float() == 0)
        return _Parts(
            lambda rows, columns: values[rows, columns],
            self._scales("weight_scale_inv" if self._has("weight_scale_inv") else "weight_scale"),
            order=self._order("weight_g_idx"),
        )

    def _scales(self, suffix: str) -> Tensor:
        """The scales of blocks, groups, rows or the whole matrix, spread to [outputs, groups]."""
        dtypes = (*FLOATS, torch.float8_e8m0fnu)
        if self.form.group:
            rows = self.form.block_rows
            scales = self._take(suffix, dtypes, (-(-self.outputs // rows), self._groups))
            return scales.float().repeat_interleave(rows, dim=0)[: self.outputs]
        scales = self._take(suffix, dtypes, (self.outputs, 1), (self.outputs,), (1, 1), (1,), ())
        return scales.float().reshape(-1, 1).expand(self.outputs, 1).contiguous()

    def _order(self, suffix: str) -> Tensor | None:
        """The permutation that puts each group's inputs side by side, or None if they are."""
        if not self._has(suffix) and not self.form.is_reordered:
            return None
        groups = self._take(suffix, (torch.int32, torch.int64), (self.inputs,)).long()
        in_order = torch.arange(self.inputs) // self._group
        if torch.equal(groups, in_order) or (groups == -1).all():  # -1: it was never set
            return None
        name = f"{self.module}.{suffix}"
        ranked, order = groups.sort(stable=True)
        if not torch.equal(ranked, in_order):
            raise StartupError(f"{name} does not put {self._group} inputs in each group")
        if not self.form.is_reordered:
            raise StartupError(f"{name} reorders inputs; config.json sets no desc_act or actorder")
        return order.int()

    def _unpack(self, words: Tensor, dim: int, part: slice, places: Sequence[int] = ()) -> Tensor:
        """A part of the outputs (`dim` 0) or inputs (1), packed from a word's low bits upward."""
        bits = self.form.bits
        per_word = 32 // bits
        start, stop, _ = part.indices((self.outputs, self.inputs)[dim])
        words = words.narrow(dim, start // per_word, self._words(stop) - start // per_word)
        words = words.contiguous()
        fields = [(words >> bits * place).to(torch.uint8) for place in places or range(per_word)]
        unpacked = torch.stack(fields, dim + 1).flatten(dim, dim + 1).bitwise_and_((1 << bits) - 1)
        return unpacked.narrow(dim, start % per_word, stop - start)

    def _words(self, values: int) -> int:
        return -(-values * self.form.bits // 32)

    def _require_symmetry(self, is_centred: Tensor) -> None:
        if not is_centred.all():
            raise StartupError(f"{self.module} has zero points; 8-bit weights must be symmetric")

    def _has(self, suffix: str) -> bool:
        return f"{self.module}.{suffix}" in self.files

    def _take(self, suffix: str, dtypes: Sequence[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
        return self.files.take(f"{self.module}.{suffix}", dtypes, *shapes)
