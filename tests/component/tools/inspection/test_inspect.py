"""`splitserve inspect`, on folders that have no weights."""

import json

import pytest
from typer.testing import CliRunner

from splitserve.cli import app
from splitserve.core.errors import SplitserveError
from splitserve.tools.inspection import facts
from support.checkpoints import byte_tokenizer
from support.formats import FAMILIES
from support.planning import DEEPSEEK_V3, GPT_OSS_20B, LLAMA, QWEN3_NEXT

WINDOWED_QWEN = LLAMA | {"model_type": "qwen2", "use_sliding_window": True}
WINDOWED_QWEN |= {"sliding_window": 1024, "max_window_layers": 8}


@pytest.fixture
def inspect(tmp_path):
    def run(config, *flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        arguments = ["inspect", str(tmp_path), *map(str, flags)]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        if "--json" not in flags:
            return " ".join(result.stdout.split())
        found = json.loads(result.stdout)
        assert result.exit_code == (0 if found["served"] else 1)
        return found

    return run


def test_a_plain_model_takes_the_tuned_path(inspect):
    said = inspect(LLAMA)
    figures = ["path tuned", "8.03 billion, about 14.96 GiB", "cache 131,072 bytes a token block"]
    figures += ["context 8,192", "sizes 1, 2, 4, 8, 16, 32", "no chat template", "no tokenizer"]
    assert [figure for figure in figures if figure not in said] == []


def test_settings_change_the_answer(inspect):
    flags = "--kv-cache-dtype", "fp8", "--block-size", 32, "--tensor-parallel-size", 2
    found = inspect(LLAMA, "--json", "--quantization", "int8", *flags)
    assert (found["token_bytes"], found["block_bytes"]) == (64 * 8 * 132, 32 * 64 * 4 * 132)
    assert found["weight_bytes"] == found["weights"] * (1 + 4 / 128)
    assert inspect(LLAMA, "--json", "--dtype", "float32")["token_bytes"] == 262_144


def test_a_float32_checkpoint_is_said_to_be_narrowed_on_a_gpu(inspect):
    assert "a GPU serves it in bfloat16" in inspect(LLAMA | {"dtype": "float32"})
    assert "a GPU" not in inspect(LLAMA)


def test_only_the_general_path_frees_a_window_that_some_layers_have(inspect):
    assert "--model-impl transformers frees" in inspect(WINDOWED_QWEN)
    found = inspect(WINDOWED_QWEN, "--json", "--model-impl", "transformers")
    assert (found["path"], found["token_bytes"]) == ("general", 8 * 4096)
    assert found["sequence_bytes"] == 24 * 1024 * 4096


def test_only_a_model_with_snapshots_has_their_interval(inspect):
    assert inspect(LLAMA, "--json")["snapshot_interval_tokens"] is None
    assert "snapshots" not in inspect(LLAMA)
    # A state takes 201 blocks, so snapshots take at most half if they are 512 blocks apart.
    assert inspect(QWEN3_NEXT, "--json")["snapshot_interval_tokens"] == 512 * 16
    assert "snapshots every 8,192 tokens" in inspect(QWEN3_NEXT)


@pytest.mark.parametrize(
    ("config", "billions", "kinds", "token_bytes", "sequence_bytes"),
    [
        (DEEPSEEK_V3, (671, 38), ["latent"], 61 * 576 * 2, 0),
        (GPT_OSS_20B, (21, 4), ["full", "window"], 12 * 2048, 12 * 2048 * 128),
        (QWEN3_NEXT, (80, 4), ["full", "state"], 12 * 2048, 36 * 4 * (32 * 128**2 + 3 * 8192)),
    ],
)
def test_published_models_have_their_published_sizes(
    inspect, config, billions, kinds, token_bytes, sequence_bytes
):
    found = inspect(config, "--json")
    assert (round(found["weights"] / 1e9), round(found["active_weights"] / 1e9)) == billions
    assert [group["kind"] for group in found["cache_groups"]] == kinds
    assert (found["token_bytes"], found["sequence_bytes"]) == (token_bytes, sequence_bytes)


@pytest.mark.parametrize(
    "file", ["chat_template.jinja", "tokenizer_config.json", "chat_template.json"]
)
@pytest.mark.parametrize(
    ("template", "name", "said"),
    [
        ("{{ tools }} <tool_call>", "hermes", "hermes, as the chat template"),
        ("{{ tools }} ipython", "llama3", "llama3"),
        ("{{ tools }} [TOOL_CALLS]", "mistral", "mistral"),
        ("{{ messages }}", "smollm2", "spelled out in the prompt"),
        (FAMILIES["qwen xml"].template, "qwen3_xml", "reasoning deepseek_r1, between <think>"),
        (FAMILIES["harmony"].template, "openai", "reasoning openai_gptoss"),
        ("{{ tools }} <invocation>", None, "tool calls refused"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_tool_format_comes_from_the_template(inspect, tmp_path, template, name, said, file):
    given = [{"name": "default", "template": template}] if "tokenizer" in file else template
    is_json = file.endswith(".json")
    (tmp_path / file).write_text(json.dumps({"chat_template": given}) if is_json else template)
    assert inspect(LLAMA, "--json")["tool_format"] == name
    assert said in inspect(LLAMA)


@pytest.mark.parametrize(
    ("changes", "flags", "reason"),
    [
        ({"model_type": "unheard_of"}, (), "model_type 'unheard_of'"),
        ({"hidden_size": "wide"}, (), "config.json is not valid"),
        ({"dtype": "float64"}, (), "set --dtype"),
        ({}, ("--tensor-parallel-size", 3), "these do: 1, 2, 4"),
        ({}, ("--max-model-len", 10_000), "the model's limit is 8,192"),
    ],
)
def test_a_refusal_is_one_line_with_its_reason(inspect, changes, flags, reason):
    with pytest.raises(SplitserveError, match=rf"^.* would not be served: .*{reason}.*$"):
        inspect(LLAMA | changes, *flags)
    assert reason in inspect(LLAMA | changes, "--json", *flags)["reason"]


def test_a_tokenizer_that_is_there_must_load(inspect, tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    assert inspect(LLAMA, "--json")["has_tokenizer"]
    (tmp_path / "tokenizer.json").write_text("{")
    assert "tokenizer.json" in inspect(LLAMA, "--json")["reason"]


def test_an_error_in_a_models_code_is_no_traceback(inspect, monkeypatch):
    monkeypatch.setattr(facts, "describe", lambda *_: {}["key"])
    assert inspect(LLAMA, "--json")["reason"] == "reading it raised KeyError('key')"


def test_the_settings_name_the_formats_and_the_template(inspect, tmp_path):
    settings = {"chat_template": "{{ tools }} <invocation>", "tool_call_parser": "kimi_k2"}
    (file := tmp_path / "settings.yaml").write_text(
        json.dumps(settings | {"reasoning_parser": "mistral"})
    )
    found = inspect(LLAMA, "--json", "--config", file)
    assert (found["tool_format"], found["reasoning_format"]) == ("kimi_k2", "mistral")
    assert "kimi_k2, as --tool-call-parser says" in inspect(LLAMA, "--config", file)
