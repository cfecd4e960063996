"""The settings of how requests are admitted and placed, and of how their KV blocks move."""

from typing import Annotated, Literal

from pydantic import Field

from splitserve.config.fields import WHOLE, Amount, Positive, Settings, Trait, setting

PROCESS_QUEUE = 1024  # with no `max_queued_requests`


class RoutingSettings(Settings):
    """Routing and admission"""

    routing_policy: Literal["predictive", "round_robin", "least_loaded", "threshold"] = "predictive"
    """How a router chooses workers. All but `predictive` are baselines."""
    ttft_slo_ms: Amount | None = setting(None, Trait.GUARD)
    """The time to the first token that routing keeps. A request that would miss it because of load
    is refused."""
    tpot_slo_ms: Amount | None = setting(None, Trait.GUARD)
    """The same for a stream's mean time between tokens."""
    overload_wait_ms: Amount = 5000
    """With no `ttft_slo_ms`: the longest predicted wait with which a request is accepted, once its
    tenant's queue has kept growing for 10 s."""
    max_queued_requests: Positive | None = None
    """The most answers that may await their first token, at all routers together. Default: 1,024 in
    each router process."""
    max_request_bytes: Annotated[int, Field(ge=1024, le=2**30), WHOLE] = 8 * 2**20
    """The largest HTTP body or gRPC request. The default is 8 MiB."""
    api_server_count: Annotated[int, Field(ge=1, le=256), WHOLE] | None = None
    """The processes of one router. More than one need Redis. Default: with Redis, `router` has one
    for each core of its CPU limit, or up to 4 with no limit; `up` and `serve` have one."""
    max_connections: Positive = 16_384
    """The most client connections that a router keeps open for HTTP, and again for gRPC."""
    event_ids: bool = True
    """Gives each streamed HTTP event the `id` line that resumes after it. Turn it off only for a
    client that cannot skip such a line."""


class HandoffSettings(Settings):
    """Hand-offs

    In a hand-off a prefill worker computes the prompt, and a decode worker pulls its KV blocks.
    """

    handoff: Literal["auto", "always", "never"] = "auto"
    """When a prefill worker computes the prompt."""
    handoff_min_tokens: Positive = 256
    """The prompt length at which the baselines hand off, and the `long_input` shape starts."""
    transport: Literal["auto", "ucx", "grpc"] = setting("auto", Trait.WORKER)
    """What moves KV blocks. `auto` is UCX wherever NIXL is installed."""
    require_rdma: bool = setting(False, Trait.WORKER, Trait.GUARD)
    """Ends a worker whose KV blocks would move over TCP."""
