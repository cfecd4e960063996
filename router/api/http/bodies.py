"""Reads a request's body, within a size, a time and the memory that all uploads share."""

import asyncio
from collections import Counter, defaultdict
from typing import Any

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import Request

from splitserve.core.errors import InvalidRequestError
from splitserve.core.requests.json_limits import load_json
from splitserve.core.requests.sampling import MAX_KEYS

_BODY_TIMEOUT_S = 60
UPLOAD_BYTES = 256 << 20  # for all of a router's processes


class Uploads:
    """Bodies that are still arriving. Each counts for the bytes that have come, and no more.

    When they fill their memory, the tenant with the most loses its longest silent upload. So
    uploads that stall cannot keep a new request out.
    """

    def __init__(self, max_request_bytes: int, processes: int = 1) -> None:
        self._limit = max_request_bytes
        self._budget = max(UPLOAD_BYTES // processes, 2 * max_request_bytes)
        self._held = Counter[str]()
        # By tenant, the longest silent first. An upload is known by its deadline.
        self._sizes = defaultdict[str, dict[asyncio.Timeout, int]](dict)

    async def read(self, request: Request, tenant: str = "") -> bytes:
        digits = request.headers.get("content-length", "")
        self._check(int(digits.strip().lstrip("0") or 0))  # int() has a limit on leading zeros
        body, deadline = bytearray(), asyncio.timeout(_BODY_TIMEOUT_S)
        try:
            async with deadline:
                async for part in request.stream():
                    body += part
                    self._check(len(body))
                    self._hold(tenant, deadline, len(body))
        except TimeoutError:
            raise HTTPException(
                408, f"the body did not arrive in {_BODY_TIMEOUT_S} s, or others needed its room"
            ) from None
        finally:
            self._release(tenant, deadline)
        return bytes(body)

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise HTTPException(413, f"the body is over the limit of {self._limit:,} bytes")

    def _hold(self, tenant: str, upload: asyncio.Timeout, size: int) -> None:
        self._release(tenant, upload)
        self._sizes[tenant][upload] = size
        self._held[tenant] += size
        while self._held.total() > self._budget:
            ((largest, _),) = self._held.most_common(1)
            stalest = next(iter(self._sizes[largest]))
            self._release(largest, stalest)
            if not stalest.expired():
                stalest.reschedule(0)

    def _release(self, tenant: str, upload: asyncio.Timeout) -> None:
        self._held[tenant] -= self._sizes[tenant].pop(upload, 0)


def load_object(body: bytes) -> dict[str, Any]:
    """Parses a JSON object, and leaves out its nulls."""
    try:
        content = load_json(body)
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    except ValueError as error:
        raise InvalidRequestError(f"the body: {error}") from None
    if not isinstance(content, dict):
        raise InvalidRequestError("the body must be a JSON object")
    if len(content) > MAX_KEYS:
        raise InvalidRequestError(f"the body has {len(content):,} keys; the limit is {MAX_KEYS:,}")
    return {name: value for name, value in content.items() if value is not None}


async def read_json(request: Request, limit: int) -> dict[str, Any]:
    """For a small body from a caller who is trusted."""
    return load_object(await Uploads(limit).read(request))
