import random
import string

import pytest

from splitserve.config import Config, load_config
from splitserve.control.allocator import Allocator
from splitserve.core.errors import StartupError


@pytest.fixture
def load(tmp_path):
    def load(text="", flags=None, **environ):
        file = tmp_path / "settings.yaml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(flags or {}, file, environ)

    return load


def test_flags_win_over_variables_and_variables_over_the_file(load):
    text = "version: 1\nprefill: 5\ndecode: 5\nkv-blocks: 5\nrevision: 2024\nmax_model_len:\n"
    config = load(text, {"prefill": "2"}, SPLITSERVE_PREFILL="3", SPLITSERVE_DECODE="3")
    assert (config.prefill, config.decode, config.kv_blocks, config.revision) == (2, 3, 5, "2024")


def test_a_configuration_survives_the_environment(load):
    config = Config(
        dtype="float32",
        kv_blocks=9,
        peer_timeout_s=1.5,
        admin_token="a b",
        prefill=0,
        require_rdma=True,
        allowed_origins=("*", "http://[::1]:3000"),
        tenants={"a": {"api_keys": ["1"], "tokens_per_s": 5}},
    )
    assert load(**config.to_environment()) == config


@pytest.mark.parametrize(
    ("written", "origins"),
    [
        ("*", ("*",)),
        ('["*"]', ("*",)),
        ("[]", ()),
        ('["https://a.example", "http://b:3000"]', ("https://a.example", "http://b:3000")),
        ("https://a.example, http://b:3000", ("https://a.example", "http://b:3000")),
        ("HTTPS://A.example:443/", ("https://a.example",)),
        ("http://a.example:8080", ("http://a.example:8080",)),
    ],
)
def test_origins_are_kept_as_a_browser_sends_them(load, written, origins):
    assert load(flags={"allowed_origins": written}).allowed_origins == origins
    assert load(SPLITSERVE_ALLOWED_ORIGINS=written).allowed_origins == origins


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(load, encoding):
    assert load("model: café\r\ndecode: 2\r\n".encode(encoding)) == Config(model="café", decode=2)


