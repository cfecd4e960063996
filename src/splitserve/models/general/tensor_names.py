"""Gives a checkpoint's tensors the names that the model has for them."""

import re

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming

from splitserve.core.errors import StartupError
from splitserve.models.general.skeleton import Skeleton, is_linear, is_within

_OTHER_MODALITY = re.compile(r"(^|[._])(vision|visual|vit|audio|projector|connector)[._]")
_PREDICTS_AHEAD = re.compile(r"(^|\.)mtp(_layers)?\.")
# GPT-2, GPT-J, GPT-NeoX and CodeGen were published with their causal masks.
_STORED_MASK = re.compile(r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$")
_LAYERS_AHEAD = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")
_STEP_EXPERTS = re.compile(r"\.moe\.((gate|up|down)_proj)")  # transformers joins them as it renames


class TensorNames:
    def __init__(self, skeleton: Skeleton) -> None:
        self._skeleton = skeleton
        model, text = skeleton.model, skeleton.text_config
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._joins = [each for each in converters if _is_join(each)]
        self._others = [each for each in converters if not _is_join(each) and not _stacks(each)]
        self._modules = {name for name, _ in skeleton.modules()}
        self._tensors = set(skeleton.tensors())
        self._towers = [
            name
            for name, _ in model.named_modules()
            if not skeleton.is_text(name) and not is_within(skeleton.decoder, name)
        ]
        # Layers that predict further tokens are stored after the model's own.
        ahead = max(getattr(text, key, 0) or 0 for key in _LAYERS_AHEAD)
        unused = [rf"(^|\.)layers\.{text.num_hidden_layers + i}\." for i in range(ahead)]
        unused += model._keys_to_ignore_on_load_unexpected or ()
        self._unused = re.compile("|".join([_PREDICTS_AHEAD.pattern, *unused]))

    def __call__(self, stored: str) -> str | None:
        """None for a tensor that is no part of the text model."""
        if _STORED_MASK.search(stored):
            return None
        name = stored
        for renaming in self._renamings:
            name, _ = renaming.rename_source_key(name)
        name = _STEP_EXPERTS.sub(r".mlp.experts.\1", name)
        prefixed = f"{self._skeleton.model.base_model_prefix}.{name}"
        for candidate in (name, prefixed, stored):
            if self._is_known(candidate):
                return candidate
        if name in self._skeleton.not_text or any(map(self._unused.search, (name, stored))):
            return None
        if self._skeleton.is_multimodal and self._skeleton.is_text(name):
            return name
        is_tower = _OTHER_MODALITY.search(name) or any(is_within(name, t) for t in self._towers)
        return None if is_tower and self._skeleton.has_stored_towers else name

    def refuse_conversions(self) -> None:
        """Of those that transformers makes, we stack experts, and join what is not linear."""
        linears = [f"{name}.weight" for name, m in self._skeleton.modules() if is_linear(m)]
        for converters, names in ((self._others, self._tensors), (self._joins, linears)):
            for converter in converters:
                target = re.compile(converter.target_patterns[0] + r"\b")
                if any(map(target.search, self._skeleton.not_text)):
                    continue  # a tower's, whose layers may be named as the text's are
                if name := min(filter(target.search, names), default=None):
                    steps = ", ".join(type(step).__name__ for step in converter.operations)
                    raise StartupError(
                        f"its {name} is stored in a form that needs converting ({steps}), "
                        "which is not supported"
                    )

    def parts(self, name: str) -> list[str]:
        """The tensors that transformers joins into this one, along its first axis."""
        for join in self._joins:
            if name.endswith(target := join.target_patterns[0]):
                return [name.removesuffix(target) + source for source in join.source_patterns]
        return [name]

    def _is_known(self, name: str) -> bool:
        """A quantised layer has tensors of other names, and so has each of a layer's experts."""
        module = re.sub(r"(?<=\.experts)\.\d+\..*|\.\w+$", "", name)
        return name in self._tensors or ("." in module and module in self._modules)


def _is_join(converter: WeightConverter) -> bool:
    operations = [(type(op).__name__, getattr(op, "dim", 0)) for op in converter.operations]
    return operations == [("Concatenate", 0)]


def _stacks(converter: WeightConverter) -> bool:
    """Whether it only brings experts into one tensor. We read them as they are stored."""
    operations = {type(operation).__name__ for operation in converter.operations}
    is_plain = operations <= {"Concatenate", "MergeModulelist", "Transpose"}
    return is_plain and "experts" in converter.target_patterns[0]
