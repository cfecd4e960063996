"""How each quantiser lays out a matrix in a checkpoint's tensors."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from splitserve.core.errors import StartupError
from splitserve.models.fp4_formats import SCALE_SUFFIXES, read_fp4
from splitserve.models.quantisation import Quantisation
from splitserve.models.quantised import Quantised, take_columns, unpack_nibbles
from splitserve.models.tensor_files import FLOATS, ModuleTensors

_WORDS = (torch.int32,)
_BYTES = (torch.float8_e4m3fn, torch.int8)
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of eight outputs lies


@dataclass(frozen=True)
class _Parts:
    values: Callable[[slice, slice], Tensor]  # of these rows and columns; unsigned if packed
    scales: Tensor  # [blocks of outputs, groups]
    zeros: Tensor | None = None  # uint8 [outputs, groups], if the values are packed
    order: Tensor | None = None
    blocks: Tensor | None = None  # [outputs]: each one's row of `scales`, if rows are shared


@dataclass(frozen=True)
class StoredMatrix:
    """Finds one quantised matrix's values, scales and zero points."""

    tensors: ModuleTensors
    form: Quantisation
    outputs: int
    inputs: int
    device: str = "cpu"  # where packed values are unpacked and left; a GPU is far faster at it

    def read(self, rows: slice, columns: slice) -> Quantised | None:
        """None if the checkpoint left it plain. No value outside the part is unpacked."""
        if self.form.is_fp4:
            if fp4 := read_fp4(self.tensors, (self.outputs, self.inputs), rows, columns):
                return fp4
            fp8 = self.form.fp8
            return dataclasses.replace(self, form=fp8).read(rows, columns) if fp8 else None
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
        blocks = (torch.arange(self.outputs) if parts.blocks is None else parts.blocks)[rows]
        scales = parts.scales.index_select(0, blocks).float()
        outline = torch.empty(len(blocks), self.inputs, device="meta")
        zeros = None if zeros is None else zeros[rows]
        part = take_columns(Quantised(outline, scales, self._group, zeros, parts.order), columns)
        assert isinstance(part, Quantised)
        zeros = None if part.zeros is None else part.zeros.to(values.device)
        return Quantised(values, part.scales.to(values.device), part.group, zeros, part.order)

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
        suffix = self.tensors.first_of(*SCALE_SUFFIXES)
        if suffix == "scale" and self.tensors.take_any("weight").dtype in FLOATS:
            return None  # the name is also that of some modules' own parameter
        return self._bytes(suffix) if suffix else None

    def _awq(self) -> _Parts:
        """Transposed, with the outputs packed in an order of its own."""
        words = self._take("qweight", _WORDS, (self.inputs, self._words(self.outputs))).T
        zeros = self._take("qzeros", _WORDS, (self._groups, self._words(self.outputs))).T
        return _Parts(
            lambda rows, columns: self._unpack(
                words[:, columns], 0, rows, _AWQ_PLACES, self.device
            ),
            self._take("scales", FLOATS, (self._groups, self.outputs)).T,
            self._unpack(zeros, 0, slice(None), _AWQ_PLACES),
        )

    def _gptq(self) -> _Parts:
        """Transposed, with the values packed along the inputs and the zeros along the outputs."""
        words = self._take("qweight", _WORDS, (self._words(self.inputs), self.outputs)).T
        zeros = self._take("qzeros", _WORDS, (self._groups, self._words(self.outputs))).T
        # The offset is added to whole words, as GPTQModel subtracted it: a 0 borrows from the next.
        zeros = zeros + self.form.zero_offset * (0x11111111 if self.form.bits == 4 else 0x01010101)
        return _Parts(
            lambda rows, columns: self._unpack(words[rows], 1, columns, device=self.device),
            self._take("scales", FLOATS, (self._groups, self.outputs)).T,
            self._unpack(zeros, 0, slice(None)),
            self._order("g_idx"),
        )

    def _packed(self) -> _Parts:
        """Of compressed-tensors, which packs signed numbers with half of their range added."""
        words = self._take("weight_packed", _WORDS, (self.outputs, self._words(self.inputs)))
        if self._has("weight_shape"):
            self._take("weight_shape", (torch.int64, torch.int32), (2,))
        scales, blocks = self._scales("weight_scale")
        middle = 1 << (self.form.bits - 1)
        zeros = torch.full((self.outputs, self._groups), middle, dtype=torch.uint8)
        if self.form.has_zeros or self._has("weight_zero_point"):
            shapes = (self._words(self.outputs), self._groups), tuple(zeros.shape), (1,)
            stored = self._take("weight_zero_point", (torch.int32, torch.int8), *shapes)
            is_packed = stored.dtype == torch.int32  # early releases did not pack them
            zeros[:] = self._unpack(stored, 0, slice(None)) if is_packed else stored.int() + middle
        return _Parts(
            lambda rows, columns: self._unpack(words[rows], 1, columns, device=self.device),
            scales,
            zeros,
            self._order("weight_g_idx"),
            blocks,
        )

    def _bytes(self, scale_suffix: str) -> _Parts:
        """FP8 or int8. In spite of its name, `weight_scale_inv` multiplies as well."""
        values = self._take("weight", _BYTES, (self.outputs, self.inputs))
        if self._has("weight_zero_point"):
            self._require_symmetry(self.tensors.take_any("weight_zero_point").float() == 0)
        scales, blocks = self._scales(scale_suffix)
        return _Parts(
            lambda rows, columns: values[rows, columns],
            scales,
            order=self._order("weight_g_idx"),
            blocks=blocks,
        )

    def _scales(self, suffix: str) -> tuple[Tensor, Tensor]:
        """Of blocks, groups, rows or the whole matrix, and each output's row of them."""
        dtypes = (*FLOATS, torch.float8_e8m0fnu, torch.uint8)
        outputs, half = torch.arange(self.outputs), self.outputs // 2
        shapes: list[tuple[int, ...]]
        if self.form.group:
            rows = self.form.block_rows
            shapes, blocks = [(-(-self.outputs // rows), self._groups)], outputs // rows
            # Gate and up may have been quantised before they were fused, or after.
            if self.tensors.has_halves and half % rows:
                shapes.append((2 * -(-half // rows), self._groups))
            scales = self._take(suffix, dtypes, *shapes)
            if shapes[1:] == shapes[:1]:
                raise StartupError(
                    f"{self.tensors.name(suffix)} does not tell whether a block of {rows} outputs "
                    "spans gate and up; use a checkpoint that stores the experts apart"
                )
            if scales.shape != shapes[0]:
                blocks = outputs % half // rows + outputs // half * (len(scales) // 2)
        else:
            shapes = [(self.outputs, 1), (self.outputs,), (1, 1), (1,), ()]
            shapes += [(2, 1)] if self.tensors.has_halves else []
            scales = self._take(suffix, dtypes, *shapes).reshape(-1, 1)
            blocks = outputs // (self.outputs // len(scales))
        if scales.dtype == torch.uint8:  # exponents, from before safetensors had their dtype
            scales = scales.view(torch.float8_e8m0fnu)
        return scales, blocks

    def _order(self, suffix: str) -> Tensor | None:
        """The permutation that puts each group's inputs side by side, or None if they are."""
        if not self._has(suffix) and not self.form.is_reordered:
            return None
        groups = self._take(suffix, (torch.int32, torch.int64), (self.inputs,)).long()
        in_order = torch.arange(self.inputs) // self._group
        if torch.equal(groups, in_order) or (groups == -1).all():  # -1: it was never set
            return None
        name = self.tensors.name(suffix)
        ranked, order = groups.sort(stable=True)
        if not torch.equal(ranked, in_order):
            raise StartupError(f"{name} does not put {self._group} inputs in each group")
        if not self.form.is_reordered:
            raise StartupError(f"{name} reorders inputs; config.json sets no desc_act or actorder")
        return order.int()

    def _unpack(
        self, words: Tensor, dim: int, part: slice, places: Sequence[int] = (), device: str = "cpu"
    ) -> Tensor:
        """A part of the outputs (`dim` 0) or inputs (1), packed from a word's low bits upward."""
        bits = self.form.bits
        per_word = 32 // bits
        start, stop, _ = part.indices((self.outputs, self.inputs)[dim])
        words = words.narrow(dim, start // per_word, self._words(stop) - start // per_word)
        words = words.to(device).contiguous()
        if bits == 4 and dim == 1 and not places:  # the commonest, in a quarter of the passes
            return unpack_nibbles(words.view(torch.uint8)).narrow(1, start % per_word, stop - start)
        fields = [(words >> bits * place).to(torch.uint8) for place in places or range(per_word)]
        unpacked = torch.stack(fields, dim + 1).flatten(dim, dim + 1).bitwise_and_((1 << bits) - 1)
        return unpacked.narrow(dim, start % per_word, stop - start)

    def _words(self, values: int) -> int:
        return -(-values * self.form.bits // 32)

    def _require_symmetry(self, is_centred: Tensor) -> None:
        if not is_centred.all():
            raise StartupError(
                f"{self.tensors.module} has zero points; 8-bit weights must be symmetric"
            )

    def _has(self, suffix: str) -> bool:
        return self.tensors.has(suffix)

    def _take(self, suffix: str, dtypes: Sequence[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
        return self.tensors.take(suffix, dtypes, *shapes)
