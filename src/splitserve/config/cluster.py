"""The settings of the cluster: its workers, their number, their addresses and their upkeep."""

import ipaddress
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from splitserve.config.engine import Drafts, SpecMethod
from splitserve.config.fields import (
    WHOLE,
    Count,
    Entry,
    Name,
    Positive,
    Settings,
    Timeout,
    Trait,
    from_yaml,
    matching,
    setting,
)
from splitserve.core.roles import Counts, Role, Shape

NO_GENERATOR = "decode and colocated are both 0: the cluster needs one of them"


def _plain_host(host: str) -> str:
    """An IP address without brackets, in its shortest spelling. A name is left as it is."""
    try:
        return str(ipaddress.ip_address(host.removeprefix("[").removesuffix("]")))
    except ValueError:
        return host


def _plain_addresses(addresses: str) -> str:
    """gRPC wants brackets round an IPv6 address, and refuses them round an IPv4 one."""

    def plain(address: str) -> str:
        host, _, port = address.strip().rpartition(":")
        try:
            ip = ipaddress.ip_address(_plain_host(host))
        except ValueError:
            return address
        return f"[{ip}]:{port}" if ip.version == 6 else f"{ip}:{port}"

    return ",".join(map(plain, addresses.split(",")))


Host = Annotated[str, AfterValidator(_plain_host)]
Port = Annotated[int, Field(ge=0, le=65535), WHOLE]
Version = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")]
_ADDRESS = r"\s*[^\s,]+:\d+\s*"
_PLAIN = AfterValidator(_plain_addresses)
Addresses = Annotated[str, matching(f"{_ADDRESS}(,{_ADDRESS})*", "must be host:port"), _PLAIN]
_REDIS_SCHEMES = "redis://, redis+sentinel://, redis+cluster:// (each also as rediss) or unix://"
RedisUrl = Annotated[
    str,
    matching(r"(rediss?(\+sentinel|\+cluster)?|unix)://.*", f"must start with {_REDIS_SCHEMES}"),
]
HttpUrl = Annotated[str, matching("https?://.*", "must start with http:// or https://")]


class Pool(Entry):
    """A pool

    Each entry of `pools` describes workers that are dedicated to some requests. It needs `shapes`
    or `min_prompt_tokens`.
    """

    role: Role = "decode"
    """The role of its workers."""
    workers: Count = 1
    """How many workers it has."""
    shapes: tuple[Shape, ...] = ()
    """The request shapes that it is for. Default: any."""
    min_prompt_tokens: Annotated[int, Field(ge=0, lt=2**31), WHOLE] = 0
    """The shortest prompt that it is for."""
    # The rest replace the cluster's settings of the same names.
    kv_blocks: Positive | None = None
    max_num_seqs: Positive | None = None
    max_num_batched_tokens: Positive | None = None
    spec_method: SpecMethod | None = None
    spec_model: str | None = setting(None, Trait.NAME)
    spec_tokens: Drafts | None = None

    @model_validator(mode="after")
    def _is_dedicated(self) -> Self:
        if not (self.shapes or self.min_prompt_tokens):
            raise ValueError("a pool needs shapes or min_prompt_tokens")
        return self


