"""The one typed configuration, from flags, `SPLITSERVE_*` variables and a YAML file."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from splitserve.config.checks import (
    as_browsers_send,
    check_expanded,
    check_secret,
    is_blank,
    is_boolean,
    whole_number,
)
from splitserve.config.sources import (
    ENV_PREFIX,
    check_known,
    describe_error,
    from_file,
    from_variables,
    parse_yaml,
)
from splitserve.core.errors import StartupError
from splitserve.core.tenancy import DEFAULT_TENANT

Role = Literal["prefill", "decode", "colocated"]
Shape = Literal["short", "long_input", "long_output", "long_conversation", "structured_or_parallel"]
SpecMethod = Literal["none", "ngram", "draft_model"]
Priority = Literal["high", "normal", "low"]
WORKER_GROUP = "worker"  # begins the ids of a controller's workers that are in no pool
NO_GENERATOR = "decode and colocated are both 0: the cluster needs one of them"

_WHOLE = BeforeValidator(whole_number)  # after the bounds, or the JSON schema loses them
Port = Annotated[int, Field(ge=0, le=65535), _WHOLE]
Count = Annotated[int, Field(ge=0), _WHOLE]
Positive = Annotated[int, Field(ge=1), _WHOLE]
Fraction = Annotated[float, Field(gt=0, le=1)]
Amount = Annotated[float, Field(gt=0)]
Drafts = Annotated[int, Field(ge=1, le=32), _WHOLE]
Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]{0,39}$")]
Version = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")]
Timeout = Annotated[float, Field(ge=1, le=86_400)]
Secret = Annotated[str, AfterValidator(check_secret)]
Origin = Annotated[str, AfterValidator(as_browsers_send)]
_SECRET_SETTINGS = ("redis_url", "admin_token", "api_key", "cluster_secret", "tenants")
# A blank is most often a value that failed to arrive, and these protect nothing by default.
_GUARDS = {
    *("api_key", "tenants", "admin_token", "ssl_certfile", "ssl_keyfile"),
    *("cluster_secret", "cluster_certfile", "cluster_keyfile", "cluster_ca_certs"),
    *("ttft_slo_ms", "tpot_slo_ms", "require_rdma", "autoscale_dry_run", "canary", "canary_mode"),
}
# Names, which may be any word.
_NAMES = {"model", "revision", "served_model_name", "spec_model", "config_version", "cache_group"}

# What a worker reads, apart from its pool. A change to any other setting restarts none.
WORKER_SETTINGS = {
    *("model", "revision", "transport", "require_rdma", "device", "dtype", "block_size"),
    *("peer_timeout_s", "liveness_timeout_s", "drain_timeout_s", "kv_blocks", "max_model_len"),
    *("max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization", "cpu_memory_utilization"),
    *("quantization", "kv_cache_dtype", "tensor_parallel_size"),
    *("prefill_tensor_parallel_size", "decode_tensor_parallel_size"),
    *("kv_offloading_size", "kv_disk_path", "kv_disk_size"),
    *("spec_method", "spec_model", "spec_tokens", "redis_url", "allow_unauthenticated"),
    *("cluster_secret", "cluster_certfile", "cluster_keyfile", "cluster_ca_certs"),
    *("config_version", "canary", "log_format", "otlp_traces_endpoint"),
}


def _setting(default: Any, description: str) -> Any:
    return Field(default, description=description)


class _Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _is_meant(cls, value: object, info: ValidationInfo) -> object:
        """`admin_token: off` and `admin_token: ${TOKEN}` are not meant as those very tokens."""
        name = info.field_name or ""
        if isinstance(value, str):
            check_expanded(value)
        if is_boolean(value) and not (cls.model_fields[name].annotation is bool or name in _NAMES):
            raise ValueError("it does not take a boolean")
        return value


class _Section(_Settings):
    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: object) -> object:
        if isinstance(values, dict):
            values = {str(key).replace("-", "_"): value for key, value in values.items()}
            for key, value in values.items():
                if value is None and key not in cls.model_fields:  # as in {api_keys: KEY1, KEY2}
                    raise ValueError("an unknown key has no value; a list is written [a, b]")
                check_known(key, cls.model_fields, f"key of a {cls.__name__.lower()}")
        return values


class Tenant(_Section):
    """Those who call with some API keys. Each router applies the quotas by itself."""

    api_keys: tuple[Secret, ...] = Field(min_length=1, repr=False)
    priority: Priority = "normal"
    tokens_per_s: Amount | None = None
    max_requests: Positive = 4096
    cache_group: Name | None = None  # the tenants of one share their cached prefixes

    @field_validator("api_keys", "tokens_per_s", "max_requests", mode="before")
    @classmethod
    def _not_blank(cls, value: object) -> object:
        if is_blank(value):
            raise ValueError("it is blank; give it a value")
        return value


class Pool(_Section):
    """Workers that are dedicated to some requests."""

    role: Role = "decode"
    workers: Count = 1
    shapes: tuple[Shape, ...] = ()
    min_prompt_tokens: Annotated[int, Field(ge=0, lt=2**31), _WHOLE] = 0
    # The rest replace the cluster's settings.
    kv_blocks: Positive | None = None
    max_num_seqs: Positive | None = None
    max_num_batched_tokens: Positive | None = None
    spec_method: SpecMethod | None = None
    spec_model: str | None = None
    spec_tokens: Drafts | None = None

    @model_validator(mode="after")
    def _is_dedicated(self) -> Self:
        if not (self.shapes or self.min_prompt_tokens):
            raise ValueError("a pool needs shapes or min_prompt_tokens")
        return self


class Config(_Settings):
    model: str = _setting("HuggingFaceTB/SmolLM2-135M-Instruct", "A hub name or a folder.")
    revision: str | None = _setting(None, "The hub branch, tag or commit.")
    served_model_name: str | None = _setting(None, "The name clients use. Default: the model.")

    prefill: Count = _setting(1, "Prefill workers.")
    decode: Count = _setting(1, "Decode workers.")
    colocated: Count = _setting(0, "Workers that do both.")
    pools: dict[Name, Pool] = _setting({}, "More workers, dedicated to shapes: YAML or JSON.")
    routing_policy: Literal["predictive", "round_robin", "least_loaded", "threshold"] = _setting(
        "predictive", "How workers are chosen. All but predictive are baselines."
    )
    ttft_slo_ms: Amount | None = _setting(None, "The time to the first token to keep, or refuse.")
    tpot_slo_ms: Amount | None = _setting(None, "The same for each later token.")
    autoscale: bool = _setting(False, "Change roles, and then totals, to keep the SLOs.")
    autoscale_dry_run: bool = _setting(False, "Only log the moves that --autoscale would make.")
    autoscale_window_s: Timeout = _setting(10.0, "The traffic that a role change is judged on.")
    min_workers: Positive | None = _setting(
        None, "The fewest prefill and decode workers to autoscale to. Default: as configured."
    )
    max_workers: Positive | None = _setting(None, "The most. Default: as configured.")
    record_trace: str | None = _setting(None, "A file for a router to record its traffic in.")
    max_queued_requests: Positive = _setting(1024, "Answers that may await their first token.")
    max_request_bytes: Annotated[int, Field(ge=1024, le=2**30), _WHOLE] = _setting(
        8 * 2**20, "The largest HTTP body or gRPC request."
    )
    max_connections: Positive = _setting(16_384, "Client connections that each front keeps open.")
    handoff: Literal["auto", "always", "never"] = _setting(
        "auto", "When a prefill worker computes the prompt."
    )
    handoff_min_tokens: Positive = _setting(256, "Where the baselines start to hand off.")
    transport: Literal["auto", "ucx", "grpc"] = _setting(
        "auto", "What moves KV blocks. auto is UCX wherever NIXL is installed."
    )
    require_rdma: bool = _setting(False, "End a worker whose KV blocks would move over TCP.")
    peer_timeout_s: Timeout = _setting(
        10.0, "How long a read may take, and a lease may be silent or lie unclaimed."
    )
    liveness_timeout_s: Timeout = _setting(
        3.0, "How long a worker may be silent, or its step overdue, before its streams move."
    )
    drain_timeout_s: Timeout = _setting(30.0, "How long a part may take to drain before it exits.")

    device: Literal["auto", "cpu", "cuda"] = _setting("auto", "auto is a GPU if there is one.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = _setting(
        "auto", "Of weights and KV. auto is the checkpoint's."
    )
    quantization: Literal["none", "int8"] = _setting(
        "none", "Quantise the weights at load. A quantised checkpoint needs no flag."
    )
    kv_cache_dtype: Literal["auto", "fp8", "int8"] = _setting(
        "auto", "8-bit KV: fp8 on a GPU, int8 on the CPU. auto is --dtype."
    )
    tensor_parallel_size: Positive = _setting(1, "Ranks in a worker, with a GPU each.")
    prefill_tensor_parallel_size: Positive | None = _setting(None, "The same, for prefill alone.")
    decode_tensor_parallel_size: Positive | None = _setting(None, "The same, for decode alone.")
    block_size: Annotated[int, _WHOLE] = _setting(
        16, "Tokens in a KV block: a power of two up to 256."
    )
    kv_blocks: Positive | None = _setting(None, "Blocks in each pool. Default: from free memory.")
    max_model_len: Annotated[int, Field(ge=2), _WHOLE] | None = _setting(
        None, "Prompt plus output tokens. Default: the model's limit, or the pool's if lower."
    )
    max_num_seqs: Positive | None = _setting(None, "Sequences in a batch. Default: by role.")
    max_num_batched_tokens: Positive | None = _setting(None, "Tokens a step. Default: by role.")
    gpu_memory_utilization: Fraction = _setting(0.9, "The part of a GPU's memory to use.")
    cpu_memory_utilization: Fraction = _setting(0.25, "The part of free memory for CPU pools.")

    kv_offloading_size: Annotated[float, Field(ge=0)] = _setting(
        0.0, "GiB of host memory for each worker's evicted blocks."
    )
    kv_disk_path: str | None = _setting(None, "A local folder for evicted blocks.")
    kv_disk_size: Amount = _setting(16.0, "GiB of that folder for each worker.")

    spec_method: SpecMethod | None = _setting(
        None, "Speculation: none, ngram or draft_model. Default: none, unless --spec-model is set."
    )
    spec_model: str | None = _setting(None, "The draft model: a hub name or a folder.")
    spec_tokens: Drafts = _setting(
        8, "The most tokens drafted for a sequence in a step. The worker picks how many."
    )

    host: str = _setting("127.0.0.1", "The address to listen on.")
    grpc_port: Port = _setting(50051, "The router's gRPC port. 0 picks a free one.")
    http_port: Port = _setting(8000, "The router's HTTP port. 0 picks a free one.")
    redis_url: str | None = _setting(None, "The prefix directory. Default: up starts its own.")
    ray_address: str | None = _setting(None, "A Ray cluster to join. Default: start a private one.")
    controller_address: str = _setting("127.0.0.1:50052", "Where the controller listens.")
    worker_addresses: str | None = _setting(
        None, "host:port,... of workers for a router that has no controller."
    )
    ray_cluster: str | None = _setting(None, "The chart's RayCluster, whose pods hold the workers.")

    config_version: Version | None = _setting(None, "What this part reports. Default: a digest.")
    canary: bool = _setting(False, "This worker gets only the canary share.")
    canary_share: Annotated[float, Field(ge=0, le=1)] = _setting(
        0.0, "The part of a router's requests that canary workers get."
    )
    canary_mode: Literal["serve", "shadow"] = _setting(
        "serve", "Whether they answer those, or get copies whose answers are dropped."
    )
    log_format: Literal["text", "json"] = _setting("text", "json adds a line for each request.")
    otlp_traces_endpoint: str | None = _setting(None, "An OTLP/gRPC collector's URL, for traces.")

    api_key: Secret | None = _setting(None, "The key of the tenant named default.")
    tenants: dict[Name, Tenant] = _setting({}, "Their keys, quotas and priorities: YAML or JSON.")
    admin_token: Secret | None = _setting(None, "Opens the /admin routes.")
    allow_unauthenticated: bool = _setting(
        False, "Listen beyond loopback with no API key, or with no cluster secret."
    )
    allowed_origins: tuple[Origin, ...] = _setting(
        (), "Web origins that may call the HTTP API, or *."
    )
    ssl_certfile: str | None = _setting(None, "A PEM certificate chain: TLS on both fronts.")
    ssl_keyfile: str | None = _setting(None, "Its key.")
    cluster_secret: Secret | None = _setting(
        None, "What workers and the controller ask of callers. Default: up makes one."
    )
    cluster_certfile: str | None = _setting(None, "A PEM certificate: mutual TLS between parts.")
    cluster_keyfile: str | None = _setting(None, "Its key.")
    cluster_ca_certs: str | None = _setting(None, "The authority that signed the parts'.")

    @property
    def keyed_tenants(self) -> dict[str, Tenant]:
        """With none, anyone may call, as the default tenant."""
        default = {DEFAULT_TENANT: Tenant(api_keys=(self.api_key,))} if self.api_key else {}
        return default | self.tenants

    @property
    def min_kv_blocks(self) -> int:
        """The smallest pool in which the longest request fits."""
        return -(-self.max_model_len // self.block_size) if self.max_model_len else 2

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def version(self) -> str:
        names = WORKER_SETTINGS - {*_SECRET_SETTINGS, "canary"}
        settings = self.model_dump_json(include=names, exclude_defaults=True)
        return self.config_version or hashlib.sha256(settings.encode()).hexdigest()[:10]

    @property
    def counts(self) -> dict[Role, int]:
        return {"prefill": self.prefill, "decode": self.decode, "colocated": self.colocated}

    @property
    def autoscale_mode(self) -> Literal["off", "on", "dry_run"]:
        return "dry_run" if self.autoscale_dry_run else "on" if self.autoscale else "off"

    @property
    def worker_bounds(self) -> tuple[int, int]:
        """Of prefill and decode workers together."""
        configured = self.prefill + self.decode
        return self.min_workers or configured, self.max_workers or configured

    def ranks(self, role: Role) -> int:
        """Of a worker in that role."""
        own = {
            "prefill": self.prefill_tensor_parallel_size,
            "decode": self.decode_tensor_parallel_size,
        }
        return own.get(role) or self.tensor_parallel_size

    def counts_refusal(self, counts: Mapping[Role, int]) -> str | None:
        """Why this cluster may not have so many workers in each role, beside its pools."""
        pooled = sum(pool.workers for pool in self.pools.values() if pool.role != "prefill")
        if counts["decode"] + counts["colocated"] + pooled == 0:
            return NO_GENERATOR
        return self._autoscale_refusal(counts) if self.autoscale_mode == "on" else None

    def to_environment(self) -> dict[str, str]:
        values = self.model_dump(exclude_defaults=True)
        values |= {k: json.dumps(v) for k, v in values.items() if isinstance(v, dict | tuple)}
        return {ENV_PREFIX + key.upper(): str(value) for key, value in values.items()}

    def for_pool(self, name: str) -> "Config":
        """The settings of that pool's workers. The empty name is no pool's."""
        if not name:
            return self
        own = self.pools[name].model_dump(include=set(Config.model_fields), exclude_none=True)
        if own.keys() & {"spec_method", "spec_model"}:
            inherits = own.get("spec_method") == "draft_model"
            own = {"spec_method": None, "spec_model": self.spec_model if inherits else None} | own
        return self.model_copy(update=own)

    @field_validator("pools", "tenants", mode="before")
    @classmethod
    def _from_text(cls, value: object) -> object:
        try:
            return parse_yaml(value) if isinstance(value, str) else value
        except yaml.YAMLError as error:
            raise ValueError(describe_error(error)) from None

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _from_list_or_commas(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        if value.lstrip().startswith("["):
            return cls._from_text(value)
        return [origin.strip() for origin in value.split(",")]

    @field_validator("block_size")
    @classmethod
    def _power_of_two(cls, value: int) -> int:
        if not 1 <= value <= 256 or value & (value - 1):
            raise ValueError("must be a power of two from 1 to 256")
        return value

    @field_validator("redis_url")
    @classmethod
    def _redis_scheme(cls, value: str | None) -> str | None:
        if value and not value.startswith(("redis://", "rediss://", "unix://")):
            raise ValueError("must start with redis://, rediss:// or unix://")
        return value

    @field_validator("otlp_traces_endpoint")
    @classmethod
    def _collector_scheme(cls, value: str | None) -> str | None:
        if value and not value.startswith(("http://", "https://")):
            raise ValueError("must start with http:// or https://")
        return value

    @field_validator("controller_address", "worker_addresses")
    @classmethod
    def _host_and_port(cls, value: str | None) -> str | None:
        if value and not all(re.fullmatch(r"\s*\S+:\d+\s*", part) for part in value.split(",")):
            raise ValueError("must be host:port")
        return value

    @model_validator(mode="after")
    def _can_generate(self) -> Self:
        if problem := self.counts_refusal(self.counts):
            raise ValueError(problem)
        self._check_worker()
        for name in self.pools:
            try:
                if name in get_args(Role):
                    raise ValueError("that is the name of a role; choose another")
                if name == WORKER_GROUP:
                    raise ValueError("the workers of no pool have that name; choose another")
                self.for_pool(name)._check_worker()
            except ValueError as error:
                raise ValueError(f"pools.{name}: {error}") from None
        return self

    @model_validator(mode="after")
    def _can_autoscale(self) -> Self:
        if self.min_workers == 1:
            raise ValueError("min_workers is 1, and each side keeps a worker: the least is 2")
        check = self._bounds_refusal if self.autoscale_mode == "off" else self._autoscale_refusal
        if problem := check(self.counts):
            raise ValueError(problem)
        return self

    @model_validator(mode="after")
    def _secrets_agree(self) -> Self:
        if self.api_key and DEFAULT_TENANT in self.tenants:
            raise ValueError(f"api_key and tenants.{DEFAULT_TENANT} name one tenant; keep one")
        owners = [(f"tenant {n}", key) for n, t in self.keyed_tenants.items() for key in t.api_keys]
        owners += [
            ("admin_token", self.admin_token or ""),
            ("cluster_secret", self.cluster_secret or ""),
        ]
        first_owner: dict[str, str] = {}
        for owner, secret in owners:
            if secret and first_owner.setdefault(secret, owner) != owner:
                raise ValueError(f"{first_owner[secret]} and {owner} share a secret")
        for names in (
            ("ssl_certfile", "ssl_keyfile"),
            ("cluster_certfile", "cluster_keyfile", "cluster_ca_certs"),
        ):
            if len({bool(getattr(self, name)) for name in names}) > 1:
                raise ValueError(f"set all of {', '.join(names)}, or none")
        return self

    def _autoscale_refusal(self, counts: Mapping[Role, int]) -> str | None:
        if not (counts["prefill"] and counts["decode"]):
            return "the autoscaler needs at least one prefill and one decode worker"
        return self._bounds_refusal(counts)

    def _bounds_refusal(self, counts: Mapping[Role, int]) -> str | None:
        (least, most), total = self.worker_bounds, counts["prefill"] + counts["decode"]
        if total < least:
            return f"prefill + decode is {total:,}; min_workers is {least:,}"
        if total > most:
            return f"prefill + decode is {total:,}; max_workers is {most:,}"
        return None

    def _check_worker(self) -> None:
        if self.kv_blocks and self.kv_blocks < self.min_kv_blocks:
            raise ValueError(
                f"the KV pool is too small: kv_blocks is {self.kv_blocks:,}, and one request may "
                f"need {self.min_kv_blocks:,}; raise --kv-blocks or lower --max-model-len"
            )
        if self.require_rdma and self.transport == "grpc":
            raise ValueError("require_rdma is set, and transport is grpc, which has no RDMA")
        if self.spec_method == "draft_model" and not self.spec_model:
            raise ValueError("spec_method is draft_model, so spec_model must name one")
        if self.spec_model and self.spec_method not in (None, "draft_model"):
            raise ValueError(f"spec_method is {self.spec_method}, which has no use for spec_model")


def load_config(
    flags: Mapping[str, object], file: Path | None = None, environ: Mapping[str, str] = os.environ
) -> Config:
    """Flags win over variables, and variables over the file."""
    in_file = from_file(file, Config.model_fields) if file else {}
    variables = from_variables(environ, Config.model_fields)
    flags = {key: value for key, value in flags.items() if value is not None}
    values = {key: value for key, value in in_file.items() if value is not None or key in _GUARDS}
    values |= {key: value for key, value in variables.items() if value or key in _GUARDS}
    values |= flags

    def blank(key: str) -> StartupError:
        variable, flag = ENV_PREFIX + key.upper(), "--" + key.replace("_", "-")
        source = flag if key in flags else variable if key in variables else file
        return StartupError(
            f"{key} is blank in {source}, which would switch it off; give it a value, or remove it"
        )

    for key, value in values.items():
        if key in _GUARDS and is_blank(value):
            raise blank(key)
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ")
        if first["loc"]:
            secret = first["loc"][0] in _SECRET_SETTINGS
            path = ".".join(map(str, first["loc"]))
            message = f"{path}: {message}" + f" (got {first['input']!r})" * (not secret)
        raise StartupError(message) from None
    if "tenants" in values and not config.tenants:
        raise blank("tenants")
    return config
