"""The families with modules of our own give transformers' logits, however a prompt is cut up."""

import functools

import pytest
import torch

from splitserve.core.errors import StartupError
from splitserve.models.description import describe
from support.checkpoints import reference_model
from support.clusters import random_prompt
from support.families import write_family
from support.general_models import GeneralRanks
from support.quantised_checkpoints import edit_config, write_quantised_family

LATENT = ["deepseek_v2", "deepseek_v3", "glm4_moe_lite", "deepseek_v32", "glm_moe_dsa"]
DELTA = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "kimi_linear"]
MAMBA = ["nemotron_h", "nemotron_h_moe", "granitemoehybrid", "bamba"]
OWN = [*LATENT, "deepseek_v4", *DELTA, *MAMBA, "llama4"]
ONE_OF_EACH = ["glm_moe_dsa", "deepseek_v4", "qwen3_5", "kimi_linear", "nemotron_h", "llama4"]
TABLES = ("head", "embeddings", "embedding", "embed")  # as the checkpoints name them
PROMPT = random_prompt(150, 0)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda family: write_family(tmp_path_factory.mktemp(family), family))


@torch.inference_mode()
def expected_logits(folder, tokens=PROMPT):
    return reference_model(str(folder))(torch.tensor([tokens])).logits[0]


def assert_same_logits(folder, ranks, twin=None, tokens=PROMPT, chunk=37):
    model = GeneralRanks(folder, ranks)
    model.check()
    expected = expected_logits(twin or folder, tokens)
    torch.testing.assert_close(model.logits(tokens, chunk), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", OWN)
def test_in_chunks_and_then_singly(checkpoint, family, ranks):
    assert_same_logits(checkpoint(family), ranks)


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_token_by_token_from_the_start(checkpoint, family):
    assert_same_logits(checkpoint(family), 1, tokens=PROMPT[:40], chunk=1)


@pytest.mark.parametrize("family", ["nemotron_h", "llama4"])
def test_with_more_ranks_than_groups_or_kv_heads(checkpoint, family):
    assert_same_logits(checkpoint(family), 4)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("deepseek_v3", {"rope_interleave": False, "attention_bias": True}),
        ("qwen3_next", {"linear_num_value_heads": 2, "linear_conv_kernel_dim": 2}),
        ("nemotron_h", {"use_bias": True, "use_conv_bias": False, "time_step_limit": [0.2, 0.5]}),
        ("llama4", {"num_experts_per_tok": 2, "use_qk_norm": False, "attention_bias": True}),
        ("llama4", {"attn_temperature_tuning": False}),
    ],
)
def test_keys_that_change_the_arithmetic(tmp_path, family, keys):
    assert_same_logits(write_family(tmp_path, family, **keys), 2)


def test_a_time_step_limit_beyond_float32_is_no_limit(tmp_path, checkpoint):
    folder = write_family(tmp_path, "nemotron_h")
    edit_config(folder, time_step_limit=[0.0, 1e308])
    assert_same_logits(folder, 1, twin=checkpoint("nemotron_h"))


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_bfloat16_passes_the_check_and_stays_near(checkpoint, family):
    model = GeneralRanks(checkpoint(family), 2, torch.bfloat16)
    model.check()
    expected = expected_logits(checkpoint(family))
    errors = (model.logits(PROMPT, 37) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 0.2  # rounding changes some tokens' experts and picks


@pytest.mark.parametrize("family", [*ONE_OF_EACH, "qwen3_next"])
def test_quantised_weights_give_the_logits_of_their_values(tmp_path, family):
    folder, twin = write_quantised_family(tmp_path, "deepseek-fp8", family, plain=TABLES)
    assert_same_logits(folder, 2, twin)


@pytest.mark.parametrize(
    ("family", "keys", "cause"),
    [
        ("deepseek_v3", {"num_key_value_heads": 2}, "num_key_value_heads"),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full", "full", "full"]}, "indexer_types"),
    ],
)
def test_what_would_not_be_honoured_is_refused_by_name(tmp_path, family, keys, cause):
    edit_config(write_family(tmp_path, family), **keys)
    with pytest.raises(StartupError, match=cause):
        describe(tmp_path)
