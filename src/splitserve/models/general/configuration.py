"""Turns `config.json` into transformers' configuration, with none of a checkpoint's own code."""

import copy
import functools
import importlib
import inspect
import re
from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto

from splitserve.core.errors import StartupError, unsupported
from splitserve.models.config_keys import require_positive

# Names that transformers does not know, for architectures that it has.
_SAME_TYPES = {"deepseek_ref": "deepseek_v4", "kimi_k2": "deepseek_v3", "mimo": "qwen2"}
_SAME_TYPES |= {"minimax_m3": "minimax_m3_vl_text"}
_SAME_CLASSES = {"mimo": "qwen2", "minimaxm3": "minimaxm3vl", "step3p7flash": "step3p7"}
# Built without their towers, which need other packages. transformers renames the text's tensors.
_TEXT_TYPES = {"gemma3n": "gemma3n_text"}
_GENERATES = re.compile(r"(.+?)(ForCausalLM|ForConditionalGeneration|LMHeadModel)")
_NOT_PASSED_ON = (
    *("auto_map", "compression_config", "quantization_config"),
    # These may name code on the hub.
    *("attn_implementation", "_attn_implementation"),
    *("experts_implementation", "_experts_implementation"),
)
_POSITIVE = (
    *("vocab_size", "hidden_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads"),
)
_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


def read_config(stored: Mapping[str, Any]) -> Any:
    """A new one, which the caller may change."""
    name = stored.get("model_type")
    model_type = _SAME_TYPES.get(name, name) if isinstance(name, str) else None
    if model_type is None or model_type not in CONFIG_MAPPING:
        raise StartupError(
            f"model_type {name!r} is not supported: transformers has no code for it, "
            "and a checkpoint's own code is never run"
        )
    if model_type in _TEXT_TYPES:
        return read_config({**text_keys(stored), "model_type": _TEXT_TYPES[model_type]})
    for key in _POSITIVE:  # before transformers divides by them
        if isinstance(value := text_keys(stored).get(key), int):
            require_positive(key, value)
    given = _passed_on(PreTrainedConfig._decode_special_floats(dict(stored)))  # such as Infinity
    del given["model_type"]
    has_parts = "text_config" in CONFIG_MAPPING[model_type].sub_configs
    if has_parts and "text_config" not in given and "hidden_size" in given:
        given["text_config"] = _passed_on(given)  # or transformers may take its own defaults
        given["text_config"].pop("vision_config", None)
    try:
        config = AutoConfig.for_model(model_type, **given)
    except Exception as error:
        raise StartupError(f"its config.json is not valid: {one_line(error)}") from error
    if config.is_encoder_decoder:
        raise StartupError(f"{name} is an encoder-decoder model, and only decoders are supported")
    for part in (config, config.get_text_config()):
        for key in _OUTPUTS:
            if getattr(part, key, False):
                setattr(part, key, False)
    return config


def text_keys(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    text = stored.get("text_config")
    return text if isinstance(text, dict) else stored


def model_class(config: Any) -> Any:
    """Of a multimodal checkpoint, the whole model's: it alone knows the stored tensors' names."""
    mappings: list[Any] = [
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,  # Mistral 4's text model is only here
    ]
    if config.get_text_config() is not config:
        mappings.reverse()
    found = next((mapping[type(config)] for mapping in mappings if type(config) in mapping), None)
    if found is None:
        raise StartupError(f"{config.model_type} is not a model that generates text")
    stated = config.architectures
    families = map(_family, stated) if isinstance(stated, list) else ()
    if stated and _family(found.__name__) not in families:
        raise unsupported("architectures", stated, found.__name__)
    return found


def modelling_words(config: Any) -> frozenset[str]:
    """Every name in the code of the text model. A key that is not there is never read by it."""
    text, bodies = type(config.get_text_config()), modeling_auto.MODEL_MAPPING
    return _words((bodies[text] if text in bodies else model_class(config)).__module__)


def configuration_words(text: Any) -> frozenset[str]:
    files = {each.__module__ for each in type(text).__mro__}
    return frozenset().union(*(_words(file) for file in files if ".models." in file))


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


@functools.cache
def _words(module: str) -> frozenset[str]:
    code = re.sub(r'(?s)""".*?"""|# [^\n]*', "", inspect.getsource(importlib.import_module(module)))
    return frozenset(re.findall(r"\w+", code))


def _passed_on(section: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, because transformers writes to what it is given."""
    return {
        key: _passed_on(value) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in section.items()
        if key not in _NOT_PASSED_ON
    }


def _family(class_name: object) -> str | None:
    """`KimiK25ForConditionalGeneration` and `Kimi_K25ForCausalLM` are of one."""
    if not (found := _GENERATES.fullmatch(str(class_name))):
        return None
    stem = found[1].replace("_", "").lower().removesuffix("text")
    return _SAME_CLASSES.get(stem, stem)