class WorkerCountSettings(Settings):
    """Workers and autoscaling"""

    prefill: Count = 1
    """The number of prefill workers."""
    decode: Count = 1
    """The number of decode workers."""
    colocated: Count = 0
    """The number of workers that do both. For these alone, add `--prefill 0 --decode 0`."""
    pools: dict[Name, Pool] = Field(default={})
    """More workers, dedicated to some requests. A flag or variable holds YAML or JSON."""
    autoscale: bool = False
    """Changes roles, and then the total, to keep the SLOs."""
    autoscale_dry_run: bool = setting(False, Trait.GUARD)
    """Only logs the moves that `autoscale` would make."""
    autoscale_window_s: Timeout = 10.0
    """The traffic that a role change is judged on."""
    min_workers: Positive | None = None
    """The fewest prefill and decode workers to autoscale to. Default: `prefill + decode`."""
    max_workers: Positive | None = None
    """The most prefill and decode workers to autoscale to. A cluster on one machine keeps a share
    of it for each. Default: `prefill + decode`."""

    _read_pools = field_validator("pools", mode="before")(from_yaml)

    @property
    def counts(self) -> Counts:
        return {"prefill": self.prefill, "decode": self.decode, "colocated": self.colocated}

    @property
    def autoscale_mode(self) -> Literal["off", "on", "dry_run"]:
        if self.autoscale_dry_run:
            return "dry_run"
        return "on" if self.autoscale else "off"

    @property
    def worker_bounds(self) -> tuple[int, int]:
        """The fewest and the most prefill and decode workers, counted together."""
        configured = self.prefill + self.decode
        return self.min_workers or configured, self.max_workers or configured

    def counts_refusal(self, counts: Mapping[Role, int]) -> str | None:
        """Why this cluster may not have so many workers in each role, beside its pools."""
        pooled = sum(pool.workers for pool in self.pools.values() if pool.role != "prefill")
        if counts["decode"] + counts["colocated"] + pooled == 0:
            return NO_GENERATOR
        return self._autoscale_refusal(counts) if self.autoscale_mode == "on" else None

    def resumed_counts(self, stored: Counts, configured_then: Counts) -> Counts:
        """The counts for a controller that finds an earlier one's.

        The stored counts hold until other counts are configured. The autoscaler's hold even then.
        """
        counts = stored if configured_then == self.counts else self.counts
        if self.autoscale_mode == "on":
            autoscaled = self.counts if self.counts_refusal(stored) else stored
            counts = autoscaled | {"colocated": counts["colocated"]}
        return self.counts if self.counts_refusal(counts) else counts

    @model_validator(mode="after")
    def _counts_are_allowed(self) -> Self:
        if problem := self.counts_refusal(self.counts):
            raise ValueError(problem)
        if self.min_workers == 1:
            raise ValueError("min_workers is 1, and each side keeps a worker: the least is 2")
        check = self._bounds_refusal if self.autoscale_mode == "off" else self._autoscale_refusal
        if problem := check(self.counts):
            raise ValueError(problem)
        return self

    def _autoscale_refusal(self, counts: Mapping[Role, int]) -> str | None:
        if not (counts["prefill"] and counts["decode"]):
            return "the autoscaler needs at least one prefill and one decode worker"
        return self._bounds_refusal(counts)

    def _bounds_refusal(self, counts: Mapping[Role, int]) -> str | None:
        least, most = self.worker_bounds
        total = counts["prefill"] + counts["decode"]
        if total < least:
            return f"prefill + decode is {total:,}; min_workers is {least:,}"
        if total > most:
            return f"prefill + decode is {total:,}; max_workers is {most:,}"
        return None


class TimeoutSettings(Settings):
    """Timeouts"""

    peer_timeout_s: Timeout = setting(10.0, Trait.WORKER)
    """How long a read of KV blocks may take, and how long a lease may be silent or lie unclaimed.
    It is also the keepalive period between parts."""
    liveness_timeout_s: Timeout = setting(3.0, Trait.WORKER)
    """How long a worker may be silent, or its step overdue, before its streams move to others."""
    drain_timeout_s: Timeout = setting(30.0, Trait.WORKER)
    """How long a worker or a router may take to drain before it exits."""


class AddressSettings(Settings):
    """Addresses"""

    host: Host = "127.0.0.1"
    """Where a router, or a `splitserve worker`, listens. For a router, `::` is every address of
    both families, or of IPv4 on a machine without IPv6."""
    grpc_port: Port = 50051
    """The router's gRPC port. 0 picks a free one."""
    http_port: Port = 8000
    """The router's HTTP port. 0 picks a free one."""
    redis_url: RedisUrl | None = setting(None, Trait.WORKER, Trait.SECRET)
    """The Redis of the prefix directory: `redis://`, `unix://`,
    `redis+sentinel://[[USER]:PASSWORD@]HOST:PORT[,HOST:PORT...]/SERVICE[/DB]`, or for Redis Cluster
    `redis+cluster://[[USER]:PASSWORD@]HOST:PORT[,HOST:PORT...]`. Write `rediss` for TLS.
    Without it, `up` starts a private `redis-server` if there is one on PATH."""
    ray_address: Annotated[str, _PLAIN] | None = None
    """A Ray cluster to join. Without it, a private one starts on loopback."""
    controller_address: Addresses = "127.0.0.1:50052"
    """Where `controller` listens and `router` finds it. `up` picks its own."""
    worker_addresses: Addresses | None = None
    """The workers of a router that has no controller, as `host:port,...`."""
    ray_cluster: str | None = None
    """The Helm release whose pods are the nodes of Ray. The chart sets it."""


class RolloutSettings(Settings):
    """Rollouts and canaries"""

    config_version: Version | None = setting(None, Trait.WORKER, Trait.NAME)
    """The version that this part reports. Default: a digest of the workers' settings."""
    canary: bool = setting(False, Trait.WORKER, Trait.GUARD)
    """This worker gets only the canary share of requests."""
    canary_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The part of a router's requests that canary workers get."""
    canary_mode: Literal["serve", "shadow"] = setting("serve", Trait.GUARD)
    """With `shadow`, canary workers get copies, whose answers are dropped."""


class TelemetrySettings(Settings):
    """Telemetry"""

    log_format: Literal["text", "json"] = setting("text", Trait.WORKER)
    """`json` gives structured logs, with a line for each request."""
    otlp_traces_endpoint: HttpUrl | None = setting(None, Trait.WORKER)
    """The `http://` or `https://` URL of an OTLP/gRPC collector, for traces."""
    record_trace: str | None = None
    """A file in which a router records its traffic."""
