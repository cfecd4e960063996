"""What the driver needs of a server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from splitserve.core.errors import SplitserveError
from splitserve.loadtest.plan import PlannedRequest
from splitserve.loadtest.record import Record

Clock = Callable[[], float]


class RequestFailedError(SplitserveError):
    """One request got no whole answer. The run goes on."""


@dataclass(slots=True)
class ServerInfo:
    """As much as the server tells of itself. It is stored in results, so it holds no secret."""

    url: str
    model: str | None = None
    max_model_len: int | None = None
    model_card: dict[str, Any] = field(default_factory=dict)
    workers: list[dict[str, Any]] = field(default_factory=list)


class Target(Protocol):
    info: ServerInfo

    async def generate(self, request: PlannedRequest, record: Record, clock: Clock) -> str:
        """Fill in the record as chunks arrive, and return the first answer's text."""

    async def gauges(self) -> dict[str, float]:
        """Memory and blocks in use, or nothing where the server does not tell."""


def authorization(api_keys: Sequence[str], tenant: int) -> dict[str, str]:
    return {"authorization": f"Bearer {api_keys[tenant % len(api_keys)]}"} if api_keys else {}


def without_keys(message: str, api_keys: Sequence[str]) -> str:
    """A server may quote the key that it refuses, and its message is stored in results."""
    for key in filter(None, api_keys):
        message = message.replace(key, "[API key]")
    return message


def check_whole(request: PlannedRequest, finish_reasons: Sequence[str], tokens: int) -> None:
    """A short answer would flatter the server, so it is an error."""
    if len(finish_reasons) < request.choices:
        raise RequestFailedError("the stream ended with no finish_reason")
    if tokens < request.output_tokens * request.choices:
        raise RequestFailedError(f"ended early, with finish_reason {finish_reasons[-1]!r}")
