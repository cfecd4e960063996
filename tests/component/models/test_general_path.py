"""Models that run through their own code in transformers, over our cache."""

import json
import shutil

import pytest
import torch
import transformers

from splitserve.core.errors import StartupError
from splitserve.models.description import describe
from splitserve.models.general.spec import GeneralSpec
from splitserve.models.linear import StoredLinear
from splitserve.models.spec import ModelSpec
from support.checkpoints import YARN, reference_model, write_checkpoint
from support.clusters import random_prompt
from support.families import (
    EXPERTS,
    FAMILIES,
    MLA,
    ROUTED,
    TEXT,
    TOWER,
    WINDOWS,
    randomise,
    write_family,
)
from support.general_models import GeneralRanks
from support.quantised_checkpoints import edit_config, edit_weights, write_quantised

PROMPT = random_prompt(60, 0)
SHARED_KV = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
SHARED_KV |= {"sliding_window": 24, "num_kv_shared_layers": 2, "head_dim": 16}
SHARED_KV |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": TEXT["vocab_size"]}
ALPHA = {"rope_type": "dynamic", "rope_theta": 1e4, "alpha": 1000.0, "factor": 1.0, "beta_fast": 32}
# By model_type, beside those in FAMILIES.
OTHERS = {
    "phi": {},
    "granitemoe": EXPERTS | {"num_local_experts": 4},
    "gemma2": WINDOWS | {"head_dim": 16, "attn_logit_softcapping": 0.5},
    "gemma4_text": SHARED_KV | {"global_head_dim": 32},
    # Its MLP keeps the largest values of the whole width, so ranks must not split it.
    "gemma3n_text": SHARED_KV | {"activation_sparsity_pattern": [0.9] * 4, "laurel_rank": 8},
    "cohere": {"use_qk_norm": True},  # a norm for each head
    "gpt2": {},  # learned positions
    "falcon": {"num_key_value_heads": 1},  # its linear layers are of its own class
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "hunyuan_v1_dense": {"head_dim": 16, "rope_parameters": ALPHA, "use_rotary_pos_emb": True},
    "lfm2_moe": EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
LONG_ROPE |= {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8}


def write(folder, name, **overrides):
    if name in FAMILIES:
        return write_family(folder, name, **overrides)
    keys = json.loads(json.dumps(TEXT | OTHERS.get(name, {}) | overrides))
    config = transformers.AutoConfig.for_model(name, **keys)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomise(model)
    model.save_pretrained(folder)
    return folder


@torch.inference_mode()
def assert_same_logits(model, folder, prompt=PROMPT):
    reference = reference_model(str(folder))
    reference.set_attn_implementation("eager")  # the default ignores Gemma 2's soft cap
    expected = reference(torch.tensor([prompt])).logits[0]
    torch.testing.assert_close(model.logits(prompt), expected, atol=1e-4, rtol=1e-4)


def stored_bytes(model):
    modules = model._skeleton.model.modules()
    linears = [module for module in modules if isinstance(module, StoredLinear)]
    linears += [each for e in model.experts.values() for own in e.own.values() for each in own]
    return sum(linear.weight_bytes for linear in linears)


@pytest.mark.parametrize(
    "name",
    [
        *("gemma3", "gemma4", "phi3", "olmo2", "olmo3", "granite", "glm4", "glm4_moe"),
        *("minimax_m2", "gpt_oss", "qwen3_vl", "mimo_v2_flash", "lfm2", *OTHERS),
    ],
)
def test_logits_equal_those_of_transformers_on_one_rank_and_on_two(tmp_path, name):
    folder = write(tmp_path, name)
    for ranks in (1, 2):
        model = GeneralRanks(folder, ranks)
        model.check()
        assert_same_logits(model, folder)


@pytest.mark.parametrize("name", ["gpt_oss", "olmo2"])
def test_ranks_share_a_kv_head_when_there_are_more_of_them(tmp_path, name):
    model = GeneralRanks(write(tmp_path, name), ranks=4)
    assert_same_logits(model, tmp_path)


def test_a_rank_holds_only_its_share(tmp_path):
    folder = write(tmp_path, "glm4_moe")
    (whole,), (first, second) = GeneralRanks(folder).models, GeneralRanks(folder, 2).models
    head_bytes = 4 * TEXT["vocab_size"] * TEXT["hidden_size"]
    assert stored_bytes(first) - head_bytes == stored_bytes(second)
    assert stored_bytes(first) + stored_bytes(second) == stored_bytes(whole)


@pytest.mark.parametrize("form", ["deepseek-fp8", "gptq-desc-act"])
def test_quantised_weights_stay_small_on_two_ranks(tmp_path, form):
    folder, twin = write_quantised(tmp_path, form)
    model = GeneralRanks(folder, ranks=2)
    assert_same_logits(model, twin)
    assert stored_bytes(model.models[1]) < stored_bytes(GeneralRanks(twin).models[0]) / 4


# The first asks for its own device, and the second has a parameter outside its towers.
@pytest.mark.parametrize("model_type", ["idefics3", "llava_next"])
def test_a_multimodal_model_runs_without_what_is_not_text(tmp_path, model_type):
    keys = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER}
    config = transformers.AutoConfig.for_model(model_type, **keys, pad_token_id=0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomise(model)
    model.save_pretrained(tmp_path)
    assert_same_logits(GeneralRanks(tmp_path), tmp_path)


def test_gemma_3n_is_served_without_building_its_towers(tmp_path):
    text, whole = write(tmp_path / "text", "gemma3n_text"), tmp_path / "whole"
    shutil.copytree(text, whole)
    keys = {"model_type": "gemma3n", "text_config": json.loads((text / "config.json").read_text())}
    (whole / "config.json").write_text(json.dumps(keys))

    def wrap(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
        for tower in ("vision_tower.timm_model.conv_stem", "audio_tower.conformer", "embed_audio"):
            tensors[f"model.{tower}.weight"] = torch.ones(2)

    edit_weights(whole, wrap)
    assert_same_logits(GeneralRanks(whole), text)


def test_mistral_4_keeps_its_latent_and_scales_queries_past_the_trained_length(tmp_path):
    rope = YARN | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.5}
    text = TEXT | MLA | ROUTED | {"model_type": "mistral4", "rope_parameters": rope}
    tower = TOWER | {"model_type": "pixtral"}
    config = transformers.AutoConfig.for_model("mistral3", text_config=text, vision_config=tower)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomise(model)
    model.save_pretrained(tmp_path)
    served = GeneralRanks(tmp_path, ranks=2)
    assert [group.kind for group in served.spec.cache_layout(16, 4).groups] == ["latent"]
    assert_same_logits(served, tmp_path)


def test_a_stored_head_is_used_unless_the_configuration_says_that_it_is_tied(tmp_path):
    keys = {"text_config": TEXT | {"model_type": "mistral"}, "tie_word_embeddings": False}
    keys["vision_config"] = TOWER | {"model_type": "pixtral"}
    config = transformers.AutoConfig.for_model("mistral3", **keys)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomise(model)
    model.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    del stored["tie_word_embeddings"]  # as in Mistral Small 3, whose class ties by default
    (tmp_path / "config.json").write_text(json.dumps(stored))
    assert_same_logits(GeneralRanks(tmp_path, ranks=2), tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    with pytest.raises(StartupError, match=r"lm_head\.weight is not the embedding"):
        GeneralRanks(tmp_path)


def test_gpt2_is_read_as_it_was_published(tmp_path):
    """With no prefix to its names, and with each layer's causal mask."""
    saved, published = write(tmp_path / "saved", "gpt2"), tmp_path / "published"
    shutil.copytree(saved, published)

    def as_published(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8).tril()

    edit_weights(published, as_published)
    assert_same_logits(GeneralRanks(published), saved)


def test_layers_that_all_route_by_token_id_may_name_the_routing_of_the_others(tmp_path):
    folder = write(tmp_path, "deepseek_v4", num_hash_layers=4, topk_method="noaux_tc")
    assert_same_logits(GeneralRanks(folder), folder)


def test_layers_that_share_kv_keep_it_once(tmp_path):
    layout = describe(write(tmp_path, "gemma4_text")).cache_layout(16, 4)
    assert [(group.kind, group.layers) for group in layout.groups] == [("full", 1), ("window", 1)]


def test_a_window_is_read_from_the_mask_however_long_it_is(tmp_path):
    folder = write(tmp_path, "olmo3", sliding_window=100_000, max_position_embeddings=200_000)
    assert {group.window for group in describe(folder).cache_layout(16, 4).groups} == {0, 100_000}
    edit_config(folder, max_position_embeddings=100_000)
    assert describe(folder).cache_layout(16, 4).keeps_all


def test_a_tuned_family_takes_the_general_path_only_when_asked(tmp_path):
    folder = write_checkpoint(tmp_path, "mixtral")
    tuned, general = describe(folder), describe(folder, model_impl="transformers")
    assert isinstance(tuned, ModelSpec) and isinstance(general, GeneralSpec)
    assert (general.weights, general.body_weights) == (tuned.weights, tuned.body_weights)
    assert_same_logits(GeneralRanks(folder), folder)


def test_long_rope_keeps_to_one_set_of_factors(tmp_path):
    folder = write(tmp_path, "phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=32)
    short, long = GeneralRanks(folder), GeneralRanks(folder, max_model_len=64)
    assert short.spec.context_tokens(None) == 32
    assert_same_logits(short, folder, PROMPT[:32])
    assert_same_logits(long, folder)  # though its first chunk ends before position 32
    assert short.spec.fingerprint(32) == short.spec.fingerprint(20) != short.spec.fingerprint(64)


def test_long_rope_is_known_by_its_old_name(tmp_path):
    folder = write(tmp_path, "phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=32)
    factors = {key: LONG_ROPE[key] for key in ("short_factor", "long_factor")}
    edit_config(folder, rope_parameters=None, rope_scaling=factors | {"type": "su"})
    assert_same_logits(GeneralRanks(folder, max_model_len=64), folder)


def test_dynamic_rope_is_served_up_to_where_it_would_change(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    folder = write(tmp_path, "granite", rope_parameters=rope, max_position_embeddings=60)
    assert_same_logits(GeneralRanks(folder), folder)
    with pytest.raises(StartupError, match=r"limit is 60 .*dynamic RoPE"):
        describe(folder).context_tokens(61)


@pytest.mark.parametrize(
    ("changes", "is_same"),
    [
        ({"transformers_version": "4.0.0", "_name_or_path": "/a", "use_cache": False}, True),
        ({"eos_token_id": 5, "max_position_embeddings": 77, "trained_by": "us"}, True),
        ({"rms_norm_eps": 1e-3}, False),
        ({"residual_multiplier": 0.3}, False),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e4}}, False),
    ],
)
def test_the_fingerprint_changes_with_the_kv_and_nothing_else(tmp_path, changes, is_same):
    before = describe(write(tmp_path, "granite")).fingerprint(64)
    edit_config(tmp_path, **changes)
    assert (describe(tmp_path).fingerprint(64) == before) == is_same


@pytest.mark.parametrize(
    ("model_type", "keys", "named"),
    [
        ("home_made", {"auto_map": {"AutoConfig": "theirs.Config"}}, "own code is never run"),
        ("t5", {}, "encoder-decoder"),
        ("bert", {}, "bidirectional"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("bloom", {}, "BloomAttention"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("sarvam_moe", {}, r"q_proj.weight is stored in a form that needs converting \(Split"),
        ("jamba", {}, "JambaMambaMixer mixes tokens"),
        ("minimax_m3", {"sparse_attention_config": {"sparse_attention_freq": [0, 1]}}, "Indexer"),
        ("hunyuan_v1_dense", {"head_dim": 16, "use_cla": True}, "use_cla"),
        ("olmo2", {"rope_parameters": ALPHA}, "RoPE key 'alpha'"),
        ("olmo2", {"architectures": ["Olmo2ForSequenceClassification"]}, "architectures"),
        ("olmo2", {"rope_parameters": YARN | {"ramp": 2}}, "RoPE key 'ramp'"),
        ("olmo2", {"rope_parameters": YARN | {"rope_type": "spiral"}}, "rope_type 'spiral'"),
        ("olmo2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("olmo2", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("olmo3", WINDOWS | {"sliding_window": -1}, "sliding_window"),
        ("olmo2", WINDOWS, "layer_types"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("glm4_moe", {"topk_method": "greedy"}, "topk_method"),
        ("mimo_v2_flash", {"swa_rope_theta": 7.0}, "swa_rope_theta"),
        ("kimi_linear", FAMILIES["kimi_linear"].text | {"attn_res_block_size": 12}, "attn_res"),
    ],
)
def test_what_would_not_run_exactly_is_refused_by_name(tmp_path, model_type, keys, named):
    (tmp_path / "config.json").write_text(json.dumps(TEXT | keys | {"model_type": model_type}))
    with pytest.raises(StartupError, match=named):
        describe(tmp_path)


def test_attention_that_counts_rows_for_positions_is_refused(tmp_path, monkeypatch):
    """Llama 4's does so only past `floor_scale`, where the check at start could not see it."""
    from splitserve.models.general.families import MIXERS

    monkeypatch.delitem(MIXERS, "Llama4TextAttention")
    with pytest.raises(StartupError, match="Llama4TextAttention takes positions from the order"):
        describe(write(tmp_path, "llama4", floor_scale=8192))


def test_a_missing_or_unknown_tensor_is_refused_and_a_prediction_layer_is_not(tmp_path):
    folder, extra = write(tmp_path, "glm4_moe"), "model.layers.{}.eh_proj.weight"
    layers = describe(folder).layers
    edit_config(folder, num_nextn_predict_layers=1)
    edit_weights(folder, lambda tensors: tensors.update({extra.format(layers): torch.ones(2)}))
    GeneralRanks(folder)
    edit_weights(folder, lambda tensors: tensors.update({extra.format(0): torch.ones(2)}))
    with pytest.raises(StartupError, match=r"layers\.0\.eh_proj\.weight is not supported"):
        GeneralRanks(folder)
    edit_weights(folder, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(StartupError, match=r"no tensor model\.norm\.weight"):
        GeneralRanks(folder)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v32", "nemotron_h_moe"])
def test_the_check_allows_for_rounding(tmp_path, name, dtype):
    model = GeneralRanks(write(tmp_path, name), dtype=dtype)
    model.check()
    tensors = model.models[0]._skeleton.tensors()
    kept = [
        t.dtype for name, t in tensors.items() if name.endswith(("inv_freq", "correction_bias"))
    ]
    assert set(kept) == {torch.float32}


def _ignoring_position_ids(original):
    return lambda self, x, position_ids: original(self, x, torch.arange(x.shape[1])[None])


def _reading_the_token_before(original):
    return lambda self, x: original(self, x + torch.cat([0 * x[:, :1], x[:, :-1]], dim=1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("module", "fault"),
    [("Olmo2RotaryEmbedding", _ignoring_position_ids), ("Olmo2MLP", _reading_the_token_before)],
)
def test_the_check_refuses_a_model_that_a_packed_batch_changes(
    tmp_path, monkeypatch, module, fault, dtype
):
    folder = write(tmp_path, "olmo2")
    changed = getattr(transformers.models.olmo2.modeling_olmo2, module)
    monkeypatch.setattr(changed, "forward", fault(changed.forward))
    with pytest.raises(StartupError, match=r"Olmo2Attention\) differ by .* own eager attention"):
        GeneralRanks(folder, dtype=dtype).check()
