"""What `splitserve serve` makes of vLLM's command lines and files."""

import shlex

import pytest

from splitserve.cli.vllm import table
from splitserve.cli.vllm.line import KNOWN
from splitserve.cli.vllm.startup import read_serve
from splitserve.config import Config, load_config
from splitserve.core.errors import StartupError
from support.processes import run_here

ONE_WORKER = {"model": "org/m", "prefill": 0, "decode": 0, "colocated": 1}


def read(line, **environ):
    return read_serve(shlex.split(line), environ)


def problems(line, **environ):
    with pytest.raises(StartupError) as refusal:
        read(line, **environ)
    assert "hunter2" not in str(refusal.value)
    return [each.strip() for each in str(refusal.value).splitlines()[1:]]


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("", {}),
        ("--port 8000", {}),
        ("--port 8001", {"http_port": 8001, "grpc_port": 0}),
        ("--port=8001 --grpc-port 9", {"http_port": 8001, "grpc_port": 9}),
        ("-tp 4 --dtype half", {"tensor_parallel_size": 4, "dtype": "float16"}),
        ("-asc 3", {"api_server_count": 3}),
        ("-tp=2 -ep -pp 1 -dp 1", {"tensor_parallel_size": 2}),
        (
            "--tensor_parallel_size 2 --max_num-seqs=8",
            {"tensor_parallel_size": 2, "max_num_seqs": 8},
        ),
        ("--gpu-memory-util 0.5", {"gpu_memory_utilization": 0.5}),
        ("--max-num-seqs 1 --max_num_seqs 2", {"max_num_seqs": 2}),
        ("--max-model-len 32k", {"max_model_len": 32_000}),
        ("--max-model-len 32K", {"max_model_len": 32_768}),
        ("--max-model-len 32.3k", {"max_model_len": 32_300}),
        ("--max-model-len 1m", {"max_model_len": 10**6}),
        ("--max-model-len 1M", {"max_model_len": 2**20}),
        ("--max-model-len 4k --max-model-len -1", {}),
        ("--max-model-len AUTO", {}),
        ("--max-num-batched-tokens 8K", {"max_num_batched_tokens": 8192}),
        ("--num-gpu-blocks-override 99", {"kv_blocks": 99}),
        ("--kv-cache-dtype fp8_e4m3 --model-impl vllm", {"kv_cache_dtype": "fp8"}),
        ("-q awq_marlin", {}),
        ("-q int8", {"quantization": "int8"}),
        ("--served-model-name a", {"served_model_name": "a"}),
        ("--served-model-name a no c", {"served_model_name": "a", "model_aliases": ("no", "c")}),
        ("--chat-template {{a}}=b", {"chat_template": "{{a}}=b"}),
        ("--enable-auto-tool-choice --tool-call-parser hermes", {"tool_call_parser": "hermes"}),
        ("--structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        ("--otlp-traces-endpoint grpc://c:4317", {"otlp_traces_endpoint": "http://c:4317"}),
        ("""--allowed-origins '["*"]'""", {"allowed_origins": ("*",)}),
        ("--host 0.0.0.0 --api-key=-k", {"host": "0.0.0.0", "api_key": "-k"}),
        ("--host :: --allow-unauthenticated", {"host": "::", "allow_unauthenticated": True}),
        ("-dp 3", {"colocated": 3}),
        ("--prefill 2", {"prefill": 2, "decode": 1, "colocated": 0}),
        ("--enable-prefix-caching --enable-chunked-prefill True --no-enable-lora", {}),
        ("--enforce-eager --trust-remote-code --seed 0 -O3 -cc.cudagraph_mode=NONE", {}),
        ("--cudagraph-capture-sizes 1 2 4 -cc.custom_ops+ all --no-async-scheduling", {}),
        ("--tokenizer org/m --load-format auto --max-logprobs 20 --cpu-offload-gb 0", {}),
        ("--limit-mm-per-prompt.image 0 --limit-mm-per-prompt.video 0", {}),
        ("--limit-mm-per-prompt image=0,audio=0", {}),
        (
            """-sc '{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}'""",
            {"spec_method": "ngram", "spec_tokens": 5},
        ),
        (
            "--speculative_config.method deepseek_mtp -sc.num_speculative_tokens=2",
            {"spec_method": "mtp", "spec_tokens": 2},
        ),
        ("""-sc '{"method": "mtp", "model": "org/m"}'""", {"spec_method": "mtp"}),
        ("""--speculative-config '{"model": "small"}'""", {"spec_model": "small"}),
        ("-sc.model a/EAGLE3-m", {"spec_method": "eagle3", "spec_model": "a/EAGLE3-m"}),
        ("--speculative-model [ngram]", {"spec_method": "ngram"}),
    ],
)
def test_a_line_gives_its_settings(flags, settings):
    assert read(f"org/m {flags}").config == Config(**ONE_WORKER | settings)


