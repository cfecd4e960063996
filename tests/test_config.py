import re
from pathlib import Path

import pytest

from splitserve.config import Config, load_config
from splitserve.control.roster import Roster
from splitserve.errors import StartupError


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
        ("tenants: {a: {api_keys: [0123]}}", {}, "tenants.a.api_keys.0: .*string"),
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


def test_the_variables_that_kubernetes_adds_for_a_service_are_not_settings(load):
    added = {"SPLITSERVE_SERVICE_HOST": "host", "SPLITSERVE_HTTP_PORT": "tcp://host:80"}
    assert load(**added, SPLITSERVE_PORT_80_TCP_ADDR="host") == Config()


def test_a_pool_has_its_own_workers_and_settings_and_survives_the_environment(load):
    pools = "{quick: {workers: 2, shapes: [short], max-num-seqs: 4, spec_method: ngram}}"
    config = load(f"decode: 0\nspec_model: small\npools: {pools}")
    assert load("", **config.to_environment()) == config
    workers = [(w.id, w.role, w.pool) for w in Roster(config, gpus=[]).pooled.values()]
    assert workers == [("quick-0", "decode", "quick"), ("quick-1", "decode", "quick")]
    own = config.for_pool("quick")
    assert (own.max_num_seqs, own.spec_method, own.spec_model) == (4, "ngram", None)


def test_the_reference_lists_exactly_the_settings():
    page = (Path(__file__).parents[1] / "docs" / "configuration.md").read_text()
    settings = page.partition("## Settings")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \|", settings, re.MULTILINE) == list(Config.model_fields)
