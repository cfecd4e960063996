import json
import math
import shutil

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.cpu.texts import EDITS
from splitserve.models.checkpoint import fetch_checkpoint
from splitserve.tools.quality.command import as_json
from splitserve.tools.quality.gate import Thresholds, judge
from splitserve.tools.quality.measure import measure
from support.checkpoints import EOS, REAL_MODEL, reference_model
from support.families import write_family

LIMITS = Thresholds(max_kl=0.02, min_agreement=0.9, max_retrieval_drop=0.1)
CHAT = {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
PROMPTS = ["Hello", CHAT, EDITS[1][:200], EDITS[1][:250], EDITS[0][:505]]


def edited(model, folder, edit):
    shutil.copytree(model, folder)
    edit(weights := load_file(folder / "model.safetensors"))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def add_noise(weights):
    torch.manual_seed(0)
    for tensor in weights.values():
        tensor += 0.02 * torch.randn_like(tensor)


@torch.inference_mode()
def by_transformers(baseline, candidate, prompt):
    """Each generated token's KL, and whether the two agree on it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(baseline)
    if prompt is CHAT:
        ids = tokenizer.apply_chat_template(CHAT["messages"], add_generation_prompt=True).input_ids
    else:
        ids = tokenizer(prompt).input_ids
    whole = reference_model(baseline).generate(
        torch.tensor([ids]), max_new_tokens=min(12, 512 - len(ids)), eos_token_id=EOS
    )
    p, q = (
        torch.distributions.Categorical(logits=model(whole).logits[0, len(ids) - 1 : -1].double())
        for model in map(reference_model, (baseline, candidate))
    )
    return torch.distributions.kl_divergence(p, q), p.mode == q.mode


def test_kl_and_agreement_are_those_of_transformers_and_damage_fails(compare, tiny, tmp_path):
    noisy = edited(tiny, tmp_path / "noisy", add_noise)
    # Its steps differ from the baseline's: prompts are cut up, and wait or are preempted.
    result = compare(PROMPTS, [f"model={noisy}", "kv_blocks=33, max-num-batched-tokens=50"])
    expected = [by_transformers(tiny, noisy, prompt) for prompt in PROMPTS]
    assert [row.lengths for row in result.by_length] == ["6 to 39", "201 to 251", "506"]
    groups = [[0, 1, 2, 3, 4], [0, 1], [2, 3], [4]]
    for row, numbers in zip([result.overall, *result.by_length], groups, strict=True):
        kl, agrees = (torch.cat([expected[n][part] for n in numbers]) for part in (0, 1))
        assert (row.prompts, row.tokens) == (len(numbers), len(kl))
        figures = torch.stack([kl.mean(), kl.quantile(0.99), kl.max()]).tolist()
        assert [row.mean_kl, row.p99_kl, row.max_kl] == pytest.approx(figures, rel=1e-3)
        assert row.agreement == agrees.double().mean()
        assert row.worst_line == 1 + max(numbers, key=lambda n: expected[n][0].max())
    assert 0.2 < result.overall.agreement < 0.9
    assert judge(result, LIMITS)[0] == "fail"
    assert not result.warnings


def test_a_continuation_ends_where_the_baseline_stops(compare, tiny, tmp_path):
    def always_stop(weights):
        weights["model.embed_tokens.weight"][:, 0] = 1e3
        weights["lm_head.weight"][EOS, 0] = 1e3

    stopping = edited(tiny, tmp_path / "stopping", always_stop)
    assert compare(PROMPTS[:2], baseline=[f"model={stopping}"]).overall.tokens == 2
    assert compare(PROMPTS[:1], candidate=[f"model={stopping}"]).overall.tokens == 12


@pytest.mark.parametrize("setting", ["quantization=int8", "kv_cache_dtype=int8"])
def test_8_bits_lose_a_little(compare, setting):
    result = compare(PROMPTS, [setting])
    assert 1e-6 < result.overall.mean_kl < 0.02
    assert not result.warnings


def test_the_general_path_loses_only_rounding_against_the_tuned_one(compare):
    result = compare(PROMPTS[:3], ["model_impl=transformers"])
    assert result.settings["candidate"]["model_impl"] == "transformers" and not result.warnings
    assert 0 < result.overall.max_kl < 1e-8


def test_a_hybrid_is_measured_too(compare, tmp_path):
    hybrid = write_family(tmp_path / "hybrid", "qwen3_next")
    result = compare(PROMPTS[:3], ["kv_cache_dtype=int8"], model=hybrid)
    assert 1e-8 < result.overall.mean_kl < 0.02


def test_two_ranks_lose_only_rounding_and_end_with_the_run(compare):
    before = set(psutil.Process().children())
    result = compare(PROMPTS, ["tensor_parallel_size=2"])
    assert result.settings["candidate"]["tensor_parallel_size"] == 2
    assert 0 < result.overall.max_kl < 1e-8  # above 0: the ranks' sums are in another order
    assert result.overall.agreement == 1
    assert not psutil.wait_procs(set(psutil.Process().children()) - before, timeout=30)[1]


def test_a_hub_branch_that_moves_during_the_run_is_not_followed(
    compare, tiny, tmp_path, monkeypatch
):
    repository = tmp_path / "models--some--model"
    first, second = "1" * 40, "2" * 40
    shutil.copytree(tiny, repository / "snapshots" / first)
    edited(tiny, repository / "snapshots" / second, add_noise)
    (branch := repository / "refs" / "main").parent.mkdir()
    branch.write_text(first)

    def measure_and_move(*arguments):
        outcome = measure(*arguments)
        branch.write_text(second)
        return outcome

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("splitserve.tools.quality.command.measure_apart", measure_and_move)
    assert compare(PROMPTS[:1], model="some/model").overall.max_kl == 0


@pytest.mark.parametrize("side", ["baseline", "candidate"])
def test_a_nan_fails_whatever_the_thresholds(compare, tiny, tmp_path, side):
    broken = edited(tiny, tmp_path / "nan", lambda w: w["lm_head.weight"][7].fill_(math.nan))
    result = compare(PROMPTS[:1], **{side: [f"model={broken}"]})
    lax = Thresholds(max_kl=1e9, min_agreement=0, max_retrieval_drop=1)
    written = json.loads(as_json(result, lax))
    assert (written["verdict"], written["overall"]["mean_kl"]) == ("fail", None)
    assert written["reasons"][0] == f"the {side}'s logits held a NaN or an infinity at 12 tokens"


def test_a_real_model_finds_the_facts_and_a_narrow_window_loses_the_far_ones(compare, tmp_path):
    for file in fetch_checkpoint(REAL_MODEL, None).iterdir():
        if file.name != "config.json":
            (tmp_path / file.name).symlink_to(file)
    config = json.loads(file.with_name("config.json").read_text())
    config |= {"model_type": "mistral", "architectures": None, "sliding_window": 96}
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = compare(
        EDITS[:2], [f"model={tmp_path}"], model=REAL_MODEL, max_tokens=1, retrieval_contexts=1
    )
    (row,) = result.retrieval
    assert (row.context_tokens, row.trials) == (256, 5)
    assert sum(row.baseline) >= 4
    assert row.candidate[:3] == [0, 0, 0]
    assert "retrieval drops by" in judge(result, LIMITS)[1][-1]
