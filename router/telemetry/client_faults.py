"""Counts and logs what clients get wrong, so that a change that breaks them is seen."""

import logging
import math
import time
from collections.abc import Iterable

from prometheus_client import CollectorRegistry

from splitserve.router.telemetry.catalog import ADMISSION
from splitserve.telemetry.logs import fields

logger = logging.getLogger(__name__)
_NO_TENANT = "-"  # without a valid key; no tenant can have this name
_LOG_INTERVAL_S = 10  # for each tenant and status
_MAX_FIELD_NAMES = 64
_NAME_CHARS = 64


class ClientFaults:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._rejections = ADMISSION.instrument("rejections", registry)
        self._ignored = ADMISSION.instrument("ignored_fields", registry)
        for status in (401, 404):  # Prometheus misses what a counter has when it first appears
            self._rejections.labels(_NO_TENANT, status)
        self._logged_s: dict[tuple[str, int], float] = {}
        self._names: set[str] = set()

    def reject(
        self, tenant: str, status: int, route: str, error: Exception, client_request_id: str
    ) -> None:
        """The error's message may quote the request, so only its field is logged."""
        self._rejections.labels(tenant or _NO_TENANT, status).inc()
        now_s = time.monotonic()
        if now_s - self._logged_s.get((tenant, status), -math.inf) < _LOG_INTERVAL_S:
            return
        self._logged_s[tenant, status] = now_s
        facts = {"route": route[:_NAME_CHARS], "tenant": tenant}
        facts["client_request_id"] = client_request_id
        facts["param"] = getattr(error, "field", None) or ""
        facts = {name: value for name, value in facts.items() if value}
        listed = ", ".join(f"{name} {value!r}" for name, value in facts.items())
        logger.warning(
            "rejected a request with %d: %s", status, listed, extra=fields(status=status, **facts)
        )

    def ignore(self, names: Iterable[str]) -> None:
        for name in (name[:_NAME_CHARS] for name in names):
            if name not in self._names and len(self._names) < _MAX_FIELD_NAMES:
                self._names.add(name)
                logger.warning("ignoring the unknown field %r in requests", name)
            self._ignored.labels(name if name in self._names else "other").inc()
