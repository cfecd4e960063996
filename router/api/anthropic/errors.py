"""Errors in Anthropic's shape."""

from typing import Any

from splitserve.core.errors import ContextLengthError
from splitserve.router.api.http.errors import message_of, status_of

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: Exception) -> dict[str, Any]:
    status, message = status_of(error), message_of(error)
    if isinstance(error, ContextLengthError):  # clients shorten the conversation on these words
        message = f"prompt is too long: {message}"
    kind = _TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
