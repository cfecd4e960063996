import json
import shutil

import pytest
import safetensors
import torch

from splitserve.backends.cpu import runner
from splitserve.config import Config
from splitserve.core.errors import StartupError
from splitserve.worker.cores import split_cores
from splitserve.worker.loading import load_engine
from splitserve.worker.slot import WorkerSlot
from support.checkpoints import YARN, reference_model, write_checkpoint
from support.quantised_checkpoints import edit_config, edit_weights


def load(folder, role="decode", **settings):
    config = Config(model=str(folder), device="cpu", **settings)
    loaded = load_engine(config, WorkerSlot(id="w", role=role, neighbours=64), lambda _: None)
    loaded.engine.runner.close()
    return loaded


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "home_made"}, "model_type 'home_made'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"intermediate_size": 128}, "gate_proj.weight is"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
    ],
)
def test_what_cannot_run_exactly_is_refused_by_name(folder, changes, named):
    edit_config(folder, **changes)
    with pytest.raises(StartupError, match=named):
        load(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_torn_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:200])
    with pytest.raises(StartupError, match=name):
        load(folder)
    (folder / name).unlink()
    with pytest.raises(StartupError, match=name):
        load(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cpu_memory_utilization": 1e-9}, "too small.*--cpu-memory-utilization"),
        ({"kv_blocks": 10**12}, "memory holds"),
        ({"max_model_len": 513}, "the model's limit is 512"),
    ],
)
def test_a_pool_or_context_that_cannot_work_is_refused(tiny, settings, message):
    with pytest.raises(StartupError, match=message):
        load(tiny, **settings)


def test_a_small_pool_lowers_the_default_context(tiny):
    assert load(tiny, kv_blocks=7).max_model_len == 7 * 16
    assert load(tiny).max_model_len == 512


def test_the_fingerprint_sees_one_changed_weight_and_nothing_harmless(tiny, folder, tmp_path):
    original = load(tiny).fingerprint
    sharded = shutil.copytree(tiny, tmp_path / "sharded", ignore=shutil.ignore_patterns("model.*"))
    reference_model(tiny).save_pretrained(sharded, max_shard_size="50KB")
    assert (sharded / "model.safetensors.index.json").exists()
    assert load(sharded, role="prefill", kv_blocks=9, max_num_seqs=3).fingerprint == original

    edit_weights(folder, lambda t: t["model.layers.1.mlp.up_proj.weight"][70, 33].add_(1))
    changed = load(folder).fingerprint
    assert [name for name in original if original[name] != changed[name]] == ["weights"]


def test_the_fingerprint_sees_precision_windows_and_routing(tmp_path):
    write_checkpoint(tmp_path, "mixtral", sliding_window=24)
    original = load(tmp_path).fingerprint

    def differences(**settings):
        changed = load(tmp_path, **settings).fingerprint
        return [name for name in original if original[name] != changed[name]]

    assert differences(quantization="int8") == ["quantization"]
    assert differences(kv_cache_dtype="int8") == ["kv_dtype", "layout"]
    edit_config(tmp_path, sliding_window=32)
    assert differences() == ["attention"]
    edit_config(tmp_path, sliding_window=24, num_experts_per_tok=1)
    assert differences() == ["attention"]


@pytest.mark.parametrize(("attn_factor", "is_kept"), [(1.0, True), (0.88, False)])
def test_stored_blocks_are_kept_unless_attn_factor_changes_them(folder, attn_factor, is_kept):
    rope = YARN | {"attn_factor": attn_factor, "finetuned": True}
    edit_config(folder, rope_parameters=rope)
    assert (load(folder).fingerprint["rope"] == json.dumps(rope, sort_keys=True)) is is_kept


def test_8_bit_kv_holds_nearly_twice_the_tokens_in_the_same_memory(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, dtype=torch.bfloat16, head_dim=64)
    monkeypatch.setattr(runner.CpuRunner, "spare_bytes", lambda _: 4 << 20)
    wide, narrow = load(tmp_path).pool, load(tmp_path, kv_cache_dtype="int8").pool
    assert narrow.nbytes <= wide.nbytes == 4 << 20
    assert len(narrow) >= 1.8 * len(wide)


def test_a_header_is_not_parsed_again_for_each_tensor(tiny, monkeypatch):
    opened, safe_open = [], safetensors.safe_open
    monkeypatch.setattr(safetensors, "safe_open", lambda *a: opened.append(a) or safe_open(*a))
    load(tiny)
    assert len(opened) == 3  # to check the file, to list its tensors, and to read them


def test_integer_weights_are_refused(folder):
    edit_weights(folder, lambda t: t.update({"lm_head.weight": t["lm_head.weight"].to(torch.int8)}))
    with pytest.raises(StartupError, match=r"lm_head.weight is torch.int8"):
        load(folder)


def test_workers_get_disjoint_cores_where_there_are_enough():
    assert split_cores([0, 1, 4, 5, 6], 2) == [(0, 1, 4), (5, 6)]
    assert split_cores([2, 3], 2) == [(2,), (3,)]
    assert split_cores([0, 1], 3) == [(), (), ()]
