"""Finds one expert's matrix, whether a checkpoint stores the experts apart or fused."""

from dataclasses import dataclass

from torch import Tensor

from splitserve.core.errors import StartupError
from splitserve.models.tensor_files import ModuleTensors, TensorFiles

_APART = {"gate": ("gate_proj", "w1"), "up": ("up_proj", "w3"), "down": ("down_proj", "w2")}
_GATE_AND_UP = ("gate_up_proj", "input_linear")
_ALONE = {"gate": ("gate_proj",), "up": ("up_proj",), "down": ("down_proj", "output_linear")}
_VALUES = ("weight", "weight_packed", "qweight", "blocks")
_NEVER_TRANSPOSED = ("blocks", "scales")  # gpt-oss packs along the inputs


@dataclass(frozen=True, kw_only=True)
class FusedLayout:
    """What the names of fused tensors do not tell, nor a square one's shape."""

    is_transposed: bool | None = False  # [experts, inputs, outputs]; None if both are published
    is_interleaved: bool = False  # gate's outputs are the even ones, and up's the odd ones


STACKED = FusedLayout()  # [experts, outputs, inputs], with all of gate's outputs before up's
_LAYOUTS = {
    "gpt_oss": FusedLayout(is_transposed=True, is_interleaved=True),
    "llama4": FusedLayout(is_transposed=True),
    "qwen3_vl_moe": FusedLayout(is_transposed=None),
}


def fused_layout(model_type: str) -> FusedLayout:
    return _LAYOUTS.get(model_type.removesuffix("_text"), STACKED)


class _FusedTensors(ModuleTensors):
    """One expert's slice of each tensor, which then reads as a module of its own."""

    def __init__(self, files: TensorFiles, module: str, index: int, is_transposed: bool) -> None:
        super().__init__(files, module)
        self._index = index
        self._is_transposed = is_transposed

    def name(self, suffix: str) -> str:
        """Of a module's tensor, or a parameter: gate_up_proj, with gate_up_proj_scale_inv."""
        endings = f".{suffix}", f"_{suffix}", f"_{suffix}".removeprefix("_weight")
        names = [self.module + ending for ending in endings]
        return next((name for name in names if name in self.files), names[-1])

    def take_any(self, suffix: str) -> Tensor:
        fused = self.files.take_any(self.name(suffix), is_stack=True)
        if "scale" in suffix and fused.numel() == 1:  # all the experts share it
            return fused.reshape(fused.shape[1:])
        if fused.dim() == 0 or len(fused) <= self._index:
            raise StartupError(f"{self.name(suffix)} has no expert {self._index}")
        own = fused[self._index]
        is_turned = self._is_transposed and own.dim() == 2 and suffix not in _NEVER_TRANSPOSED
        return own.T if is_turned else own


@dataclass(frozen=True)
class ExpertMatrix:
    tensors: ModuleTensors
    shape: tuple[int, int]  # of the stored matrix, which may have both gate and up
    own: range  # the rows of it that were asked for

    def rows(self, part: slice) -> slice:
        rows = self.own[part]
        return slice(rows.start, rows.stop, rows.step)


def find_expert(
    files: TensorFiles,
    module: str,
    index: int,
    projection: str,
    shape: tuple[int, int],
    layout: FusedLayout,
) -> ExpertMatrix:
    outputs, inputs = shape
    for name in _APART[projection]:
        apart = ModuleTensors(files, f"{module}.{index}.{name}")
        if apart.first_of(*_VALUES):
            return ExpertMatrix(apart, shape, range(outputs))
    is_transposed = layout.is_transposed
    if is_transposed is None:
        hidden, width = shape if projection == "down" else shape[::-1]
        is_transposed = _is_transposed(files, module, hidden, width)
    names = _ALONE[projection] + (() if projection == "down" else _GATE_AND_UP)
    for parent in (module, module.removesuffix(".experts")):  # Granite and Step have no such level
        for name in names:
            fused = _FusedTensors(files, f"{parent}.{name}", index, is_transposed)
            if not fused.first_of(*_VALUES):
                continue
            if name not in _GATE_AND_UP:
                return ExpertMatrix(fused, shape, range(outputs))
            half = int(projection == "up")
            own = range(half * outputs, (half + 1) * outputs)
            fused.has_halves = not layout.is_interleaved
            if layout.is_interleaved:
                own = range(half, 2 * outputs, 2)
            return ExpertMatrix(fused, (2 * outputs, inputs), own)
    raise StartupError(f"the checkpoint has no {projection} weights for expert {index} of {module}")


def _is_transposed(files: TensorFiles, module: str, hidden: int, width: int) -> bool:
    """Gate and up together cannot be square if down is, so one of the two tells."""
    name, outputs = ("gate_up_proj", 2 * width) if hidden == width else ("down_proj", hidden)
    fused = _FusedTensors(files, f"{module}.{name}", 0, is_transposed=False)
    if not fused.has("weight"):
        return False
    values = fused.take_any("weight")
    if not values.is_floating_point():  # two inputs in a byte could make either square
        raise StartupError(f"{fused.name('weight')} is packed, so its shape does not tell its axes")
    return len(values) != outputs
