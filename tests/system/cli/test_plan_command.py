import asyncio
import json
import os

import pytest
import yaml

from splitserve.config import Config
from splitserve.core.errors import SplitserveError
from splitserve.tools.planner.hardware import read_profile
from support.planning import A100, LLAMA, QWEN3_NEXT, SIZES, SLOS, plan
from support.processes import run
from support.real_clusters import real_cluster

FIRST_PROFILE = """{"format": "splitserve-profile", "version": 1, "name": "1 CPU core",
"is_estimate": false, "model": "m", "dtype": "bfloat16", "device": "cpu", "threads": 1,
"token_bytes": 131072, "pool_tokens": 10000, "contention": 0.2, "request_ms": 6, "lease_ms": 4.5,
"step": {"ms_by_tokens": {"1": 10, "64": 73.0}, "ms_per_attended_token": 0.001,
"prompt_share": 0.8, "ms_per_prompt_pair": 0.0005}, "transfer_bytes_per_s": 1e9}"""


@pytest.fixture
def model(tmp_path):
    """A config, with no weights and no tokenizer."""
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    return tmp_path


def test_the_ledger_needs_only_the_models_config(model):
    flags = "--hardware", "h100,memory_gib=80,link_gb_per_s=10", "--length", 4096
    status, said, _ = plan("--model", model, *flags, "--ledger")
    tokens = (70 * 2**30 - 2 * 8_029_995_008) // 131_072  # 90% of the memory, less 2 GiB
    assert status == 0 and "ESTIMATED" in said
    assert "131,072 bytes" in said and f"{tokens:,} tokens" in said
    assert f"4,096 512 {tokens // 4096} 53.7 " in said  # MiB, sequences and milliseconds


def test_a_search_writes_values_that_are_valid_settings_and_a_report_with_a_plot(model):
    values, report = model / "values.yaml", model / "plan.html"
    flags = "--workers", 3, "--workload", "4000/50", "--requests", 100, "--price", 2, *SLOS
    flags += "--max-num-batched-tokens", 4096  # small chunks are slow to simulate
    status, said, progress = plan(
        "--model", model, "--hardware", "a100", *flags, "--values", values, "--html", report
    )
    assert status == 0 and "3 workers, first splits, 1 of 2" in progress
    assert all(setup in said for setup in ("3 colocated", "1 prefill + 2 decode"))
    written = yaml.safe_load(values.read_text())
    counts = {role: written.pop(role)["replicas"] for role in ("prefill", "decode", "colocated")}
    config = Config(**written.pop("engine"), **counts)
    assert not written and (config.model, config.tpot_slo_ms) == (str(model), 16)
    assert "--prefill {prefill} --decode {decode} --colocated {colocated}".format(**counts) in said
    page = report.read_text()
    assert "goodput by ratio" in page and "<polyline" in page and "ESTIMATED" in page


def test_slos_that_nothing_meets_give_status_1_and_no_values(model):
    flags = "--workers", 1, "--requests", 10, "--ttft-slo-ms", 1, "--tpot-slo-ms", 1
    values = model / "values.yaml"
    status, said, _ = plan("--model", model, "--hardware", "l40s", *flags, "--values", values)
    assert status == 1 and "No split meets the SLOs" in said and not values.exists()


def test_one_setup_on_a_trace_and_a_profile_of_the_first_version(model):
    (trace := model / "trace.csv").write_text(
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        + "".join(f"2023-11-16 18:00:{10 + 2 * n}.0,100,10\n" for n in range(20))
    )
    (profile := model / "profile.json").write_text(FIRST_PROFILE)
    _, said, _ = plan("--model", model, "--profile", profile, "--trace", trace, "--decode", 2)
    assert "1 prefill + 2 decode default default 0.526" in said and "ESTIMATED" not in said


