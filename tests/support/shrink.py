"""Shrinks a published `config.json` to a tiny checkpoint that transformers writes.

Only sizes change. The first layers are kept, so every key that names a layer or an interval still
holds. So do the sizes of heads, on which RoPE's keys depend.
"""

import copy
import json
import re

import torch
import transformers

from support.checkpoints import byte_tokenizer

VOCAB_SIZE = 320  # the byte tokenizer's, and room for the ids that a configuration names
CROSSED_TOKENS = 24  # a longer prompt crosses every window, chunk and top-k
_FIRST_SPARE_ID = 259
_HEADS, _MOST_LAYERS = 4, 12
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_LAYER_NUMBERS = {  # lists of layers, and the number of the first layer
    **dict.fromkeys(("mlp_only_layers", "moe_layers", "attn_layer_indices", "full_attn_idxs"), 0),
    **dict.fromkeys(("full_attn_layers", "kda_layers"), 1),
}


def _limits(most_by_keys):
    return {key: most for keys, most in most_by_keys.items() for key in keys.split()}


# Widths are whole blocks of 128, as quantisers need.
_TEXT = _limits(
    {
        "vocab_size vocab_size_per_layer_input": VOCAB_SIZE,
        "intermediate_size intermediate_size_mlp dense_intermediate_size block_ff_dim": 256,
        "ffn_hidden_size ffn_dim n_inner moe_shared_expert_intermediate_size": 256,
        "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 128,
        "share_expert_dim moe_latent_size kv_lora_rank q_lora_rank o_lora_rank": 128,
        "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
        "num_experts_per_tok num_experts_per_token experts_per_token top_k_experts moe_top_k": 3,
        "n_group num_expert_group": 4,
        "topk_group o_groups n_groups mamba_n_groups linear_num_key_heads": 2,
        "linear_num_value_heads mamba_num_heads num_heads": 4,
        "sliding_window sliding_window_size attention_chunk_size index_topk": CROSSED_TOKENS,
        "floor_scale": CROSSED_TOKENS,
        "sparse_block_size": 8,
        "sparse_topk_blocks sparse_num_index_heads": 2,
        "ssm_state_size mamba_d_state chunk_size mamba_chunk_size": 16,
        "hidden_size_per_layer_input laurel_rank": 16,
        "index_n_heads": 32,  # with fewer, many scores are 0 and the top-k is a tie
    }
)
_TOWER = _limits(
    {
        "num_hidden_layers depth layers vt_num_hidden_layers conf_num_hidden_layers": 1,
        "num_attention_heads num_key_value_heads num_heads heads vt_num_attention_heads": 2,
        "hidden_size width embed_dim vt_hidden_size mm_hidden_size out_hidden_size": 32,
        "intermediate_size vt_intermediate_size position_embedding_size text_hidden_size": 32,
        "vision_output_dim projector_input_dim projector_output_dim": 32,
    }
)
# Published under a `model_type` that transformers lacks, for code that it has under another.
_SAME_CODE = {"kimi_k2": "deepseek_v3", "mimo": "qwen2", "deepseek_ref": "deepseek_v4"}
_SAME_CODE |= {"minimax_m3": "minimax_m3_vl_text"}


def shrink_config(published):
    config = copy.deepcopy(published)
    text = config.get("text_config") or config
    _cut_layers(text, _completed_text(config))
    _cut_heads(text, _completed_text(config))
    for section in (text, text.get("linear_attn_config"), text.get("sparse_attention_config")):
        _lower(section or {}, _TEXT, {})
    _lower(text, _TEXT, _completed_text(config))  # sizes that it leaves to transformers' defaults
    completed = reference_config(config).to_dict()
    for name in ("vision_config", "audio_config"):
        if completed.get(name):
            config[name] = config.get(name) or {}
            _lower(config[name], _TOWER, {})
            _lower(config[name], _TOWER, reference_config(config).to_dict()[name])
    _move_token_ids(text, _completed_text(config))
    _move_token_ids(config, {})
    return config


