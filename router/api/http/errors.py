"""Each error's HTTP status, headers and body."""

import math
from collections.abc import Callable
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from splitserve.core.errors import (
    AuthenticationError,
    ContextLengthError,
    InvalidRequestError,
    OverloadedError,
    SplitserveError,
    UnavailableError,
)
from splitserve.router.admission.keys import ForbiddenError


class NotFoundError(InvalidRequestError):
    pass


class UnknownModelError(NotFoundError):
    pass


# The status, and OpenAI's code where it has one. Each stands before its base.
_KINDS: dict[type[Exception], tuple[int, str | None]] = {
    UnknownModelError: (404, "model_not_found"),
    NotFoundError: (404, None),
    ContextLengthError: (400, "context_length_exceeded"),
    InvalidRequestError: (400, None),
    ForbiddenError: (403, None),
    AuthenticationError: (401, "invalid_api_key"),
    OverloadedError: (429, "rate_limit_exceeded"),
    UnavailableError: (503, None),
    ClientDisconnect: (400, None),
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
REFUSALS = (*_KINDS, HTTPException)
ErrorBody = Callable[[Exception], dict[str, Any]]


def status_of(error: Exception) -> int:
    return _kind(error)[0]


def message_of(error: Exception) -> str:
    if isinstance(error, HTTPException):
        return error.detail
    if isinstance(error, SplitserveError):
        return str(error)
    return "the router failed; its log has the cause"


def error_body(error: Exception) -> dict[str, Any]:
    """In OpenAI's shape."""
    status, code = _kind(error)
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    field = getattr(error, "field", None)
    return {"error": {"message": message_of(error), "type": kind, "param": field, "code": code}}


def error_response(error: Exception, body_of: ErrorBody) -> Response:
    status, headers = status_of(error), dict[str, str]()
    if isinstance(error, HTTPException):
        headers.update(error.headers or {})
    elif isinstance(error, OverloadedError):
        headers["retry-after"] = str(math.ceil(error.retry_after_s))
        headers["retry-after-ms"] = str(round(error.retry_after_s * 1e3))
    elif status == 401:
        headers["www-authenticate"] = "Bearer"
    return JSONResponse(body_of(error), status, headers)


def _kind(error: Exception) -> tuple[int, str | None]:
    if isinstance(error, HTTPException):
        return error.status_code, None
    return next((found for kind, found in _KINDS.items() if isinstance(error, kind)), (500, None))
