"""A tiny random checkpoint of each family on the general path. A new family is one entry.

Windows and the indexer's top-k are 24 tokens, heads divide between 2 ranks, and a recurrent state
takes few blocks, so a prompt of 200 to 300 tokens crosses them all and several snapshots.
"""

import json
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from support.checkpoints import SHAPE, YARN, byte_tokenizer

PAD = 258
WINDOW = 24
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
TEXT = SHAPE | {"intermediate_size": 96, "pad_token_id": PAD}


class Family(NamedTuple):
    model_type: str
    text: dict  # over TEXT
    wrapper: dict | None = None  # of a multimodal checkpoint, beside its `text_config`
    stored_type: str | None = None  # a name that transformers does not know for the same model


def _rope(**options):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | options}


def _layers(*types):
    return {"num_hidden_layers": len(types), "layer_types": list(types)}


EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
ROUTED = EXPERTS | {"n_routed_experts": 8, "first_k_dense_replace": 1}
GROUPED = ROUTED | {"n_group": 4, "topk_group": 2}
MLA = {"num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 32, "v_head_dim": 24}
MLA |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
MLA_YARN = _rope(**YARN, mscale=1.0, mscale_all_dim=1.0)
# With few heads the ReLU makes scores tie at 0, and transformers breaks ties in no fixed order.
INDEXER = {"index_topk": WINDOW, "index_n_heads": 32, "index_head_dim": 16}
SHARED_INDEXERS = {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]}
SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
COMPRESSED = _layers(SLIDING, SPARSE, HEAVY, SPARSE) | INDEXER | EXPERTS | {"num_hash_layers": 1}
COMPRESSED |= {"compress_rates": {SPARSE: 4, HEAVY: 32}, "sliding_window": WINDOW}
COMPRESSED |= {"num_key_value_heads": 1, "head_dim": 32, "qk_rope_head_dim": 8, "q_lora_rank": 48}
COMPRESSED |= {"o_groups": 2, "o_lora_rank": 32, "n_routed_experts": 8, "intermediate_size": 32}
COMPRESSED |= {"hc_mult": 2, "hc_sinkhorn_iters": 3, "swiglu_limit": 2.0} | _rope(**YARN)

DELTA = _layers(LINEAR, FULL, LINEAR) | {"head_dim": 32}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 8}
QWEN_EXPERTS = EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 48}
QWEN_ROPE = _rope(partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True)
KIMI_DELTA = {"num_hidden_layers": 3, "linear_num_heads": 4, "linear_head_dim": 8}
KIMI_DELTA |= {"layer_types": [LINEAR, FULL, LINEAR], "q_lora_rank": None, "kv_lora_rank": 64}
KIMI_DELTA |= EXPERTS | {"num_local_experts": 8, "mlp_layer_types": ["dense", "sparse", "sparse"]}

NEMOTRON = {"head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8}
NEMOTRON |= {"n_groups": 2, "chunk_size": 32, "num_hidden_layers": 5}
NEMOTRON_EXPERTS = EXPERTS | {"n_routed_experts": 8, "moe_shared_expert_intermediate_size": 48}
NEMOTRON_EXPERTS |= {"moe_latent_size": 32, "routed_scaling_factor": 2.5}
MAMBA = {"mamba_n_heads": 8, "mamba_expand": 1, "mamba_d_state": 8, "mamba_chunk_size": 32}
GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 0.5}
GRANITE |= {"residual_multiplier": 0.7, "attention_multiplier": 0.2}
GRANITE_HYBRID = _layers(LINEAR, FULL, LINEAR) | GRANITE | MAMBA
GRANITE_HYBRID |= {"num_local_experts": 4, "intermediate_size": 32, "shared_intermediate_size": 48}