@pytest.mark.parametrize(
    "line", ["--model org/m", "--enforce-eager org/m", "--port 8000 org/m", "--model=org/m -O 2"]
)
def test_the_model_may_stand_elsewhere(line):
    assert read(line).config == Config(**ONE_WORKER)


@pytest.mark.parametrize(
    ("flag", "settings"),
    [
        ("--api-key=k", {"api_key": "k"}),
        ("--served-model-name=a", {"served_model_name": "a"}),
        ("--allow-unauthenticated=0", {}),
        ("--ignore-patterns=*.bin", {}),
        ("--load-format=auto", {}),
        ("--no-enable-lora", {}),
    ],
)
def test_a_flag_that_is_complete_leaves_the_next_word_to_the_model(flag, settings):
    assert read(f"{flag} org/m").config == Config(**ONE_WORKER | settings)


def test_all_that_cannot_be_honoured_is_in_one_message_with_what_to_do():
    found = problems(
        "org/m -pp 2 --enable-lora --lora-modules a=b c=d --prot 1 --dtype int4 --block-size 24 "
        "--host 0.0.0.0 --no-enable-prefix-caching --max-model-len 1.5K --enforce-eager "
        """--speculative-config '{"method": "suffix", "modle": "x"}' --zzz"""
    )
    wanted = {
        "-pp": "-tp",
        "--enable-lora, --lora-modules": "merge the adapter",
        "--prot": "did you mean --port?",
        "--dtype": "'float16' (got 'int4')",
        "--block-size": "power of two",
        "--host 0.0.0.0": "add --api-key KEY, or --allow-unauthenticated",
        "--no-enable-prefix-caching": "cache_salt",
        "--max-model-len": "did you mean 1.5k?",
        "method in --speculative-config": "use ngram",
        "modle in --speculative-config": "did you mean model?",
        "--zzz": "remove it",
    }
    advice = dict(each.split(": ", 1) for each in found)
    assert advice.keys() == wanted.keys()
    assert [flag for flag, words in wanted.items() if words not in advice[flag]] == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "MODEL: name one first"),
        ("org/m --port", "--port: it needs a value"),
        ("org/m --api-key", "--api-key: it needs a value"),
        ("org/m --api-key ''", "api_key is blank"),
        ("org/m --api-key hunter2 ''", "api_keys.1"),
        ("org/m --api-key hunter2 '${KEY}'", "placeholder"),
        ("org/m --api-key hunter2 b --tenants '{default: {api_keys: [c]}}'", "name one tenant"),
        ("org/m --apikey=hunter2", "did you mean --api-key?"),
        ("org/m --admin-token a hunter2", "belong to no flag"),
        ("org/m --max-num 3", "did you mean --max-num-"),
        ("org/m -dp 8 -ep", "give -tp all the GPUs"),
        ("org/m -dp 2 --decode 2", "already count the workers"),
        ("org/m -dp two", "-dp: Input should be a valid integer"),
        ("org/m -dp", "-dp: it needs a value"),
        ("org/m -q gguf", "gguf is not supported; use int8"),
        ("org/m --tokenizer other", "--tokenizer: put the tokenizer's files"),
        ("org/m --generation-config vllm", "generation_config.json"),
        ("org/m --ssl-cert-reqs 2", "client certificates"),
        ("org/m --limit-mm-per-prompt.image 2 --limit-mm-per-prompt.video 0", "only text"),
        ("org/m --speculative-config {method:", "takes a JSON object"),
        ("org/m -sc.num_speculative_tokens 2", "name a method or a model"),
        ("org/m -sc.model a/EAGLE-m", "the method eagle is not supported"),
        ("org/m -sc.method eagle3", "spec_model must name one"),
        ("org/m --reasoning-parser minimax_m2_append_think", "use minimax_m2,"),
        ("org/m --no-allow-unauthenticated=false", "it can only be true"),
        ("org/m --enable-prefix-caching=0", "it takes true or false"),
        ("org/m --hf-token '${hunter2}'", "placeholder"),
        ("org/m --chat-template '${FILE}'", "placeholder"),
        ("org/m --download-dir", "it needs one value"),
        ("org/m --config", "--config: it needs the name of a YAML file"),
        ("org/m --config /no/such.yaml", "cannot read /no/such.yaml"),
    ],
)
def test_a_mistake_is_named(line, message):
    (problem,) = problems(line)
    assert message in problem


