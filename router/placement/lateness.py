"""Decides whether a new request is too late to be worth starting on its best route."""

import math
from typing import NamedTuple

from splitserve.router.placement.facts import RequestFeatures, RouteCandidate
from splitserve.router.placement.policy import Policy

_IDLE_DOUBT = 4  # only work corrects a fit, so an idle worker tries all but the hopeless
_LIGHT_SHARE = 0.9  # of a worker's streams count against a tenant, unless others hold more


class Lateness(NamedTuple):
    cause: str
    message: str
    late_ms: float


def judge(
    route: RouteCandidate, features: RequestFeatures, policy: Policy, now_ms: float
) -> Lateness | None:
    """Says why a new request is too late to be worth starting, if its best route is."""
    if policy.ttft_slo_ms == policy.tpot_slo_ms == features.timeout_ms == math.inf:
        return None
    computer, load = route.prefill or route.decode, route.decode.account.load(now_ms)
    is_idle = not (load.streams or computer.account.load(now_ms).backlog_ms)
    needed_ms = route.ttft_ms + max(features.least_tokens - 1, 0) * route.tpot_ms
    if needed_ms > features.timeout_ms * (_IDLE_DOUBT if is_idle else 1):
        message = (
            f"it would take {needed_ms:,.0f} ms; its deadline is in {features.timeout_ms:,.0f}"
        )
        return Lateness("deadline", message, needed_ms - features.timeout_ms)
    if is_idle or policy.name != "predictive":
        return None
    # A prompt too long for the SLO at any load is held to it only for its wait.
    alone_ms = computer.cost.prompt_ms(0, features.prompt_tokens, computer.chunk_tokens)
    limit_ms = policy.ttft_slo_ms + (alone_ms if alone_ms > policy.ttft_slo_ms else 0)
    if route.ttft_ms > limit_ms:
        message = f"its TTFT would be {route.ttft_ms:,.0f} ms; the SLO is {policy.ttft_slo_ms:,.0f}"
        return Lateness("slo", message, route.ttft_ms - limit_ms)
    is_light = route.decode.account.streams_ahead(features.tenancy) < _LIGHT_SHARE
    if route.tpot_ms > policy.tpot_slo_ms and load.output_tokens and not is_light:
        message = f"its TPOT would be {route.tpot_ms:,.0f} ms; the SLO is {policy.tpot_slo_ms:,.0f}"
        return Lateness("slo", message, route.tpot_ms * load.output_tokens / load.streams**2)
    return None
