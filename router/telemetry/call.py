"""A request as logs and traces know it."""

import re
import uuid
from collections.abc import Mapping
from typing import NamedTuple

_CALLER_ID = re.compile(r"[!-~][ -~]{0,255}")  # what is safe in a header and in a log line


class Call(NamedTuple):
    id: str  # minted here, so that no client can make two requests share one
    headers: Mapping[str, object]

    @classmethod
    def mint(cls, prefix: str, headers: Mapping[str, object]) -> "Call":
        return cls(f"{prefix}-{uuid.uuid4().hex}", headers)


def client_request_id(headers: Mapping[str, object]) -> str:
    given = str(headers.get("x-request-id", "")).strip()
    return given if _CALLER_ID.fullmatch(given) else ""
