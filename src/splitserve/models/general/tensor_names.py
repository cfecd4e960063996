"""Gives a checkpoint's tensors the names that the model has for them."""

import re

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming

from splitserve.core.errors import StartupError
from splitserve.models.general.skeleton import Skeleton, is_within

_OTHER_MODALITY = re.compile(r"(^|[._])(vision|visual|vit|audio|projector|connector)[._]")
_PREDICTS_AHEAD = re.compile(r"(^|\.)mtp(_layers)?\.")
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
        name = stored
        for renaming in self._renamings:
            name, _ = renaming.rename_source_key(name)
        name = _STEP_EXPERTS.sub(r".mlp.experts.\1", name)
        for converter in self._others:
            converted, matched = converter.rename_source_key(name)
            if matched and self._is_known(converted):
                steps = ", ".join(type(operation).__name__ for operation in converter.operations)
                raise StartupError(f"{stored} needs converting ({steps}), which is not supported")
        prefixed = f"{self._skeleton.model.base_model_prefix}.{name}"
        for candidate in (name, prefixed, stored):
            if self._is_known(candidate):
                return candidate
        if self._unused.search(name) or self._unused.search(stored):
            return None
        if self._skeleton.is_multimodal and self._skeleton.is_text(name):
            return name
        is_tower = _OTHER_MODALITY.search(name) or any(is_within(name, t) for t in self._towers)
        return None if is_tower and self._skeleton.has_stored_towers else name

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