@pytest.mark.parametrize("name", sorted(set(KNOWN)))
def test_no_value_of_any_flag_ends_in_a_traceback(name):
    for value in ("", "''", "1 2", "-1", "false", "{}", "[1]", """'{"a": [null]}'"""):
        for flag in (f"--{name}", f"--no-{name}", f"--{name}.a.b+"):
            try:
                assert read(f"org/m {flag} {value}").config.model
            except StartupError as error:
                assert len(str(error).splitlines()) > 1


def test_the_table_gives_each_flag_one_meaning_and_names_only_real_settings():
    assert len(KNOWN) == len(set(KNOWN))
    assert set(table.SHORT.values()) <= set(KNOWN)
    assert {*table.RENAMED.values(), *table.VALUES, *table.SIZES} <= Config.model_fields.keys()


def test_a_key_that_looks_like_a_flag_is_not_shown():
    assert "write --api-key=VALUE" in problems("org/m --api-key -hunter2")[1]


def test_several_keys_all_belong_to_the_default_tenant():
    line = "org/m --api-key k1 k2 --tenants '{a: {api_keys: [k3]}}' --host 0.0.0.0"
    config = read(line, SPLITSERVE_API_KEY="overridden").config
    keys = {name: tenant.api_keys for name, tenant in config.keyed_tenants.items()}
    assert keys == {"default": ("k1", "k2"), "a": ("k3",)}
    assert load_config({}, None, config.to_environment()) == config


def test_vllms_variable_guards_the_server_too():
    assert read("org/m --host 0.0.0.0", VLLM_API_KEY="k").config.api_key == "k"
    assert read("org/m --api-key own", VLLM_API_KEY="k").config.api_key == "own"
    assert "add --api-key" in problems("org/m --host 0.0.0.0", VLLM_API_KEY="")[0]


def test_it_says_what_differs_from_vllm():
    notes = "\n".join(read("org/m --enforce-eager --seed 1 -q fp8 --enable-prefix-caching").notes)
    assert "Without effect here: --enforce-eager, --seed" in notes and "prefix" not in notes
    assert "--host 0.0.0.0 --api-key KEY" in notes and "--prefill 1 --decode 1" in notes
    assert "a plain one stays plain" in notes
    assert not read("org/m --host 127.0.0.1 --decode 2").notes


