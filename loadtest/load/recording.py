"""Reads the trace that a router recorded."""

import bisect
import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from splitserve.loadtest.load.trace import MAX_TOKENS, TraceError, TraceRequest

logger = logging.getLogger(__name__)
_VERSION = 1
_Count = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
_Whole = Annotated[int, Field(ge=0, lt=2**53)]


class _Header(BaseModel):
    block_tokens: _Count
    started_ms: _Whole


class _Loss(BaseModel):
    lost: _Whole


class _Arrival(BaseModel):
    arrived_ms: _Whole
    tenant: _Whole


class _Request(_Arrival):
    prompt_tokens: _Count
    output_tokens: _Count
    n: _Count
    block_ids: tuple[_Whole, ...]


def is_recording(first_lines: Sequence[str]) -> bool:
    return any('"splitserve_trace"' in line or '"arrived_ms"' in line for line in first_lines)


def read_recording(lines: Sequence[str]) -> list[TraceRequest]:
    header = None
    lost = 0
    starts_ms: list[int] = []
    arrivals: list[tuple[_Arrival, TraceRequest | None]] = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line.endswith("}"):  # blank, a title, or torn by a crash or a full disk
            lost += line.startswith("{")
            continue
        try:
            fields = json.loads(line)
            if "splitserve_trace" in fields:
                header = _header(fields)
                starts_ms.append(header.started_ms)
            elif not header:
                raise TraceError("no header comes before it; keep the recording's first line")
            elif "lost" in fields:
                lost += _Loss.model_validate(fields).lost
            else:
                arrivals.append(_arrival(fields, header.block_tokens))
        except ValidationError as error:
            first = error.errors()[0]
            raise TraceError(f"line {number}: {first['loc'][0]}: {first['msg']}") from None
        except (ValueError, RecursionError):
            raise TraceError(f"line {number} is not one whole JSON object") from None
        except TraceError as error:
            raise TraceError(f"line {number}: {error}") from None
    if not any(request for _, request in arrivals):
        raise TraceError("it holds no request whose lengths are known")
    if lost:
        logger.warning("the recording lacks about %d of %d requests", lost, lost + len(arrivals))
    arrivals.sort(key=lambda pair: pair[0].arrived_ms)
    times_s = _times_s([arrival.arrived_ms for arrival, _ in arrivals], sorted(starts_ms))
    return [replace(r, time_s=t) for r, t in zip(_completed(arrivals), times_s, strict=True)]


def _header(fields: dict[str, Any]) -> _Header:
    if (version := fields["splitserve_trace"]) not in (_VERSION, str(_VERSION)):
        raise TraceError(f"the format is version {version!r:.20}; this splitserve reads {_VERSION}")
    return _Header.model_validate(fields)


def _arrival(fields: dict[str, Any], block_tokens: int) -> tuple[_Arrival, TraceRequest | None]:
    if fields.get("outcome") == "unread":
        return _Arrival.model_validate(fields), None
    line = _Request.model_validate(fields)
    if len(line.block_ids) != (blocks := -(-line.prompt_tokens // block_tokens)):
        raise TraceError(
            f"block_ids has {len(line.block_ids):,} ids, but {line.prompt_tokens:,} tokens fill "
            f"{blocks:,} blocks of {block_tokens}"
        )
    lengths = line.prompt_tokens, line.output_tokens
    return line, TraceRequest(0, *lengths, line.block_ids, block_tokens, line.n, line.tenant)


def _times_s(times_ms: Sequence[int], starts_ms: Sequence[int]) -> Iterator[float]:
    """Seconds since the first arrival, less the gap before each start of a recording router."""
    elapsed_ms = 0
    for before_ms, time_ms in itertools.pairwise([times_ms[0], *times_ms]):
        started = bisect.bisect_right(starts_ms, time_ms)
        elapsed_ms += time_ms - max([before_ms, *starts_ms[started - 1 : started]])
        yield elapsed_ms / 1e3


def _completed(arrivals: Sequence[tuple[_Arrival, TraceRequest | None]]) -> Iterator[TraceRequest]:
    """An unread request gets the lengths and the cached prefix of its tenant's latest one."""
    known = [request for _, request in arrivals if request]
    latest = {request.tenant: (request, 0) for request in reversed(known)}
    seen: set[int] = set()
    unused_ids = itertools.count(-1, -1)
    for arrival, request in arrivals:
        if request:
            latest[request.tenant] = request, len(seen.intersection(request.block_ids))
            seen.update(request.block_ids)
            yield request
        else:
            like, shared = latest.get(arrival.tenant, (known[0], 0))
            own = itertools.islice(unused_ids, len(like.block_ids) - shared)
            yield replace(like, block_ids=(*like.block_ids[:shared], *own), tenant=arrival.tenant)
