"""Reads a request's body, within a size and a time."""

import asyncio
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from splitserve.router.openai_requests import read_body

_BODY_TIMEOUT_S = 60


def declared_bytes(request: Request, limit: int) -> int:
    """A body of unknown length may reach the limit."""
    digits = request.headers.get("content-length", str(limit))
    return int(digits.strip().lstrip("0") or 0)  # int() counts leading zeros against its own limit


async def read_json(request: Request, limit: int) -> dict[str, Any]:
    body, size = bytearray(), declared_bytes(request, limit)
    parts = request.stream()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            while max(size, len(body)) <= limit:
                if (part := await anext(parts, None)) is None:
                    return read_body(bytes(body))
                body += part
    except TimeoutError:
        raise HTTPException(408, f"the body did not arrive in {_BODY_TIMEOUT_S} s") from None
    raise HTTPException(413, f"the body is over the limit of {limit:,} bytes")