WINDOWS = _layers(SLIDING, FULL, SLIDING) | {"sliding_window": WINDOW}
GEMMA4 = WINDOWS | {"head_dim": 16, "num_key_value_heads": 4, "final_logit_softcapping": 30.0}
GEMMA4 |= _layers(SLIDING, SLIDING, FULL) | {"hidden_size_per_layer_input": 0}
GEMMA4 |= {"global_head_dim": 32, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
GEMMA4 |= {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
GEMMA4 |= {"moe_intermediate_size": 32, "use_bidirectional_attention": "vision"}
LLAMA4 = {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1], "head_dim": 16}
LLAMA4 |= {"attention_chunk_size": WINDOW, "floor_scale": 32, "attn_scale": 0.5}
LLAMA4 |= {"num_local_experts": 4, "intermediate_size": 32, "intermediate_size_mlp": 96}
LLAMA4 |= {"moe_layers": [0, 2]}
MIMO = WINDOWS | EXPERTS | {"n_routed_experts": 8, "head_dim": 24, "v_head_dim": 16}
MIMO |= _layers(FULL, SLIDING, SLIDING)

VISION = {"hidden_size": 16, "intermediate_size": 16}
QWEN_VISION = VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "patch_size": 2}
QWEN_VISION |= {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
QWEN_WRAPPER = {"vision_config": QWEN_VISION}
TOWER = VISION | {"num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 8, "patch_size": 2}
GEMMA3_WRAPPER = {"vision_config": TOWER, "mm_tokens_per_image": 4}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
LLAMA4_TOWER = TOWER | {"vision_output_dim": 16, "intermediate_size": 64}
LLAMA4_TOWER |= {"projector_input_dim": 16, "projector_output_dim": 16}

FAMILIES = {
    "deepseek_v2": Family("deepseek_v2", MLA | ROUTED | {"q_lora_rank": None}),
    "deepseek_v3": Family("deepseek_v3", MLA | GROUPED | MLA_YARN),
    "kimi_k2": Family(
        "deepseek_v3", MLA | ROUTED | {"n_group": 1, "topk_group": 1}, stored_type="kimi_k2"
    ),
    "glm4_moe_lite": Family("glm4_moe_lite", MLA | ROUTED),
    # As it loads this family, transformers overwrites the padding token's stored row with zeros.
    "youtu": Family("youtu", MLA | {"pad_token_id": None}),
    "deepseek_v32": Family("deepseek_v32", MLA | GROUPED | MLA_YARN | INDEXER),
    "glm_moe_dsa": Family("glm_moe_dsa", MLA | ROUTED | INDEXER | SHARED_INDEXERS),
    "deepseek_v4": Family("deepseek_v4", COMPRESSED),
    "qwen3_5": Family("qwen3_5", DELTA | QWEN_ROPE, QWEN_WRAPPER),
    "qwen3_5_moe": Family("qwen3_5_moe", DELTA | QWEN_ROPE | QWEN_EXPERTS, QWEN_WRAPPER),
    "qwen3_next": Family("qwen3_next", DELTA | QWEN_EXPERTS),
    "kimi_linear": Family("kimi_linear", MLA | KIMI_DELTA),
    "nemotron_h": Family("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*M-"}),
    "nemotron_h_moe": Family(
        "nemotron_h", NEMOTRON | NEMOTRON_EXPERTS | {"hybrid_override_pattern": "ME*ME"}
    ),
    "granitemoehybrid": Family("granitemoehybrid", GRANITE_HYBRID),
    "bamba": Family("bamba", MAMBA | {"attn_layer_indices": [1], "mamba_n_groups": 2}),
    "lfm2": Family("lfm2", _layers("conv", FULL, "conv") | {"conv_bias": True}),
    "gpt_oss": Family(
        "gpt_oss",
        WINDOWS | _rope(**YARN) | EXPERTS | {"num_local_experts": 4, "head_dim": 16},
    ),
    "gemma3": Family(
        "gemma3", WINDOWS | {"head_dim": 16, "query_pre_attn_scalar": 24}, GEMMA3_WRAPPER
    ),
    "gemma4": Family("gemma4", GEMMA4, {"vision_config": GEMMA4_TOWER}),
    "phi3": Family("phi3", _rope(partial_rotary_factor=0.75)),
    "olmo2": Family("olmo2", {}),
    "olmo3": Family("olmo3", WINDOWS),
    "granite": Family("granite", GRANITE),
    "glm4": Family("glm4", {"head_dim": 16}),
    "glm4_moe": Family("glm4_moe", GROUPED | {"head_dim": 32, "use_qk_norm": True}),
    "minimax_m2": Family(
        "minimax_m2",
        _rope(partial_rotary_factor=0.5) | EXPERTS | {"num_local_experts": 4, "head_dim": 32},
    ),
    "llama4": Family("llama4", LLAMA4, {"vision_config": LLAMA4_TOWER}),
    "qwen3_vl": Family(
        "qwen3_vl",
        _rope(mrope_section=[4, 2, 2], mrope_interleaved=True) | {"head_dim": 16},
        QWEN_WRAPPER,
    ),
    "mimo_v2_flash": Family("mimo_v2_flash", MIMO),
}


def write_family(folder, name, seed=0, **overrides):
    """In float32. `overrides` are keys of the text model's configuration."""
    family = FAMILIES[name]
    text = json.loads(json.dumps(TEXT | family.text | overrides))  # transformers edits it in place
    if family.wrapper is None:
        config = transformers.AutoConfig.for_model(family.model_type, **text)
        model = transformers.AutoModelForCausalLM.from_config(config)
    else:
        keys = json.loads(json.dumps(family.wrapper)) | {"text_config": text}
        config = transformers.AutoConfig.for_model(family.model_type, **keys)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    randomise(model, seed)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    if family.stored_type:
        path = Path(folder, "config.json")
        stored = json.loads(path.read_text()) | {"model_type": family.stored_type}
        path.write_text(json.dumps(stored))
    return folder


@torch.no_grad()
def randomise(model, seed=0):
    """Gives every stored tensor values that show if it is dropped, or split wrongly."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # the experts of each token id
            ranked = torch.rand(len(tensor), model.config.n_routed_experts, generator=generator)
            tensor.copy_(ranked.topk(tensor.shape[1]).indices)
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("A_log"):  # with `dt_bias`, a state lasts for some 50 tokens
            tensor.copy_(noise * 0.5 - 3)
        elif name.endswith("dt_bias"):
            tensor.copy_(noise * 0.5 - 1)
        elif name.endswith("sinks"):
            tensor.copy_(noise + 2)
        elif "conv1d.weight" in name:
            tensor.copy_(noise * 0.5)
        elif name == "lm_head.weight" and model.config.tie_word_embeddings:
            tensor.copy_(noise * 0.05)  # a larger one would mostly predict its own input
        elif tensor.dim() > 1:
            tensor.copy_(noise * 0.15)
        else:  # norms start at 1 or 0, and biases at 0
            tensor.copy_(tensor.mean().round() + noise * 0.2)