def write_shrunk(folder, config):
    """Random weights in float32 for a configuration from `shrink_config`, as transformers reads it.

    `config.json` is that configuration as it stands, but for its quantisation.
    """
    torch.manual_seed(0)
    reference = reference_config(config)
    model = _model_class(reference)._from_config(reference, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # DeepSeek-V4's experts for each token
            chances = torch.rand(len(tensor), reference.n_routed_experts)
            tensor.copy_(chances.topk(tensor.shape[1]).indices)
        elif tensor.is_floating_point() and tensor.dim() > 1:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
        elif tensor.is_floating_point():  # norms start at 1 and biases at 0, which hides their use
            tensor += torch.randn_like(tensor) * 0.2
    for module in model.modules():
        # Gemma 3n and 4 learn attention's scale here. At 1, rounding alone would move logits.
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.data *= module.head_dim**-0.5
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    (folder / "config.json").write_text(json.dumps(without_quantisation(config), indent=1))
    return folder


@torch.inference_mode()
def transformers_logits(folder, tokens):
    """Of a checkpoint from `write_shrunk`, by eager attention in float32: [tokens, vocab]."""
    config = reference_config(json.loads((folder / "config.json").read_text()))
    model, loading = _model_class(config).from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert not loading["missing_keys"], "transformers does not read what it wrote"
    return model.eval()(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


def without_quantisation(config):
    return {
        key: without_quantisation(value) if key == "text_config" and value else value
        for key, value in config.items()
        if key != "quantization_config"
    }


def reference_config(config):
    given = copy.deepcopy(without_quantisation(config))
    model_type = given.pop("model_type")
    if "text_config" not in given:
        model_type = _SAME_CODE.get(model_type, model_type)
    if model_type == "step3p7" and "text_config" not in given:  # it would take its own defaults
        given = {"vision_config": given.pop("vision_config", None), "text_config": given}
    if limits := given.get("time_step_limit"):  # 1e308 means no limit, and overflows float32
        given["time_step_limit"] = torch.tensor(limits).tolist()
    return transformers.CONFIG_MAPPING[model_type].from_dict(given)


def _model_class(config):
    """A multimodal checkpoint's is the whole model, with its towers."""
    for classes in (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    ):
        if type(config) in classes:
            return classes[type(config)]
    raise LookupError(f"transformers has no language model for {config.model_type}")


def _completed_text(config):
    return reference_config(config).get_text_config().to_dict()


def _cut_layers(text, completed):
    """To the fewest that show every kind of layer."""
    count_key = next((key for key in _LAYER_COUNTS if key in completed), None)
    total = completed[count_key] if count_key else len(completed["layers_block_type"])
    padded = total + (text.get("num_nextn_predict_layers") or 0)
    lists = [v for v in completed.values() if isinstance(v, list) and len(v) == total]
    kinds = [repr(kind) for kind in zip(*lists, strict=True)][:_MOST_LAYERS]
    dense = completed.get("first_k_dense_replace") or completed.get("num_dense_layers") or 0
    offsets = [completed.get(f"{kind}_layer_offset") or 0 for kind in ("attn", "expert")]
    layers = 1 + max(1, dense, *offsets, *map(kinds.index, kinds))
    if text.get("num_kv_shared_layers"):  # the last layers read the KV of earlier ones
        text["num_kv_shared_layers"] = layers
        layers *= 2
    layers = min(layers, total)
    if count_key or "num_hidden_layers" in text:
        text[count_key or "num_hidden_layers"] = layers
    if 0 < (text.get("max_window_layers") or 0) < total:
        text["max_window_layers"] = layers - 1
    for section in (text, *(value for value in text.values() if isinstance(value, dict))):
        for key, value in section.items():
            if key in _LAYER_NUMBERS and value:
                section[key] = [n for n in value if n - _LAYER_NUMBERS[key] < layers]
            elif _is_per_layer(key, value) and len(value) in (total, padded):
                section[key] = value[:layers] + value[total:]


def _is_per_layer(key, value):
    if isinstance(value, str):
        return key.endswith("_pattern")
    return isinstance(value, list) and not re.search("factor$|section|token_id|arch|ignore", key)


def _cut_heads(text, completed):
    """Heads keep their size, and KV heads stay as many as the heads, fewer, or one."""
    heads_key = "n_head" if "n_head" in completed else "num_attention_heads"
    hidden_key = "n_embd" if "n_embd" in completed else "hidden_size"
    heads, hidden = completed[heads_key], completed[hidden_key]
    names_head_size = text.keys() & {"head_dim", "attention_head_dim", "qk_rope_head_dim"}
    text[hidden_key] = 128 if names_head_size else _HEADS * (hidden // heads)
    text[heads_key] = _HEADS
    for key, value in (completed | text).items():
        if re.search("(key_value|kv)_heads$|attention_groups$", key) and value:
            text[key] = _HEADS if value == heads else min(value, 1 if "global" in key else 2)
    if "swa_num_attention_heads" in text:  # its windowed layers have twice the KV heads
        text["swa_num_attention_heads"] = text["swa_num_key_value_heads"] = _HEADS
    if "mamba_n_heads" in text:
        text["mamba_n_heads"] = _HEADS
        text["mamba_d_head"] = completed["mamba_expand"] * text[hidden_key] // _HEADS


def _lower(section, limits, defaults):
    for key, value in (defaults | section).items():
        if key in limits and type(value) is int and value > limits[key]:
            section[key] = limits[key]
        elif key in limits and isinstance(value, list):
            section[key] = [min(size, limits[key]) for size in value]


def _move_token_ids(section, defaults):
    def moved(token):
        spare = VOCAB_SIZE - _FIRST_SPARE_ID
        return token if token < VOCAB_SIZE else _FIRST_SPARE_ID + token % spare

    for key, value in (defaults | section).items():
        if re.search("_token_(id|index)$", key) and value is not None:
            ids = [*map(moved, value)] if isinstance(value, list) else moved(value)
            if ids != value:
                section[key] = ids
