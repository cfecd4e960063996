"""A server under load: what the driver needs of it, and what it tells of itself over HTTP."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import orjson
from prometheus_client.parser import text_string_to_metric_families

from splitserve.core.errors import SplitserveError, UnavailableError
from splitserve.loadtest.load.outline import PlannedRequest
from splitserve.loadtest.record import Record

Clock = Callable[[], float]
_TIMEOUT = aiohttp.ClientTimeout(total=10)
_WORKER_FIELDS = ("id", "role", "state", "pid", "transport", "blocks")
_MB = 1e6
_BEYOND_POOL = {"splitserve_worker_resident_bytes": 1, "splitserve_worker_resident_pool_bytes": -1}


class RequestFailedError(SplitserveError):
    """One request got no whole answer. The run goes on."""


@dataclass(slots=True)
class ServerInfo:
    """What the server tells of itself. It is stored in results, so it holds no secret."""

    url: str
    model: str | None = None
    max_model_len: int | None = None
    model_card: dict[str, Any] = field(default_factory=dict)
    workers: list[dict[str, Any]] = field(default_factory=list)


def authorization(api_keys: Sequence[str], tenant: int) -> dict[str, str]:
    return {"authorization": f"Bearer {api_keys[tenant % len(api_keys)]}"} if api_keys else {}


def check_whole(request: PlannedRequest, finish_reasons: Sequence[str], tokens: int) -> None:
    """A short answer would flatter the server, so it is an error."""
    if len(finish_reasons) < request.choices:
        raise RequestFailedError("the stream ended with no finish_reason")
    if tokens < request.output_tokens * request.choices:
        raise RequestFailedError(f"ended early, with finish_reason {finish_reasons[-1]!r}")


class Inspector:
    """Asks a server's HTTP side for its model, its workers and its memory."""

    def __init__(
        self, http: aiohttp.ClientSession, root: str, headers: dict[str, str], admin_token: str
    ) -> None:
        self.http = http
        self.root = root
        self._headers = headers
        self._admin_headers = {"authorization": f"Bearer {admin_token}"} if admin_token else {}
        self.is_splitserve = False

    async def describe(self, url: str, model: str | None) -> ServerInfo:
        cards = await self._model_cards(required=model is None)
        card = next((card for card in cards if model in (None, card["id"])), {})
        info = ServerInfo(url, model or card["id"], model_card=card)
        meta = card.get("meta")  # llama.cpp's place for the context of one slot
        limit = card.get("max_model_len") or (isinstance(meta, dict) and meta.get("n_ctx"))
        info.max_model_len = limit if type(limit) is int and limit > 0 else None
        self.is_splitserve = card.get("owned_by") == "splitserve"
        if self.is_splitserve:
            with contextlib.suppress(UnavailableError, ValueError, LookupError, TypeError):
                _, body = await self._get("/admin/status", self._admin_headers)
                workers = orjson.loads(body)["workers"]
                info.workers = [{name: w[name] for name in _WORKER_FIELDS} for w in workers]
        return info

    async def has_splitserve_metrics(self) -> bool:
        try:
            _, body = await self._get("/metrics", self._headers)
        except UnavailableError:  # a proxy may close that path alone
            return False
        return b"# TYPE splitserve_" in body

    async def gauges(self) -> dict[str, float]:
        gauges: dict[str, float] = {}
        if not self.is_splitserve:
            return gauges
        with contextlib.suppress(UnavailableError, ValueError):
            _, body = await self._get("/metrics", self._headers)
            for family in text_string_to_metric_families(body.decode()):
                for name, labels, value, *_rest in family.samples:
                    if name == "process_resident_memory_bytes":
                        gauges["router_resident_mb"] = value / _MB
                    elif sign := _BEYOND_POOL.get(name):
                        key = f"{labels['worker']}_resident_mb"
                        gauges[key] = gauges.get(key, 0) + sign * value / _MB
                    elif name == "splitserve_worker_kv_blocks" and labels["state"] == "in_use":
                        gauges["blocks_in_use"] = gauges.get("blocks_in_use", 0) + value
        return gauges

    async def _model_cards(self, required: bool) -> list[dict[str, Any]]:
        status, body = await self._get("/v1/models", self._headers)
        if status in (401, 403):
            raise SplitserveError(f"{self.root} answers HTTP {status}; give a valid --api-key")
        with contextlib.suppress(ValueError, LookupError, TypeError):
            if cards := [c for c in orjson.loads(body)["data"] if isinstance(c["id"], str)]:
                return cards
        if required:
            raise SplitserveError(
                f"{self.root}/v1/models lists no model (HTTP {status}); "
                "check the URL, or give --model"
            )
        return []

    async def _get(self, path: str, headers: dict[str, str]) -> tuple[int, bytes]:
        try:
            async with self.http.get(
                self.root + path, headers=headers, timeout=_TIMEOUT, allow_redirects=False
            ) as response:
                return response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = " ".join(str(error).split())[:160] or "no answer in time"
            raise UnavailableError(f"no server answers HTTP at {self.root}: {cause}") from None


@dataclass
class Target(abc.ABC):
    info: ServerInfo
    api_keys: Sequence[str] = field(repr=False)
    inspector: Inspector | None  # None for a gRPC server whose HTTP address is unknown

    @abc.abstractmethod
    async def generate(self, request: PlannedRequest, record: Record, clock: Clock) -> str:
        """Fills in the record as chunks arrive, and returns the first answer's text."""

    async def gauges(self) -> dict[str, float]:
        """Memory and blocks in use, or nothing where the server does not tell."""
        return await self.inspector.gauges() if self.inspector else {}

    def without_keys(self, message: str) -> str:
        """A server may quote the key that it refuses, and its message is stored in results."""
        for key in filter(None, self.api_keys):
            message = message.replace(key, "[API key]")
        return message