def test_a_trace_with_no_times_needs_a_rate(model):
    (trace := model / "lengths.csv").write_text(
        "num_prefill_tokens,num_decode_tokens\n" + "100,10\n" * 20
    )
    flags = "--model", model, "--hardware", "h100", "--trace", trace
    assert "1 prefill + 1 decode default default 7" in plan(*flags, "--rate", 7)[1]
    with pytest.raises(SplitserveError, match="no arrival times; give --rate"):
        plan(*flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "one of --profile and --hardware"),
        (("--hardware", "b300"), "does not know 'b300'"),
        (("--hardware", "tflops=100"), "lacks memory_gb_per_s and memory_gib"),
        (("--hardware", "h100,tflops=nan"), "tflops must be a number"),
        (("--hardware", "h100,memory_gib=16"), "the weights take 15.0 GiB"),
        (("--hardware", "h100", "--workers", 4), "needs --ttft-slo-ms and --tpot-slo-ms"),
        (("--hardware", "h100", "--workers", 0, *SLOS), "--workers is 0"),
        (("--hardware", "h100", "--workload", "9000/10"), "give --clip-to 8192"),
        (("--hardware", "h100", "--workload", "0/10"), "has no kind '0/10'"),
        (("--hardware", "h100", "--kv-blocks", 10**6), "h100 holds"),
        (("--hardware", "h100", "--kv-cache-dtype", "int8"), "give --kv-cache-dtype fp8"),
        (("--hardware", "h100", "--workers", 4, *SLOS, *SIZES), "1 or 2 ranks.*give --gpus"),
        (("--hardware", "h100", "--workers", 4, "--gpus", 4, *SLOS), "choose one of --workers"),
        (("--hardware", "h100", "--gpus", 2, "--tensor-parallel-size", 4, *SLOS), "from 4 to"),
        (("--profile", "nowhere.json"), "cannot read nowhere.json"),
        (("--profile", "p.json", "--html", "p.json"), "would overwrite"),
    ],
)
def test_bad_flags_are_refused_by_name(model, flags, message):
    with pytest.raises(SplitserveError, match=message):
        plan("--model", model, *flags)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2, "more": 1', "has version 2; this release reads 1"),
        ("splitserve-profile", "other", "is not a file that `splitserve profile` wrote"),
        ("1e9}", "1e9", "is not a file that"),
        ('"1": 10', '"2": 10', "must begin at 1 token"),
        ('"lease_ms": 4.5', '"lease_ms": -1', "is damaged: lease_ms"),
        ("131072", "4096", "profile the model that you plan for"),
    ],
)
def test_a_damaged_or_foreign_profile_is_refused(model, old, new, message):
    (profile := model / "profile.json").write_text(FIRST_PROFILE.replace(old, new))
    with pytest.raises(SplitserveError, match=message):
        plan("--model", model, "--profile", profile, "--ledger")


def write_profile(path, **changes):
    path.write_text(json.dumps(json.loads(FIRST_PROFILE) | changes))
    return "--profile", path


def test_a_profile_gives_the_plan_its_precision_and_size_and_may_not_be_contradicted(model):
    measured = {"ranks": 2, "quantization": "int8", "kv_cache_dtype": "int8", "token_bytes": 67_584}
    flags = "--model", model, "--ledger", *write_profile(model / "two.json", **measured)
    said = plan(*flags)[1]
    assert "2 ranks" in said and "in 8 bits" in said and "on a rank 33,792 bytes" in said
    for contradiction, message in {
        ("--quantization", "none"): "with quantization int8, and the plan has none",
        ("--kv-cache-dtype", "auto"): "with kv_cache_dtype int8, and the plan has auto",
        ("--decode-tensor-parallel-size", 4): "decode workers have a tensor-parallel size of 4",
        write_profile(model / "same.json", **measured): "both have a tensor-parallel size of 2",
        write_profile(model / "gpu.json", **measured, device="cuda"): "differ in device",
    }.items():
        with pytest.raises(SplitserveError, match=message):
            plan(*flags, *contradiction)


def test_roles_of_different_sizes_take_a_profile_each(model):
    two = write_profile(model / "two.json", ranks=2, pool_tokens=32_000)
    said = plan("--model", model, *two, *write_profile(model / "one.json"), *SIZES, "--ledger")[1]
    prefill, decode = said.split("Memory of a worker (decode)")
    assert "10,000 tokens" in prefill and "32,000 tokens" in decode


def test_a_profile_of_a_hybrid_takes_its_cache_groups_from_the_model(model):
    (model / "config.json").write_text(json.dumps(QWEN3_NEXT))
    profile = write_profile(model / "hybrid.json", token_bytes=12 * 2048, pool_tokens=16 * 5000)
    _, said, _ = plan("--model", model, *profile, "--workload", "short", "--requests", 20)
    assert "5,000 blocks of 393,216 bytes" in said and "a recurrent state does not grow" in said


def test_an_estimate_is_stored_like_a_measurement(tmp_path):
    (path := tmp_path / "profile.json").write_text(A100.model_dump_json())
    assert read_profile(path) == A100.model_copy(update={"layout": None}), "it is the model's"


async def test_a_live_cluster_is_profiled_and_planned_from(tiny, tmp_path):
    path = tmp_path / "profile.json"
    settings = {"quantization": "int8", "kv_cache_dtype": "int8", "handoff": "always"}
    secrets = {"api_key": "key", "admin_token": "token"}
    env = os.environ | Config(**secrets).to_environment()
    async with real_cluster(tiny, kv_blocks=256, max_num_seqs=4, **settings) as cluster:
        for worker in cluster.living:
            worker.levers.step_delay_ms = 10
        secured = await cluster.add_router(**secrets)
        flags = "--url", secured.url, "--duration", 5, "--output", path
        result = await asyncio.to_thread(run, "profile", *flags, env=env)
        assert result.returncode == 0, result.stderr
        await cluster.clean()
    hardware = read_profile(path)
    assert (hardware.pool_tokens, hardware.token_bytes) == (256 * 16, 2 * 2 * 2 * (16 + 4))
    assert (hardware.ranks, hardware.quantization, hardware.kv_cache_dtype) == (1, "int8", "int8")
    slowest = (1 + hardware.contention) * hardware.step.cost().predict_ms(4, 400)
    assert slowest > 9, "the delay of every step is in the fit"
    assert "guesses" not in result.stdout
    _, said, _ = plan("--model", tiny, "--profile", path, "--workload", "short", "--requests", 20)
    assert "costs measured" in said and "1 prefill + 1 decode" in said
