"""Describes a model for the general path, or says why it cannot be served."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from splitserve.core.errors import StartupError
from splitserve.engine.ranks import Ranks
from splitserve.models.cache_plan import LayerCache, plan_cache
from splitserve.models.general.configuration import one_line, text_keys
from splitserve.models.general.ignored_keys import refuse_ignored_keys
from splitserve.models.general.positions import context_limits, rope_sections
from splitserve.models.general.sharding import attention_cuts, divides_heads, find_mlps
from splitserve.models.general.skeleton import Skeleton, is_linear
from splitserve.models.general.spec import AttentionLayer, GeneralSpec, WeightCount
from splitserve.models.general.tensor_names import TensorNames
from splitserve.models.general.trace import Trace
from splitserve.models.quantisation import Quantisation

# Keys that a model's code may name, and that change no KV.
_HARMLESS = (
    *("_name_or_path", "architectures", "dtype", "id2label", "initializer_range", "label2id"),
    *("max_position_embeddings", "return_dict", "rope_parameters", "transformers_version"),
    *("bos_token_id", "eos_token_id", "router_aux_loss_coef", "torch_dtype", "use_cache"),
)


def survey(stored: Mapping[str, Any], quantisation: Quantisation | None) -> GeneralSpec:
    try:
        return _survey(stored, quantisation)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        # Each family has its own keys, and transformers validates few of them.
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise StartupError(f"its config.json does not describe a decoder ({cause})") from error


def _survey(stored: Mapping[str, Any], quantisation: Quantisation | None) -> GeneralSpec:
    skeleton = Skeleton(stored, torch.float32)
    text, keys = skeleton.text_config, text_keys(stored)
    refuse_ignored_keys(skeleton, keys)
    limits = context_limits(text, keys)
    tied = skeleton.model.get_expanded_tied_weights_keys(all_submodels=True)
    TensorNames(skeleton).refuse_conversions()
    trace = Trace(skeleton)
    attention = {name: _within(layer, limits.most) for name, layer in trace.attention.items()}
    caches: dict[str, LayerCache] = {}
    for name in trace.order:
        if name not in attention:
            caches |= {name: cache} if (cache := skeleton.mixers[name].cache) else {}
            caches |= skeleton.mixers[name].inner_caches
        elif attention[name].owner == name:
            caches[name] = attention[name].cache
    plan_cache(caches, block_size=16, value_bytes=2)  # refuses a mixture that no pool can hold
    mlps = find_mlps(skeleton, trace.functions)
    counts = _count_weights(skeleton, attention, mlps, tied)
    heads = max((layer.heads for layer in attention.values()), default=0)
    heads = heads or text.num_attention_heads
    routed = [
        (e.count, trace.picks[name], e.expert_weights) for name, e in skeleton.experts.items()
    ]
    all_routed = sum(count * weights for count, _, weights in routed)
    linear = sum(
        c.weights for c in counts if c.module != skeleton.head and not _is_table(skeleton, c)
    )
    return GeneralSpec(
        model_type=stored["model_type"],
        vocab_size=trace.logits.shape[-1],
        hidden_size=text.hidden_size,
        layers=text.num_hidden_layers,
        heads=heads,
        dtype=_stored_dtype(stored),
        quantisation=quantisation,
        tied_embeddings=f"{skeleton.head}.weight" in tied,
        body_weights=linear - all_routed + sum(picks * weights for _, picks, weights in routed),
        expert_counts=(*routed[0][:2], all_routed) if routed else None,
        rank_counts=[
            n for n in range(1, heads + 1) if _divides(skeleton, attention, quantisation, n)
        ],
        limits=limits,
        stored=stored,
        caches=caches,
        attention=attention,
        mlps=mlps,
        counts=counts,
        arithmetic=_arithmetic(skeleton),
    )


def _within(layer: AttentionLayer, context_tokens: int) -> AttentionLayer:
    """A window that no sequence fills, as Phi-3 has, is full attention."""
    if layer.cache.window < context_tokens:
        return layer
    return layer._replace(cache=dataclasses.replace(layer.cache, window=0, is_chunked=False))


def _stored_dtype(stored: Mapping[str, Any]) -> str:
    parts = stored, text_keys(stored)
    named = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    is_quantised = any(part.get("quantization_config") for part in parts)
    return str(next(filter(None, named), "bfloat16" if is_quantised else "float32"))


def _divides(
    skeleton: Skeleton,
    attention: Mapping[str, AttentionLayer],
    quantisation: Quantisation | None,
    ranks: int,
) -> bool:
    if ranks == 1:
        return True
    if skeleton.mixers and quantisation and quantisation.is_reordered:
        return False
    return (
        all(divides_heads(layer, ranks) for layer in attention.values())
        and all(mixer.divides(ranks) for mixer in skeleton.mixers.values())
        and all(experts.count % ranks == 0 for experts in skeleton.experts.values())
    )


def _count_weights(
    skeleton: Skeleton,
    attention: Mapping[str, AttentionLayer],
    mlps: frozenset[str],
    tied: Mapping[str, str],
) -> tuple[WeightCount, ...]:
    split = {n for n, a in attention.items() if attention_cuts(skeleton, n, a, Ranks(), None)}
    split |= mlps
    counts = [
        WeightCount(name, experts.count * experts.expert_weights, is_linear=True, is_split=True)
        for name, experts in skeleton.experts.items()
    ]
    for name, module in skeleton.modules():
        own = module.named_parameters(prefix=name, recurse=False)
        if weights := sum(p.numel() for key, p in own if p.dim() > 1 and key not in tied):
            mixer = skeleton.mixer_of(name)
            is_plain = mixer is not None and name.removeprefix(f"{mixer.name}.") in mixer.plain
            is_split = mixer is not None or name.rpartition(".")[0] in split
            counts.append(WeightCount(name, weights, is_linear(module) and not is_plain, is_split))
    return tuple(counts)


def _is_table(skeleton: Skeleton, count: WeightCount) -> bool:
    return isinstance(skeleton.model.get_submodule(count.module), nn.Embedding)


def _arithmetic(skeleton: Skeleton) -> dict[str, str]:
    text = skeleton.text_config
    keys = {
        key: value
        for key, value in text.to_dict().items()
        if key in skeleton.words and key not in _HARMLESS and not key.endswith("dropout")
    }
    rope = rope_sections(text)
    if any(
        s.get("rope_type") in ("yarn", "longrope") and not s.get("factor") for s in rope.values()
    ):
        keys["max_position_embeddings"] = text.max_position_embeddings  # the factor comes from it
    kinds = ", ".join(str(section.get("rope_type")) for section in rope.values()) or "none"
    return {
        "architecture": f"{text.model_type} {_digest(keys)}",
        "rope": f"{kinds} {_digest(rope)}",
    }


def _digest(section: Mapping[str, Any]) -> str:
    written = json.dumps(section, sort_keys=True, default=str)
    return hashlib.sha256(written.encode()).hexdigest()[:16]
