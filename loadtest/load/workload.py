"""A load's description, which results store, and the requests that it stands for."""

import bisect
import hashlib
import itertools
import math
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from splitserve.core.errors import SplitserveError
from splitserve.loadtest.load.outline import Outline, PlannedRequest
from splitserve.loadtest.load.replay import replayed, send_times_s
from splitserve.loadtest.load.synthetic import arrivals, mixed, parse_mix
from splitserve.loadtest.load.trace import MOONCAKE_BLOCK_TOKENS, TimeUnit, TraceHints, TraceRequest
from splitserve.loadtest.load.trace_file import read_trace
from splitserve.loadtest.options import refuse_first

PREVIEW_REQUESTS = 50_000
_DEFAULT_MIX = "short:3,long_input:1"
_ENDLESS_PREVIEW_REQUESTS = 2_000


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    """Two runs with equal loads send the same lengths at the same times."""

    mix: dict[str, float] | None = None
    trace_digest: str | None = None
    rate_per_s: float | None = None  # None: a trace's own pace, or fixed concurrency
    bursty: bool = False
    concurrency: int | None = None
    duration_s: float
    warmup_s: float = 0.0
    seed: int = 0
    tenants: int = 1
    length_scale: float = 1.0
    jitter_s: float = 0.0
    clip_to_tokens: int | None = None
    trace_is_untimed: bool = False  # so its arrivals are drawn, as a mix's are


@dataclass(frozen=True, slots=True)
class Workload:
    load: Load
    trace: Sequence[TraceRequest] = ()

    @property
    def has_own_times(self) -> bool:
        return bool(self.trace) and not self.load.trace_is_untimed

    def changed(self, **settings: Any) -> "Workload":
        return replace(self, load=replace(self.load, **settings))

    def requests(self, salt: str | None = None) -> Iterator[PlannedRequest]:
        """Without a salt, the prompts are ones that no server has seen."""
        salt = salt or secrets.token_hex(8)
        return (outline.fill(salt) for outline in self.outlines())

    def outlines(self) -> Iterator[Outline]:
        load = self.load
        if load.mix:
            times_s = arrivals(load.rate_per_s or 1, load.seed, load.bursty)
            outlines = mixed(load.mix, times_s, load.seed, load.tenants, load.length_scale)
        else:
            trace_times_s = send_times_s(
                self.trace, load.rate_per_s, load.jitter_s, load.seed, load.duration_s, load.bursty
            )
            sent = None if load.concurrency else bisect.bisect_left(trace_times_s, load.duration_s)
            outlines = replayed(self.trace[:sent], trace_times_s, load.tenants, load.length_scale)
        if not load.concurrency:
            outlines = itertools.takewhile(lambda o: o.send_s < load.duration_s, outlines)
        if limit := load.clip_to_tokens:
            outlines = (outline.clip(limit) for outline in outlines)
        return outlines

    def preview(self) -> list[Outline]:
        """The whole load, or its beginning where it is very long or has no set number."""
        endless = self.load.concurrency and self.load.mix
        limit = _ENDLESS_PREVIEW_REQUESTS if endless else PREVIEW_REQUESTS
        return list(itertools.islice(self.outlines(), limit))

    def check_fits(self, max_model_len: int, where: str) -> None:
        outlines = self.outlines() if self.trace else self.preview()
        lengths = [outline.context_tokens for outline in outlines]
        if over := sum(length > max_model_len for length in lengths):
            raise SplitserveError(
                f"{over:,} of {len(lengths):,} requests need up to {max(lengths):,} tokens; "
                f"max_model_len {where} is {max_model_len:,}; "
                f"give --clip-to {max_model_len} or a smaller --length-scale"
            )


class LoadFlags(Protocol):
    """The flags by which both `loadtest` and `plan` describe requests."""

    workload: str | None
    trace: Path | None
    trace_time_unit: TimeUnit | None
    trace_block_size: int | None
    bursty: bool
    seed: int
    length_scale: float
    jitter: float
    clip_to: int | None


def read_workload(flags: LoadFlags, has_pace: bool) -> Workload:
    """A load with no rate and no end. `has_pace` says that a trace need not have times."""
    load = Load(
        bursty=flags.bursty,
        duration_s=math.inf,
        seed=flags.seed,
        length_scale=flags.length_scale,
        jitter_s=flags.jitter,
        clip_to_tokens=flags.clip_to,
    )
    unit, size = flags.trace_time_unit, flags.trace_block_size
    if not flags.trace:
        given = {"--jitter": flags.jitter, "--trace-time-unit": unit, "--trace-block-size": size}
        refuse_first({f"{flag} needs --trace": value for flag, value in given.items()})
        mix = parse_mix(_DEFAULT_MIX if flags.workload is None else flags.workload)
        return Workload(replace(load, mix=mix))
    hints = TraceHints(time_unit=unit, block_tokens=size, has_pace=has_pace)
    trace = read_trace(flags.trace, hints)
    is_untimed = trace[0].time_s is None
    if flags.bursty and not is_untimed:
        raise SplitserveError("the trace has its own arrivals, so it takes no --bursty")
    if flags.jitter and is_untimed:
        raise SplitserveError("the trace has no times, so it takes no --jitter")
    load = replace(load, trace_digest=trace_digest(trace), trace_is_untimed=is_untimed)
    return Workload(load, trace)


def trace_digest(trace: Sequence[TraceRequest]) -> str:
    """A hash of the requests, so that saving the file in another form does not change it."""
    return hashlib.sha256(repr(list(map(_as_given, trace))).encode()).hexdigest()[:16]


def _as_given(request: TraceRequest) -> tuple[object, ...]:
    """Only what the file gave. Baselines store the digest, so a new field must not move it."""
    row = (request.time_s, request.prompt_tokens, request.output_tokens, request.block_ids)
    if request.tenant is not None:
        return (*row, request.block_tokens, request.choices, request.tenant)
    more = (request.block_tokens, request.conversation, request.next_turns)
    return row if more == (MOONCAKE_BLOCK_TOKENS, None, ()) else (*row, *more)
