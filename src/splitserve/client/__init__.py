"""Typed clients for the gRPC API."""

from splitserve.client.clients import AsyncClient, Client
from splitserve.client.options import Prompt, Sampling, TokenizeOptions
from splitserve.core.errors import (
    AuthenticationError,
    InvalidRequestError,
    OverloadedError,
    SplitserveError,
    UnavailableError,
)
from splitserve.core.outputs import Choice, Chunk, Completion, Logprob, Route, ToolCall, Usage

__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "Choice",
    "Chunk",
    "Client",
    "Completion",
    "InvalidRequestError",
    "Logprob",
    "OverloadedError",
    "Prompt",
    "Route",
    "Sampling",
    "SplitserveError",
    "TokenizeOptions",
    "ToolCall",
    "UnavailableError",
    "Usage",
]
