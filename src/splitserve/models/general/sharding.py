"""Decides what a rank holds. Whatever cannot be split safely, every rank holds and runs whole."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from splitserve.engine.ranks import Ranks
from splitserve.models.general.mixer import Cut, columns, rows
from splitserve.models.general.skeleton import Skeleton, is_linear
from splitserve.models.general.spec import AttentionLayer
from splitserve.models.quantisation import Quantisation

# Torch functions whose every output depends on one place of an MLP's width, and those of no effect.
_BY_ELEMENT = {
    *("add", "clamp", "div", "dropout", "gelu", "mul", "neg", "pow", "radd", "relu", "rmul"),
    *("sigmoid", "silu", "square", "sub", "tanh"),
    *("float", "get", "linear", "to", "type_as"),
}
_QUANTISED_STEP = 32  # inputs are cut at multiples of the largest of FP4's groups
_PLANLESS = {"gpt_oss"}  # split as Llama is, though transformers has no plan for their attention
_LLAMA_PLAN = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "colwise") | {"o_proj": "rowwise"}


def find_mlps(skeleton: Skeleton, functions: Mapping[str, Collection[str]]) -> frozenset[str]:
    """The modules that widen their input, work on it by element, and narrow it again."""
    found = set()
    for name, module in skeleton.modules():
        layers = [child for child in module.children() if is_linear(child)]
        if len(layers) < 2 or skeleton.mixer_of(name) or "linear" not in functions[name]:
            continue
        in_layers = sum(len(list(layer.parameters())) for layer in layers)
        has_more = len([*module.parameters(), *module.buffers()]) > in_layers
        if not has_more and _BY_ELEMENT.issuperset(functions[name]) and _narrowing(module):
            found.add(name)
    return frozenset(found)


def mlp_cuts(module: Any, ranks: Ranks, quantisation: Quantisation | None) -> dict[str, Cut]:
    down = _narrowing(module)
    width = module.get_submodule(down).in_features
    if not _can_cut_inputs(width, ranks, quantisation):
        return {}
    return {
        f"{name}.weight": (columns if name == down else rows)(ranks.share(width))
        for name, child in module.named_children()
        if is_linear(child)
    }


def divides_heads(layer: AttentionLayer, ranks: int) -> bool:
    """With more ranks than KV heads, several hold each."""
    kv_heads = layer.cache.heads
    return layer.heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)


def attention_cuts(
    skeleton: Skeleton,
    name: str,
    layer: AttentionLayer,
    ranks: Ranks,
    quantisation: Quantisation | None,
) -> dict[str, Cut]:
    """By head, if transformers' own plan says that the module's code runs on a share of them."""
    module, plan = skeleton.model.get_submodule(name), _plan(skeleton, name)
    cache, cuts = layer.cache, {}
    for parameter, tensor in module.named_parameters():
        child, _, leaf = parameter.rpartition(".")
        heads = cache.heads if child in ("k_proj", "v_proj") else layer.heads
        if parameter == "sinks":
            cuts[parameter] = rows(ranks.share(heads))
        elif child.endswith("norm") and tensor.shape in ((cache.key_dim,), (cache.value_dim,)):
            continue  # all heads have the same
        elif not is_linear(module.get_submodule(child)):
            return {}
        elif leaf == "bias":
            continue
        elif plan.get(child) == "colwise" and child in _LLAMA_PLAN and len(tensor) % heads == 0:
            cuts[parameter] = rows(ranks.share(heads, len(tensor) // heads))
        elif plan.get(child) == "rowwise" and _can_cut_inputs(tensor.shape[1], ranks, quantisation):
            cuts[parameter] = columns(ranks.share(heads, tensor.shape[1] // heads))
        else:
            return {}
    is_whole_plan = "q_proj.weight" in cuts and sum(cut.axis for cut in cuts.values()) == 1
    return cuts if is_whole_plan and hasattr(module, "num_key_value_groups") else {}


def _plan(skeleton: Skeleton, name: str) -> Mapping[str, str]:
    """How transformers splits each of the module's linear layers."""
    text = skeleton.text_config
    if text.model_type in _PLANLESS:
        return _LLAMA_PLAN
    prefix = re.sub(r"\.\d+\.", ".*.", name.removeprefix(skeleton.decoder + ".")) + "."
    plan = text.base_model_tp_plan or {}
    return {key.removeprefix(prefix): style for key, style in plan.items()}


def _narrowing(module: Any) -> str:
    """The name of an MLP's last layer, or "" if its layers do not fit together."""
    layers = {name: child for name, child in module.named_children() if is_linear(child)}
    name = next((name for name in ("down_proj", "fc2", "c_proj", "w2") if name in layers), "")
    down = layers.pop(name, None)
    shapes = {(layer.out_features, layer.in_features) for layer in layers.values()}
    return name if down and shapes == {(down.in_features, down.out_features)} else ""


def _can_cut_inputs(inputs: int, ranks: Ranks, quantisation: Quantisation | None) -> bool:
    if quantisation and quantisation.is_reordered:
        return False
    return inputs % (ranks.count * (_QUANTISED_STEP if quantisation else 1)) == 0
