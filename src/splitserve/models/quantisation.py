"""How a model's weights are quantised, as far as its configuration tells."""

import dataclasses
import json
import re
from dataclasses import dataclass, field

GROUP_STEP = 16  # the kernels take groups of any multiple of this
_FINGERPRINTED = (
    *("method", "bits", "group", "is_reordered"),
    *("covers_tables", "block_rows", "has_zeros", "zero_offset"),
)
_TABLE = re.compile(r"(^|\.)(lm_head|embed_tokens\w*|embeddings)$")
_ROUTER = re.compile(r"\.(gate|router|router\.\w+|shared_expert_gate)$")


@dataclass(frozen=True, kw_only=True)
class Quantisation:
    method: str  # a checkpoint's `quant_method`, or "int8" for weights quantised at load
    bits: int
    group: int | None = None  # the inputs that share a scale; None is all of them
    is_reordered: bool = False  # a group's inputs do not lie side by side
    covers_tables: bool = False  # the embedding and the head are quantised too
    block_rows: int = 1  # the outputs that share a group's scale in the checkpoint
    has_zeros: bool = False  # compressed-tensors stores zero points only if it says so
    zero_offset: int = 0  # GPTQ's first format stores each zero point less 1
    is_fp4: bool = False
    fp8: "Quantisation | None" = None  # the form of the modules that an FP4 checkpoint has in FP8
    # For estimates only, since the tensors tell each module's form. Each is a regular expression
    # that finds modules by name, and their form, where None is plain. The first that matches holds.
    modules: "tuple[tuple[str, Quantisation | None], ...]" = field(
        default=(), compare=False, repr=False
    )

    @property
    def has_tuned_kernels(self) -> bool:
        """If not, only the general path runs it."""
        return not self.is_fp4

    @property
    def weight_bytes(self) -> float:
        """In memory, with a weight's share of its group's scale."""
        scale_bytes = 1 if self.is_fp4 else 4
        return self.bits / 8 + (scale_bytes / self.group if self.group else 0)

    @property
    def fingerprint(self) -> str:
        """Cached blocks are found by it, so it must never change for a checkpoint."""
        return json.dumps({name: getattr(self, name) for name in _FINGERPRINTED})

    def module_weight_bytes(self, module: str, value_bytes: float) -> float:
        """An estimate of the bytes of one weight of a linear module, or of a layer's experts."""
        if is_router(module) or (_TABLE.search(module) and not self.covers_tables):
            return value_bytes
        form = next((form for name, form in self.modules if re.search(name, module)), self)
        return form.weight_bytes if form else value_bytes

    def except_for(self, *modules: "tuple[str, Quantisation | None]") -> "Quantisation":
        return dataclasses.replace(self, modules=(*modules, *self.modules))


INT8_AT_LOAD = Quantisation(method="int8", bits=8, group=128, covers_tables=True)


def is_router(module: str) -> bool:
    """Quantisers leave these plain, because rounding would change which experts they pick."""
    return bool(_ROUTER.search(module))