@pytest.mark.parametrize(
    ("text", "environ", "message"),
    [
        ("kv_block: 3", {}, "unknown key .* kv_block; did you mean kv_blocks"),
        ("", {"SPLITSERVE_MODLE": "x"}, "did you mean SPLITSERVE_MODEL"),
        ("decode: 1\ndecode: 2", {}, "sets decode twice"),
        ("version: 2", {}, "version 2; this release reads 1"),
        ("- decode", {}, "key: value"),
        ("decode: [", {}, "cannot read .* line 1"),
        ("decode: yes", {}, "decode: .*boolean"),
        ("decode: 0", {}, "decode and colocated are both 0"),
        ("kv_blocks: 4\nmax_model_len: 65", {}, "pool is too small: kv_blocks is 4.* need 5"),
        ("pools: {a: {shape: [short]}}", {}, "key of a pool: shape; did you mean shapes"),
        ("pools: {a: {shapes: [shrt]}}", {}, "pools.a.shapes.0: .*'short'"),
        ("pools: {a: {workers: 2}}", {}, "pools.a: a pool needs shapes or min_prompt_tokens"),
        ("pools: {a: {shapes: [short], kv_blocks: 1}}", {}, "pools.a: the KV pool is too small"),
        ("pools: {a: {shapes: [short]}, a: {}}", {}, "sets a twice"),
        ("pools: {decode: {shapes: [short]}}", {}, "pools.decode: that is the name of a role"),
        ("pools: {worker: {shapes: [short]}}", {}, "pools.worker: the workers of no pool have"),
        ("autoscale: true\nprefill: 0", {}, "needs at least one prefill and one decode worker"),
        ("autoscale_dry_run: true\nprefill: 0", {}, "needs at least one prefill and one decode"),
        ("min_workers: 1", {}, "min_workers is 1.* the least is 2"),
        ("min_workers: 3", {}, "decode is 2; min_workers is 3"),
        ("decode: 3\nmax_workers: 3", {}, "decode is 4; max_workers is 3"),
        ("", {"SPLITSERVE_POOLS": "{a: ["}, "pools: while parsing"),
        (
            "tenants: {a: {api_key: [hunter2]}}",
            {},
            "key of a tenant: api_key; did you mean api_keys",
        ),
        ("tenants: {a: {api_keys: hunter2}}", {}, "tenants.a.api_keys: .*tuple"),
        ("tenants: {a: {api_keys: key, hunter2}}", {}, "tenants.a: .* a list is written"),
        ("tenants: {a: }", {}, "tenants.a: "),
        ("tenants: {a: {api_keys: }}", {}, "tenants.a.api_keys: it is blank"),
        ("tenants: {a: {api_keys: [hunter2, '']}}", {}, "tenants.a.api_keys.1: "),
        ("tenants: {a: {api_keys: [hunter2], tokens_per_s: }}", {}, "a.tokens_per_s: it is blank"),
        ("tenants: {a: {api_keys: [hunter2], max_requests: ~}}", {}, "a.max_requests: it is blank"),
        ("tenants: {}", {}, "tenants is blank in .*settings.yaml"),
        ("", {"SPLITSERVE_TENANTS": "{ }"}, "tenants is blank in SPLITSERVE_TENANTS"),
        ("", {"SPLITSERVE_TENANTS": "# none"}, "tenants: "),
        ("api_key: hunter2", {"SPLITSERVE_API_KEY": ""}, "api_key is blank in SPLITSERVE_API_KEY"),
        ("api_key: #hunter2", {}, "api_key is blank"),
        ("", {"SPLITSERVE_ADMIN_TOKEN": "null"}, "admin_token: .* a missing value"),
        ("admin_token: off", {}, "admin_token: .*boolean"),
        ("tenants: {a: {api_keys: [false]}}", {}, "tenants.a.api_keys.0: .*boolean"),
        ("tenants: {a: {api_keys: [hunter2, Off]}}", {}, "tenants.a.api_keys.1: .*boolean"),
        ("redis_url: redis://:$PW@hunter2:1", {}, "redis_url: .*placeholder"),
        ("redis_url: redis://:<password>@hunter2:1", {}, "redis_url: .*placeholder"),
        ("kv_disk_path: /data/$USER/kv", {}, "kv_disk_path: .*placeholder"),
        ("record_trace: true", {}, "record_trace: .*boolean"),
        ("decode: 1\napi_key: {{ hunter2 }}", {}, "line 2.* in api_key; .*placeholder"),
        ("tenants:\n  a: {api_keys: [${hunter2}]}", {}, "line 2.* in tenants; .*placeholder"),
        ("redis_url: redis://:${hunter2}@host", {}, "redis_url: .*placeholder"),
        ("kv_disk_path: $HOME/kv", {}, "kv_disk_path: .*placeholder"),
        ("drain_timeout_s: 1:30", {}, "drain_timeout_s: .*number.*'1:30'"),
        ("kv_blocks: 1.5e0", {}, "kv_blocks: .*integer"),
        ("tenants: {a: {api_keys: [hunter2]}}\napi_key: hunter2", {}, "tenant a share a secret"),
        ("api_key: hunter2\nadmin_token: hunter2", {}, "admin_token share a secret"),
        ("api_key: hunter2é", {}, "api_key: .*ASCII"),
        ("api_key: *hunter2", {}, "line 1"),
        ("api_key: hunter2: x", {}, "line 1"),
        ("", {"SPLITSERVE_TENANTS": "{a: {api_keys: [hunter2"}, "tenants: while parsing"),
        ("ssl_certfile: a.pem", {}, "set all of ssl_certfile, ssl_keyfile"),
        ("allowed_origins: [https://a.example/app]", {}, "allowed_origins.0: .*with no path"),
        ("allowed_origins: a.example", {}, "allowed_origins.0: must be . or scheme://host"),
        ("allowed_origins: https://*.a.example", {}, "allowed_origins.0: must be"),
        ("max_connections: 0", {}, "max_connections: .*greater than or equal to 1"),
        ("kv_blocks: 1", {}, "pool is too small"),
        ("block_size: 24", {}, "block_size: must be a power of two"),
        ("dtype: int4", {}, "dtype: .*'float32'"),
        ("", {"SPLITSERVE_HTTP_PORT": "70000"}, "http_port: .*65535"),
        ("redis_url: user:hunter2@host", {}, "redis_url: must start with redis://.*unix://$"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(load, text, environ, message):
    with pytest.raises(StartupError, match=message) as refusal:
        load(text, **environ)
    assert "\n" not in str(refusal.value) and "hunter2" not in str(refusal.value)


GUARDS = [
    *("api_key", "tenants", "admin_token", "ssl_certfile", "ssl_keyfile", "cluster_secret"),
    *("cluster_certfile", "cluster_keyfile", "cluster_ca_certs", "ttft_slo_ms", "tpot_slo_ms"),
    *("require_rdma", "autoscale_dry_run", "canary", "canary_mode"),
]


@pytest.mark.parametrize("name", GUARDS)
def test_a_blank_guard_is_refused_wherever_it_is_written(load, name):
    for blank in ("", "~", "null", '""', "' '"):
        with pytest.raises(StartupError, match=f"^{name} is blank in .*settings.yaml"):
            load(f"{name}: {blank}")
    for blank in ("", " \n"):
        with pytest.raises(StartupError, match=f"^{name} is blank in SPLITSERVE_{name.upper()}"):
            load(**{f"SPLITSERVE_{name.upper()}": blank})
        with pytest.raises(StartupError, match=f"^{name} is blank in --{name.replace('_', '-')}"):
            load(flags={name: blank})


def test_any_other_blank_is_as_if_it_were_not_there(load):
    text = "revision:\npools:\nallowed_origins: ~\nkv_blocks: 9"
    assert load(text, SPLITSERVE_KV_BLOCKS="", SPLITSERVE_HOST="") == Config(kv_blocks=9)


@pytest.mark.parametrize("line", ["api_key:", "api_key: ${KEY}"])
def test_a_variable_fills_what_the_file_leaves_open(load, line):
    assert load(line, SPLITSERVE_API_KEY="hunter2").api_key == "hunter2"


@pytest.mark.parametrize(
    "written",
    [
        *("${KEY}", "$KEY", "$api_key", "${KEY:-hunter2}", "hunter2-${KEY}", "$(KEY)", "%KEY%"),
        *("$(cat hunter2)", "{{ key }}", "${{ secrets.KEY }}", "<your key>", "<no value>"),
        *("$apiKey", "$key1", "$k8s_token", "$1", "${1}", "${keys[0]}", "$env:KEY", '"$KEY"'),
        *("sk-$KEY", "sk_$KEY", "$KEY-1", "<your-key.here>", "sk-<your key>"),
    ],
)
def test_a_placeholder_never_becomes_a_secret(load, written):
    for name in ("api_key", "admin_token", "cluster_secret"):
        with pytest.raises(StartupError, match=f"^{name}: [^$%<{{]*placeholder[^$%<{{]*$"):
            load(f"{name}: '{written}'")
    with pytest.raises(StartupError, match=r"^tenants\.a\.api_keys\.0: .*placeholder"):
        load(SPLITSERVE_TENANTS=f"{{a: {{api_keys: ['{written}']}}}}")


@pytest.mark.parametrize("written", ["NULL", "none", "nil", '""', "''", '"null"'])
def test_a_word_for_nothing_never_becomes_a_secret(load, written):
    with pytest.raises(StartupError, match=r"^api_key: .*missing value"):
        load(SPLITSERVE_API_KEY=written)


@pytest.mark.parametrize("symbols", ["!@#$%^&*", string.punctuation])
def test_random_secrets_that_hold_a_dollar_are_kept(symbols):
    rng, alphabet = random.Random(0), string.ascii_letters + string.digits + symbols
    for position in range(1000):
        characters = rng.choices(alphabet, k=31)
        characters.insert(position % 32, "$")
        assert Config(api_key="".join(characters)).api_key == "".join(characters)


@pytest.mark.parametrize(
    "key", ["pa$$word", "$2b$12$abc", "$k3Jd9xQ2mZ", "Micro$OFT", "a{b}c%", "0123", "1e3"]
)
def test_an_odd_key_is_still_a_key(load, key):
    config = load(f"api_key: {key}\ntenants:\n  a:\n    api_keys:\n    - {key}0")
    assert (config.api_key, config.tenants["a"].api_keys) == (key, (f"{key}0",))


@pytest.mark.parametrize(
    "text", ["0123456", "3.10", "1:30", "1_000", "0x1F", "1.0e+3", "no", "On", "2024-05-01", "="]
)
def test_a_name_is_kept_as_it_is_written(load, text):
    config = load(f"revision: {text}\nserved_model_name: {text}")
    assert (config.revision, config.served_model_name) == (text, text)


@pytest.mark.parametrize("text", ["0512", "512.0", "+512", "5_12", "0x200", "5.12e+2", "'512'"])
def test_a_number_is_decimal_unless_it_says_otherwise(load, text):
    config = load(f"kv_blocks: {text}\npools: {{a: {{min_prompt_tokens: {text}}}}}")
    assert config.kv_blocks == config.pools["a"].min_prompt_tokens == 512


def test_sections_are_read_as_written_too_and_may_be_merged(load):
    tenants = """
      no: &first {api_keys: [007], cache_group: on, tokens_per_s: 0100}
      null: {<<: *first, api_keys: [1.50]}"""
    for config in (load(f"version: 1.0\ntenants:{tenants}"), load(SPLITSERVE_TENANTS=tenants)):
        read = {n: (*t.api_keys, t.cache_group, t.tokens_per_s) for n, t in config.tenants.items()}
        assert read == {"no": ("007", "on", 100), "null": ("1.50", "on", 100)}
        assert load(**config.to_environment()) == config


def test_a_switch_takes_yamls_words(load):
    config = load("autoscale: yes\ncanary: On\nrequire_rdma: no\nallow_unauthenticated: FALSE")
    assert config == Config(autoscale=True, canary=True)


def test_the_variables_that_kubernetes_adds_for_a_service_are_not_settings(load):
    added = {"SPLITSERVE_SERVICE_HOST": "host", "SPLITSERVE_HTTP_PORT": "tcp://host:80"}
    assert load(**added, SPLITSERVE_PORT_80_TCP_ADDR="host") == Config()


def test_a_pool_has_its_own_workers_and_settings_and_survives_the_environment(load):
    pools = "{quick: {workers: 2, shapes: [short], max-num-seqs: 4, spec_method: ngram}}"
    config = load(f"decode: 0\nspec_model: small\npools: {pools}")
    assert load("", **config.to_environment()) == config
    workers = [(w.id, w.role, w.pool) for w in Allocator(config, gpus=[]).pooled.values()]
    assert workers == [("quick-0", "decode", "quick"), ("quick-1", "decode", "quick")]
    own = config.for_pool("quick")
    assert (own.max_num_seqs, own.spec_method, own.spec_model) == (4, "ngram", None)


def test_a_version_stays_the_same_between_releases():
    """Otherwise a new controller would replace every worker. It depends on the fields' order."""
    settings = {"model": "m", "revision": "r", "transport": "ucx", "require_rdma": True}
    settings |= {"peer_timeout_s": 2, "drain_timeout_s": 2, "device": "cpu", "block_size": 32}
    settings |= {"kv_blocks": 99, "kv_disk_size": 1, "spec_tokens": 2, "log_format": "json"}
    assert Config(**settings, allow_unauthenticated=True).version == "b1db600c5c"


def test_every_setting_is_described():
    assert [name for name, field in Config.model_fields.items() if not field.description] == []