def test_the_hubs_flags_become_its_variables():
    variables = read("org/m --hf-token t --download-dir /models").variables
    assert variables == {"HF_TOKEN": "t", "HF_HUB_CACHE": "/models"}


FILE = """\
model: org/m
port: 8000
served-model-name: [a, b]
api-key: [k1]
tensor_parallel_size: 2
max-model-len: 8K
max-num-seqs: 3
enforce-eager: true
enable-lora: false
no-enable-prefix-caching: false
revision:
compilation-config: {pass_config: {fuse: true}}
speculative-config:
  method: ngram
  num_speculative_tokens: 3
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_in_vllms_form_yields_to_variables_and_flags(tmp_path, encoding):
    (file := tmp_path / "vllm.yaml").write_bytes(FILE.replace("\n", "\r\n").encode(encoding))
    settings = {"served_model_name": "a", "model_aliases": ("b",), "api_key": "k1"}
    settings |= {"tensor_parallel_size": 2, "max_model_len": 8192, "max_num_seqs": 3}
    settings |= {"spec_method": "ngram", "spec_tokens": 3}
    assert read(f"--config {file}").config == Config(**ONE_WORKER | settings)
    variables = {"SPLITSERVE_MAX_NUM_SEQS": "4", "SPLITSERVE_TENSOR_PARALLEL_SIZE": "4"}
    settings |= {"model": "other", "tensor_parallel_size": 8, "max_num_seqs": 4}
    config = read(f"other -tp 8 --config={file}", **variables).config
    assert config == Config(**ONE_WORKER | settings)


def test_a_files_mistakes_join_those_of_the_line(tmp_path):
    (file := tmp_path / "vllm.yaml").write_text("enable-lora: true\napi-key:\ndtyp3: half")
    found = problems(f"org/m --config {file} -pp 2")
    flags = {each.partition(": ")[0].removesuffix(f" in {file}") for each in found}
    assert flags == {"enable-lora", "api-key", "dtyp3", "-pp"}


@pytest.fixture
def with_file(tmp_path):
    def line(text):
        (file := tmp_path / "vllm.yaml").write_text(text, "utf-8")
        return f"org/m --config {file}"

    return line


@pytest.mark.parametrize("value", ["", "true", "false", "off", "0", "1", "''", "[]", "maybe"])
def test_no_value_of_a_negated_key_opens_the_server(with_file, value):
    found = problems(with_file(f"host: 0.0.0.0\nno-allow-unauthenticated: {value}"))
    assert any("add --api-key" in each for each in found)


@pytest.mark.parametrize(("value", "message"), [("", "is blank"), ("false", "can only be true")])
def test_an_unclear_negation_of_a_guard_is_refused(with_file, value, message):
    (problem,) = problems(with_file(f"no-require-rdma: {value}"))
    assert message in problem


@pytest.mark.parametrize(
    "text",
    [
        *("no-enable-lora:", "no-enable-lora: false", "no-enable-prefix-caching:"),
        *("allowed-methods: ['*']", "allowed-headers:\n- '*'", "lora-modules: []"),
        *("middleware: []", "hf-overrides: {}", "limit-mm-per-prompt: {}", "limit-mm-per-prompt:"),
        *("speculative-config:", "tokenizer:", "quantization: None", "hf-token: true"),
    ],
)
def test_a_key_that_asks_for_nothing_changes_nothing(with_file, text):
    startup = read(with_file(text))
    assert startup.config == Config(**ONE_WORKER) and not startup.variables


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("allowed-methods: [GET]", "proxy"),
        ("lora-modules: [a=b]", "merge the adapter"),
        ("api-key: [null, hunter2]", "api_key is blank"),
        ("hf-token: ${HF_TOKEN}", "placeholder"),
        ("download-dir: $HOME/models", "placeholder"),
        ("port:\xa01\ndtype: half", "line 1 has a no-break space"),
        ("config: other.yaml", "put all the keys in one"),
    ],
)
def test_a_mistake_in_a_file_is_named(with_file, text, message):
    (problem,) = problems(with_file(text))
    assert message in problem


def test_a_variable_replaces_the_whole_of_a_files_list(with_file):
    line = with_file("api-key: [a, b]\nserved-model-name: [x, y]")
    config = read(line, SPLITSERVE_API_KEY="c", SPLITSERVE_SERVED_MODEL_NAME="z").config
    assert [tenant.api_keys for tenant in config.keyed_tenants.values()] == [("c",)]
    assert config.model_names == ("z",)
    assert read(line, SPLITSERVE_MODEL_ALIASES="w").config.model_names == ("x", "w")


def test_the_hubs_variables_win_over_the_file_but_not_over_a_flag(with_file):
    line = with_file("hf-token: ${HF_TOKEN}\ndownload-dir: /models")
    environ = {"HF_TOKEN": "real", "HF_HUB_CACHE": "/cache"}
    assert read(line, **environ).variables == {}
    assert read(f"{line} --hf-token t", **environ).variables == {"HF_TOKEN": "t"}


def test_a_flag_replaces_a_files_map_and_a_dotted_one_changes_a_key(with_file):
    line = with_file("speculative-config: {method: eagle3, model: x, num_speculative_tokens: 3}")
    replaced = read(f"""{line} -sc '{{"method": "ngram"}}'""").config
    assert replaced == Config(**ONE_WORKER, spec_method="ngram")
    assert read(f"{line} -sc {{}}").config == Config(**ONE_WORKER)
    changed = read(f"{line} -sc.num_speculative_tokens 2").config
    assert changed == Config(**ONE_WORKER, spec_method="eagle3", spec_model="x", spec_tokens=2)


def test_a_flag_wins_over_each_of_a_files_names_for_its_setting(with_file):
    assert read(with_file("port: 1\nhttp-port: 2") + " --port 3").config.http_port == 3


def test_a_templates_variables_are_typed_unless_they_are_quoted(with_file):
    line = with_file(
        "api-key: [a, b]\ndefault-chat-template-kwargs:\n"
        "  {a: no, b: Off, c: yes, d: '1.10', e: 'no', f: 1.5, g: !!str 2, h: [on, dry]}"
    )
    config = read(f"{line} --default-chat-template-kwargs.i False").config
    wanted = {"a": False, "b": False, "c": True, "d": "1.10", "e": "no", "f": 1.5, "g": "2"}
    assert config.default_chat_template_kwargs == wanted | {"h": [True, "dry"], "i": False}
    assert load_config({}, None, config.to_environment()) == config


def test_missing_files_join_the_one_message(tmp_path):
    file = tmp_path / "a=b.jinja"
    line = f"org/m --chat-template {file}"
    found = problems(f"{line} -pp 2 --ssl-certfile {file} --ssl-keyfile {file}")
    assert found[0].startswith("-pp: ")
    assert found[1].startswith("--chat-template, --ssl-certfile, --ssl-keyfile: there is no such")
    file.write_text("{{ messages }}")
    assert read(line).config.chat_template == str(file)


def test_a_dry_run_prints_a_file_for_up_without_its_secrets(tmp_path):
    line = "org/m -tp 2 -O3 --max-model-len -1 --served-model-name a b --api-key hunter2"
    done = run_here("serve", *shlex.split(line), "--dry-run")
    assert done.returncode == 0 and "hunter2" not in done.stdout + done.stderr
    (file := tmp_path / "cluster.yaml").write_text(done.stdout)
    assert load_config({}, file, {"SPLITSERVE_API_KEY": "hunter2"}) == read(line).config
    assert read(f"--config {file}", SPLITSERVE_API_KEY="hunter2").config == read(line).config
    with pytest.raises(StartupError, match="api_key is blank"):
        load_config({}, file, {})
